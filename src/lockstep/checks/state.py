"""Comparing the ranks' state. A checkpoint holds the leader's, so whatever differs on another rank would be lost."""

import zlib
from collections.abc import Collection
from typing import Any

import torch

from lockstep import pytree
from lockstep.compute import models
from lockstep.compute.checksum import checksum
from lockstep.errors import InputError
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.optim import optimizers
from lockstep.run import codec

_PARAMETER = (
    "{} now differs between the ranks, so something other than the optimizer changes it. "
    "Do that in the model function, or on every rank in the body of a steps() loop"
)
_OPTIMIZER = (
    "the optimizer's state for {} differs between the ranks, and a checkpoint holds only the leader's. "
    "Give an optimizer that steps every parameter on every rank, and set shard_optimizer=True to spread its state"
)
_USER = (
    "state[{!r}] differs between the ranks, and a checkpoint holds only the leader's. "
    "Change it on every rank alike, in the body of a steps() loop, and not in the step"
)


Marks = dict[tuple[str, str], Any]
"""Something small for each part of the state, by the message to give if it differs and the name to put in that."""


class StateChecks:
    """Compares the weights, the optimizers' state and the user's `state=` objects between the ranks."""

    def __init__(self, runtime: Runtime, state: TrainState, refuses: bool, compares_user_state: bool) -> None:
        """Unless it `refuses`, a difference is only said. That is for a run that began without these checks."""
        self._runtime = runtime
        self._state = state
        self._refuses = refuses
        self._compares_user_state = compares_user_state
        self.ranks_agree = True
        """False once their weights have differed."""
        self.rewritten: Collection[str] = ()
        """Parameters that every forward pass masks or clamps. An idle rank has yet to do that."""

    def compare_ranks(self) -> None:
        """Refuse or report the first difference between the ranks. Every rank must call this."""
        for phase in self._state.phases:
            phase.update.sharding.check()
        world = self._runtime.world
        if world.size == 1:
            return
        marks = self._parameter_marks() | self._optimizer_marks()
        if self._compares_user_state:
            marks |= self._user_marks()
        leaders_marks, *other_marks = world.all_gather(marks)
        for key, mark in leaders_marks.items():
            if any(marks.get(key) != mark for marks in other_marks):
                self._report(*key)
                return

    def _report(self, message: str, name: str) -> None:
        notices = self._runtime.notices
        text = message.format(name)
        # Unequal machines, or a kernel that is not deterministic, may round the ranks' weights apart.
        may_be_rounding = message == _PARAMETER and bool(notices.outside_promise)
        if self._refuses and not may_be_rounding:
            raise InputError(f"The run cannot go on: {text}.")
        if message == _PARAMETER:
            self.ranks_agree = False
        notices.leave_promise(text)

    def _parameter_marks(self) -> Marks:
        strategy = self._runtime.strategy
        if strategy.shards_weights or not strategy.promises_equal_bits:
            return {}
        return {
            (_PARAMETER, name): checksum([parameter], sampled=True)
            for parameter, name in models.names(self._state.model).items()
            if name not in self.rewritten
        }

    def _optimizer_marks(self) -> Marks:
        if self._runtime.strategy.shards_weights or self._state.owned:
            return {}
        names = models.names(self._state.model)
        marks: Marks = {}
        for optimizer in self._state.optimizers:
            if optimizers.is_torch_own(optimizer):
                continue
            for parameter in optimizers.parameters_of(optimizer):
                # Only whether there is any, because its values may differ by rounding.
                tensors = pytree.tensors_in(optimizer.state.get(parameter))
                marks[_OPTIMIZER, names.get(parameter, "a weight")] = [bool(tensor.any()) for tensor in tensors]
        return marks

    def _user_marks(self) -> Marks:
        marks: Marks = {}
        for name, holder in self._state.user.items():
            tensors: dict[str, torch.Tensor] = {}
            tree = codec.encode(holder.state_dict(), tensors)
            marks[_USER, name] = (zlib.crc32(repr(tree).encode()), checksum(tensors.values(), sampled=True))
        return marks
