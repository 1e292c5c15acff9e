"""A validation as Lightning runs it on one device, with the batches shared out where that changes nothing."""

import re
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import torch

from lockstep.adapters.lightning import effects, inspection, loaders, logs
from lockstep.adapters.lightning.driver import Driver
from lockstep.adapters.lightning.effects import Call, Effects
from lockstep.adapters.lightning.inspection import call_with_as_many, overrides
from lockstep.adapters.lightning.loaders import ValidationSet
from lockstep.compute.step_function import autocast
from lockstep.data.inputs import Input
from lockstep.errors import InputError
from lockstep.job.adapter import Handle, gather_in_order

_LOSS = re.compile(r"(val|valid|validation|eval)?[_/ .-]?loss|loss[_/](val|valid|validation)", re.IGNORECASE)
_RETURNED = "$returned"  # the name under which the loss that validation_step returns is added up


class Validation:
    """One pass over the sets. Every rank must run it."""

    def __init__(self, driver: Driver, handle: Handle, val_sets: list[ValidationSet]) -> None:
        self._driver = driver
        self._module = driver.module
        self._world = driver.world
        self._handle = handle
        self._sets = val_sets
        self._totals = logs.Totals()
        self._counts = {val_set.name_in_row("count"): 0 for val_set in val_sets}
        self._names_in_row: dict[str, str] = {}  # by Lightning's name for a value, where that is another

    def run(self) -> dict[str, float]:
        """Run the hooks and the steps, and return the validation's row."""
        driver = self._driver
        driver.set_validating(True)
        try:
            with self._handle.evaluating():
                for name in ("on_validation_start", "on_validation_epoch_start"):
                    for logged in driver.hook(name).logs:
                        self._totals.add(logged.name, logged)
                with driver.keeping_changes("validation_step"):
                    for set_number in range(len(self._sets)):
                        self._run_set(set_number)
                scores = self._totals.close(self._end_epoch, driver.metrics)
                driver.latest |= self._with_lightnings_names(scores)
                if driver.hook("on_validation_end").logs:
                    raise InputError("on_validation_end calls self.log. Move that to on_validation_epoch_end.")
        finally:
            driver.set_validating(False)
        return self._row(scores)

    def _end_epoch(self, scores: dict[str, float]) -> list[logs.Logged]:
        self._driver.latest |= self._with_lightnings_names(scores)
        return self._driver.hook("on_validation_epoch_end").logs

    def _run_set(self, set_number: int) -> None:
        """Run the first batch on every rank. Share the others out, unless the step keeps state that would be lost."""
        is_shared_out = False
        before = self._marks()
        with closing(self._read(set_number, shared_out=False)) as items:
            for item in items:
                call = self._run_batch(item, set_number, in_order=True)
                if item.micro.number == 0 and self._world.size > 1:
                    is_shared_out = self._can_share_out(before, call)
                self._take(set_number, item.size, call.effects)
                if is_shared_out:
                    break
        entries = self._run_share(set_number) if is_shared_out else []
        self._handle.raise_read_error()
        for _, size, done in gather_in_order(entries, self._world, self._handle.device):
            self._take(set_number, size, done)

    def _can_share_out(self, marks_before: dict[str, Any], first_call: Call) -> bool:
        """Return whether the first batch has, on all ranks, left only effects that can be gathered."""
        kept = first_call.lists_read or inspection.changed(marks_before, self._marks())
        if kept:
            self._handle.say(f"Every rank runs all of validation, as it keeps self.{kept[0]}.")
        return not any(self._world.all_gather(bool(kept)))

    def _run_share(self, set_number: int) -> list[tuple[Any, ...]]:
        """Run this rank's batches, apart from the set's first. Return the number, the size and the effects of each."""
        entries = []
        before = self._marks()
        with closing(self._read(set_number, shared_out=True)) as items:
            for item in items:
                if item.micro.number > 0:
                    call = self._run_batch(item, set_number, in_order=False)
                    _refuse_late_state(call.lists_read)
                    entries.append((item.micro.number, item.size, call.effects))
        _refuse_late_state(inspection.changed(before, self._marks()))
        return entries

    def _read(self, set_number: int, shared_out: bool) -> Generator[Input, None, None]:
        val_set = self._sets[set_number]
        return self._handle.read(val_set.dataset, val_set.collate, val_set.batch_size, val_set.workers, shared_out)

    def _run_batch(self, item: Input, set_number: int, in_order: bool) -> Call:
        """Call `validation_step` and its two hooks, and return what they have done. The module is left as it was."""
        driver = self._driver
        handle = self._handle
        batch_idx = item.micro.number
        position = (batch_idx, set_number) if len(self._sets) > 1 else (batch_idx,)

        def step(module: Any, batch: Any) -> int | None:
            """Return the size that Lightning would weight the batch's values by."""
            batch = driver.transfer(batch, set_number)
            rows = loaders.rows_in(batch, self._sets[set_number].collate) if driver.follows_lightning else None
            if overrides(module, "on_validation_batch_start"):
                call_with_as_many(module.on_validation_batch_start, batch, batch_idx, set_number)
            with autocast(handle.config.precision, handle.device):
                output = call_with_as_many(module.validation_step, batch, *position)
            if overrides(module, "on_validation_batch_end"):
                call_with_as_many(module.on_validation_batch_end, output, batch, batch_idx, set_number)
            loss = output.get("loss", output.get("val_loss")) if isinstance(output, Mapping) else output
            if isinstance(loss, torch.Tensor) and loss.dim() == 0:
                module.log(_RETURNED, loss)
            return rows

        with effects.recording("validation_step", self._module, driver.metrics, in_order) as call:
            rows = handle.forward(step, item) if item.size else None
        call.effects.logs = [logged._replace(batch_size=logged.batch_size or rows) for logged in call.effects.logs]
        if call.metrics_read:
            path = call.metrics_read[0]
            raise InputError(
                f"validation_step computes or resets self.{path}, which would see only one batch. Log the metric "
                f"itself, as in self.log(name, self.{path}), or compute it in on_validation_epoch_end."
            )
        return call

    def _take(self, set_number: int, size: int, done: Effects) -> None:
        """Apply one batch's effects to the module, and add its logged values to the totals."""
        val_set = self._sets[set_number]
        self._driver.apply(done, self._driver.step)
        self._counts[val_set.name_in_row("count")] += size
        for logged in done.logs:
            names = [logged.name, f"{logged.name}_epoch"] if logged.on_step and logged.on_epoch else [logged.name]
            for name in names:
                name_in_row = val_set.name_in_row(name) if logged.by_loader else name
                self._totals.add(name_in_row, logged, size)
                if val_set.prefix and logged.by_loader:
                    lightnings_name = f"{name}/dataloader_idx_{set_number}" if len(self._sets) > 1 else name
                    self._names_in_row[lightnings_name] = name_in_row

    def _marks(self) -> dict[str, Any]:
        """Return a mark for each of the module's own attributes and buffers."""
        attributes = vars(self._module)
        buffers = attributes["_buffers"]
        names = [name for name in attributes if name not in ("_parameters", "_buffers", "_modules", "_trainer")]
        return inspection.marks(attributes, names) | inspection.marks(buffers, buffers)

    def _with_lightnings_names(self, scores: dict[str, float]) -> dict[str, float]:
        """Return the scores as the module expects them in `callback_metrics`."""
        return _only_logged(scores | {name: scores[in_row] for name, in_row in self._names_in_row.items()})

    def _row(self, scores: dict[str, float]) -> dict[str, float]:
        """Return the logged scores, the counts, and the value that Config's best_metric names.

        That may be one of the first set. Its default, `loss`, is the module's val_loss, or else what the step returns.
        """
        prefix = self._sets[0].prefix
        suffix = self._sets[0].suffix
        of_first_set = {
            name.removeprefix(prefix).removesuffix(suffix): value
            for name, value in scores.items()
            if name.startswith(prefix) and name.endswith(suffix)
        }
        row = _only_logged(scores)
        known = of_first_set | row
        loss_name = next((name for name in known if _LOSS.fullmatch(name)), _RETURNED)
        if loss_name in known:
            known.setdefault("loss", known[loss_name])
        best_metric = self._handle.config.best_metric
        if best_metric in known:
            row[best_metric] = known[best_metric]
        return row | self._counts


def _only_logged(scores: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if _RETURNED not in name}


def _refuse_late_state(changed_names: list[str]) -> None:
    if changed_names:
        raise InputError(
            f"validation_step changes self.{changed_names[0]}, but not in the first batch, so the ranks have shared "
            "the batches out. Append to a list or update a torchmetrics object, which Lockstep gathers, or change it "
            "in every batch."
        )
