"""Hashing samples, batches and other nested values. Checkpoints hold these hashes, so they must not change."""

import hashlib
import numbers
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lockstep import pytree

_LOCATION_KEYS = {"__url__", "__local_path__"}  # where WebDataset has found a sample. The files may move


def sha256(values: Iterable[Any], prefix: bytes = b"") -> str:
    """Return a hash of the tensors, arrays, numbers and texts in these values, in hexadecimal."""
    digest = hashlib.sha256(prefix)
    for value in values:
        _add_value(digest, value)
    return digest.hexdigest()


def crc(sample: Any, start: int = 0) -> int:
    """Return a checksum that goes on from `start`. It is quick enough for every sample of a stream."""
    digest = _Crc(start)
    _add_quickly(digest, sample)
    return digest.value


class _Crc:
    """A CRC-32 with the `update` method of hashlib's hashes."""

    def __init__(self, value: int) -> None:
        self.value = value

    def update(self, content: Any) -> None:
        self.value = zlib.crc32(content, self.value)


def _add_quickly(digest: _Crc, value: Any) -> None:
    """Add a value like `_add_value`, but take bytes and lists of numbers in one call each."""
    if isinstance(value, bytes):
        digest.update(value)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _LOCATION_KEYS, key=str):
            _add_quickly(digest, value[key])
    elif not isinstance(value, list | tuple):
        _add_value(digest, value)
    elif set(map(type, value)) <= {int, float, bool}:
        digest.update(repr(value).encode())
    else:
        for item in value:
            _add_quickly(digest, item)


def _add_value(digest: Any, value: Any) -> None:
    for _, leaf in pytree.leaves(value):
        _add_leaf(digest, leaf)


def _add_leaf(digest: Any, leaf: Any) -> None:
    if isinstance(leaf, torch.Tensor):
        digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
        digest.update(pytree.raw_bytes(leaf.to_dense().cpu()).numpy())
    elif isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        _add_value(digest, leaf.tolist())
    elif isinstance(leaf, str | bytes | numbers.Number):
        digest.update(str(leaf).encode(errors="backslashreplace") + b"\0")
    elif hasattr(leaf, "tobytes"):  # arrays and PIL images
        digest.update(leaf.tobytes())
    elif hasattr(leaf, "__dict__"):  # its repr may hold an address, so only its arrays and plain values count
        for _, item in pytree.leaves(vars(leaf)):
            if isinstance(item, torch.Tensor | np.ndarray | str | numbers.Number):
                _add_leaf(digest, item)
