"""Telling whether tensors have changed, without keeping a copy of them."""

import zlib
from collections.abc import Iterable

import torch

from lockstep import compat
from lockstep.pytree import raw_bytes

_SAMPLED_VALUES = 4096


def checksum(tensors: Iterable[torch.Tensor], sampled: bool = False) -> int:
    """Return a CRC of the tensors' shapes and bits. torch's own hash is an XOR, in which two flips can cancel.

    With `sampled`, only evenly spaced values of each are read, so that a look at a large model costs next to nothing.
    Of a sharded tensor, only this rank's part counts.
    """
    value = 0
    for tensor in tensors:
        dense = compat.local(tensor.detach()).to_dense()
        if sampled:
            dense = dense.reshape(-1)[:: 1 + dense.numel() // _SAMPLED_VALUES]
        value = zlib.crc32(repr(tuple(tensor.shape)).encode(), value)
        value = zlib.crc32(raw_bytes(dense.cpu()).numpy().data, value)
    return value
