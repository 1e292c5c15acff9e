"""Tensors that are read a megabyte at a time, so that writing or hashing one needs no memory to speak of."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load, save

from lockstep.pytree import raw_bytes

BYTES = 2**20


class Pieces(NamedTuple):
    """A tensor that may lie in memory, on a GPU, in a file or on another rank."""

    dtype: torch.dtype
    shape: Sequence[int]
    read: Callable[[], Iterator[torch.Tensor]]  # its bytes in row-major order, as uint8 on the host

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Sources = Mapping[str, torch.Tensor | Pieces]


def of(tensor: torch.Tensor | Pieces, to_host: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.cpu) -> Pieces:
    """Return a tensor as pieces. Each is moved to the host only when it is read."""
    if isinstance(tensor, Pieces):
        return tensor
    return Pieces(tensor.dtype, tensor.shape, lambda: map(to_host, raw_bytes(tensor).split(BYTES)))


def joined(parts: Sequence[Pieces]) -> Pieces:
    """Return the parts joined along their first dimension, as by `torch.cat`."""
    if len(parts) == 1:
        return parts[0]
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Pieces(parts[0].dtype, shape, lambda: (piece for part in parts for piece in part.read()))


def in_file_order(tensors: Sources) -> dict[str, Pieces]:
    """Return the tensors with the widest types first, which keeps every tensor of a file aligned."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    return {name: of(tensors[name]) for name in names}


def write(path: Path, tensors: Sources, metadata: dict[str, str]) -> None:
    """Write a safetensors file. The library's own writer needs every tensor in the host's memory at once."""
    ordered = in_file_order(tensors)
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, tensor in ordered.items():
        end = start + tensor.nbytes
        header[name] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    with path.open("wb") as file:
        file.write(_framed(header))
        for tensor in ordered.values():
            for piece in tensor.read():
                file.write(piece.numpy().data)


def read(path: Path) -> dict[str, Pieces]:
    """Return the tensors of a safetensors file. It is not mapped, as those pages would count as this process's."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        data_start = file.tell()
    tensors = {}
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            read_pieces = partial(_read_range, path, data_start + start, data_start + end)
            tensors[name] = Pieces(_dtype_of(entry["dtype"]), entry["shape"], read_pieces)
    return tensors


def _read_range(path: Path, start: int, end: int) -> Iterator[torch.Tensor]:
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, end, BYTES):
            piece = torch.empty(min(BYTES, end - offset), dtype=torch.uint8, device="cpu")
            if file.readinto(piece.numpy().data) != len(piece):
                raise OSError(f"{path.name} has been cut short")
            yield piece


def _framed(header: Mapping[str, object]) -> bytes:
    """Return a file's header: its length in 8 bytes, and then JSON that is padded to a multiple of 8."""
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _name_of(dtype: torch.dtype) -> str:
    """Return safetensors' name for a type. The library keeps its table private, so this has it save an empty tensor."""
    return json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"]


@cache
def _dtype_of(name: str) -> torch.dtype:
    return load(_framed({"": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}))[""].dtype
