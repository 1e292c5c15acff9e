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


class StateChecks:
    def __init__(self, runtime: Runtime, state: TrainState, refuses: bool) -> None:
        """A run that began without these checks is not refused by them. It is only told."""
        self._runtime = runtime
        self._state = state
        self._refuses = refuses
        self.ranks_agree = True
        self.rewritten: Collection[str] = ()
        """Parameters that every forward pass masks or clamps. An idle rank has yet to do that."""

    def compare_ranks(self) -> None:
        """Every rank must call this."""
        for phase in self._state.phases:
            phase.update.sharding.check()
        world = self._runtime.world
        if world.size == 1:
            return
        leaders, *others = world.all_gather(self._marks())
        for (message, name), mark in leaders.items():
            if any(marks.get((message, name)) != mark for marks in others):
                self._report(message, name)
                return

    def _report(self, message: str, name: str) -> None:
        notices = self._runtime.notices
        text = message.format(name)
        # Unequal machines, or a kernel that is not deterministic, may round the ranks' weights apart.
        may_be_rounding = message == _PARAMETER and bool(notices.outside_promise)
        if self._refuses and not may_be_rounding:
            raise InputError(f"The run cannot go on: {text}.")
        self.ranks_agree &= message != _PARAMETER
        notices.leave_promise(text)

    def _marks(self) -> dict[tuple[str, str], Any]:
        state = self._state
        names = models.names(state.model)
        marks: dict[tuple[str, str], Any] = {}
        strategy = self._runtime.strategy
        if strategy.promises_equal_bits and not strategy.shards_weights:
            compared = {name: parameter for parameter, name in names.items() if name not in self.rewritten}
            marks |= {(_PARAMETER, name): checksum([parameter], sampled=True) for name, parameter in compared.items()}
        if not strategy.shards_weights and not state.owned:
            held = [optimizer for phase in state.phases for optimizer in phase.update.optimizers]
            for optimizer in [optimizer for optimizer in held if not optimizers.is_torch_own(optimizer)]:
                for parameter in optimizers.parameters_of(optimizer):
                    # Only whether there is any, because its values may differ by rounding.
                    tensors = pytree.tensors_in(optimizer.state.get(parameter))
                    marks[_OPTIMIZER, names.get(parameter, "a weight")] = [bool(tensor.any()) for tensor in tensors]
        for name, holder in state.user.items():
            held_tensors: dict[str, torch.Tensor] = {}
            tree = codec.encode(holder.state_dict(), held_tensors)
            marks[_USER, name] = zlib.crc32(repr(tree).encode()), checksum(held_tensors.values(), sampled=True)
        return marks
