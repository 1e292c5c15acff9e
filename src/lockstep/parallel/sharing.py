"""Tensors between the leader and the other ranks, outside a step."""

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
    world: World, load: Callable[[], Mapping[str, Any]], keep: Keep = lambda name, own: own, link: Link | None = None
) -> dict[str, Any]:
    """What `load` gives on the leader, on every rank. No rank but the leader needs to see any file.

    Tensors come one at a time, and `keep` gives the part that this rank wants of each. They are on the host, unless
    they can take a faster `link`.
    """
    tensors: dict[str, torch.Tensor] = {}
    device, group = (link.device, link.group) if link and link.backend == "nccl" else ("cpu", world.control)

    def describe() -> tuple[dict[str, tuple[torch.Size, torch.dtype]], dict[str, Any]]:
        loaded = load()
        tensors.update({name: own.detach() for name, own in loaded.items() if torch.is_tensor(own)})
        others = {name: value for name, value in loaded.items() if name not in tensors}
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}, others

    shapes, kept = world.on_leader(describe)
    for name, (shape, dtype) in shapes.items():
        if world.is_leader:
            tensor = tensors.pop(name).to(device).contiguous()
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device)
        if group is not None and shape.numel():
            dist.broadcast(raw_bytes(tensor), 0, group=group)
        if (part := keep(name, tensor)) is not None:
            kept[name] = part
    return kept


def relay(world: World, rank: int, tensors: Sources, write: Callable[[Sources], None]) -> None:
    """Have the leader `write` that rank's tensors to a file. They travel piece by piece, as it reads them."""
    ordered = {name: own for name, own in pieces.in_file_order(tensors).items() if world.rank == rank}
    layout = world.broadcast({name: (own.dtype, own.shape, own.nbytes) for name, own in ordered.items()}, rank)
    for tensor in ordered.values():
        for piece in filter(len, tensor.read()):
            dist.send(piece, 0, group=world.control)

    def receive(size: int) -> Iterator[torch.Tensor]:
        for at in range(0, size, pieces.BYTES):
            piece = torch.empty(min(pieces.BYTES, size - at), dtype=torch.uint8, device="cpu")
            dist.recv(piece, rank, group=world.control)
            yield piece

    if world.is_leader:
        write({name: Pieces(dtype, shape, partial(receive, size)) for name, (dtype, shape, size) in layout.items()})
