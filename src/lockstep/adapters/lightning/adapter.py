"""The `Adapter` that runs a LightningModule's hooks and schedulers at their places in the loop."""

import math
import sys
from collections.abc import Iterable, Iterator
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
from lockstep.adapters.lightning.optimization import ModuleSchedule, SchedulerConfig
from lockstep.adapters.lightning.stand_in import Missing
from lockstep.adapters.lightning.training import LightningWording, TrainingLog, TrainingStep
from lockstep.adapters.lightning.validation import Validation
from lockstep.data.conventions import Conventions
from lockstep.data.order import Order
from lockstep.data.sampling.samplers import SamplerOrder
from lockstep.errors import InputError, suggest
from lockstep.job.adapter import Adapter, Changes, FinishedStep, Handle
from lockstep.job.differences import differences, show
from lockstep.optim.schedule import Schedule
from lockstep.run import codec, secrets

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


class LightningAdapter(Adapter):
    """Decides when each of the module's hooks runs. The `Driver` calls them."""

    wording = LightningWording()
    has_own_evaluation = True

    _order: Order
    _handle: Handle

    def __init__(self, driver: Driver, val_sets: list[ValidationSet]) -> None:
        module = driver.module
        self._driver = driver
        self._module = module
        self._val_sets = val_sets
        self.step = TrainingStep(driver)
        self._log = TrainingLog(driver)
        self.may_stop = "should_stop" in inspection.attributes_used(module, (*HOOKS, "training_step"))
        self._scheduler_configs: list[SchedulerConfig] = []
        self._schedules: list[ModuleSchedule] = []
        self._hparams = secrets.leave_out(codec.plain(dict(module.hparams)))
        self._modes_as_given = {layer: layer.training for layer in module.modules()}
        self._most_samples = loaders.most_samples(driver.trainer.train_dataloader)

        # A step may be tried again after its hooks have run, so these say how far the hooks have come.
        self._last_step_begun = 0
        self._last_step_ended = 0
        self._steps_before_epoch = 0
        self._stopped_at: int | None = None  # the step at which the module set should_stop
        self._has_ended = False  # on_train_end has run
        self._end_may_have_changed_weights = False

        # For noticing what the hooks change.
        self._parts_as_built: dict[str, list[Any]] = {}
        self._data_mark: Any = None  # of the training data when the epoch began
        self._sampler_mark: Any = None  # when its first epoch was read
        self._buffers_from_validation: dict[str, torch.Tensor] = {}

    # Building

    def use_conventions(self, conventions: Conventions) -> None:
        self._driver.use_conventions(conventions)

    def use_order(self, order: Order, total_steps: int | None) -> None:
        driver = self._driver
        trainer = driver.trainer
        self._order = order
        if total_steps is not None:
            trainer.provide(estimated_stepping_batches=total_steps, max_steps=total_steps)
        if order.steps_per_epoch is not None:
            trainer.provide(num_training_batches=order.steps_per_epoch)
            self._check_loader_length(order.steps_per_epoch)
            if total_steps is not None:
                trainer.provide(max_epochs=driver.config.epochs or math.ceil(total_steps / order.steps_per_epoch))
        if vars(trainer).get("max_epochs") == -1:
            del trainer.max_epochs
        if driver.follows_lightning and not self._modes_as_given[self._module]:
            # Lightning leaves a module in eval mode, as after `freeze()`, but building the model has called train().
            for layer, is_training in self._modes_as_given.items():
                layer.training = is_training
        self._sampler_mark = self._mark_data("sampler", "batch_sampler")

    def optimizer(self, module: Any) -> Optimizer:
        """Call `configure_optimizers`, keep its schedulers, and return its optimizer."""
        interval = self._driver.config.scheduler_interval
        with effects.calling("configure_optimizers"):
            optimizer, self._scheduler_configs = optimization.parse(module.configure_optimizers(), interval)
        if interval == "step" and any(config.interval == "epoch" for config in self._scheduler_configs):
            self._driver.warn('scheduler_interval is step, but the module\'s own "interval": "epoch" is used.')
        package = next(kind for kind in type(module).__mro__ if kind.__name__ == "LightningModule").__module__
        wrapped = sys.modules[package].LightningOptimizer(optimizer)
        optimizers = [optimizer]
        self._driver.trainer.changing.update(
            optimizers=lambda: optimizers,
            wrapped_optimizers=lambda: [wrapped],
            lr_scheduler_configs=lambda: self._scheduler_configs,
            is_last_batch=lambda: self._order.batch(self._last_step_begun - 1).ends_epoch,
        )
        return optimizer

    def schedules(self, default: Schedule) -> list[Schedule]:
        """Return the module's schedules.

        on_fit_start and on_train_start run here too, so that a checkpoint replaces what they do to the weights.
        """
        parts_before_hooks = self._fixed_parts()
        for name in ("on_fit_start", "on_train_start"):
            logged = self._driver.hook(name).logs
            self._driver.write(0, [(entry.name, entry.value) for entry in logged])
        self._schedules = [
            ModuleSchedule(config, default.optimizer, bool(self._val_sets), self._step_scheduler)
            for config in self._scheduler_configs
        ]
        # Each launch repeats what those hooks do to the layers and the schedulers, so they may change these.
        self._parts_as_built = self._fixed_parts() | {name: parts_before_hooks[name] for name in (_LOADER, _OPTIMIZER)}
        return [*self._schedules] or [default]

    def settings(self) -> dict[str, Any]:
        """Return the hyperparameters that hooks use. The others show in the model, the optimizer or the loss."""
        if not self._driver.follows_lightning:
            return {}
        used = inspection.attributes_used(self._module, (*HOOKS, "on_fit_start", "on_train_start"), keys=True)
        return {f"the module's {name}": self._hparams[name] for name in sorted(used & self._hparams.keys())}

    def datasets(self) -> dict[str, Any]:
        return {val_set.name: val_set.dataset for val_set in self._val_sets}

    def attach(self, handle: Handle) -> None:
        self._handle = handle
        self._driver.use_handle(handle)
        self._set_counters(after_epoch_end=handle.is_step_complete)
        handle.leave_out_of_checkpoints(self._driver.saved_attributes())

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

    # The loop

    def before_step(self) -> Changes | None:
        """Run on_train_epoch_start, if it is due, and on_train_batch_start."""
        driver = self._driver
        step = self._handle.step
        if self._end_may_have_changed_weights:
            raise InputError(
                "The module has ended its training, and no checkpoint holds what its last hooks did. To train on from "
                "the last checkpoint, call from_lightning again."
            )
        self._has_ended = False
        self._set_counters(after_epoch_end=True)
        samples_read = self._order.place(step).start
        starts_epoch = samples_read == 0
        if starts_epoch:
            self._steps_before_epoch = step
        self.step.batch_idx = step - self._steps_before_epoch

        is_first_try = self._last_step_begun <= step
        if is_first_try:
            self._last_step_begun = step + 1
        if is_first_try and starts_epoch:
            self._run_training_hook("on_train_epoch_start")
        if starts_epoch or self._data_mark is None:
            self._data_mark = self._mark_data(*driver.training_data)
        if is_first_try:
            batch = Missing("the batch in on_train_batch_start", _IN_THE_STEP)
            self._run_training_hook("on_train_batch_start", batch, self.step.batch_idx)
        self._check_stream_length(samples_read)

        if not driver.has_run_hooks:
            return None
        driver.has_run_hooks = False
        self._check_what_hooks_changed()
        if step == 0 and driver.follows_lightning:
            self._follow_sampler()
        # The step may read what a hook has set. If it is never a graph, the update's graph can stay.
        return Changes(between_epochs=starts_epoch, outdate_graphs=not self.step.reasons_against_graphs)

    def after_step(self) -> None:
        """Advance the schedulers that watch no score, and run on_train_batch_end."""
        step = self._handle.step
        self._set_counters(after_epoch_end=False)
        if self._last_step_ended < step:
            self._advance_early(schedule for schedule in self._schedules if not schedule.is_plateau)
            if overrides(self._module, "on_train_batch_end"):
                self._end_batch(step)
        self._last_step_ended = step

    def before_validation(self) -> None:
        if any(overrides(self._module, name) for name in HOOKS if name.startswith("on_validation")):
            self._handle.check_graphs()

    def validate(self) -> dict[str, float]:
        """Run one of training's validations, and return its scores."""
        buffers = self._module._buffers
        self._handle.flush()
        before = inspection.marks(buffers, buffers)
        scores = Validation(self._driver, self._handle, self._val_sets).run()
        # Lockstep now puts the buffers back, but Lightning keeps what the module does to its own.
        changed = inspection.changed(before, inspection.marks(buffers, buffers))
        self._buffers_from_validation = {name: buffers[name].clone() for name in changed}
        return scores

    def after_validation(self) -> None:
        """Run on_train_epoch_end, if it is due, and obey should_stop."""
        driver = self._driver
        for name, value in self._buffers_from_validation.items():
            self._module._buffers[name].copy_(value)
        self._buffers_from_validation = {}
        _, ends_epoch = self._handle.epoch
        if ends_epoch:
            self._advance_early(schedule for schedule in self._schedules if not schedule.by_epoch)
            self._end_epoch()
        if driver.trainer.should_stop:
            driver.trainer.should_stop = False
            self._stopped_at = self._handle.step
            self._handle.stop()
        if driver.has_run_hooks:
            self._handle.leave_out_of_checkpoints(driver.saved_attributes())

    def after_last_checkpoint(self, is_finished: bool) -> bool:
        """End the epoch with the run, as Lightning does, and run on_train_end.

        No checkpoint holds what that does, so that a run which is extended equals an unbroken one.
        """
        driver = self._driver
        has_asked_to_stop = any(driver.world.all_gather(self._stopped_at == self._handle.step))
        if self._has_ended or not driver.follows_lightning or not (is_finished or has_asked_to_stop):
            return self._end_may_have_changed_weights
        self._has_ended = True
        layout = _layout(self._module)
        epoch, ends_epoch = self._handle.epoch
        if not ends_epoch:
            self._set_counters(after_epoch_end=False)
            self._end_epoch()
        driver.epoch = epoch
        self._call("on_train_end")
        last_hooks = ["on_train_end"] if ends_epoch else ["on_train_end", "on_train_epoch_end"]
        self._end_may_have_changed_weights = any(overrides(self._module, name) for name in last_hooks)
        if driver.world.broadcast(_layout(self._module) != layout):
            self._handle.say("The last hooks have rebuilt the module. The run has it as it was.")
            return False
        return self._end_may_have_changed_weights

    def after_run(self) -> None:
        """Run on_train_end, unless it has run, and then on_fit_end and teardown."""
        if not self._has_ended:
            self._set_counters(after_epoch_end=True)
            self._driver.hook("on_train_end")
        self._driver.hook("on_fit_end")
        for owner in (self._driver.datamodule, self._module):
            if overrides(owner, "teardown"):
                owner.teardown(stage="fit")

    def take_step(self, step: FinishedStep) -> None:
        self._log.take_step(step)

    @contextmanager
    def around_trial(self) -> Iterator[None]:
        """Give the step the same counters for a checkpoint's fingerprint as in the launch that resumes from it."""
        driver = self._driver
        counters = (driver.step, driver.epoch, self.step.batch_idx)
        self._set_counters(after_epoch_end=False)
        driver.epoch = max(0, driver.epoch)
        self.step.batch_idx = 0
        try:
            yield
        finally:
            driver.step, driver.epoch, self.step.batch_idx = counters

    def evaluate(self, dataset: Any) -> dict[str, float]:
        """Return what `validation_step` and its hooks log on a dataset or a DataLoader, or on the validation data."""
        if not overrides(self._module, "validation_step"):
            raise InputError(f"{type(self._module).__name__} has no validation_step to evaluate with. Give it one.")
        val_sets = loaders.for_validation(dataset, self._handle.config) or self._val_sets
        if not val_sets:
            raise InputError("There is nothing to evaluate. Pass a dataset, or give from_lightning val=.")
        self._handle.flush()
        return Validation(self._driver, self._handle, val_sets).run()

    # Hooks

    def _set_counters(self, after_epoch_end: bool) -> None:
        """Set `global_step` and `current_epoch`. The epoch moves on only after on_train_epoch_end."""
        epoch, ends_epoch = self._handle.epoch
        self._driver.step = self._handle.step
        self._driver.epoch = epoch if ends_epoch and after_epoch_end else epoch - 1

    def _end_batch(self, step: int) -> None:
        self._handle.flush()
        if self._handle.was_skipped(step):  # it has no loss, and must change no weight
            return
        outputs = _Outputs(loss=torch.tensor(self._log.loss, device=self._module.device))
        batch = Missing("the batch in on_train_batch_end", _IN_THE_STEP)
        self._run_training_hook("on_train_batch_end", outputs, batch, step - 1 - self._steps_before_epoch)

    def _end_epoch(self) -> None:
        """Run on_train_epoch_end, and write a row with what has been logged for the epoch."""
        driver = self._driver
        self._handle.flush()
        if overrides(self._module, "on_train_epoch_end"):
            self._handle.check_graphs()
        totals = self._log.epoch
        self._log.epoch = logs.Totals()

        def run_hook(values: dict[str, float]) -> list[logs.Logged]:
            driver.latest |= values | {f"{name}_epoch": values[name] for name in values if name in totals.each_step}
            return self._call("on_train_epoch_end").logs

        values = totals.close(run_hook, driver.metrics)
        driver.latest |= values
        row = {f"{name}_epoch" if name in totals.each_step else name: value for name, value in values.items()}
        if row:
            epoch, _ = self._handle.epoch
            driver.write(self._handle.step, [("epoch", epoch), *row.items()])

    def _run_training_hook(self, name: str, *arguments: Any) -> None:
        """Bring the module up to date with all finished steps, call the hook, and take in what it logs."""
        driver = self._driver
        if not overrides(self._module, name):
            return
        self._handle.flush()
        row = []
        for logged in self._call(name, *arguments).logs:
            if logged.on_epoch:
                self._log.epoch.add(logged.name, logged)
            if logged.on_step:
                value = driver.metrics.value(logged.value) if logged.is_metric else logged.value
                row.append((logged.name, float(value)))
        driver.latest |= row
        if self._handle.step % driver.config.log_every == 0:
            driver.write(self._handle.step, row)

    def _call(self, name: str, *arguments: Any) -> effects.Effects:
        if overrides(self._module, name):
            self._handle.make_room()
        with self._handle.running_user_code():
            return self._driver.hook(name, *arguments)

    # What the hooks may not change

    def _mark_data(self, *names: str) -> dict[str, Any]:
        return inspection.marks(self._driver.training_data, names)

    def _follow_sampler(self) -> None:
        """Read the first epoch's order again if a hook has changed the sampler. It was read before any hook ran."""
        if isinstance(self._order, SamplerOrder) and self._sampler_mark != self._mark_data("sampler", "batch_sampler"):
            self._order.forget_epochs()

    def _fixed_parts(self) -> dict[str, list[Any]]:
        """Return the objects that no hook may replace, under what to say if one does."""
        layers = [layer for layer in self._module.modules() if not isinstance(layer, Metric | MetricCollection)]
        trainer = self._driver.trainer
        return {
            _LAYERS: layers,
            _LOADER: loaders.fixed_parts(trainer.train_dataloader),
            _OPTIMIZER: list(trainer.optimizers),
            _SCHEDULERS: [config.scheduler for config in self._scheduler_configs],
        }

    def _check_what_hooks_changed(self) -> None:
        driver = self._driver
        for refusal, parts in self._fixed_parts().items():
            if parts != self._parts_as_built[refusal]:
                driver.refuse(refusal)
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

    # Schedulers

    def _advance_early(self, schedules: Iterable[ModuleSchedule]) -> None:
        if self._driver.follows_lightning:
            # Lightning advances those of steps first, in whatever order the module has listed them.
            for schedule in sorted(schedules, key=lambda schedule: schedule.by_epoch):
                schedule.advance_early(self._handle.step, *self._handle.epoch)

    def _step_scheduler(self, config: SchedulerConfig, steps: int, epochs: int, scores: Any) -> None:
        """Call `lr_scheduler_step`, if the scheduler's frequency says so, with the value that it monitors."""
        driver = self._driver
        if config.frequency > 1:
            # Lightning counts the frequency of a step's scheduler from the start of each epoch.
            count = epochs if config.interval == "epoch" else self._steps_into_epoch(steps)
            if count % config.frequency != 0:
                return
        value = None
        if config.reduce_on_plateau:
            if driver.handle is not None:  # a branch goes through all the earlier steps while it is built
                driver.handle.flush()
            known = driver.latest | (scores or {})
            value = known.get(config.monitor)
            if value is None:
                text = f"ReduceLROnPlateau monitors {config.monitor!r}, which the module has not logged."
                if config.strict:
                    raise InputError(f"{text} {suggest(str(config.monitor), known)}")
                driver.warn(text)
                return
        driver.step = steps
        driver.epoch = epochs - 1
        self._module.lr_scheduler_step(config.scheduler, value)

    def _steps_into_epoch(self, steps: int) -> int:
        per_epoch = self._order.steps_per_epoch
        return steps - self._steps_before_epoch if per_epoch is None else (steps - 1) % per_epoch + 1

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return self._driver.state_dict() | {
            "begun": self._last_step_begun,
            "ended": self._last_step_ended,
            "epoch_began": self._steps_before_epoch,
            "step": self._driver.step,
            "epoch": self._driver.epoch,
            "totals": vars(self._log.epoch),
            "hparams": self._hparams,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._last_step_begun = saved["begun"]
        self._last_step_ended = saved["ended"]
        self._steps_before_epoch = saved["epoch_began"]
        self._driver.step = saved["step"]
        self._driver.epoch = saved["epoch"]
        vars(self._log.epoch).update(saved["totals"])
        self._driver.load_state_dict(saved)
        for name, was, now in differences(saved["hparams"], self._hparams):
            self._driver.warn(f"the module's {name} was {show(was)} and is now {show(now)}.")


def _layout(module: torch.nn.Module) -> dict[str, Any]:
    return {key: (value.shape, value.dtype) for key, value in module.state_dict().items() if torch.is_tensor(value)}


class _Outputs(dict[str, Any]):
    """The `outputs` of on_train_batch_end. It has the whole batch's loss, and refuses any other key."""

    def __missing__(self, key: str) -> Any:
        raise InputError(f"on_train_batch_end reads outputs[{key!r}], but it gets only the loss. {_IN_THE_STEP}")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]
