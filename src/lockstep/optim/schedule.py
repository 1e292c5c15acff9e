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

# The counts at which a LambdaLR's function is recorded
_PROBES = (0, 1, 2, 3, 5, 10, 20, 50, 100, 300, 1000, 3000, 10_000, 100_000)
# The names of an argument that takes the count of steps or epochs
_COUNT = re.compile(
    r"((cur|curr|current|global|last|num|n)_)?(epoch|step|iter|iteration|update|it|i|t|e)s?(_(num|idx))?"
)
_MOST_PROBES = 20_000
# torch's own bookkeeping. A subclass may keep its length under a private name too.
_BOOKKEEPING = ("_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial", "_schedulers")


class Schedule:
    """One optimizer's scheduler, if it has one.

    torch's schedulers count for themselves, timm's are told the count, and some of each watch a score.
    """

    def __init__(
        self,
        factory: Callable[[Optimizer], Any] | None,
        optimizer: Optimizer,
        by_epoch: bool,
        goal: Goal,
        asks: bool = True,
    ) -> None:
        """With `asks`, it refuses a scheduler if it is unclear what its `step` takes."""
        self.optimizer = optimizer
        self.by_epoch = by_epoch
        self._goal = goal
        self.scheduler: Any = None if factory is None else _build(factory, optimizer)
        self._inner: Any = getattr(self.scheduler, "lr_scheduler", None)  # timm wraps torch's ReduceLROnPlateau
        plateau = self._inner if isinstance(self._inner, ReduceLROnPlateau) else self.scheduler

        required = _required_arguments(self.scheduler)
        if not required:
            self._takes_count = False
        elif asks:
            self._takes_count = bool(_COUNT.fullmatch(required[0]))
        else:
            self._takes_count = not required[0].startswith(("metric", "loss", "val", "score"))
        scores = required[1:] if self._takes_count else required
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
        """Return the validation value that a plateau scheduler in this mode should watch."""
        if (mode == "max") == self._goal.is_higher_better():
            return self._goal.metric
        if mode == "min":
            return "loss"
        raise InputError(
            f"ReduceLROnPlateau has mode='max', but it watches best_metric, which is {self._goal.metric!r}. "
            "Set best_metric to the value that should rise."
        )

    def advance(self, steps: int, epochs: int, ends_epoch: bool, scores: dict[str, float] | None) -> None:
        """Step the scheduler if that is due, after so many steps and epochs. `scores` are a new validation's."""
        if self.scheduler is None or (self.by_epoch and not ends_epoch):
            return
        count = epochs if self.by_epoch else steps
        arguments = [count] if self._takes_count else []
        if self.watches is not None:
            if scores is not None:
                self.scheduler.step(*arguments, scores[self._goal.require(scores, self.watches)])
        elif getattr(self.scheduler, "t_in_epochs", True):
            self.scheduler.step(*arguments)
        else:
            self.scheduler.step_update(steps)

    def describe(self, steps: int | None, steps_per_epoch: int | None) -> Any:
        """Return the schedule before any step, for a resume to compare. It includes the length it was built for."""
        if self.scheduler is None:
            return None
        if steps is None:
            calls = _MOST_PROBES
        elif self.by_epoch:
            calls = steps // (steps_per_epoch or 1)
        else:
            calls = steps
        stride = 1 + calls // _MOST_PROBES
        return _describe(self.scheduler, range(calls, -1, -stride))

    def state_dict(self) -> dict[str, Any]:
        if self.scheduler is None:
            return {}
        state = self.scheduler.state_dict()
        if isinstance(self._inner, ReduceLROnPlateau):  # timm's state leaves out the count of bad epochs
            state = state | {"$inner": self._inner.state_dict()}
        return codec.storable(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            inner = state.pop("$inner", None)
            self.scheduler.load_state_dict(codec.merged(self.scheduler.state_dict(), state))
            if inner is not None:
                self._inner.load_state_dict(inner)


def _build(factory: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
    """Call the user's scheduler function, and return its checked result. That may be None."""
    check_call(factory, "scheduler", ("optimizer",), "scheduler=lambda optimizer: StepLR(optimizer, 30)")
    scheduler = factory(optimizer)
    missing = [name for name in ("step", "state_dict", "load_state_dict") if not hasattr(scheduler, name)]
    if scheduler is not None and missing:
        raise InputError(
            f"The scheduler function returned a {type(scheduler).__name__}, not a scheduler: it has no "
            f"{missing[0]}(). Write the schedule as a LambdaLR, or chain several with SequentialLR."
        )
    return scheduler


def _required_arguments(scheduler: Any) -> list[str]:
    """Return the names of the arguments that the scheduler's `step` must be given."""
    if scheduler is None:
        return []
    return [
        name
        for name, parameter in inspect.signature(scheduler.step).parameters.items()
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]


def _describe(scheduler: Any, counts: range) -> dict[str, Any]:
    state = codec.storable(scheduler.state_dict())
    return {
        "class": type(scheduler).__name__,
        **{key: codec.plain(value) for key, value in state.items() if key not in _BOOKKEEPING},
        "factors": [_factors(rule, counts) for rule in getattr(scheduler, "lr_lambdas", ())],
        "parts": [_describe(child, counts) for child in compat.child_schedulers(scheduler)],
    }


def _factors(rule: Callable[[int], float], counts: range) -> list[str | None]:
    """Return a LambdaLR's function's values at a few counts, and last a hash of its values at all these counts.

    A lambda's state does not show the length that it closes over, but its values do.
    """
    values = [probe(rule, at) for at in counts]
    hash_of_all = None if None in values else hashlib.sha256(repr(values).encode()).hexdigest()
    return [*(probe(rule, at) for at in _PROBES), hash_of_all]


def allowing_repairs(before: Any, now: Any) -> Any:
    """Return the description `now`, but like `before` wherever a rule has raised an error, so that it can be mended."""
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return [allowing_repairs(*pair) for pair in zip(before, now, strict=True)]
    if not (isinstance(before, dict) and isinstance(now, dict)):
        return now
    result = {key: allowing_repairs(before.get(key), value) for key, value in now.items()}
    for old, new in zip(before.get("factors", ()), result.get("factors", ()), strict=False):
        if old[-1] is None or new[-1] is None:
            factors = [None if was is None else is_now for was, is_now in zip(old[:-1], new[:-1], strict=True)]
            new[:] = [*factors, old[-1]]
    return result


def probe(rule: Callable[[int], float], at: int) -> str | None:
    """Return a LambdaLR's function's value at this count as text, or None if it raises there."""
    try:
        return f"{float(rule(at)):.10g}"
    except Exception:  # it may be defined for the run's steps only
        return None
