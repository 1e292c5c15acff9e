"""What a step does besides returning its loss: it logs, updates metrics and appends to lists.

A micro-batch runs on one rank, and a check may run it again. So these effects are recorded and undone, and every rank
then applies those of all the micro-batches, in order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lockstep import pytree
from lockstep.adapters.lightning.logs import Logged
from lockstep.adapters.lightning.metric_objects import MetricObjects, Update


@dataclass
class Effects:
    """What one call has done, in a form that can be sent to the other ranks."""

    logs: list[Logged] = field(default_factory=list)
    writes: list[tuple[str, Any]] = field(default_factory=list)  # to the logger: a number or a picture, by name
    updates: dict[str, Update] = field(default_factory=dict)  # of torchmetrics objects, by their path
    appended: dict[str, list[Any]] = field(default_factory=dict)  # to the module's lists, by their name

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Call:
    """One call of a step or a hook."""

    name: str
    effects: Effects = field(default_factory=Effects)
    reads: list[str] = field(default_factory=list)  # values of the host that a CUDA graph would freeze
    lists_read: list[str] = field(default_factory=list)  # which it has changed other than by just appending
    metrics_read: list[str] = field(default_factory=list)  # which it has computed or reset


current: ContextVar[Call | None] = ContextVar("current", default=None)


@contextmanager
def calling(name: str) -> Iterator[Call]:
    """Enter this around a method of the module, so that `self.log` knows where it is called from."""
    call = Call(name)
    token = current.set(call)
    try:
        yield call
    finally:
        current.reset(token)
    if call.effects:
        call.effects = pytree.map_tensors(lambda tensor: tensor.detach().clone(), call.effects)


@contextmanager
def recording(name: str, module: Any, metrics: MetricObjects, in_order: bool = False) -> Iterator[Call]:
    """Enter this around a step. What it does to the module's lists and metrics is recorded, and then undone.

    With `in_order`, this rank runs every batch. So a step may also read a list that it changes, and that change stays.
    """
    attributes = vars(module)
    lists = {key: value for key, value in attributes.items() if type(value) is list}
    watched = {key: _Watched(value) for key, value in lists.items()}
    with calling(name) as call, metrics.recording(call.effects.updates, call.metrics_read.append):
        attributes.update(watched)
        try:
            yield call
        finally:
            for key, original in lists.items():
                uses = set(watched[key].uses)
                items = list.copy(watched[key])
                has_grown = len(items) > len(original)
                if attributes.get(key) is watched[key]:
                    attributes[key] = original
                if uses & _CHANGES or (uses and has_grown):
                    call.lists_read.append(key)
                    if in_order:
                        original[:] = items
                elif has_grown:
                    call.effects.appended[key] = items[len(original) :]


class _Watched(list[Any]):
    """A list that notes each use other than appending."""

    def __init__(self, items: list[Any]) -> None:
        super().__init__(items)
        self.uses: set[str] = set()


def _noting(name: str) -> Callable[..., Any]:
    """Return the list's method of this name, for `_Watched`."""

    def method(self: _Watched, *arguments: Any, **options: Any) -> Any:
        self.uses.add(name)
        return getattr(list, name)(self, *arguments, **options)

    return method


_CHANGES = {"pop", "clear", "insert", "remove", "sort", "reverse", "__setitem__", "__delitem__"}
for _name in (*_CHANGES, "__len__", "__getitem__", "__iter__", "__contains__"):
    setattr(_Watched, _name, _noting(_name))
