"""The values of `self.log`, and their reduction over an epoch or a validation."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lockstep.adapters.lightning.metric_objects import MetricObjects
from lockstep.compute.metrics import RESERVED
from lockstep.errors import InputError

_REDUCTIONS: dict[str, Callable[[float, float], float]] = {
    "mean": float.__add__,
    "sum": float.__add__,
    "max": max,
    "min": min,
}


class Logged(NamedTuple):
    """One call of `self.log`."""

    name: str
    value: Any  # a number, a scalar tensor, or the path of a torchmetrics object
    on_step: bool
    on_epoch: bool
    reduction: str
    batch_size: Any
    by_loader: bool  # whether each validation loader has its own

    @property
    def is_metric(self) -> bool:
        return isinstance(self.value, str)


def name_for(name: str) -> str:
    """Return the name that a logged value has in a row. A row has its own step, epoch and count."""
    return f"logged_{name}" if name in RESERVED else name


def name_as_logged(name: str) -> str:
    """Undo `name_for`."""
    logged = name.removeprefix("logged_")
    return logged if logged in RESERVED else name


def reduction_for(name: str, reduce_fx: Any) -> str:
    reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
    if reduction not in _REDUCTIONS:
        raise InputError(f"self.log({name!r}) has reduce_fx={reduction}. Use mean, sum, max or min, or log a metric.")
    return reduction


def scalar(name: str, value: Any) -> Any:
    """Return a logged value as a float or a scalar tensor, without waiting for the device."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().reshape(())
    if isinstance(value, numbers.Real):
        return float(value)
    got = f"the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise InputError(f"self.log({name!r}) got {got}. Log one number, or a metric that computes one.")


class Totals:
    """What has been logged with `on_epoch`. It is plain data, for a checkpoint in the middle of an epoch."""

    def __init__(self) -> None:
        self.numbers: dict[str, tuple[str, float, float]] = {}  # the reduction, the total, and the count
        self.metrics: dict[str, str] = {}  # the path of each metric object
        self.to_reset: dict[str, bool] = {}  # the paths of all that have been logged. A dict, as it keeps their order
        self.each_step: dict[str, bool] = {}  # the names that are logged on_step too

    def __contains__(self, name: str) -> bool:
        return name in self.numbers or name in self.metrics

    def add(self, name: str, logged: Logged, examples: int = 1) -> None:
        if logged.is_metric:
            self.metrics[name] = logged.value
            self.to_reset[logged.value] = True
        else:
            count = float(logged.batch_size or examples) if logged.reduction == "mean" else 1.0
            self.add_sum(name, float(logged.value) * count, count, logged.reduction)

    def add_sum(self, name: str, total: float, count: float, reduction: str = "mean") -> None:
        if name in self.numbers:
            _, earlier_total, earlier_count = self.numbers[name]
            total = _REDUCTIONS[reduction](earlier_total, total)
            count = earlier_count + count
        self.numbers[name] = reduction, total, count

    def _values(self, metrics: MetricObjects) -> dict[str, float]:
        reduced = {
            name: total / count if reduction == "mean" and count else total
            for name, (reduction, total, count) in self.numbers.items()
        }
        return reduced | {name: float(scalar(name, metrics.value(path))) for name, path in self.metrics.items()}

    def close(self, run_hook: Callable[[dict[str, float]], list[Logged]], metrics: MetricObjects) -> dict[str, float]:
        """Return the epoch's values, and reset the metrics. The hook is given those so far, and may log more."""
        values = self._values(metrics)
        of_hook = Totals()
        for logged in run_hook(values):
            of_hook.add(logged.name, logged)
        values |= of_hook._values(metrics)
        for path in self.to_reset | of_hook.to_reset:
            metrics.reset(path)
        return values
