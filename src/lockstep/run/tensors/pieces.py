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
    dtype: torch.dtype
    shape: Sequence[int]
    read: Callable[[], Iterator[torch.Tensor]]  # its bytes in row-major order, as uint8 on the host

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Sources = Mapping[str, torch.Tensor | Pieces]


def of(tensor: torch.Tensor | Pieces, to_host: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.cpu) -> Pieces:
    if isinstance(tensor, Pieces):
        return tensor
    return Pieces(tensor.dtype, tensor.shape, lambda: map(to_host, raw_bytes(tensor).split(BYTES)))


def joined(parts: Sequence[Pieces]) -> Pieces:
    """As `torch.cat` would join them."""
    if len(parts) == 1:
        return parts[0]
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Pieces(parts[0].dtype, shape, lambda: (piece for part in parts for piece in part.read()))


def in_file_order(tensors: Sources) -> dict[str, Pieces]:
    """The widest types come first, which keeps every tensor of a file aligned."""
    return {name: of(tensors[name]) for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))}


def write(path: Path, tensors: Sources, metadata: dict[str, str]) -> None:
    """A safetensors file. The library's own writer needs all of every tensor in the host's memory at once."""
    ordered, header, end = in_file_order(tensors), dict[str, object](__metadata__=metadata), 0
    for name, tensor in ordered.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    with path.open("wb") as file:
        file.write(_framed(header))
        for tensor in ordered.values():
            for piece in tensor.read():
                file.write(piece.numpy().data)


def read(path: Path) -> dict[str, Pieces]:
    """The tensors of a file that `write` has written. The pages of a memory map would count as this process's."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first = file.tell()
    return {
        name: Pieces(_dtype_of(entry["dtype"]), entry["shape"], partial(_read, path, first, *entry["data_offsets"]))
        for name, entry in header.items()
        if name != "__metadata__"
    }


def _read(path: Path, first: int, start: int, stop: int) -> Iterator[torch.Tensor]:
    with path.open("rb") as file:
        file.seek(first + start)
        for at in range(start, stop, BYTES):
            piece = torch.empty(min(BYTES, stop - at), dtype=torch.uint8, device="cpu")
            if file.readinto(piece.numpy().data) != len(piece):
                raise OSError(f"{path.name} has been cut short")
            yield piece


def _framed(header: Mapping[str, object]) -> bytes:
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _name_of(dtype: torch.dtype) -> str:
    """The library knows the names of the types, but keeps its table private."""
    return json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"]


@cache
def _dtype_of(name: str) -> torch.dtype:
    return load(_framed({"": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}))[""].dtype
