"""Taking back what the user's code has half done between two steps, so that the state can still be saved.

A restore point is taken before every call of the loop's body, so it must be cheap. It copies the Python containers that
hold the state, but no tensor. Of the tensors it only keeps enough to tell whether one has changed.
"""

import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from lockstep import compat, pytree
from lockstep.data import seeds
from lockstep.job.state import TrainState
from lockstep.run import codec

_PLAIN = frozenset({NoneType, bool, int, float, str})
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_COLLECTIONS = frozenset({list, set, deque})
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_COPIED = 2**16  # values of an integer tensor


class RestorePoint:
    """A way back to an earlier state. This base class is for code that changes none, such as a forward pass."""

    def restore(self) -> bool:
        """Put the state back as it was. If a tensor has changed, that cannot be done: do nothing, and return False."""
        return True


NOTHING_TO_UNDO = RestorePoint()


class SchedulesPoint(RestorePoint):
    """Covers the schedulers, and the settings that they give the optimizers."""

    def __init__(self, state: TrainState) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # each container and its content, by its id
        self._versions: list[tuple[torch.Tensor, int]] = []
        for phase in state.phases:
            for schedule in phase.schedules:
                if schedule.scheduler is not None:
                    self._watch_versions(self._copy(vars(schedule.scheduler)))
            for optimizer in phase.update.optimizers:
                self._copies[id(optimizer.param_groups)] = optimizer.param_groups, optimizer.param_groups.copy()
                for group in optimizer.param_groups:
                    self._copies[id(group)] = group, group.copy()
                    self._watch_versions(value for value in group.values() if type(value) is torch.Tensor)

    def restore(self) -> bool:
        if any(compat.version(tensor) != version for tensor, version in self._versions):
            return False
        for container, content in self._copies.values():
            container.clear()
            if isinstance(container, list | deque):
                container.extend(content)
            else:
                container.update(content)
        return True

    def _watch_versions(self, tensors: Iterable[Any]) -> None:
        self._versions += [(tensor, compat.version(tensor)) for tensor in tensors if isinstance(tensor, torch.Tensor)]

    def _copy(self, container: Any) -> list[Any]:
        """Copy a container and those inside it, and return the tensors and arrays in them."""
        tensors: list[Any] = []
        self._copy_and_collect(container, tensors)
        return tensors

    def _copy_and_collect(self, container: Any, tensors: list[Any]) -> None:
        kind = type(container)
        if kind is not tuple:
            if id(container) in self._copies:
                return
            self._copies[id(container)] = container, container.copy()
        values = container.values() if kind in _MAPPINGS else container
        for value in values:
            kind = type(value)
            if kind in _PLAIN or (kind is OrderedDict and not value):  # every module has many empty tables of hooks
                continue
            if kind in _MAPPINGS or kind in _COLLECTIONS or kind is tuple:
                self._copy_and_collect(value, tensors)
            elif isinstance(value, (torch.Tensor, np.ndarray)):
                tensors.append(value)
            elif isinstance(value, LRScheduler):
                self._copy_and_collect(vars(value), tensors)


class WholePoint(SchedulesPoint):
    """Covers all that a checkpoint holds and that a script may change."""

    def __init__(self, state: TrainState) -> None:
        super().__init__(state)
        self._device = state.device
        self._random = seeds.state(state.device)
        self._requires_grad = [(parameter, parameter.requires_grad) for parameter in state.names]
        self._user_states = [(holder, holder.state_dict()) for holder in state.user.values()]
        for phase in state.phases:
            for optimizer in phase.update.optimizers:
                self._watch_versions(self._copy((optimizer.state,)))
        if not (state.average.tensors or state.modes.optimizers):  # with these, an evaluation writes to the weights
            self._watch_versions(state.names)

        # A write through `.data` raises no version, and an evaluation raises those of buffers. So these go by value.
        holders = (*map(vars, state.model.modules()), *(saved for _, saved in self._user_states))
        self._tensors = self._copy(holders)
        self._summary = _summarise(self._tensors)

    def restore(self) -> bool:
        if not pytree.same_bits(self._summary, _summarise(self._tensors)) or not super().restore():
            return False
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad_(requires_grad)
        for holder, saved in self._user_states:
            holder.load_state_dict(_as_from_a_checkpoint(saved))
        seeds.set_state(self._random, self._device)
        return True


def _as_from_a_checkpoint(saved: Any) -> Any:
    """Return a state in new containers, as it may hold the very list that `load_state_dict` clears and refills."""
    tensors: dict[str, torch.Tensor] = {}
    return codec.decode(codec.encode(saved, tensors), lambda entry: tensors[entry["key"]])


@torch.no_grad()
def _summarise(values: list[Any]) -> list[Any]:
    """Return something that differs once one of these tensors or arrays has changed. It does not wait for a GPU."""
    summary: list[Any] = []
    groups = defaultdict(list)
    for value in values:
        if isinstance(value, np.ndarray):
            summary.append(zlib.crc32(value.tobytes()))
            continue
        tensor = value if type(value) in (torch.Tensor, nn.Parameter) else compat.local(value)
        is_ordinary = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
        is_small_integer = tensor.dtype in _INTEGERS and tensor.numel() <= _MOST_COPIED
        if is_ordinary and (tensor.dtype in _FLOATS or is_small_integer):
            groups[tensor.device, tensor.dtype].append(tensor)
        else:
            summary.append(compat.version(tensor))
    for (_, dtype), tensors in groups.items():
        if dtype in _FLOATS:
            summary.append(compat.norm_of_each(tensors, torch.promote_types(dtype, torch.float32)))
        else:
            summary.append(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    return summary
