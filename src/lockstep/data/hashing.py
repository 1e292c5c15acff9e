"""Hashing samples, batches and other nested values."""

import hashlib
import numbers
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lockstep.pytree import leaves, raw_bytes

_PLACES = {"__url__", "__local_path__"}  # where WebDataset has found a sample, which may move


def sha256(values: Iterable[Any]) -> str:
    add_values(digest := hashlib.sha256(), values)
    return digest.hexdigest()


def crc(sample: Any, start: int = 0) -> int:
    """A running checksum, quick enough for every sample of a stream."""
    _add_quickly(running := _Crc(start), sample)
    return running.value


class _Crc:
    def __init__(self, value: int) -> None:
        self.value = value

    def update(self, content: Any) -> None:
        self.value = zlib.crc32(content, self.value)


def _add_quickly(digest: _Crc, value: Any) -> None:
    if isinstance(value, bytes):
        digest.update(value)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _PLACES, key=str):
            _add_quickly(digest, value[key])
    elif not isinstance(value, list | tuple):
        add_values(digest, [value])
    elif set(map(type, value)) <= {int, float, bool}:
        digest.update(repr(value).encode())
    else:
        for item in value:
            _add_quickly(digest, item)


def add_values(digest: Any, values: Iterable[Any]) -> None:
    for value in values:
        for _, leaf in leaves(value):
            _add(digest, leaf)


def _add(digest: Any, leaf: Any) -> None:
    if isinstance(leaf, torch.Tensor):
        digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
        digest.update(raw_bytes(leaf.to_dense().cpu()).numpy())
    elif isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        for _, item in leaves(leaf.tolist()):
            _add(digest, item)
    elif isinstance(leaf, str | bytes | numbers.Number):
        digest.update(str(leaf).encode(errors="backslashreplace") + b"\0")
    elif hasattr(leaf, "tobytes"):  # arrays and PIL images
        digest.update(leaf.tobytes())
    elif hasattr(leaf, "__dict__"):  # its repr may hold an address, so only its arrays and plain values count
        for _, item in leaves(vars(leaf)):
            if isinstance(item, torch.Tensor | np.ndarray | str | numbers.Number):
                _add(digest, item)
