"""`training_step` as a Lockstep step, and the way of its logged values and effects to every rank."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.adapters.lightning import effects, inspection, loaders, logs
from lockstep.adapters.lightning.driver import Driver
from lockstep.adapters.lightning.effects import Call, Effects
from lockstep.compute.denominators import count_of
from lockstep.compute.metrics import EFFECTS, Sums, Weighted
from lockstep.errors import InputError
from lockstep.job.adapter import FinishedStep, Wording
from lockstep.run import codec

# Logged means travel as the step's own values, which needs no wait for the device. These end the names of those that
# are meant for the epoch's mean, and of the batch_size that one is logged with.
_ON_EPOCH = " (on_epoch)"
_WITH_SIZE = " (on_epoch, by batch_size)"
_SIZE = " (its batch_size)"
_FOR_CHECKS = " (for the checks)"
_LOGGED_LOSS = "logged_loss"  # a value that is logged as "loss" need not be the loss that the step returns


class LightningWording(Wording):
    """Names values as the module has logged them, and gives only advice that a LightningModule can follow."""

    place_for_scores = "on_validation_epoch_end"
    place_for_batch_loss = "the batch_loss= of a plain lockstep.Trainer"
    way_to_validate = "Give the module a validation_step, and from_lightning val= or a val_dataloader."

    def name_of(self, value: str) -> str:
        name = value
        for suffix in (_ON_EPOCH, _WITH_SIZE, _SIZE, _FOR_CHECKS):
            name = name.removesuffix(suffix)
        return "loss" if name == _LOGGED_LOSS else logs.name_as_logged(name)

    def way_to_weight(self, value: str) -> str:
        if value == "loss":
            return super().way_to_weight(value)
        return (
            'For a sum over the epoch, log it with on_step=False, on_epoch=True and reduce_fx="sum". For a score of '
            "the whole batch, log a torchmetrics object."
        )


class TrainingStep:
    """The step function. It returns the loss, the logged means, and under EFFECTS all else that the module has done."""

    def __init__(self, driver: Driver) -> None:
        module = driver.module
        self._driver = driver
        self.batch_idx = 0
        self.reasons_against_graphs = [
            f"the module has {name}"
            for name in ("on_train_batch_start", "on_train_batch_end")
            if inspection.overrides(module, name)
        ]
        if inspection.reads_argument(module.training_step, 1):
            self.reasons_against_graphs.append("training_step reads batch_idx")

    @torch.compiler.disable  # the module's networks are compiled instead
    def __call__(self, module: Any, batch: Any) -> dict[str, Any]:
        driver = self._driver
        before = inspection.marks(vars(module), driver.read_by_hooks)
        with effects.recording("training_step", module, driver.metrics) as call:
            with driver.outside_autocast():
                batch = driver.transfer(batch, 0)
            output = inspection.call_with_as_many(module.training_step, batch, self.batch_idx)
        self._check(call, inspection.changed(before, inspection.marks(vars(module), driver.read_by_hooks)))

        values = {"loss": _loss(output)}
        rows = self._rows_in(batch)
        all_logged = call.effects.logs
        call.effects.logs = []
        for logged in all_logged:
            if logged.batch_size is None:
                logged = logged._replace(batch_size=rows)
            _add_logged(logged, values, call)
            if isinstance(values.get(logged.name + _WITH_SIZE), Weighted) and self._counts_examples(logged, batch):
                # The split check believes a Weighted. As a plain scalar too, a sum that is logged as a mean shows.
                values[logged.name + _FOR_CHECKS] = logged.value
        if module.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._refuse_a_graph(call)
        if call.effects:
            values[EFFECTS] = call.effects
        return values

    def _rows_in(self, batch: Any) -> int | None:
        """Return the weight of a batch's logged values, where that may not be the number of its samples."""
        driver = self._driver
        collate = driver.training_data.get("collate")
        is_the_loaders_batch = isinstance(collate, loaders.WholeBatch) or not driver.is_split
        is_needed = collate is not None and is_the_loaders_batch and driver.follows_lightning
        return loaders.rows_in(batch, collate) if is_needed else None

    def _counts_examples(self, logged: logs.Logged, batch: Any) -> bool:
        """Return whether a value is logged with the number of examples as its batch_size, and not, say, of tokens."""
        config = self._driver.config
        if not self._driver.is_split or logged.is_metric or not isinstance(logged.batch_size, int):
            return False
        return logged.batch_size in (config.batch_size, loaders.rows_in(batch, collate=None))

    def _check(self, call: Call, changed_names: list[str]) -> None:
        """Refuse what the step has done to the module, if micro-batches that run side by side cannot share it."""
        if call.lists_read:
            raise InputError(
                f"training_step both reads and changes the list self.{call.lists_read[0]}, but its micro-batches run "
                "side by side. Only append to it there, and do the rest in on_train_batch_end."
            )
        if changed_names:
            raise InputError(
                f"training_step changes self.{changed_names[0]} and a hook reads it, but each rank runs only some "
                "micro-batches. Append to a list that is an attribute of the module, update a torchmetrics object "
                "such as SumMetric, or use self.log with on_epoch=True. Lockstep gathers those."
            )
        for name, items in call.effects.appended.items():
            if name in self._driver.read_by_hooks and not codec.can_encode(items):
                self._driver.refuse(
                    f"training_step appends a {type(items[0]).__name__} to self.{name} that a checkpoint cannot hold, "
                    "so a resume would lose it. Append tensors, numbers, or lists and dicts of them."
                )
        if call.metrics_read:
            path = call.metrics_read[0]
            raise InputError(
                f"training_step computes or resets self.{path}, which would see only one micro-batch. Log the metric "
                f"itself, as in self.log(name, self.{path}), or compute it in on_train_epoch_end."
            )

    def _refuse_a_graph(self, call: Call) -> None:
        """Raise if a graph of this call would be wrong. The error's text becomes the reason why it runs eagerly."""
        reasons = self.reasons_against_graphs + [f"training_step reads {name}" for name in call.reads]
        if call.effects:
            reasons.append("training_step updates a metric, a list or a logger")
        if reasons:
            raise RuntimeError(reasons[0])


def _loss(output: Any) -> Any:
    loss = output.get("loss", output) if isinstance(output, Mapping) else output
    if loss is None:
        return Weighted(0, 0)
    if not isinstance(loss, torch.Tensor | Weighted):
        raise InputError(f'training_step returned a {type(loss).__name__}. Return the loss, or a dict with a "loss".')
    return loss


def _add_logged(logged: logs.Logged, values: dict[str, Any], call: Call) -> None:
    """Add a logged value to the step's `values` if it is a mean, and else to the call's effects."""
    if logged.is_metric:
        call.effects.logs.append(logged)
        return
    name = logged.name
    value = logged.value
    size = logged.batch_size
    if isinstance(value, float):
        call.reads.append(f"the number that it logs as {name}")
    if logged.on_step:
        values[_LOGGED_LOSS if name == "loss" else name] = value
    if not logged.on_epoch:
        return
    key = name + (_ON_EPOCH if size is None else _WITH_SIZE)
    if logged.reduction != "mean" or key in values:
        call.effects.logs.append(logged)
    elif size is None:
        values[key] = value
    elif count_of(value) is None:
        values[key] = Weighted(value * size, size)
    else:
        # Within a step its own count weights it, and between steps the batch_size does.
        values[key] = value
        values[name + _SIZE] = Weighted(size, size)


class TrainingLog:
    """Applies each finished step's effects to the module, and adds up what it has logged for the epoch."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.epoch = logs.Totals()
        self.loss = 0.0  # of the last step

    def take_step(self, step: FinishedStep) -> None:
        """Leave in `step.sums` only what is logged on_step, under the module's names."""
        sums = step.sums
        metrics_on_step = self._apply_effects(step.number, step.effects)
        for name, path in metrics_on_step.items():
            updates = [done.updates[path] for _, done in step.effects if path in done.updates]
            value = logs.scalar(name, self._driver.metrics.value(path, updates))
            sums[name] = (float(value), 1.0)
        self._move_to_epoch(sums, step.examples)
        if _LOGGED_LOSS in sums and sums[_LOGGED_LOSS] == sums["loss"]:
            del sums[_LOGGED_LOSS]
        means = {name: total / count for name, (total, count) in sums.items() if count}
        self.epoch.each_step |= dict.fromkeys(means, True)
        self.loss = means.get("loss", math.nan)
        self._driver.latest |= means | {f"{name}_step": means[name] for name in means if name in self.epoch}

    def _apply_effects(self, step: int, of_micro_batches: list[tuple[int, Effects]]) -> dict[str, str]:
        """Return the path of each metric object whose value on this step is to be logged, by its logged name."""
        metrics_on_step = {}
        for size, done in of_micro_batches:
            self._driver.apply(done, step)
            for logged in done.logs:
                if logged.on_epoch:
                    self.epoch.add(logged.name, logged, size)
                if logged.is_metric:
                    path = logged.value
                    self.epoch.to_reset[path] = True
                    if logged.on_step and path in done.updates and done.updates[path].forward:
                        metrics_on_step[logged.name] = path
        return metrics_on_step

    def _move_to_epoch(self, sums: Sums, examples: int) -> None:
        """Take the values for the epoch's means out of a step's sums, and weight them as Lightning does."""
        for key in [key for key in sums if key.endswith(_FOR_CHECKS)]:
            del sums[key]
        for key in [key for key in sums if key.endswith(_ON_EPOCH)]:
            total, count = sums.pop(key)
            # Lightning weights a step's value by its examples, whatever count that value is a mean over.
            weight = float(examples) if self._driver.follows_lightning else count
            self.epoch.add_sum(key.removesuffix(_ON_EPOCH), *_reweighted(total, count, weight))
        for key in [key for key in sums if key.endswith(_WITH_SIZE)]:
            name = key.removesuffix(_WITH_SIZE)
            total, count = sums.pop(key)
            _, logged_size = sums.pop(name + _SIZE, (0.0, count))
            self.epoch.add_sum(name, *_reweighted(total, count, logged_size))


def _reweighted(total: float, count: float, weight: float) -> tuple[float, float]:
    """Return the total and the count of the same mean, with `weight` as its count."""
    if count in (0, weight):
        return total, count
    return total / count * weight, weight
