"""A validation as Lightning runs it on one device, with the batches shared out where that changes nothing."""

import re
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import torch

from lockstep.adapters.lightning import effects, inspection, loaders, logs
from lockstep.adapters.lightning.driver import Driver
from lockstep.adapters.lightning.effects import Call, Effects
from lockstep.adapters.lightning.inspection import overrides, with_its_arguments
from lockstep.adapters.lightning.loaders import ValidationSet
from lockstep.compute import determinism, models
from lockstep.compute.micro_batch import forward
from lockstep.compute.step_function import autocast
from lockstep.data import seeds
from lockstep.data.feeds import Feeds
from lockstep.data.inputs import Input
from lockstep.data.order import Pass
from lockstep.errors import InputError
from lockstep.job.stopping import ReadError
from lockstep.training.build import Training

_LOSS = re.compile(r"(val|valid|validation|eval)?[_/ .-]?loss|loss[_/](val|valid|validation)", re.IGNORECASE)
_RETURNED = "$returned"


class Validation:
    """One pass over the sets. Every rank must run it."""

    def __init__(self, driver: Driver, training: Training, sets: list[ValidationSet]) -> None:
        self._driver, self._module, self._sets = driver, driver.module, sets
        self._runtime, self._replica = training.runtime, training.replica
        self._totals = logs.Totals()
        self._counts = {f"{own.prefix}count{own.suffix}": 0 for own in sets}
        self._aliases: dict[str, str] = {}  # Lightning's name for a value, and the row's

    def run(self) -> dict[str, float]:
        driver, device = self._driver, self._runtime.device
        driver.set_validating(True)
        try:
            with (
                determinism.kept(),
                seeds.preserved(device),
                models.evaluating(self._module),
                self._replica.engine.inference() as self._wrapper,
            ):
                for name in ("on_validation_start", "on_validation_epoch_start"):
                    for logged in driver.hook(name).logs:
                        self._totals.add(logged.name, logged)
                with driver.keeping_changes("validation_step"):
                    for number in range(len(self._sets)):
                        self._run_set(number)
                scores = self._totals.close(self._end_epoch, driver.metrics)
                driver.latest |= self._as_lightning_names(scores)
                if driver.hook("on_validation_end").logs:
                    raise InputError("on_validation_end calls self.log. Move that to on_validation_epoch_end.")
        finally:
            driver.set_validating(False)
        return self._row(scores)

    def _end_epoch(self, scores: dict[str, float]) -> list[logs.Logged]:
        self._driver.latest |= self._as_lightning_names(scores)
        return self._driver.hook("on_validation_epoch_end").logs

    def _run_set(self, number: int) -> None:
        """Every rank runs the first batch, and goes on alone if the step keeps state that cannot be gathered."""
        world, own = self._runtime.world, list[tuple[Any, ...]]()
        before, shared, error = self._marks(), False, None
        with closing(self._batches(number, 1, 0)) as batches:
            for item in batches:
                if error := item.error:
                    break
                call = self._run(item, number, in_order=True)
                if item.micro.number == 0 and world.size > 1:
                    shared = not (state := self._state_kept(before, call))
                    shared = not any(world.all_gather(not shared))
                    if state:
                        self._runtime.notices.say(f"Every rank runs all of validation, as it keeps self.{state[0]}.")
                self._take(number, item.size, call.effects)
                if shared:
                    break
        if shared:
            before = self._marks()
            with closing(self._batches(number, world.size, world.rank)) as batches:
                for item in batches:
                    if error := item.error:
                        break
                    if item.micro.number:
                        call = self._run(item, number, in_order=False)
                        own.append((item.micro.number, item.size, call.effects))
                        for name in call.lists_read:
                            _refuse_late_state(name)
            for name in inspection.changed(before, self._marks()):
                _refuse_late_state(name)
        if any(world.all_gather(error is not None)):
            raise ReadError(error, "validation")
        for _, size, done in effects.gather(own, world, self._runtime.device):
            self._take(number, size, done)

    def _batches(self, number: int, ranks: int, rank: int) -> Generator[Input, None, None]:
        own, runtime = self._sets[number], self._runtime
        feeds = Feeds([], runtime.device, own.workers, own.collate, self._replica.feeds.conventions, runtime.watchdog)
        return feeds[own.dataset].one_pass(own.dataset, Pass(own.batch_size, runtime.config.seed, ranks, rank))

    def _run(self, item: Input, number: int, in_order: bool) -> Call:
        driver, runtime = self._driver, self._runtime
        place = (item.micro.number, number) if len(self._sets) > 1 else (item.micro.number,)

        rows = None

        def step(module: Any, batch: Any) -> Any:
            nonlocal rows
            batch = driver.transfer(batch, number)
            if driver.follows_lightning:
                rows = loaders.rows_in(batch, self._sets[number].collate)
            if overrides(module, "on_validation_batch_start"):
                with_its_arguments(module.on_validation_batch_start, batch, item.micro.number, number)
            with autocast(runtime.config.precision, runtime.device):
                output = with_its_arguments(module.validation_step, batch, *place)
            if overrides(module, "on_validation_batch_end"):
                with_its_arguments(module.on_validation_batch_end, output, batch, item.micro.number, number)
            loss = output.get("loss", output.get("val_loss")) if isinstance(output, Mapping) else output
            if isinstance(loss, torch.Tensor) and loss.dim() == 0:
                module.log(_RETURNED, loss)

        with effects.recording("validation_step", self._module, driver.metrics, in_order) as call:
            if item.size:
                forward(item, step, self._module, runtime.device, wrapper=self._wrapper)
        call.effects.logs = [logged._replace(batch_size=logged.batch_size or rows) for logged in call.effects.logs]
        for path in call.metrics_read:
            raise InputError(
                f"validation_step computes or resets self.{path}, which would see only one batch. Log the metric "
                f"itself, as in self.log(name, self.{path}), or compute it in on_validation_epoch_end."
            )
        runtime.watchdog.move()
        return call

    def _take(self, number: int, size: int, done: Effects) -> None:
        own = self._sets[number]
        self._driver.apply(done, self._driver.step)
        self._counts[f"{own.prefix}count{own.suffix}"] += size
        for logged in done.logs:
            for name in [logged.name, f"{logged.name}_epoch"] if logged.on_step and logged.on_epoch else [logged.name]:
                in_row = f"{own.prefix}{name}{own.suffix}" if logged.by_loader else name
                self._totals.add(in_row, logged, size)
                if own.prefix and logged.by_loader:
                    self._aliases[f"{name}/dataloader_idx_{number}" if len(self._sets) > 1 else name] = in_row

    def _marks(self) -> dict[str, Any]:
        table = vars(self._module)
        own = [name for name in table if name not in ("_parameters", "_buffers", "_modules", "_trainer")]
        return inspection.marks(table, own) | inspection.marks(table["_buffers"], table["_buffers"])

    def _state_kept(self, before: dict[str, Any], call: Call) -> list[str]:
        return call.lists_read or inspection.changed(before, self._marks())

    def _as_lightning_names(self, scores: dict[str, float]) -> dict[str, float]:
        scores = scores | {name: scores[in_row] for name, in_row in self._aliases.items()}
        return {name: value for name, value in scores.items() if _RETURNED not in name}

    def _row(self, scores: dict[str, float]) -> dict[str, float]:
        """Config's best_metric may name a value of the first set. Its default, `loss`, is the module's val_loss."""
        prefix, suffix = (self._sets[0].prefix, self._sets[0].suffix) if self._sets else ("", "")
        first = {
            name.removeprefix(prefix).removesuffix(suffix): value
            for name, value in scores.items()
            if name.startswith(prefix) and name.endswith(suffix)
        }
        row = {name: value for name, value in scores.items() if _RETURNED not in name}
        known, metric = first | row, self._runtime.config.best_metric
        if losses := [name for name in known if _LOSS.fullmatch(name)] or known.keys() & {_RETURNED}:
            known.setdefault("loss", known[next(iter(losses))])
        return row | ({metric: known[metric]} if metric in known else {}) | self._counts


def _refuse_late_state(name: str) -> None:
    raise InputError(
        f"validation_step changes self.{name}, but not in the first batch, so the ranks have shared the batches out. "
        "Append to a list or update a torchmetrics object, which Lockstep gathers, or change it in every batch."
    )
