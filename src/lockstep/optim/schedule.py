"""The user's learning-rate scheduler: when it advances, what it is fed, and how it is saved."""

import hashlib
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep import compat
from lockstep.errors import InputError, check_call
from lockstep.optim.best import Goal
from lockstep.run import codec

_PROBES = (0, 1, 2, 3, 5, 10, 20, 50, 100, 300, 1000, 3000, 10_000, 100_000)
_COUNT = re.compile(
    r"((cur|curr|current|global|last|num|n)_)?(epoch|step|iter|iteration|update|it|i|t|e)s?(_(num|idx))?"
)
_MOST_PROBES = 20_000
# torch's own bookkeeping. A subclass may keep its length under a private name too.
_BOOKKEEPING = ("_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial", "_schedulers")


class Schedule:
    """torch's schedulers count for themselves, timm's are told the count, and some of each watch a score."""

    def __init__(
        self, factory: Callable[[Optimizer], Any] | None, optimizer: Optimizer, by_epoch: bool, goal: Goal,
        asks: bool = True,
    ) -> None:  # fmt: skip
        """With `asks`, it refuses a scheduler if it is unclear what its `step` takes."""
        self.optimizer, self.by_epoch, self._goal = optimizer, by_epoch, goal
        if factory is not None:
            check_call(factory, "scheduler", ("optimizer",), "scheduler=lambda optimizer: StepLR(optimizer, 30)")
        self.scheduler: Any = factory(optimizer) if factory else None
        missing = [name for name in ("step", "state_dict", "load_state_dict") if not hasattr(self.scheduler, name)]
        if self.scheduler is not None and missing:
            raise InputError(
                f"The scheduler function returned a {type(self.scheduler).__name__}, not a scheduler: it has no "
                f"{missing[0]}(). Write the schedule as a LambdaLR, or chain several with SequentialLR."
            )
        parameters = inspect.signature(self.scheduler.step).parameters if self.scheduler is not None else {}
        required = [
            name for name, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        self._inner: Any = getattr(self.scheduler, "lr_scheduler", None)  # timm wraps torch's ReduceLROnPlateau
        plateau = self._inner if isinstance(self._inner, ReduceLROnPlateau) else self.scheduler
        if asks:
            self._takes_count = bool(required) and bool(_COUNT.fullmatch(required[0]))
        else:
            self._takes_count = bool(required) and not required[0].startswith(("metric", "loss", "val", "score"))
        scores = required[self._takes_count :]
        self.watches: str | None = None
        """The name of the validation value that the scheduler is given, if it takes one."""
        if scores and asks and not hasattr(plateau, "mode"):
            self.watches = self._named_metric(scores[0])
        elif scores or isinstance(plateau, ReduceLROnPlateau):
            self.watches = self._watched_metric(getattr(plateau, "mode", "min"))

    def _named_metric(self, parameter: str) -> str:
        """Return the validation value that a parameter of the scheduler's `step` asks for."""
        name = re.sub("^(val|valid|validation|eval)_", "", parameter)
        metric = self._goal.metric
        if name == "loss":
            return "loss"
        if metric in (name, parameter) or (metric == "loss" and name in ("metric", "metrics", "value")):
            return metric
        raise InputError(
            f"{type(self.scheduler).__name__}.step() takes {parameter!r}, and Lockstep cannot tell what to give it. "
            f"Name that parameter epoch or step for the count, loss for the validation loss, or as best_metric "
            f"({metric!r}) for that value."
        )

    def _watched_metric(self, mode: str) -> str:
        if (mode == "max") == self._goal.is_higher_better():
            return self._goal.metric
        if mode == "min":
            return "loss"
        raise InputError(
            f"ReduceLROnPlateau has mode='max', but it watches best_metric, which is {self._goal.metric!r}. "
            "Set best_metric to the value that should rise."
        )

    def advance(self, steps: int, epochs: int, ends_epoch: bool, scores: dict[str, float] | None) -> None:
        """After so many steps, the last of which was in this epoch."""
        if self.scheduler is None or (self.by_epoch and not ends_epoch):
            return
        count = [epochs if self.by_epoch else steps] if self._takes_count else []
        if self.watches is not None:
            if scores is not None:
                self.scheduler.step(*count, scores[self._goal.require(scores, self.watches)])
        elif getattr(self.scheduler, "t_in_epochs", True):
            self.scheduler.step(*count)
        else:
            self.scheduler.step_update(steps)

    def describe(self, steps: int | None, steps_per_epoch: int | None) -> Any:
        """The schedule before any step, to be compared on a resume. It includes whatever length it was built for."""
        calls = _MOST_PROBES if steps is None else steps // (steps_per_epoch or 1) if self.by_epoch else steps
        return (
            None if self.scheduler is None else _describe(self.scheduler, range(calls, -1, -1 - calls // _MOST_PROBES))
        )

    def state_dict(self) -> dict[str, Any]:
        if self.scheduler is None:
            return {}
        inner = {"$inner": self._inner.state_dict()} if isinstance(self._inner, ReduceLROnPlateau) else {}
        return codec.storable(self.scheduler.state_dict() | inner if inner else self.scheduler.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            inner = state.pop("$inner", None)  # timm's own state leaves out the count of bad epochs
            self.scheduler.load_state_dict(codec.merged(self.scheduler.state_dict(), state))
            if inner is not None:
                self._inner.load_state_dict(inner)


def _describe(scheduler: Any, run: range) -> dict[str, Any]:
    state = codec.storable(scheduler.state_dict())
    return {
        "class": type(scheduler).__name__,
        **{key: codec.plain(value) for key, value in state.items() if key not in _BOOKKEEPING},
        "factors": [_factors(rule, run) for rule in getattr(scheduler, "lr_lambdas", ())],
        "parts": [_describe(child, run) for child in compat.child_schedulers(scheduler)],
    }


def _factors(rule: Callable[[int], float], run: range) -> list[str | None]:
    """A lambda's state does not show the length that it closes over, but its values do."""
    values = [probe(rule, at) for at in run]
    whole = None if None in values else hashlib.sha256(repr(values).encode()).hexdigest()
    return [*(probe(rule, at) for at in _PROBES), whole]


def allowing_repairs(before: Any, now: Any) -> Any:
    """Return the description `now`, but like `before` wherever a rule has raised an error, so that it can be mended."""
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return [allowing_repairs(*pair) for pair in zip(before, now, strict=True)]
    if not (isinstance(before, dict) and isinstance(now, dict)):
        return now
    result = {key: allowing_repairs(before.get(key), value) for key, value in now.items()}
    for old, new in zip(before.get("factors", ()), result.get("factors", ()), strict=False):
        if old[-1] is None or new[-1] is None:
            new[:] = [was and is_now for was, is_now in zip(old[:-1], new[:-1], strict=True)] + old[-1:]
    return result


def probe(rule: Callable[[int], float], at: int) -> str | None:
    try:
        return f"{float(rule(at)):.10g}"
    except Exception:  # it may be defined for the run's own steps only
        return None
