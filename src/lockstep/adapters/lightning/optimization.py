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
    """A scheduler and its settings, under the names that Lightning gives them."""

    scheduler: Any
    interval: str
    monitor: str | None
    reduce_on_plateau: bool
    frequency: int = 1
    strict: bool = True
    name: str | None = None


def parse(returned: Any, interval: str) -> tuple[Optimizer, list[SchedulerConfig]]:
    """Return the optimizer and the schedulers in what `configure_optimizers` has returned.

    `interval` is for the schedulers that name none.
    """
    parts = _as_list(returned)
    monitor = None
    if len(parts) == 2 and isinstance(parts[0], list | tuple):
        optimizers = list(parts[0])
        schedulers = _as_list(parts[1])
    elif parts and all(isinstance(part, Mapping) for part in parts):
        for part in parts:
            _check_keys(part, ["optimizer", "lr_scheduler", "monitor"], "optimizer")
        optimizers = [part["optimizer"] for part in parts]
        schedulers = [scheduler for part in parts for scheduler in _as_list(part.get("lr_scheduler"))]
        monitor = parts[0].get("monitor")
    else:
        optimizers = parts
        schedulers = []
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise InputError(
            f"configure_optimizers returned {[type(part).__name__ for part in parts]}. Return an optimizer, "
            '([optimizer], [scheduler]), or {"optimizer": optimizer, "lr_scheduler": scheduler}.'
        )
    if len(optimizers) > 1:
        raise InputError(
            f"configure_optimizers returned {len(optimizers)} optimizers, which needs manual optimization. Give a "
            "lockstep.Trainer a list of optimizers for one loss, or phases= for a loss each."
        )
    return optimizers[0], [_config(scheduler, interval, monitor) for scheduler in schedulers]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_keys(entries: Mapping[str, Any], known: list[str], needed: str) -> None:
    for key in entries:
        if key not in known:
            raise InputError(f"configure_optimizers returned the key {key!r} beside {needed!r}. {suggest(key, known)}")
    if needed not in entries:
        raise InputError(f"configure_optimizers returned a dict without {needed!r}. Add that key.")


def _config(scheduler: Any, interval: str, monitor: str | None) -> SchedulerConfig:
    """Return the settings of a scheduler, or of a dict that holds one."""
    entries = scheduler if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
    _check_keys(entries, [field.name for field in fields(SchedulerConfig)], "scheduler")
    is_plateau = isinstance(entries["scheduler"], ReduceLROnPlateau)
    config = SchedulerConfig(**{"interval": interval, "monitor": monitor, "reduce_on_plateau": is_plateau, **entries})
    if config.interval not in ("step", "epoch"):
        raise InputError(f'A scheduler\'s interval is {config.interval!r}. Give "step" or "epoch".')
    if config.reduce_on_plateau and config.monitor is None:
        raise InputError('ReduceLROnPlateau has no monitor. Add one to its dict, as in "monitor": "val_loss".')
    return config


class ModuleSchedule(Schedule):
    """A schedule whose scheduler the module advances, when this calls `step(config, steps, epochs, scores)`."""

    def __init__(self, config: SchedulerConfig, optimizer: Optimizer, is_validated: bool, step: Callable[..., None]):
        self._config = config
        self._step = step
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
