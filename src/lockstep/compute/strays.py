"""Noticing state that a forward pass changes where neither the fixed sum nor a checkpoint reaches it."""

import zlib
from collections.abc import Mapping

import torch
from torch import nn

from lockstep import compat
from lockstep.cluster.world import World
from lockstep.compute import models
from lockstep.pytree import raw_bytes

_SAMPLED = 4096  # values of each tensor, so that a look at a large model costs next to nothing

Marks = dict[str, tuple[tuple[int, ...], int]]  # name -> shape, checksum


class Strays:
    """Each fault is named once. Every rank must call `parted`."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._world, self._has_parted = model, world, False
        self._slots = compat.unsaved_buffer_slots(model)
        self._empty = {name for name, (table, key, persistent) in self._slots.items() if persistent}
        self._marks = _marks(self._held())

    def parted(self) -> str | None:
        """Why the ranks no longer hold the same parameters, the first time that they do not."""
        if self._world.size == 1 or self._has_parted:
            return None
        everyone = self._world.all_gather(_marks({name: p for p, name in models.names(self._model).items()}))
        names = [name for name, mark in everyone[0].items() if any(own[name] != mark for own in everyone)]
        self._has_parted = bool(names)
        if not names:
            return None
        return (
            f"{names[0]} now differs between the ranks, so something other than the optimizer changes it, such as "
            "max_norm or an initialisation from the first batch. Do that in the model function, or on every rank in "
            "the body of a steps() loop"
        )

    def unsaved(self) -> list[str]:
        """A warning for each kind of buffer that has changed since the last call, but is in no checkpoint."""
        before, self._marks = self._marks, _marks(self._held())
        filled = [name for name in self._marks if name in self._empty]
        # A cache that grows is made anew, with another shape.
        moved = [name for name, mark in self._marks.items() if _same_shape_other_values(before.get(name), mark)]
        self._slots = {name: slot for name, slot in self._slots.items() if name not in (*filled, *moved)}
        causes = (
            (filled, "was None when the model was built", "give it its shape there"),
            (moved, "changes, but has persistent=False", "make it persistent"),
        )
        return [
            f"Warning: the buffer {names[0]} {cause}, so a resume loses it and each rank has its own. "
            f"Unless it is only a cache, {fix}."
            for names, cause, fix in causes
            if names
        ]

    def _held(self) -> dict[str, torch.Tensor]:
        held = {name: table[key] for name, (table, key, _) in self._slots.items() if table.get(key) is not None}
        return {name: tensor for name, tensor in held.items() if tensor.layout == torch.strided}


def frozen_marks(model: nn.Module) -> Marks:
    frozen = {name: p for p, name in models.names(model).items() if not (p.requires_grad or compat.is_sharded(p))}
    return _marks(frozen)


def moved_frozen(model: nn.Module, before: Marks) -> str | None:
    """Why the result depends on how many micro-batches a rank runs, if they have changed a frozen parameter."""
    names = [name for name, mark in frozen_marks(model).items() if before.get(name, mark) != mark]
    if not names:
        return None
    return (
        f"the step changes the frozen parameter {names[0]}, once for each of a rank's micro-batches. "
        "Update a teacher in the body of a steps() loop instead"
    )


def _same_shape_other_values(before: tuple[tuple[int, ...], int] | None, now: tuple[tuple[int, ...], int]) -> bool:
    return before is not None and before[0] == now[0] and before[1] != now[1]


def _marks(tensors: Mapping[str, torch.Tensor]) -> Marks:
    def checksum(tensor: torch.Tensor) -> int:
        spaced = tensor.detach().reshape(-1)[:: 1 + tensor.numel() // _SAMPLED]
        return zlib.crc32(raw_bytes(spaced.cpu()).numpy().data)

    return {name: (tuple(tensor.shape), checksum(tensor)) for name, tensor in tensors.items()}
