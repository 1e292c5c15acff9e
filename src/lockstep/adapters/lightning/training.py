"""`training_step` as a Lockstep step, and the way of its logged values and effects to every rank."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.adapters.lightning import effects, inspection, loaders, logs
from lockstep.adapters.lightning.driver import Driver
from lockstep.adapters.lightning.effects import Call, Effects
from lockstep.compute.denominators import count_of
from lockstep.compute.metrics import EFFECTS, Metrics, Sums, Weighted
from lockstep.data.order import MicroBatch
from lockstep.errors import InputError
from lockstep.reporting.metric_buffer import MetricBuffer, StepValues
from lockstep.run import codec

# Means travel as the step's own values, which needs no wait for the device. This ends the name of an epoch's.
_ON_EPOCH = " (on_epoch)"
_WITH_SIZE = " (on_epoch, by batch_size)"
_SIZE = " (its batch_size)"


class TrainingStep:
    def __init__(self, driver: Driver) -> None:
        self._driver, module = driver, driver.module
        self.batch_idx = 0
        self.never_a_graph = [
            f"the module has {name}"
            for name in ("on_train_batch_start", "on_train_batch_end")
            if inspection.overrides(module, name)
        ]
        if inspection.reads_argument(module.training_step, 1):
            self.never_a_graph.append("training_step reads batch_idx")

    @torch.compiler.disable  # the module's networks are compiled instead
    def __call__(self, module: Any, batch: Any) -> dict[str, Any]:
        driver = self._driver
        before = inspection.marks(vars(module), driver.read_by_hooks)
        with effects.recording("training_step", module, driver.metrics) as call:
            batch = driver.transfer(batch, 0)
            output = inspection.with_its_arguments(module.training_step, batch, self.batch_idx)
        self._check(call, inspection.changed(before, inspection.marks(vars(module), driver.read_by_hooks)))
        values = {"loss": _loss(output)}
        logged, call.effects.logs = call.effects.logs, []
        rows = self._rows_in(batch)
        for entry in logged:
            self._place(entry._replace(batch_size=rows) if entry.batch_size is None else entry, values, call)
        if module.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._refuse_a_graph(call)
        return values | {EFFECTS: call.effects} if call.effects else values

    def _rows_in(self, batch: Any) -> int | None:
        """Return the weight of a batch's logged values, where that may not be the number of its samples."""
        driver = self._driver
        collate = driver.training_data.get("collate")
        is_the_loaders_batch = isinstance(collate, loaders.WholeBatch) or not driver.is_split
        is_needed = collate is not None and is_the_loaders_batch and driver.follows_lightning
        return loaders.rows_in(batch, collate) if is_needed else None

    def _place(self, logged: logs.Logged, values: dict[str, Any], call: Call) -> None:
        name, value = logged.name, logged.value
        if isinstance(value, str):
            call.effects.logs.append(logged)
            return
        if isinstance(value, float):
            call.reads.append(f"the number that it logs as {name}")
        if logged.on_step:
            values["logged_loss" if name == "loss" else name] = value
        size = logged.batch_size
        key = name + (_ON_EPOCH if size is None else _WITH_SIZE)
        if logged.on_epoch and (logged.reduction != "mean" or key in values):
            call.effects.logs.append(logged)
        elif logged.on_epoch and size is not None and count_of(value) is not None:
            # Within a step its own count weights it, and between steps the batch_size does.
            values[key] = value
            values[name + _SIZE] = Weighted(size, size)
        elif logged.on_epoch:
            values[key] = value if size is None else Weighted(value * size, size)

    def _check(self, call: Call, changed: list[str]) -> None:
        for name in call.lists_read:
            raise InputError(
                f"training_step both reads and changes the list self.{name}, but its micro-batches run side by side. "
                "Only append to it there, and do the rest in on_train_batch_end."
            )
        for name in changed:
            raise InputError(
                f"training_step changes self.{name} and a hook reads it, but each rank runs only some micro-batches. "
                "Append to a list that is an attribute of the module, update a torchmetrics object such as SumMetric, "
                "or use self.log with on_epoch=True. Lockstep gathers those."
            )
        for name, items in call.effects.appended.items():
            if name in self._driver.read_by_hooks and not codec.can_encode(items):
                self._driver.refuse(
                    f"training_step appends a {type(items[0]).__name__} to self.{name} that a checkpoint cannot hold, "
                    "so a resume would lose it. Append tensors, numbers, or lists and dicts of them."
                )
        for path in call.metrics_read:
            raise InputError(
                f"training_step computes or resets self.{path}, which would see only one micro-batch. Log the metric "
                f"itself, as in self.log(name, self.{path}), or compute it in on_train_epoch_end."
            )

    def _refuse_a_graph(self, call: Call) -> None:
        """An error while a graph is recorded becomes the reason why the step runs eagerly."""
        reasons = self.never_a_graph + [f"training_step reads {name}" for name in call.reads]
        if reasons or call.effects:
            raise RuntimeError(reasons[0] if reasons else "training_step updates a metric, a list or a logger")


def _loss(output: Any) -> Any:
    loss = output.get("loss", output) if isinstance(output, Mapping) else output
    if loss is None:
        return Weighted(0, 0)
    if not isinstance(loss, torch.Tensor | Weighted):
        raise InputError(f'training_step returned a {type(loss).__name__}. Return the loss, or a dict with a "loss".')
    return loss


class TrainingLog(MetricBuffer):
    """Applies each step's effects when its values are collected."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.world)
        self._driver = driver
        self._effects: list[tuple[Any, ...]] = []
        self.epoch = logs.Totals()
        self.loss = 0.0  # of the last step

    @property
    def is_waiting(self) -> bool:
        return bool(self._reports)

    def add(self, step: int, prefix: str, micro: MicroBatch, values: Metrics) -> None:
        super().add(step, prefix, micro, values._replace(effects=None))
        if values.effects:
            self._effects.append(((step, micro.number), micro.size, values.effects))

    def collect(self) -> dict[int, StepValues]:
        examples = {batch.step + 1: batch.examples for batch, _ in self._reports}
        collected, driver, by_step = super().collect(), self._driver, defaultdict(list)
        own, self._effects = self._effects, []
        for (step, _), size, done in effects.gather(own, driver.world, driver.module.device):
            by_step[step].append((size, done))
        for step, (sums, fault) in collected.items():
            if fault is None:  # else the step is skipped, or ends the run
                self._take(step, examples[step], sums, by_step[step])
        return collected

    def _take(self, step: int, examples: int, sums: Sums, parts: list[tuple[int, Effects]]) -> None:
        driver, asked = self._driver, {}
        for size, done in parts:
            driver.apply(done, step)
            for logged in done.logs:
                if logged.on_epoch:
                    self.epoch.add(logged.name, logged, size)
                if isinstance(path := logged.value, str):
                    self.epoch.to_reset[path] = True
                    if logged.on_step and path in done.updates and done.updates[path].forward:
                        asked[logged.name] = path
        for name, path in asked.items():
            updates = [done.updates[path] for _, done in parts if path in done.updates]
            sums[name] = float(logs.scalar(name, driver.metrics.value(path, updates))), 1.0
        for name in [name for name in sums if name.endswith(_ON_EPOCH)]:
            total, count = sums.pop(name)
            if driver.follows_lightning and count not in (0, examples):
                # Lightning weights a step's value by its examples, whatever count that value is a mean over.
                total = total / count * examples
                count = float(examples)
            self.epoch.add_sum(name.removesuffix(_ON_EPOCH), total, count)
        for name in [name for name in sums if name.endswith(_WITH_SIZE)]:
            total, count = sums.pop(name)
            _, logged_size = sums.pop(name.removesuffix(_WITH_SIZE) + _SIZE, (0.0, count))
            if count not in (0, logged_size):
                total = total / count * logged_size
                count = logged_size
            self.epoch.add_sum(name.removesuffix(_WITH_SIZE), total, count)
        if "logged_loss" in sums and sums["logged_loss"] == sums["loss"]:
            del sums["logged_loss"]
        means = {name: total / count for name, (total, count) in sums.items() if count}
        self.epoch.each_step |= dict.fromkeys(means, True)
        self.loss = means.get("loss", float("nan"))
        driver.latest |= means | {f"{name}_step": means[name] for name in means if name in self.epoch}
