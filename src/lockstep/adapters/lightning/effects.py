"""What a step does besides returning its loss: it logs, updates metrics and appends to lists.

A micro-batch runs on one rank, and a check may run it again. So these effects are recorded and undone, and every rank
then applies those of all the micro-batches, in order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from lockstep import pytree
from lockstep.adapters.lightning.logs import Logged
from lockstep.adapters.lightning.metric_objects import MetricObjects, Update
from lockstep.cluster.world import World


@dataclass
class Effects:
    logs: list[Logged] = field(default_factory=list)
    writes: list[tuple[str, Any]] = field(default_factory=list)  # to the logger: a number or a picture, by name
    updates: dict[str, Update] = field(default_factory=dict)
    appended: dict[str, list[Any]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Call:
    """One call of a step or a hook."""

    name: str
    effects: Effects = field(default_factory=Effects)
    reads: list[str] = field(default_factory=list)  # values of the host that a CUDA graph would freeze
    lists_read: list[str] = field(default_factory=list)  # which it has changed other than by just appending
    metrics_read: list[str] = field(default_factory=list)


current: ContextVar[Call | None] = ContextVar("current", default=None)


@contextmanager
def calling(name: str) -> Iterator[Call]:
    token = current.set(call := Call(name))
    try:
        yield call
    finally:
        current.reset(token)
    if call.effects:
        call.effects = pytree.map_tensors(lambda tensor: tensor.detach().clone(), call.effects)


@contextmanager
def recording(name: str, module: Any, metrics: MetricObjects, in_order: bool = False) -> Iterator[Call]:
    """With `in_order`, this rank runs every batch, so the module's lists and metrics may be read."""
    table = vars(module)
    lists = {key: value for key, value in table.items() if type(value) is list}
    copies = {key: _Watched(value) for key, value in lists.items()}
    with calling(name) as call, metrics.recording(call.effects.updates, call.metrics_read.append):
        table.update(copies)
        try:
            yield call
        finally:
            for key, copy in copies.items():
                uses, items = set(copy.uses), list.copy(copy)
                if table.get(key) is copy:
                    table[key] = lists[key]
                if uses & _CHANGES or (uses and len(items) > len(lists[key])):
                    call.lists_read.append(key)
                    if in_order:
                        lists[key][:] = items
                elif len(items) > len(lists[key]):
                    call.effects.appended[key] = items[len(lists[key]) :]


def apply(effects: Effects, module: Any, metrics: MetricObjects) -> None:
    for path, update in effects.updates.items():
        metrics.apply(path, update)
    for name, items in effects.appended.items():
        getattr(module, name).extend(items)


def gather(own: list[tuple[Any, ...]], world: World, device: torch.device) -> list[tuple[Any, ...]]:
    """All ranks' entries, sorted by their first items."""
    if world.size > 1:
        sent = pytree.map_leaves(lambda leaf: _OnDevice(leaf.cpu()) if getattr(leaf, "is_cuda", False) else leaf, own)
        received = [entry for theirs in world.all_gather(sent) for entry in theirs]
        own = pytree.map_leaves(lambda leaf: leaf.tensor.to(device) if isinstance(leaf, _OnDevice) else leaf, received)
    return sorted(own, key=lambda entry: entry[0])


class _OnDevice:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class _Watched(list[Any]):
    """A list that notes each use other than appending."""

    def __init__(self, items: list[Any]) -> None:
        super().__init__(items)
        self.uses: set[str] = set()


def _noting(name: str) -> Callable[..., Any]:
    def method(self: _Watched, *arguments: Any, **options: Any) -> Any:
        self.uses.add(name)
        return getattr(list, name)(self, *arguments, **options)

    return method


_CHANGES = {"pop", "clear", "insert", "remove", "sort", "reverse", "__setitem__", "__delitem__"}
for _name in (*_CHANGES, "__len__", "__getitem__", "__iter__", "__contains__"):
    setattr(_Watched, _name, _noting(_name))
