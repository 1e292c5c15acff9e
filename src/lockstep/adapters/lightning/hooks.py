"""A LightningModule's hooks and schedulers, at their places in the loop."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection

from lockstep.adapters.lightning import effects, inspection, loaders, logs, optimization
from lockstep.adapters.lightning.driver import HOOKS, Driver
from lockstep.adapters.lightning.inspection import overrides
from lockstep.adapters.lightning.loaders import ValidationSet
from lockstep.adapters.lightning.stand_in import Missing
from lockstep.adapters.lightning.training import TrainingLog, TrainingStep
from lockstep.adapters.lightning.validation import Validation
from lockstep.data.conventions import Conventions
from lockstep.data.order import Order
from lockstep.data.sampling.samplers import SamplerOrder
from lockstep.errors import InputError, suggest
from lockstep.job.adapter import Adapter
from lockstep.job.differences import differences, show
from lockstep.optim.schedule import Schedule
from lockstep.run import codec, secrets
from lockstep.training.build import Training

_IN_THE_STEP = "No rank has the whole batch. Do that in training_step, or append what the hook needs to a list there."
_LAYERS = (
    "A hook adds, removes or replaces a layer of the module, which a resume would not repeat. Build all the layers in "
    "__init__, and have the hook set a flag that chooses between them."
)
_LOADER = (
    "A hook changes the training loader's collate_fn, its batch size or its sampler, but those are fixed for a run. "
    "Change only the values that the collate_fn or the sampler holds, or go on in a new run with branch_from."
)
_OPTIMIZER = "A hook replaces the optimizer, but a run has only one. Go on in a new run, with init_from."
_SCHEDULERS = "A hook replaces a scheduler, which a resume would not repeat. Return one SequentialLR for the whole run."
_SETTING_UP = ("setup", "configure_optimizers", "on_fit_start", "on_train_start")


class ModuleHooks(Adapter):
    _training: Training
    _order: Order

    def __init__(self, driver: Driver, sets: list[ValidationSet]) -> None:
        self._driver, self._module, self.sets = driver, driver.module, sets
        self.step, self._log = TrainingStep(driver), TrainingLog(driver)
        self.may_stop = "should_stop" in inspection.attributes_used(self._module, (*HOOKS, "training_step"))
        self._configs: list[optimization.SchedulerConfig] = []
        self._schedules: list[optimization.ModuleSchedule] = []
        self._first_writes: list[tuple[str, Any]] = []
        self._begun = self._ended = 0  # the last steps whose hooks have run: a step may be tried again after them
        self._epoch_began = 0  # after so many steps
        self._changed_buffers: dict[str, torch.Tensor] = {}
        self._hparams = secrets.leave_out(codec.plain(dict(self._module.hparams)))
        self._modes = {part: part.training for part in self._module.modules()}
        self._most_samples = loaders.most_samples(driver.trainer.train_dataloader)
        self._as_built: dict[str, list[Any]] = {}
        self._data_mark: Any = None  # of the training data when the epoch began
        self._sampler_mark: Any = None  # when its first epoch was read
        self._stopped_at: int | None = None  # the step at which the module set should_stop
        self._has_ended = False  # on_train_end has run
        self._end_may_have_changed_weights = False
        driver.write = lambda step, values: self._first_writes.extend(values)

    # Building

    def use_conventions(self, conventions: Conventions) -> None:
        self._driver.use_conventions(conventions)

    def datasets(self) -> dict[str, Any]:
        return {f"val {own.prefix}{own.suffix}".replace("/", "").strip(): own.dataset for own in self.sets}

    def settings(self) -> dict[str, Any]:
        """Return the hyperparameters that hooks use. The others show in the model, the optimizer or the loss."""
        used = inspection.attributes_used(self._module, (*HOOKS, "on_fit_start", "on_train_start"), keys=True)
        names = used & self._hparams.keys() if self._driver.follows_lightning else ()
        return {f"the module's {name}": self._hparams[name] for name in sorted(names)}

    def plan(self, order: Order, total_steps: int | None) -> None:
        driver, trainer = self._driver, self._driver.trainer
        self._order = order
        if total_steps is not None:
            trainer.provide(estimated_stepping_batches=total_steps, max_steps=total_steps)
        if order.steps_per_epoch is not None:
            trainer.provide(num_training_batches=order.steps_per_epoch)
            self._check_loader_length(order.steps_per_epoch)
            if total_steps is not None:
                trainer.provide(max_epochs=driver.config.epochs or -(-total_steps // order.steps_per_epoch))
        if vars(trainer).get("max_epochs") == -1:
            del trainer.max_epochs
        if driver.follows_lightning and not self._modes[self._module]:
            # Lightning leaves a module in eval mode, as after `freeze()`, but building the model has called train().
            for part, mode in self._modes.items():
                part.training = mode
        self._sampler_mark = self._mark_data("sampler", "batch_sampler")

    def _check_loader_length(self, steps_per_epoch: int) -> None:
        loader = self._driver.trainer.train_dataloader
        is_used = "train_dataloader" in inspection.attributes_used(self._module, (*_SETTING_UP, "training_step"))
        if is_used and isinstance(loader, DataLoader) and len(loader) != steps_per_epoch:
            config = self._driver.config
            self._driver.refuse(
                f"The module reads its train_dataloader, which has {len(loader)} batches, but an epoch has "
                f"{steps_per_epoch} steps. For a schedule's length, use self.trainer.estimated_stepping_batches. Or "
                f"give the DataLoader batch_size={config.batch_size} and drop_last={config.drop_last}, as in Config."
            )

    def optimizer(self, module: Any) -> Optimizer:
        interval = self._driver.config.scheduler_interval
        with effects.calling("configure_optimizers"):
            optimizer, self._configs = optimization.parse(module.configure_optimizers(), interval)
        if interval == "step" and any(own.interval == "epoch" for own in self._configs):
            self._driver.warn('scheduler_interval is step, but the module\'s own "interval": "epoch" is used.')
        package = next(kind for kind in type(module).__mro__ if kind.__name__ == "LightningModule").__module__
        wrapped = sys.modules[package].LightningOptimizer(optimizer)
        optimizers = [optimizer]
        self._driver.trainer.changing.update(
            optimizers=lambda: optimizers,
            wrapped_optimizers=lambda: [wrapped],
            lr_scheduler_configs=lambda: self._configs,
            is_last_batch=lambda: self._order.batch(self._begun - 1).ends_epoch,
        )
        return optimizer

    def schedules(self, default: Schedule) -> list[Schedule]:
        """The hooks of a start run here, so that a checkpoint replaces what they do to the weights."""
        taken = self._fixed_parts()
        for name in ("on_fit_start", "on_train_start"):
            self._first_writes += [(own.name, own.value) for own in self._driver.hook(name).logs]
        self._schedules = [
            optimization.ModuleSchedule(config, default.optimizer, bool(self.sets), self._advance)
            for config in self._configs
        ]
        # Each launch repeats what those hooks do to the layers and the schedulers, so that may differ.
        self._as_built = self._fixed_parts() | {name: taken[name] for name in (_LOADER, _OPTIMIZER)}
        return [*self._schedules] or [default]

    def attach(self, training: Training) -> None:
        self._training, notices, driver = training, training.runtime.notices, self._driver
        training.reporter.metrics = self._log
        driver.warn, driver.write = notices.warn, self._write
        for warning in driver.warnings:
            notices.warn(warning)
        if training.state.step == 0:
            self._write(0, self._first_writes)
        self._count(after_epoch_end=not training.state.validation_pending)
        self._leave_to_us()

    # The loop

    @contextmanager
    def around_trial(self) -> Iterator[None]:
        """The step must see the same counters for a checkpoint as in the launch that resumes from it."""
        driver = self._driver
        before = driver.step, driver.epoch, self.step.batch_idx
        self._count(after_epoch_end=False)
        driver.epoch = max(0, driver.epoch)
        self.step.batch_idx = 0
        try:
            yield
        finally:
            driver.step, driver.epoch, self.step.batch_idx = before

    def before_step(self, follow_changes: Callable[..., None]) -> None:
        driver, step = self._driver, self._training.state.step
        if self._end_may_have_changed_weights:
            raise InputError(
                "The module has ended its training, and no checkpoint holds what its last hooks did. To train on from "
                "the last checkpoint, call from_lightning again."
            )
        self._has_ended = False
        self._count(after_epoch_end=True)
        place = self._order.place(step)
        starts_epoch = place.start == 0
        if starts_epoch:
            self._epoch_began = step
        self.step.batch_idx = step - self._epoch_began
        is_first_try = self._begun <= step
        if is_first_try:
            self._begun = step + 1
        if is_first_try and starts_epoch:
            self._hook("on_train_epoch_start")
        if starts_epoch or self._data_mark is None:
            self._data_mark = self._mark_data(*driver.training_data)
        if is_first_try:
            batch = Missing("the batch in on_train_batch_start", _IN_THE_STEP)
            self._hook("on_train_batch_start", batch, self.step.batch_idx)
        self._check_stream_length(place.start)
        if driver.has_run_hooks:
            driver.has_run_hooks = False
            self._check_what_hooks_changed()
            if step == 0 and driver.follows_lightning:
                self._follow_sampler()
            follow_changes(starts_epoch, drop_graphs=not self.step.never_a_graph)  # it may read what a hook has set

    def _mark_data(self, *names: str) -> dict[str, Any]:
        return inspection.marks(self._driver.training_data, names)

    def _follow_sampler(self) -> None:
        """The order of the first epoch was read before any hook ran."""
        if isinstance(self._order, SamplerOrder) and self._sampler_mark != self._mark_data("sampler", "batch_sampler"):
            self._order.forget_epochs()

    def _fixed_parts(self) -> dict[str, list[Any]]:
        """Return the objects that no hook may replace, under what to say if one does."""
        layers = [part for part in self._module.modules() if not isinstance(part, Metric | MetricCollection)]
        trainer = self._driver.trainer
        return {
            _LAYERS: layers,
            _LOADER: loaders.fixed_parts(trainer.train_dataloader),
            _OPTIMIZER: list(trainer.optimizers),
            _SCHEDULERS: [config.scheduler for config in self._configs],
        }

    def _check_what_hooks_changed(self) -> None:
        driver = self._driver
        for text, parts in self._fixed_parts().items():
            if parts != self._as_built[text]:
                driver.refuse(text)
        if driver.has_changed_data and self._mark_data(*driver.training_data) != self._data_mark:
            driver.refuse(
                "A hook changes the training data or its sampler in the middle of an epoch, of which some has been "
                "read ahead. Make that change in on_train_epoch_start."
            )
        driver.has_changed_data = False

    def _check_stream_length(self, samples_read: int) -> None:
        if self._most_samples is not None and samples_read >= self._most_samples:
            self._driver.refuse(
                f"The training stream gives more than the {self._most_samples} samples at which Lightning, going by "
                "its __len__, ends an epoch. Have its __iter__ stop there, as with itertools.islice."
            )

    def after_step(self) -> None:
        step = self._training.state.step
        self._count(after_epoch_end=False)
        if self._ended < step:
            self._advance_early(schedule for schedule in self._schedules if not schedule.is_plateau)
        if self._ended < step and overrides(self._module, "on_train_batch_end"):
            self._flush()
            outputs = _Outputs(loss=torch.tensor(self._log.loss, device=self._module.device))
            batch = Missing("the batch in on_train_batch_end", _IN_THE_STEP)
            if step not in self._training.state.skipped:  # which has no loss, and must change no weight
                self._hook("on_train_batch_end", outputs, batch, step - 1 - self._epoch_began)
        self._ended = step

    def validate(self, sets: list[ValidationSet] | None = None) -> dict[str, float]:
        """Lockstep puts the buffers back after a validation, but Lightning keeps what the module does to its own."""
        self._flush()
        buffers = self._module._buffers
        before = inspection.marks(buffers, buffers)
        scores = Validation(self._driver, self._training, sets or self.sets).run()
        if sets is None:
            changed = inspection.changed(before, inspection.marks(buffers, buffers))
            self._changed_buffers = {name: buffers[name].clone() for name in changed}
        return scores

    def after_validation(self) -> None:
        driver, step = self._driver, self._training.state.step
        while self._changed_buffers:
            name, value = self._changed_buffers.popitem()
            self._module._buffers[name].copy_(value)
        _, ends_epoch = self._order.epoch_after(step)
        if ends_epoch:
            self._advance_early(schedule for schedule in self._schedules if not schedule.by_epoch)
            self._end_epoch()
        if driver.trainer.should_stop:
            driver.trainer.should_stop = False
            self._stopped_at = step
            self._training.votes.stop_asked = True
        if driver.has_run_hooks:
            self._leave_to_us()

    def _end_epoch(self) -> None:
        driver, step = self._driver, self._training.state.step
        self._flush()
        totals = self._log.epoch
        self._log.epoch = logs.Totals()

        def run_hook(values: dict[str, float]) -> list[logs.Logged]:
            driver.latest |= values | {f"{name}_epoch": values[name] for name in values if name in totals.each_step}
            return self._call("on_train_epoch_end").logs

        values = totals.close(run_hook, driver.metrics)
        driver.latest |= values
        row = {f"{name}_epoch" if name in totals.each_step else name: value for name, value in values.items()}
        epoch, _ = self._order.epoch_after(step)
        self._write(step, [("epoch", epoch), *row.items()] if row else [])

    def after_last_checkpoint(self, is_finished: bool) -> bool:
        """Lightning ends the epoch with the run. No checkpoint holds that, so a longer run equals an unbroken one."""
        driver, step = self._driver, self._training.state.step
        has_asked_to_stop = any(driver.world.all_gather(self._stopped_at == step))
        if self._has_ended or not driver.follows_lightning or not (is_finished or has_asked_to_stop):
            return self._end_may_have_changed_weights
        self._has_ended = True
        layout = _layout(self._module)
        epoch, ends_epoch = self._order.epoch_after(step)
        if not ends_epoch:
            self._count(after_epoch_end=False)
            self._end_epoch()
        driver.epoch = epoch
        self._call("on_train_end")
        names = ["on_train_end"] if ends_epoch else ["on_train_end", "on_train_epoch_end"]
        self._end_may_have_changed_weights = any(overrides(self._module, name) for name in names)
        if driver.world.broadcast(_layout(self._module) != layout):
            self._training.runtime.notices.say("The last hooks have rebuilt the module. The run has it as it was.")
            return False
        return self._end_may_have_changed_weights

    def after_run(self) -> None:
        if not self._has_ended:
            self._count(after_epoch_end=True)
            self._driver.hook("on_train_end")
        self._driver.hook("on_fit_end")
        for own in (self._driver.datamodule, self._module):
            if overrides(own, "teardown"):
                own.teardown(stage="fit")

    def _advance_early(self, schedules: Iterable[optimization.ModuleSchedule]) -> None:
        step = self._training.state.step
        for schedule in schedules if self._driver.follows_lightning else ():
            schedule.advance_early(step, *self._order.epoch_after(step))

    def _advance(self, config: optimization.SchedulerConfig, steps: int, epochs: int, scores: Any) -> None:
        driver, value = self._driver, None
        # Lightning counts the frequency of a step's scheduler from the start of each epoch.
        if (
            config.frequency > 1
            and (epochs if config.interval == "epoch" else self._steps_into_epoch(steps)) % config.frequency
        ):
            return
        if config.reduce_on_plateau:
            self._flush()
            known = driver.latest | (scores or {})
            if (value := known.get(config.monitor)) is None:
                text = f"ReduceLROnPlateau monitors {config.monitor!r}, which the module has not logged."
                if config.strict:
                    raise InputError(f"{text} {suggest(str(config.monitor), known)}")
                return driver.warn(text)
        driver.step, driver.epoch = steps, epochs - 1  # a branch goes through all the earlier steps here
        self._module.lr_scheduler_step(config.scheduler, value)

    def _steps_into_epoch(self, steps: int) -> int:
        per_epoch = self._order.steps_per_epoch
        return steps - self._epoch_began if per_epoch is None else (steps - 1) % per_epoch + 1

    def _count(self, after_epoch_end: bool) -> None:
        """`current_epoch` moves on only after on_train_epoch_end."""
        step = self._driver.step = self._training.state.step
        epoch, ends_epoch = self._order.epoch_after(step)
        self._driver.epoch = epoch if ends_epoch and after_epoch_end else epoch - 1

    def _hook(self, name: str, *arguments: Any) -> None:
        if not overrides(self._module, name):
            return
        self._flush()
        step, row = self._training.state.step, []
        for logged in self._call(name, *arguments).logs:
            if logged.on_epoch:
                self._log.epoch.add(logged.name, logged)
            if logged.on_step:
                value = self._driver.metrics.value(logged.value) if isinstance(logged.value, str) else logged.value
                row.append((logged.name, float(value)))
        self._driver.latest |= row
        if step % self._driver.config.log_every == 0:
            self._write(step, row)

    def _call(self, name: str, *arguments: Any) -> effects.Effects:
        with self._training.runtime.watchdog.counting_any_work():
            return self._driver.hook(name, *arguments)

    def _flush(self) -> None:
        """Bring the module up to date with the steps of all ranks. This waits for the device."""
        if self._log.is_waiting:
            self._training.reporter.flush()

    def _write(self, step: int, values: Iterable[tuple[str, Any]]) -> None:
        reporter, record, row = self._training.reporter, self._training.record, {}
        for name, value in (values := list(values)):
            if not getattr(value, "ndim", 0):
                row[name] = value
            elif self._driver.world.is_leader:
                reporter.add_picture(step, name, value)
        if row:
            reporter.add(step, "train", row)
        if values and record.summary and not record.in_use:
            reporter.write_after_run(step)

    def _leave_to_us(self) -> None:
        """The loop would save these attributes too, or warn that a resume loses them."""
        ours = self._driver.metrics.attribute_names()
        ours |= {("", path[1]) for path in self._driver.changes.kept if path[0] == "self"}
        self._training.state.attributes.scratch |= ours

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        counts = {"begun": self._begun, "ended": self._ended, "epoch_began": self._epoch_began}
        place = {"step": self._driver.step, "epoch": self._driver.epoch}
        return self._driver.state_dict() | counts | place | {"totals": vars(self._log.epoch), "hparams": self._hparams}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._begun, self._ended, self._epoch_began = saved["begun"], saved["ended"], saved["epoch_began"]
        self._driver.step, self._driver.epoch = saved["step"], saved["epoch"]
        vars(self._log.epoch).update(saved["totals"])
        self._driver.load_state_dict(saved)
        for name, was, now in differences(saved["hparams"], self._hparams):
            self._driver.warn(f"the module's {name} was {show(was)} and is now {show(now)}.")


def _layout(module: torch.nn.Module) -> dict[str, Any]:
    return {key: (value.shape, value.dtype) for key, value in module.state_dict().items() if torch.is_tensor(value)}


class _Outputs(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise InputError(f"on_train_batch_end reads outputs[{key!r}], but it gets only the loss. {_IN_THE_STEP}")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]
