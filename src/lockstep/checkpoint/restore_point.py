"""Taking back what the user's code has half done between two steps, so that the state can still be saved.

A restore point is taken before every call of the loop's body, so it must be cheap. It copies the Python containers that
hold the state, but no tensor. Of the tensors it only keeps enough to tell whether one has changed. Most containers do
not change from step to step, so a point takes over those copies from the point before it.
"""

import ctypes
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from operator import is_
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from lockstep import compat, pytree
from lockstep.compute.checksum import StepChecksums
from lockstep.data import seeds
from lockstep.job.state import TrainState
from lockstep.run import codec

_PLAIN = frozenset({NoneType, bool, int, float, str})
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_COLLECTIONS = frozenset({list, set, deque})
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_COPIED = 2**16  # values of an integer tensor on a GPU, and bytes of any tensor on the host
_MOST_BYTES_HELD = 2**23  # by copies that are kept through a step, which may replace the tensors in them


class RestorePoint:
    """A way back to an earlier state. This base class is for code that changes none, such as a forward pass."""

    def restore(self) -> bool:
        """Put the state back as it was. If a tensor has changed, that cannot be done: do nothing, and return False."""
        return True


NOTHING_TO_UNDO = RestorePoint()


class SchedulesPoint(RestorePoint):
    """Covers the schedulers, and the settings that they give the optimizers."""

    def __init__(self, state: TrainState) -> None:
        self._schedules = _Copies()
        self._versions: list[tuple[torch.Tensor, int]] = []
        for phase in state.phases:
            for schedule in phase.schedules:
                if schedule.scheduler is not None:
                    self._schedules.add([schedule.scheduler])
            for optimizer in phase.update.optimizers:
                self._schedules.add_alone(optimizer.param_groups)
                for group in optimizer.param_groups:
                    self._schedules.add_alone(group)
                    self._watch_versions([value for value in group.values() if type(value) is torch.Tensor])
        self._watch_versions(self._schedules.tensors)

    def restore(self) -> bool:
        if any(compat.version(tensor) != version for tensor, version in self._versions):
            return False
        self._schedules.put_back()
        return True

    def _watch_versions(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._versions.append((tensor, compat.version(tensor)))


class WholePoint(SchedulesPoint):
    """Covers all that a checkpoint holds and that a script may change."""

    def __init__(
        self,
        state: TrainState,
        kept: "KeptCopies",
        unused_seed: int | None = None,
        checksums: StepChecksums | None = None,
    ) -> None:
        """Take the point. Each of the last two arguments makes that quicker.

        Args:
            unused_seed: The generators' last seed, if nothing has drawn from them since.
            checksums: The last update's, if no weight has changed since. The weights then need not be read again.
        """
        super().__init__(state)
        self._checksums = checksums
        self._device = state.device
        self._seed = unused_seed
        self._random = seeds.state(self._device) if unused_seed is None else None
        self._requires_grad = [(parameter, parameter.requires_grad) for parameter in state.names]
        self._optimizers = kept.of_optimizers(state)
        self._watch_versions(self._optimizers.tensors)
        if not (state.average.tensors or state.modes.optimizers):  # with these, an evaluation writes to the weights
            self._watch_versions(state.names)

        # A write through `.data` raises no version, and an evaluation raises those of buffers. So these go by value.
        self._user_states = [(holder, holder.state_dict()) for holder in state.user.values()]
        self._by_value = [kept.of_model(state.model)]
        if self._user_states:
            self._by_value.append(_WatchedCopies([saved for _, saved in self._user_states]))
        self._summaries = [copies.summary(checksums) for copies in self._by_value]

    def restore(self) -> bool:
        if self._checksums is not None and not self._checksums.has_same_weights():
            return False
        summaries = [copies.summary(self._checksums) for copies in self._by_value]
        if not pytree.same_bits(self._summaries, summaries) or not super().restore():
            return False
        for copies in (self._optimizers, *self._by_value):
            copies.put_back()
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad_(requires_grad)
        for holder, saved in self._user_states:
            holder.load_state_dict(_as_from_a_checkpoint(saved))
        if self._seed is not None:
            seeds.reseed(self._seed, self._device)
        if self._random is not None:
            seeds.set_state(self._random, self._device)
        return True


class KeptCopies:
    """The copies of the model's and the optimizers' containers, which serve for as long as those do not change."""

    def __init__(self) -> None:
        self._of_model: _WatchedCopies | None = None
        self._of_optimizers: _WatchedCopies | None = None

    def of_model(self, model: nn.Module) -> "_WatchedCopies":
        copies = self._of_model
        if copies is None or not copies.are_current():  # a module that has been added shows in its parent's
            copies = _WatchedCopies(list(map(vars, model.modules())))
            self._of_model = copies.keep()
        return copies

    def of_optimizers(self, state: TrainState) -> "_WatchedCopies":
        states = [optimizer.state for optimizer in state.optimizers]  # `load_state_dict` makes a new one
        copies = self._of_optimizers
        if copies is None or not all(map(is_, states, copies.roots)) or not copies.are_current():
            copies = _WatchedCopies(states)
            self._of_optimizers = copies.keep()
        return copies


class _Copies:
    """Copies of some containers, and of those inside them. Tensors and arrays are not copied, but listed."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._arrays: list[np.ndarray] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # each container and its content, by its id
        self._empty: list[Any] = []  # every module has many empty tables of hooks
        self._has_unknown_objects = False  # such as a cache, which may hold any amount of memory

    def add(self, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                continue
            if kind is OrderedDict and not value:
                self._empty.append(value)
            elif kind is tuple:
                self.add(value)
            elif kind in _MAPPINGS or kind in _COLLECTIONS:
                if id(value) not in self._copies:
                    self.add_alone(value)
                    self.add(value.values() if kind in _MAPPINGS else value)
            elif isinstance(value, torch.Tensor):
                self.tensors.append(value)
            elif isinstance(value, np.ndarray):
                self._arrays.append(value)
            elif isinstance(value, LRScheduler):
                self.add([vars(value)])
            elif not callable(value) and not isinstance(value, torch.dtype | torch.device):
                self._has_unknown_objects = True

    def add_alone(self, container: Any) -> None:
        """Copy a container, but none inside it."""
        self._copies[id(container)] = container, container.copy()

    def put_back(self) -> None:
        for container in self._empty:
            container.clear()
        for container, content in self._copies.values():
            container.clear()
            if isinstance(container, list | deque):
                container.extend(content)
            else:
                container.update(content)


class _WatchedCopies(_Copies):
    """Copies that can tell whether their containers, and the tensors in those, have changed."""

    def __init__(self, roots: list[Any]) -> None:
        super().__init__()
        self.roots = roots
        self.add(roots)
        # These are set by `keep`.
        self._containers: list[Any] = []  # those that have items
        self._views: list[Iterable[Any]] = []  # of each of those, and of a mapping's values
        self._lengths: list[int] = []
        self._items: list[Any] = []
        # These are set by `_sort_tensors`.
        self._checksums: StepChecksums | None = None
        self._ordinary: list[torch.Tensor] = []
        self._addresses: list[int] | None = None
        self._layouts: list[Any] = []
        self._small_memories: list[Any] = []
        self._groups: list[list[torch.Tensor]] = []  # each of one device and dtype
        self._others: list[torch.Tensor] = []

    def keep(self) -> "_WatchedCopies | None":
        """Prepare for `are_current`. Return None instead if keeping the copies could keep much memory in use."""
        replaceable = [tensor for tensor in self.tensors if not isinstance(tensor, nn.Parameter)]
        if self._has_unknown_objects or not all(map(compat.is_ordinary, replaceable)):
            return None
        sizes = {compat.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in replaceable}
        if sum(sizes.values()) + sum(array.nbytes for array in self._arrays) > _MOST_BYTES_HELD:
            return None
        containers = [container for container, _ in self._copies.values()]
        self._containers = list(filter(None, containers))
        self._empty += [container for container in containers if not container]
        self._views = self._containers + [each.values() for each in self._containers if type(each) in _MAPPINGS]
        self._lengths = list(map(len, self._containers))
        self._items = list(chain.from_iterable(self._views))
        return self

    def are_current(self) -> bool:
        """Return whether each container still holds the very objects that its copy does."""
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            return False
        return all(map(is_, chain.from_iterable(self._views), self._items))

    def summary(self, checksums: StepChecksums | None = None) -> list[Any]:
        """Return something that differs once one of the tensors or arrays has changed. It does not wait for a GPU.

        It leaves out the values of the weights that `checksums` answers for.
        """
        addresses = list(map(torch.Tensor.data_ptr, self._ordinary))
        has_moved = addresses != self._addresses or _layouts_of(self._ordinary) != self._layouts  # as by `.data = ...`
        if has_moved or checksums is not self._checksums:
            self._checksums = checksums
            self._sort_tensors()
        summary: list[Any] = [self._layouts]
        summary += [zlib.crc32(array.tobytes()) for array in self._arrays]
        # One call of torch would take longer than copying all of a small model's memory does.
        summary.append(b"".join(self._small_memories))
        summary += map(compat.version, self._others)
        summary += map(_summarise_on_device, self._groups)
        return summary

    def _sort_tensors(self) -> None:
        """Decide how to summarise each tensor."""
        self._ordinary = []
        self._small_memories = []
        self._others = []
        groups = defaultdict(list)
        left_out = set() if self._checksums is None else set(map(id, self._checksums.weights))
        for tensor in map(compat.local, self.tensors):
            if not compat.is_ordinary(tensor):
                self._others.append(tensor)
                continue
            self._ordinary.append(tensor)
            if id(tensor) in left_out:
                continue
            if tensor.is_cpu and _bytes_spanned(tensor) <= _MOST_COPIED:
                self._small_memories.append(_memory_of(tensor))
            elif tensor.dtype in _FLOATS or (tensor.dtype in _INTEGERS and tensor.numel() <= _MOST_COPIED):
                groups[tensor.device, tensor.dtype].append(tensor)
            else:
                self._others.append(tensor)
        self._groups = list(groups.values())
        self._layouts = _layouts_of(self._ordinary)
        is_sharded = any(map(compat.is_sharded, self.tensors))  # such a tensor can swap its local part unseen
        self._addresses = None if is_sharded else list(map(torch.Tensor.data_ptr, self._ordinary))


def _layouts_of(tensors: list[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def _bytes_spanned(tensor: torch.Tensor) -> int:
    """Return how many bytes there are from a tensor's first value to the end of its last."""
    if not tensor.numel() or not tensor.untyped_storage().nbytes():  # a storage may have been resized to nothing
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _memory_of(tensor: torch.Tensor) -> Any:
    """Return a view of those bytes, which is valid until they move. After `numpy()`, the tensor could never grow."""
    view: Any = (ctypes.c_char * _bytes_spanned(tensor)).from_address(tensor.data_ptr())
    view.owner = tensor.untyped_storage()  # so that no other tensor gets this address
    return view


@torch.no_grad()
def _summarise_on_device(tensors: list[torch.Tensor]) -> Any:
    dtype = tensors[0].dtype
    if dtype in _FLOATS:
        return compat.norm_of_each(tensors, torch.promote_types(dtype, torch.float32))
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _as_from_a_checkpoint(saved: Any) -> Any:
    """Return a state in new containers, as it may hold the very list that `load_state_dict` clears and refills."""
    tensors: dict[str, torch.Tensor] = {}
    return codec.decode(codec.encode(saved, tensors), lambda entry: tensors[entry["key"]])
