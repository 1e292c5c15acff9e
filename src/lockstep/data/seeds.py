"""Seeding random generators from a key, such as a step's number, so that their states need not be saved."""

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
_LOW_32_BITS = 0xFFFFFFFF  # NumPy's RandomState takes no larger seed


def derive(*key: int | str) -> int:
    """Return a 63-bit seed for a key. The key is hashed, because the CPU's generators read only a seed's low bits."""
    text = "/".join(map(str, key))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


# The global generators.


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed torch, NumPy and `random`. `torch.manual_seed` would take 280 us to visit every backend."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & _LOW_32_BITS)
    random.seed(seed)
    if device != CPU:
        reseed_device(seed, device)


def reseed_device(seed: int, device: torch.device) -> None:
    """Seed only torch's generator for this device."""
    _default_generator(device).manual_seed(seed)


@cache
def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def host_state() -> object:
    """Return a value that changes when anything draws from a global generator on the host."""
    return state(CPU)


def state(device: torch.device) -> list[Any]:
    """Return the states of all the generators that `reseed` seeds, as plain values that can be compared and saved."""
    torch_state = torch.get_rng_state().numpy().tobytes()
    _, numpy_words, *numpy_rest = np.random.get_state()
    cuda_state = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None
    return [torch_state, np.asarray(numpy_words).tobytes(), numpy_rest, random.getstate(), cuda_state]


def set_state(saved: list[Any], device: torch.device) -> None:
    """Put the global generators back to what `state` returned."""
    torch_state, numpy_words, numpy_rest, python_state, cuda_state = saved
    torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))
    np.random.set_state(("MT19937", np.frombuffer(numpy_words, np.uint32), *numpy_rest))  # type: ignore[arg-type]
    random.setstate(python_state)
    if cuda_state is not None and device.type == "cuda":
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(cuda_state), dtype=torch.uint8), device)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Leave the global generators as they were before the block."""
    before = state(device)
    try:
        yield
    finally:
        set_state(before, device)


# The generators that the user's objects keep.


class KeptGenerators:
    """The generators that a dataset, a transform or a sampler keeps, such as `self.rng = np.random.default_rng()`."""

    def __init__(self, *owners: Any) -> None:
        self._generators: list[Any] = [thing for thing in reachable(*owners) if _can_be_seeded(thing)]

    def __bool__(self) -> bool:
        return bool(self._generators)

    def reseed(self, seed: int) -> None:
        """Give each generator another seed, which follows from this one."""
        for number, generator in enumerate(self._generators):
            seed_generator(generator, derive(seed, "kept", number))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leave the generators as they were before the block.

        The script may draw from them too. Reading in a loader worker leaves them untouched, so reading here must too.
        """
        states = [generator_state(generator) for generator in self._generators]
        try:
            yield
        finally:
            for generator, saved in zip(self._generators, states, strict=True):
                set_generator_state(generator, saved)


def _can_be_seeded(thing: Any) -> bool:
    return isinstance(thing, GENERATOR_TYPES) and not isinstance(thing, random.SystemRandom)


def seed_generator(generator: Any, seed: int) -> None:
    """Seed a generator of torch, NumPy or `random` in place."""
    if isinstance(generator, np.random.Generator):
        seeded = type(generator.bit_generator)(seed)  # it has no method for this
        generator.bit_generator.state = seeded.state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed & _LOW_32_BITS)


def generator_state(generator: Any) -> Any:
    """Return the state of a generator of torch, NumPy or `random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_generator_state(generator: Any, saved: Any) -> None:
    """Put a generator back to what `generator_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved
    elif isinstance(generator, random.Random):
        generator.setstate(saved)
    else:
        generator.set_state(saved)
