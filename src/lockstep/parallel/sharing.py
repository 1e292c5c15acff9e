"""Sending tensors between the leader and the other ranks, outside a step."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lockstep.cluster.world import Link, World
from lockstep.pytree import raw_bytes
from lockstep.run.tensors import pieces
from lockstep.run.tensors.pieces import Pieces, Sources

Keep = Callable[[str, torch.Tensor], torch.Tensor | None]


def from_leader(
    world: World,
    load: Callable[[], Mapping[str, Any]],
    keep: Keep = lambda name, tensor: tensor,
    link: Link | None = None,
) -> dict[str, Any]:
    """Call `load` on the leader, and return its result on every rank. No other rank needs to see any file.

    Tensors come one at a time, and `keep` returns the part of each that this rank wants, or None. They arrive on the
    host, unless a `link` is given whose backend is NCCL.
    """
    device = torch.device("cpu")
    group = world.control
    if link is not None and link.backend == "nccl":
        device = link.device
        group = link.group
    tensors: dict[str, torch.Tensor] = {}

    def load_and_describe() -> tuple[dict[str, tuple[torch.Size, torch.dtype]], dict[str, Any]]:
        loaded = load()
        tensors.update({name: value.detach() for name, value in loaded.items() if torch.is_tensor(value)})
        shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        other_values = {name: value for name, value in loaded.items() if name not in tensors}
        return shapes, other_values

    shapes, result = world.on_leader(load_and_describe)
    for name, (shape, dtype) in shapes.items():
        if world.is_leader:
            tensor = tensors.pop(name).to(device).contiguous()
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device)
        if group is not None and shape.numel():
            dist.broadcast(raw_bytes(tensor), 0, group=group)
        part = keep(name, tensor)
        if part is not None:
            result[name] = part
    return result


def relay(world: World, rank: int, tensors: Sources, write: Callable[[Sources], None]) -> None:
    """Have the leader `write` the tensors of another `rank` to a file. All ranks must call this.

    The tensors travel piece by piece, as `write` reads them, so the leader never holds them whole.
    """
    to_send = pieces.in_file_order(tensors) if world.rank == rank else {}
    layout = {name: (tensor.dtype, tensor.shape, tensor.nbytes) for name, tensor in to_send.items()}
    layout = world.broadcast(layout, rank)
    for tensor in to_send.values():
        for piece in tensor.read():
            if len(piece):
                dist.send(piece, 0, group=world.control)

    def receive(size: int) -> Iterator[torch.Tensor]:
        for start in range(0, size, pieces.BYTES):
            piece = torch.empty(min(pieces.BYTES, size - start), dtype=torch.uint8, device="cpu")
            dist.recv(piece, rank, group=world.control)
            yield piece

    if world.is_leader:
        write({name: Pieces(dtype, shape, partial(receive, size)) for name, (dtype, shape, size) in layout.items()})
