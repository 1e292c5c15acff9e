"""Random streams that follow from a key, so that none has to be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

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
    if device.type == "cuda":
        reseed_device(seed, device)


def reseed_device(seed: int, device: torch.device) -> None:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def host_state() -> tuple[object, ...]:
    """A value that changes when anything draws from a generator on the host."""
    _, words, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), np.asarray(words).tobytes(), position, random.getstate()


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Leave the caller's random streams as they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
