"""A LightningModule's hooks and schedulers, at their places in the loop."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.adapters.lightning import effects, inspection, logs, optimization
from lockstep.adapters.lightning.driver import HOOKS, Driver
from lockstep.adapters.lightning.inspection import overrides
from lockstep.adapters.lightning.loaders import ValidationSet
from lockstep.adapters.lightning.stand_in import Missing
from lockstep.adapters.lightning.training import TrainingLog, TrainingStep
from lockstep.adapters.lightning.validation import Validation
from lockstep.compute.schedule import Schedule
from lockstep.data.order import Order
from lockstep.errors import InputError, suggest
from lockstep.loop import identity
from lockstep.loop.build import Training
from lockstep.loop.hooks import Hooks
from lockstep.run import codec

_IN_THE_STEP = "No rank has the whole batch. Do that in training_step, or append what the hook needs to a list there."


class ModuleHooks(Hooks):
    _training: Training
    _order: Order

    def __init__(self, driver: Driver, sets: list[ValidationSet]) -> None:
        self._driver, self._module, self.sets = driver, driver.module, sets
        self.step, self._log = TrainingStep(driver), TrainingLog(driver)
        self.may_stop = "should_stop" in inspection.attributes_used(self._module, (*HOOKS, "training_step"))
        self.warnings: list[str] = []  # until there is a run to give them to
        self._configs: list[optimization.SchedulerConfig] = []
        self._first_writes: list[tuple[str, Any]] = []
        self._begun = self._ended = 0  # the last steps whose hooks have run: a step may be tried again after them
        self._epoch_began = 0  # after so many steps
        self._changed_buffers: dict[str, torch.Tensor] = {}
        self._hparams = codec.plain(dict(self._module.hparams))
        driver.warn, driver.write = self.warnings.append, lambda step, values: self._first_writes.extend(values)

    # Building

    def datasets(self) -> dict[str, Any]:
        return {f"val {own.prefix}{own.suffix}".replace("/", "").strip(): own.dataset for own in self.sets}

    def plan(self, order: Order, total_steps: int | None) -> None:
        trainer, self._order = self._driver.trainer, order
        if total_steps is not None:
            trainer.estimated_stepping_batches = trainer.max_steps = total_steps
        if order.steps_per_epoch is not None:
            trainer.num_training_batches = order.steps_per_epoch
            if total_steps is not None:
                trainer.max_epochs = self._driver.config.epochs or -(-total_steps // order.steps_per_epoch)
        if vars(trainer).get("max_epochs") == -1:
            del trainer.max_epochs

    def optimizer(self, module: Any) -> Optimizer:
        interval = self._driver.config.scheduler_interval
        with effects.calling("configure_optimizers"):
            optimizer, self._configs = optimization.parse(module.configure_optimizers(), interval)
        if interval == "step" and any(own.interval == "epoch" for own in self._configs):
            self.warnings.append('scheduler_interval is step, but the module\'s own "interval": "epoch" is used.')
        package = next(kind for kind in type(module).__mro__ if kind.__name__ == "LightningModule").__module__
        wrapped = sys.modules[package].LightningOptimizer(optimizer)
        self._driver.trainer.changing |= {
            "optimizers": lambda: [optimizer],
            "wrapped_optimizers": lambda: [wrapped],
            "lr_scheduler_configs": lambda: self._configs,
            "is_last_batch": lambda: self._order.batch(self._begun - 1).ends_epoch,
        }
        return optimizer

    def schedules(self, default: Schedule) -> list[Schedule]:
        """The hooks of a start run here, so that a checkpoint replaces what they do to the weights."""
        for name in ("on_fit_start", "on_train_start"):
            self._first_writes += [(own.name, own.value) for own in self._driver.hook(name).logs]
        self._driver.mark_as_built()
        return [
            optimization.ModuleSchedule(config, default.optimizer, bool(self.sets), self._advance)
            for config in self._configs
        ] or [default]

    def attach(self, training: Training) -> None:
        self._training, notices, driver = training, training.runtime.notices, self._driver
        training.reporter.metrics = self._log
        driver.warn, driver.write = notices.warn, self._write
        for warning in self.warnings:
            notices.warn(warning)
        if training.state.step == 0:
            self._write(0, self._first_writes)
        self._count(after_epoch_end=not training.state.validation_pending)
        self._leave_to_us()

    # The loop

    def before_step(self, follow_changes: Callable[..., None]) -> None:
        driver, step = self._driver, self._training.state.step
        self._count(after_epoch_end=True)
        if starts_epoch := self._order.place(step).start == 0:
            self._epoch_began = step
        self.step.batch_idx = step - self._epoch_began
        if self._begun <= step:
            self._begun = step + 1
            if starts_epoch:
                self._hook("on_train_epoch_start")
            self._hook(
                "on_train_batch_start", Missing("the batch in on_train_batch_start", _IN_THE_STEP), self.step.batch_idx
            )
        if driver.has_run_hooks:
            driver.has_run_hooks = False
            follow_changes(starts_epoch, drop_graphs=not self.step.never_a_graph)  # it may read what a hook has set

    def after_step(self) -> None:
        step = self._training.state.step
        self._count(after_epoch_end=False)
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
        epoch, ends_epoch = self._order.epoch_after(step)
        if ends_epoch:
            self._flush()
            totals, self._log.epoch = self._log.epoch, logs.Totals()

            def end_epoch(values: dict[str, float]) -> list[logs.Logged]:
                driver.latest |= values | {f"{name}_epoch": values[name] for name in values if name in totals.each_step}
                return self._watching_the_data("on_train_epoch_end").logs

            driver.latest |= (values := totals.close(end_epoch, driver.metrics))
            row = {f"{name}_epoch" if name in totals.each_step else name: value for name, value in values.items()}
            self._write(step, [("epoch", epoch), *row.items()] if row else [])
        if driver.trainer.should_stop:
            driver.trainer.should_stop, self._training.votes.stop_asked = False, True
        if driver.has_run_hooks:
            self._leave_to_us()

    def after_run(self) -> None:
        self._count(after_epoch_end=True)
        for name in ("on_train_end", "on_fit_end"):
            self._driver.hook(name)
        for own in (self._driver.datamodule, self._module):
            if overrides(own, "teardown"):
                own.teardown(stage="fit")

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
        for logged in self._watching_the_data(name, *arguments).logs:
            if logged.on_epoch:
                self._log.epoch.add(logged.name, logged)
            if logged.on_step:
                value = self._driver.metrics.value(logged.value) if isinstance(logged.value, str) else logged.value
                row.append((logged.name, float(value)))
        self._driver.latest |= row
        if step % self._driver.config.log_every == 0:
            self._write(step, row)

    def _watching_the_data(self, name: str, *arguments: Any) -> effects.Effects:
        if not overrides(self._module, name):
            return effects.Effects()
        before = inspection.mark(train := self._training.given.train)
        with self._training.runtime.watchdog.counting_any_work():
            done = self._driver.hook(name, *arguments)
        if inspection.mark(train) != before:
            self._training.runtime.notices.leave_promise(f"{name} changes the dataset, which a resume builds anew")
        return done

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
        ours = self._driver.metrics.attribute_names() | {("", name) for name in self._driver.kept}
        self._training.state.attributes.of_the_step |= ours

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
        for name, was, now in identity.differences(saved["hparams"], self._hparams):
            self.warnings.append(f"the module's {name} was {identity.show(was)} and is now {identity.show(now)}.")


class _Outputs(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise InputError(f"on_train_batch_end reads outputs[{key!r}], but it gets only the loss. {_IN_THE_STEP}")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]
