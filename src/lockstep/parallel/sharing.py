"""Tensors between the leader and the other ranks, outside a step."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from lockstep import compat
from lockstep.cluster.world import World
from lockstep.pytree import raw_bytes

Tensors = dict[str, torch.Tensor]


def from_leader(world: World, load: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """What `load` gives on the leader, on the host of every rank. No rank but the leader needs to see any file."""
    tensors: Tensors = {}

    def describe() -> tuple[dict[str, tuple[torch.Size, torch.dtype]], dict[str, Any]]:
        loaded = load()
        tensors.update({name: own.detach().cpu().contiguous() for name, own in loaded.items() if torch.is_tensor(own)})
        others = {name: value for name, value in loaded.items() if name not in tensors}
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}, others

    shapes, others = world.on_leader(describe)
    for name, (shape, dtype) in shapes.items():
        if not world.is_leader:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        if world.control is not None and shape.numel():
            dist.broadcast(raw_bytes(tensors[name]), 0, group=world.control)
    return tensors | others


def to_leader(world: World, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """The whole tensors on the leader, and nothing on the others. Sharded ones are gathered one at a time."""
    gathered = {}
    for name, tensor in tensors.items():
        whole = compat.whole(tensor.detach())
        if world.is_leader:
            gathered[name] = whole.cpu() if compat.is_sharded(tensor) else whole
    return gathered
