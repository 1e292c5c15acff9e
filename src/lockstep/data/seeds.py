"""Random streams that follow from a key, so that none has to be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from lockstep.data.objects import GENERATOR_TYPES, reachable

CPU = torch.device("cpu")


def derive(*key: int | str) -> int:
    """A 63-bit seed. Hashed, because the CPU generators read only the low 32 bits."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed torch, NumPy and `random`. `torch.manual_seed` would take 280 us to visit every backend."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)
    if device != CPU:
        reseed_device(seed, device)


def reseed_device(seed: int, device: torch.device) -> None:
    _generator(device).manual_seed(seed)


@cache
def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def host_state() -> object:
    """A value that changes when anything draws from a generator on the host."""
    return state(CPU)


def state(device: torch.device) -> list[Any]:
    """That of all the generators that `reseed` seeds, as plain values."""
    _, words, *rest = np.random.get_state()
    on_device = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None
    return [torch.get_rng_state().numpy().tobytes(), np.asarray(words).tobytes(), rest, random.getstate(), on_device]


def set_state(saved: list[Any], device: torch.device) -> None:
    own, words, rest, python, on_device = saved
    torch.set_rng_state(torch.frombuffer(bytearray(own), dtype=torch.uint8))
    np.random.set_state(("MT19937", np.frombuffer(words, np.uint32), *rest))  # type: ignore[arg-type]
    random.setstate(python)
    if on_device is not None and device.type == "cuda":
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(on_device), dtype=torch.uint8), device)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Leave the caller's random streams as they were."""
    before = state(device)
    try:
        yield
    finally:
        set_state(before, device)


class KeptGenerators:
    def __init__(self, *owners: Any) -> None:
        self._found: list[Any] = [
            thing
            for thing in reachable(*owners)
            if isinstance(thing, GENERATOR_TYPES) and not isinstance(thing, random.SystemRandom)
        ]

    def __bool__(self) -> bool:
        return bool(self._found)

    def reseed(self, seed: int) -> None:
        for number, generator in enumerate(self._found):
            own = derive(seed, "kept", number)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own & 0xFFFFFFFF)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """The script may draw from them too. A loader worker would leave them as they were, so this process does."""
        states = [generator_state(generator) for generator in self._found]
        try:
            yield
        finally:
            for generator, state in zip(self._found, states, strict=True):
                set_generator_state(generator, state)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
