"""The forms that `configure_optimizers` returns, and schedulers with an interval, a frequency and a monitor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep.errors import InputError, suggest
from lockstep.optim.best import Goal
from lockstep.optim.schedule import Schedule


@dataclass
class SchedulerConfig:
    scheduler: Any
    interval: str
    monitor: str | None
    reduce_on_plateau: bool
    frequency: int = 1
    strict: bool = True
    name: str | None = None


def parse(given: Any, interval: str) -> tuple[Optimizer, list[SchedulerConfig]]:
    """`interval` is for the schedulers that name none."""
    parts, monitor = _listed(given), None
    if len(parts) == 2 and isinstance(parts[0], list | tuple):
        optimizers, schedulers = list(parts[0]), _listed(parts[1])
    elif parts and all(isinstance(part, Mapping) for part in parts):
        for part in parts:
            _check_keys(part, ["optimizer", "lr_scheduler", "monitor"], "optimizer")
        optimizers, monitor = [part["optimizer"] for part in parts], parts[0].get("monitor")
        schedulers = [own for part in parts for own in _listed(part.get("lr_scheduler"))]
    else:
        optimizers, schedulers = parts, []
    if not optimizers or not all(isinstance(own, Optimizer) for own in optimizers):
        raise InputError(
            f"configure_optimizers returned {[type(own).__name__ for own in parts]}. Return an optimizer, "
            '([optimizer], [scheduler]), or {"optimizer": optimizer, "lr_scheduler": scheduler}.'
        )
    if len(optimizers) > 1:
        raise InputError(
            f"configure_optimizers returned {len(optimizers)} optimizers, which needs manual optimization. Give a "
            "lockstep.Trainer a list of optimizers for one loss, or phases= for a loss each."
        )
    return optimizers[0], [_config(own, interval, monitor) for own in schedulers]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _check_keys(given: Mapping[str, Any], known: list[str], needed: str) -> None:
    for key in given.keys() - known:
        raise InputError(f"configure_optimizers returned the key {key!r} beside {needed!r}. {suggest(key, known)}")
    if needed not in given:
        raise InputError(f"configure_optimizers returned a dict without {needed!r}. Add that key.")


def _config(given: Any, interval: str, monitor: str | None) -> SchedulerConfig:
    given = given if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(given, [field.name for field in fields(SchedulerConfig)], "scheduler")
    watches = isinstance(given["scheduler"], ReduceLROnPlateau)
    config = SchedulerConfig(**{"interval": interval, "monitor": monitor, "reduce_on_plateau": watches, **given})
    if config.interval not in ("step", "epoch"):
        raise InputError(f'A scheduler\'s interval is {config.interval!r}. Give "step" or "epoch".')
    if config.reduce_on_plateau and config.monitor is None:
        raise InputError('ReduceLROnPlateau has no monitor. Add one to its dict, as in "monitor": "val_loss".')
    return config


class ModuleSchedule(Schedule):
    """`step(config, steps, epochs, scores)` advances the scheduler through the module."""

    def __init__(self, config: SchedulerConfig, optimizer: Optimizer, is_validated: bool, step: Callable[..., None]):
        self._config, self._step = config, step
        super().__init__(lambda _: config.scheduler, optimizer, config.interval == "epoch", Goal("", None))
        self.watches = config.monitor if config.reduce_on_plateau and is_validated else None
        self.is_plateau = config.reduce_on_plateau
        self._advanced_early = 0  # the step for which `advance` has nothing left to do

    def _watched_metric(self, mode: str) -> str:
        return ""

    def advance(self, steps: int, epochs: int, ends_epoch: bool, scores: dict[str, float] | None) -> None:
        if steps != self._advanced_early and (ends_epoch or not self.by_epoch):
            self._step(self._config, steps, epochs, scores)

    def advance_early(self, steps: int, epochs: int, ends_epoch: bool) -> None:
        """Advance before a hook, as Lightning does. The loop itself would do so only after all of the step's hooks."""
        self.advance(steps, epochs, ends_epoch, None)
        self._advanced_early = steps

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"$advanced_early": self._advanced_early}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._advanced_early = state.pop("$advanced_early", 0)
        super().load_state_dict(state)

    def describe(self, steps: int | None, steps_per_epoch: Any) -> Any:
        settings = {name: getattr(self._config, name) for name in ("interval", "frequency", "monitor")}
        return super().describe(steps, steps_per_epoch) | settings
