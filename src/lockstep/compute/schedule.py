"""The user's learning-rate scheduler: when it advances, what it is fed, and how it is saved."""

import hashlib
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep import compat
from lockstep.compute.best import higher_is_better
from lockstep.config import Config
from lockstep.errors import InputError, check_call
from lockstep.run import codec

_PROBES = (0, 1, 2, 3, 5, 10, 20, 50, 100, 300, 1000, 3000, 10_000, 100_000)
_MOST_PROBES = 20_000
# torch's own bookkeeping. A subclass may keep its length under a private name too.
_BOOKKEEPING = ("_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial", "_schedulers")


class Schedule:
    def __init__(self, factory: Callable[[Optimizer], Any] | None, optimizer: Optimizer, config: Config) -> None:
        self._config = config
        if factory is not None:
            check_call(factory, "scheduler", ("optimizer",), "scheduler=lambda optimizer: StepLR(optimizer, 30)")
        self.scheduler: Any = factory(optimizer) if factory else None
        needed = ("step", "state_dict", "load_state_dict")
        if self.scheduler is not None and not all(hasattr(self.scheduler, name) for name in needed):
            raise InputError(f"The scheduler function returned a {type(self.scheduler).__name__}, not a scheduler.")
        self.watches = self._watched_metric() if isinstance(self.scheduler, ReduceLROnPlateau) else None
        if self.scheduler is not None and self.watches is None:
            example = "torch.optim.lr_scheduler, whose schedulers count for themselves"
            check_call(self.scheduler.step, f"{type(self.scheduler).__name__}.step", (), example)
        self.by_epoch = config.scheduler_interval == "epoch"

    def _watched_metric(self) -> str:
        if (self.scheduler.mode == "max") == higher_is_better(self._config):
            return self._config.best_metric
        if self.scheduler.mode == "min":
            return "loss"
        raise InputError(
            f"ReduceLROnPlateau has mode='max', but it watches best_metric, which is {self._config.best_metric!r}. "
            "Set best_metric to the value that should rise."
        )

    def advance(self, epoch_end: bool, validation: dict[str, float] | None) -> None:
        if self.scheduler is None or (self.by_epoch and not epoch_end):
            return
        if self.watches is None:
            self.scheduler.step()
        elif validation is not None:
            self.scheduler.step(validation[self.watches])

    def check_length(self, steps: int | None, steps_per_epoch: int) -> str | None:
        """Refuse a run that outlasts OneCycleLR. Returns a warning if the interval looks like a slip."""
        total = getattr(self.scheduler, "total_steps", None)
        if not isinstance(total, int) or steps is None:
            return None
        calls, kind = steps // steps_per_epoch if self.by_epoch else steps, type(self.scheduler).__name__
        if calls > total:
            raise InputError(
                f"{kind} ends after {total} {self._config.scheduler_interval}s, but the run has {calls}. Make them "
                "equal. To train a finished run further, start a new one from its weights with --init-from."
            )
        if calls < total == steps:
            return f"{kind} is as long as the run's steps, but advances once an epoch. Set scheduler_interval to step."
        return None

    def describe(self, steps: int | None, steps_per_epoch: int) -> Any:
        """The schedule before any step, to be compared on a resume. It includes whatever length it was built for."""
        calls = _MOST_PROBES if steps is None else steps // steps_per_epoch if self.by_epoch else steps
        return (
            None if self.scheduler is None else _describe(self.scheduler, range(calls, -1, -1 - calls // _MOST_PROBES))
        )

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scheduler is None else codec.storable(self.scheduler.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            self.scheduler.load_state_dict(codec.merged(self.scheduler.state_dict(), state))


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
    whole = hashlib.sha256(repr([_probe(rule, at) for at in run]).encode()).hexdigest()
    return [*(_probe(rule, at) for at in _PROBES), whole]


def _probe(rule: Callable[[int], float], at: int) -> str | None:
    try:
        return f"{float(rule(at)):.10g}"
    except Exception:  # it may be defined for the run's own steps only
        return None
