"""A module's torchmetrics objects. A micro-batch updates empty ones, and every rank then merges those in order.

torchmetrics keeps the names that this needs private, so they are all in this file.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import data

from lockstep.errors import InputError

_EXACT = (data.dim_zero_sum, data.dim_zero_max, data.dim_zero_min, data.dim_zero_cat)


class Update(NamedTuple):
    """What one micro-batch has given to one metric."""

    state: dict[str, Any] | None  # where states can be merged, as they are far smaller than the inputs
    calls: list[tuple[Any, Any]]  # otherwise, the arguments of each update
    forward: bool  # whether the step has asked for its value


class MetricObjects:
    """Records, applies and saves the updates of all the torchmetrics objects in a module."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.by_path: dict[str, Metric] = {}
        """The outermost metrics. A wrapper updates those inside it."""
        self.find()

    def find(self) -> None:
        """Look for the module's metrics again. A hook may have made new ones."""
        self.by_path = {}
        for path, layer in self._module.named_modules():
            if isinstance(layer, MetricCollection):
                layer._enable_compute_groups = False  # with them, metrics would share their states
            if isinstance(layer, Metric):
                layer.distributed_available_fn = _never  # every rank has all the updates
                if not path.startswith(tuple(f"{outer}." for outer in self.by_path)):
                    self.by_path[path] = layer

    def path_of(self, metric: Metric, name: str) -> str:
        for path, layer in self._module.named_modules():
            if layer is metric:
                return path
        raise InputError(f"self.log({name!r}) got a metric that the module does not hold. Make it an attribute.")

    def attribute_names(self) -> set[tuple[str, str]]:
        return {(path, name) for path, metric in self._all() for name in vars(metric)}

    @contextmanager
    def recording(self, updates: dict[str, Update], on_compute: Callable[[str], None]) -> Iterator[None]:
        """Have each metric start empty at its first use inside. Then put it back, and its update into `updates`."""
        with ExitStack() as stack:
            for path, metric in self.by_path.items():
                stack.enter_context(_Recording(metric, partial(updates.__setitem__, path), partial(on_compute, path)))
            yield

    def apply(self, path: str, update: Update) -> None:
        metric = self.by_path[path]
        if update.state is not None:
            earlier = metric.metric_state
            vars(metric).update(update.state, _computed=None, _update_count=metric._update_count + 1)
            metric._reduce_states(earlier)
        for arguments, options in update.calls:
            metric.update(*arguments, **options)

    def value(self, path: str, updates: Iterable[Update] | None = None) -> Any:
        """Compute a metric on all that it has seen since its last reset, or on just these updates."""
        metric: Any = self._module.get_submodule(path)
        with ExitStack() as stack:
            if updates is not None:
                stack.enter_context(_emptied(metric))
                for update in updates:
                    self.apply(path, update)
            return metric.compute()

    def reset(self, path: str) -> None:
        self._module.get_submodule(path).reset()  # type: ignore[operator]

    def state_dict(self) -> dict[str, Any]:
        return {path: metric.metric_state | {"_update_count": metric._update_count} for path, metric in self._all()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for path, metric in self._all():
            vars(metric).update(saved.get(path, {}), _computed=None)

    def _all(self) -> list[tuple[str, Metric]]:
        return [(path, layer) for path, layer in self._module.named_modules() if isinstance(layer, Metric)]


class _Recording(ExitStack):
    """Replaces one metric's methods, to note how a step uses it. At its exit, the metric is as it was."""

    def __init__(self, metric: Metric, keep: Callable[[Update], None], on_compute: Callable[[], None]) -> None:
        super().__init__()
        self._metric = metric
        self._keep = keep
        self._on_compute = on_compute
        self._calls: list[tuple[Any, Any]] = []
        self._is_used = False
        self._is_inside = False  # one of the methods, which may call the others
        self._forward = False
        self.callback(_put_back, metric, dict(vars(metric)))
        methods = {name: getattr(metric, name) for name in ("forward", "update", "compute", "reset")}
        vars(metric).update({name: partial(self._call, name, method) for name, method in methods.items()})

    def _call(self, name: str, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if self._is_inside:
            return method(*arguments, **options)
        self._is_inside = True
        try:
            if not self._is_used:
                self._is_used = True
                self.enter_context(_emptied(self._metric))
                self.callback(self._finish)
            if name in ("compute", "reset"):
                self._on_compute()
            else:
                self._calls.append((arguments, options))
                self._forward |= name == "forward"
            return method(*arguments, **options)
        finally:
            self._is_inside = False

    def _finish(self) -> None:
        if self._calls:
            state = self._metric.metric_state if _can_merge(self._metric) else None
            self._keep(Update(state, self._calls if state is None else [], self._forward))


def _can_merge(metric: Metric) -> bool:
    """Return whether merging the states of two updates gives what making both updates would."""
    is_wrapper = sum(isinstance(layer, Metric) for layer in metric.modules()) > 1
    return not is_wrapper and all(_can_merge_state(metric, name) for name in metric._reductions)


def _can_merge_state(metric: Metric, name: str) -> bool:
    default = metric._defaults[name]
    reduction = metric._reductions[name]
    if isinstance(default, list):
        return True
    if reduction is not None and metric.full_state_update is False:  # its own forward merges too
        return True
    counts_default_twice = reduction is data.dim_zero_sum and bool(default.any())
    return reduction in _EXACT and not counts_default_twice


@contextmanager
def _emptied(metric: Metric) -> Iterator[None]:
    """Give a metric, and any inside it, their initial states for the length of the block."""
    with ExitStack() as stack:
        for layer in metric.modules():
            if isinstance(layer, Metric):
                stack.callback(_put_back, layer, dict(vars(layer)))
                vars(layer).update(copy.deepcopy(layer._defaults), _computed=None, _update_count=0)
        yield


def _put_back(metric: Metric, attributes: dict[str, Any]) -> None:
    vars(metric).clear()
    vars(metric).update(attributes)


def _never() -> bool:
    return False
