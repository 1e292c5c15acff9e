"""Noticing state that a forward pass changes where neither the fixed sum nor a checkpoint reaches it."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch

from lockstep import compat
from lockstep.compute import models
from lockstep.loop.runtime import Runtime
from lockstep.loop.state import TrainState
from lockstep.pytree import raw_bytes
from lockstep.run import codec

_SAMPLED = 4096  # values of each tensor, so that a look at a large model costs next to nothing

Marks = dict[str, tuple[tuple[int, ...], int]]  # name -> shape, checksum


class StateChecks:
    """Each fault is named once."""

    def __init__(self, runtime: Runtime, state: TrainState) -> None:
        self._state, model = state, state.model
        self._model, self._world, self._notices = model, runtime.world, runtime.notices
        self._compares, self.ranks_agree = self._world.size > 1 and runtime.config.strategy == "exact", True
        self._slots = compat.unsaved_buffer_slots(model)
        self._empty = {name for name, (table, key, persistent) in self._slots.items() if persistent}
        self._unsaved = _marks(self._unsaved_buffers())
        self._frozen: Marks = {}
        self._steps_to_watch = 3  # more than one, as a teacher starts equal to its student

    def before_step(self) -> None:
        self._frozen = self._frozen_parameters() if self._steps_to_watch else {}

    def after_step(self) -> None:
        self._steps_to_watch = max(0, self._steps_to_watch - 1)
        if self._frozen and (names := _changed(self._frozen, self._frozen_parameters())):
            self._steps_to_watch = 0
            self._notices.leave_promise(
                f"the step changes the frozen parameter {names[0]}, once for each of a rank's micro-batches. "
                "Update a teacher in the body of a steps() loop instead"
            )

    def compare_ranks(self) -> None:
        """Look at the parameters and the buffers that no checkpoint holds. Every rank must call this."""
        for phase in self._state.phases:
            phase.update.sharding.check()
        if self._compares and self.ranks_agree:
            first, *others = self._world.all_gather(_marks({name: p for p, name in models.names(self._model).items()}))
            if names := [name for other in others for name in _changed(first, other)]:
                self.ranks_agree = False
                self._notices.leave_promise(
                    f"{names[0]} now differs between the ranks, so something other than the optimizer changes it, such "
                    "as max_norm or an initialisation from the first batch. Do that in the model function, or on every "
                    "rank in the body of a steps() loop"
                )
        if self._world.size > 1 and self._state.user:
            ours, *theirs = self._world.all_gather({name: _user_mark(own) for name, own in self._state.user.items()})
            for name in [name for name in ours if any(other[name] != ours[name] for other in theirs)][:1]:
                self._notices.warn(
                    f"state[{name!r}] differs between the ranks, and a checkpoint holds only the leader's. "
                    "Change it on every rank alike, in the body of a steps() loop."
                )
        for name in self._state.attributes.unsaved()[:1]:
            self._notices.warn(f"the tensor {name} has changed, but a resume loses it. Make it a buffer.")
        before, self._unsaved = self._unsaved, _marks(self._unsaved_buffers())
        filled = [name for name in self._unsaved if name in self._empty]
        for names, cause, fix in (
            (filled, "was None when the model was built", "give it its shape there"),
            (_changed(before, self._unsaved), "changes, but has persistent=False", "make it persistent"),
        ):
            if names:
                self._slots = {name: slot for name, slot in self._slots.items() if name not in names}
                self._notices.warn(
                    f"the buffer {names[0]} {cause}, so a resume loses it and each rank has its own. "
                    f"Unless it is only a cache, {fix}."
                )

    def _unsaved_buffers(self) -> dict[str, torch.Tensor]:
        held = {name: table[key] for name, (table, key, _) in self._slots.items() if table.get(key) is not None}
        return {name: tensor for name, tensor in held.items() if tensor.layout == torch.strided}

    def _frozen_parameters(self) -> Marks:
        names = models.names(self._model)
        return _marks({name: compat.local(p) for p, name in names.items() if not p.requires_grad})


def _changed(before: Marks, now: Marks) -> list[str]:
    """A cache that grows is made anew, with another shape, so only other values in the same shape count."""
    return [
        name for name, mark in now.items() if name in before and before[name] != mark and before[name][0] == mark[0]
    ]


def _user_mark(holder: Any) -> object:
    tree = codec.encode(holder.state_dict(), tensors := dict[str, torch.Tensor]())
    return zlib.crc32(repr(tree).encode()), _marks(tensors)


def _marks(tensors: Mapping[str, torch.Tensor]) -> Marks:
    def checksum(tensor: torch.Tensor) -> int:
        spaced = tensor.detach().reshape(-1)[:: 1 + tensor.numel() // _SAMPLED]
        return zlib.crc32(raw_bytes(spaced.cpu()).numpy().data)

    return {name: (tuple(tensor.shape), checksum(tensor)) for name, tensor in tensors.items()}
