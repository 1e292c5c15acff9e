"""The `Adapter` that does, around Lockstep's steps, what a trainer's `train()` does around its own."""

import dataclasses
import json
import math
import numbers
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from lockstep import compat
from lockstep.adapters.transformers import evaluation, refusals
from lockstep.adapters.transformers.callbacks import Callbacks
from lockstep.adapters.transformers.settings import TrainingData
from lockstep.adapters.transformers.step import NUM_TOKENS, TrainingStep
from lockstep.cluster.world import World
from lockstep.compute import metrics, models
from lockstep.config import Config
from lockstep.data import seeds
from lockstep.data.inputs import Input
from lockstep.data.order import Order
from lockstep.errors import InputError, suggest
from lockstep.job.adapter import Adapter, Changes, FinishedStep, Handle, Wording
from lockstep.optim.best import Goal
from lockstep.optim.schedule import Schedule

_TIMINGS = ("_runtime", "_per_second", "_preparation_time", "_mem_alloc_delta", "_mem_peaked_delta")
_SAVED_OF_STATE = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "best_metric", "best_global_step")


class _TrainersWording(Wording):
    place_for_scores = "compute_metrics"
    way_to_validate = "Give the trainer an eval_dataset, and its TrainingArguments an eval_strategy."
    way_to_carry_state = (
        "In compute_loss, take the step's number from self.state.global_step, and keep a running mean in a buffer of "
        "the model. Change parameters in a callback's on_step_end."
    )


class _TrainersSchedule(Schedule):
    """The trainer's scheduler. The adapter advances it, as that must come before the callbacks."""

    def __init__(self, scheduler: Any, optimizer: Optimizer) -> None:
        super().__init__(lambda _: scheduler, optimizer, by_epoch=False, goal=Goal("", None), asks=False)

    def _watched_metric(self, mode: str) -> str:
        return ""

    def advance(self, steps: int, epochs: int, ends_epoch: bool, scores: dict[str, float] | None) -> None:
        pass


@dataclasses.dataclass
class _Progress:
    """What the adapter has to remember. A step may be tried again, so this says which callbacks have run."""

    last_step_begun: int = 0
    last_step_ended: int = 0
    last_epoch_end: int = 0  # the step
    stopped_by: str | None = None  # the callbacks, if one has ended the run early
    learning_rate: float = 0.0  # of the last step
    gradient_norm: float | None = None
    window: metrics.Sums = dataclasses.field(default_factory=dict)  # the values since the trainer has last logged


class TransformersAdapter(Adapter):
    """Keeps the trainer's `state` up to date, and does what its `control` asks for."""

    wording = _TrainersWording()
    has_own_evaluation = True
    chooses_validations = True
    has_equal_state = False  # a callback may keep the time, or do its work on the leader alone

    _order: Order
    _total_steps: int
    _callbacks: Callbacks
    _handle: Handle

    def __init__(self, trainer: Any, config: Config, data: TrainingData, devices: int, world: World) -> None:
        self._trainer = trainer
        self._config = config
        self._data = data
        self._devices = devices
        self._world = world
        self.step = TrainingStep(trainer, devices, world)
        self._progress = _Progress()
        self._start_time = time.time()
        self._entries_seen = 0  # of the trainer's log_history
        self._has_ended = False
        self._has_changed_weights = False  # after the last checkpoint

    # Building

    def use_order(self, order: Order, total_steps: int | None) -> None:
        assert total_steps is not None, "a trainer always has a length"
        self._order = order
        self._total_steps = total_steps

    def optimizer(self, model: Any) -> Optimizer:
        trainer = self._trainer
        trainer.create_optimizer()
        return trainer.optimizer

    def schedules(self, default: Schedule) -> list[Schedule]:
        """Set the trainer up as its `train()` does, and return its schedule.

        on_train_begin runs here too, so that a checkpoint replaces what it does.
        """
        trainer = self._trainer
        steps_per_epoch = self._order.steps_per_epoch or self._total_steps
        epochs = math.ceil(self._total_steps / steps_per_epoch)
        trainer._init_training_state(self._total_steps, steps_per_epoch, epochs, None, None)
        trainer.create_scheduler(num_training_steps=self._total_steps)
        vars(trainer.callback_handler).update(
            model=trainer.model,
            optimizer=trainer.optimizer,
            lr_scheduler=trainer.lr_scheduler,
            train_dataloader=self._data.loader,
        )
        vars(trainer).update(
            _tr_loss=torch.zeros(()),
            _total_loss_scalar=0.0,
            _globalstep_last_logged=0,
            _initial_global_step=0,
            _initial_num_input_tokens_seen=0,
        )
        self._callbacks = Callbacks(trainer, self._world, self._config.seed)
        if self._callbacks.act_on("on_step_begin", "on_optimizer_step", "on_step_end"):
            self.step.reason_against_graphs = "a callback runs at each step, and may change a value that it reads"
        self._callbacks.call("on_train_begin")
        return [_TrainersSchedule(trainer.lr_scheduler, default.optimizer)]

    def settings(self) -> dict[str, Any]:
        """Return what decides the loss, but would not show in that of a single micro-batch."""
        averages_tokens = self._trainer.args.average_tokens_across_devices
        return {"devices": self._devices, "average_tokens_across_devices": averages_tokens}

    def datasets(self) -> dict[str, Any]:
        trainer = self._trainer
        if trainer.eval_dataset is None:
            return {}
        if isinstance(trainer.eval_dataset, dict):
            return {f"val {name}": trainer.get_eval_dataloader(name).dataset for name in trainer.eval_dataset}
        return {"val": trainer.get_eval_dataloader().dataset}

    def tokenizer_files(self) -> dict[str, bytes]:
        """Return the files that the trainer would save beside its model."""
        tokenizer = self._trainer.processing_class
        if tokenizer is None:
            tokenizer = getattr(self._trainer.data_collator, "tokenizer", None)
        if not hasattr(tokenizer, "save_pretrained"):
            return {}
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def attach(self, handle: Handle) -> None:
        self._handle = handle
        self._callbacks.make_room = handle.make_room
        args = self._trainer.args
        unused = refusals.changed_fields(args, refusals.WITHOUT_BEARING)
        unused = [name for name in unused if name != "disable_tqdm" and not (name.endswith("memory") and args.use_cpu)]
        if unused:
            handle.say(f"Lockstep has no use for these arguments, which do not change the result: {', '.join(unused)}.")

    # The loop

    def before_step(self) -> Changes | None:
        """Run on_epoch_begin, if it is due, and on_step_begin."""
        trainer = self._trainer
        callbacks = self._callbacks
        step = self._handle.step
        starts_epoch = self._order.place(step).start == 0
        if self._progress.last_step_begun <= step:
            with self._running_script():
                if step == 0 and trainer.args.eval_on_start:
                    self._handle.log(0, [("epoch", 0), *self._scores().items()], "val")
                if starts_epoch:
                    callbacks.call("on_epoch_begin")
                callbacks.call("on_step_begin")
            self._progress.last_step_begun = step + 1
        if hasattr(trainer.optimizer, "train"):  # the trainer's evaluation takes such an optimizer out of that mode
            trainer.optimizer.train()
        if not callbacks.act_on(*refusals.EVENTS):
            return None
        has_run_epoch_events = starts_epoch and callbacks.act_on("on_epoch_begin", "on_epoch_end")
        return Changes(between_epochs=has_run_epoch_events, outdate_graphs=has_run_epoch_events)

    def prepare_inputs(self, inputs: Iterator[Input]) -> Iterable[Input]:
        return self.step.add_counts(inputs)

    def after_step(self) -> None:
        """Advance the scheduler, run on_step_end, and log. End the epoch too, unless a validation has to come first."""
        trainer = self._trainer
        progress = self._progress
        step = self._handle.step
        if progress.last_step_ended >= step:
            return
        progress.last_step_ended = step
        with self._running_script():
            self._callbacks.call("on_optimizer_step")
            progress.learning_rate = float(trainer.optimizer.param_groups[0].get("lr") or 0)
            if not self._watches_a_score and not self._has_overflowed():
                trainer.lr_scheduler.step()
            trainer.state.global_step = step
            trainer.state.epoch = self._epochs_done()
            if step not in self._config.skip_steps:
                trainer.state.num_input_tokens_seen += self.step.input_tokens
                trainer.state.total_flos += self.step.operations
            self._callbacks.call("on_step_end")
            self._log_if_asked()
            if not trainer.control.should_evaluate:
                self._end_epoch_if_due()

    def wants_validation(self) -> bool:
        return bool(self._trainer.control.should_evaluate)

    def validate(self) -> dict[str, float]:
        """Run one of training's validations, and return its scores."""
        trainer = self._trainer
        scores = self._world.broadcast(self._scores())
        prefixed = {f"eval_{name}": value for name, value in scores.items()}
        watched = self._config.best_metric
        if trainer.args.metric_for_best_model is not None and watched not in scores:
            raise InputError(
                f"metric_for_best_model is {watched!r}, but the evaluation gives no such value. "
                f"{suggest(watched, scores)}"
            )
        if self._watches_a_score:
            trainer.lr_scheduler.step(scores[watched])
        is_best = trainer._determine_best_metric(metrics=prefixed, trial=None)
        if trainer.args.save_strategy == "best":
            trainer.control.should_save = is_best
        return scores

    def after_validation(self) -> None:
        """End the epoch, if that had to wait for the validation, and note whether a callback has ended the run."""
        trainer = self._trainer
        with self._running_script():
            self._end_epoch_if_due()
            if trainer.control.should_evaluate:  # once more in this step, which has its row already
                self._scores()
        if trainer.control.should_training_stop and self._handle.step < self._total_steps:
            self._progress.stopped_by = self._stoppers()

    def wants_checkpoint(self) -> bool:
        return bool(self._trainer.control.should_save)

    def has_finished_early(self) -> bool:
        return self._progress.stopped_by is not None

    def after_last_checkpoint(self, is_finished: bool) -> bool:
        """Load the best weights if the trainer is to, log the run's totals, and run on_train_end."""
        trainer = self._trainer
        if not is_finished or self._has_ended:
            return self._has_changed_weights
        self._has_ended = True
        keys = trainer.model.state_dict().keys()
        loads_best = trainer.args.load_best_model_at_end and trainer.state.best_metric is not None
        if loads_best:
            self._handle.load_best_weights()
        trainer._total_loss_scalar += self._progress.window.get("loss", (0.0, 0.0))[0]
        trainer._initial_global_step = 0
        self._callbacks.prepare_for("on_train_end")
        with self._handle.running_user_code():
            trainer._finalize_training(None, self._total_steps * self._config.batch_size, self._start_time)
        if self._world.broadcast(trainer.model.state_dict().keys() != keys):
            self._handle.say("on_train_end has rebuilt the model. The run has it as it was.")
            return False
        self._has_changed_weights = loads_best or self._callbacks.act_on("on_train_end")
        return self._has_changed_weights

    def take_step(self, step: FinishedStep) -> None:
        """Turn a step's values into those that the trainer logs."""
        trainer = self._trainer
        progress = self._progress
        sums = step.sums
        if "loss" not in sums:  # it is one of skip_steps
            return
        sums["loss"] = (metrics.means(sums)["loss"], 1.0)  # a short step counts as much as a full one
        progress.gradient_norm = sums["grad_norm"][0] if "grad_norm" in sums else None
        tokens = sums.pop(NUM_TOKENS, None)
        progress.window = metrics.add_up([progress.window, sums])
        progress.window.pop("grad_norm", None)
        if tokens is not None:
            trainer._total_train_tokens += int(tokens[0])
            if step.number % self._config.log_every == 0 or step.number == self._total_steps:
                sums[NUM_TOKENS] = (trainer._total_train_tokens, 1.0)  # only once in a row, which takes the mean

    def evaluate(self, dataset: Any) -> dict[str, float]:
        """Return what the trainer's `evaluate` gives, without the prefix `eval_` and without timings."""
        trainer = self._trainer
        if dataset is None and trainer.eval_dataset is None:
            raise InputError("There is nothing to evaluate. Pass a dataset, or give the trainer an eval_dataset.")
        for name in refusals.changed_fields(trainer.args, ["bf16_full_eval", "fp16_full_eval"]):
            raise InputError(f"{name} converts the model's weights for good. Call the trainer's own evaluate() for it.")
        # The callbacks and the trainer's history are left out. They belong to the run, and early stopping would count.
        with (
            compat.replaced(trainer.callback_handler, "callbacks", []),
            compat.replaced(trainer.state, "log_history", []),
        ):
            return self._world.broadcast(self._scores(dataset))

    # What the trainer does between steps

    @contextmanager
    def _running_script(self) -> Iterator[None]:
        """Enter this around the callbacks. What they log through the trainer goes into the run's log too."""
        history = self._trainer.state.log_history
        self._entries_seen = len(history)
        with self._handle.running_user_code():
            yield
        self._write_new_entries()

    def _write_new_entries(self, known: Iterable[str] = ()) -> None:
        """Log what has been added to the trainer's history, apart from the `known` names. Their rows are Lockstep's."""
        history = self._trainer.state.log_history
        for entry in history[self._entries_seen :]:
            values = {name: value for name, value in _numbers(entry).items() if name not in known}
            self._handle.log(self._handle.step, values.items())
        self._entries_seen = len(history)

    def _log_if_asked(self) -> None:
        trainer = self._trainer
        progress = self._progress
        step = self._handle.step
        if not trainer.control.should_log or step <= trainer._globalstep_last_logged:
            return
        self._handle.flush()
        logs: dict[str, Any] = {"loss": math.nan} | metrics.means(progress.window)
        if progress.gradient_norm is not None:
            logs["grad_norm"] = progress.gradient_norm
        logs["learning_rate"] = progress.learning_rate
        if hasattr(trainer, "_total_train_tokens"):
            logs[NUM_TOKENS] = trainer._total_train_tokens
        trainer._total_loss_scalar += progress.window.get("loss", (0.0, 0.0))[0]
        trainer._globalstep_last_logged = step
        progress.window = {}

        has_row = step % self._config.log_every == 0 or step == self._total_steps
        known = list(logs) if has_row else []
        self._write_new_entries()
        if type(trainer).log.__module__.partition(".")[0] not in ("transformers", "trl"):
            self._handle.make_room()
        self._callbacks.prepare_for("on_log")
        trainer.log(logs, self._start_time)
        self._callbacks.agree_after("on_log")
        self._write_new_entries(known)

    def _end_epoch_if_due(self) -> None:
        """Run on_epoch_end at the end of an epoch, or of the run."""
        _, ends_epoch = self._handle.epoch
        step = self._handle.step
        is_due = ends_epoch or self._trainer.control.should_training_stop
        if is_due and self._progress.last_epoch_end < step:
            self._progress.last_epoch_end = step
            if self._callbacks.act_on("on_epoch_end"):
                self._handle.check_graphs()
            self._callbacks.call("on_epoch_end")
            self._log_if_asked()

    def _scores(self, dataset: Any = None) -> dict[str, float]:
        """Run the trainer's `evaluate`, and return its numbers under the names that Lockstep logs them by."""
        trainer = self._trainer
        device = self._handle.device
        self._handle.flush()
        self._handle.make_room()
        with seeds.preserved(device), models.in_eval_mode(trainer.model):
            seeds.reseed(seeds.derive(self._config.seed, "evaluate"), device)
            with evaluation.shared_out(trainer, self._handle, self._world):
                scores = trainer.evaluate() if dataset is None else trainer.evaluate(dataset)
        self._callbacks.agree_after("on_evaluate")
        trainer.control.should_evaluate = False
        self._entries_seen = len(trainer.state.log_history)
        return {name.removeprefix("eval_"): value for name, value in _numbers(scores).items()}

    @property
    def _watches_a_score(self) -> bool:
        return isinstance(self._trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR)

    def _has_overflowed(self) -> bool:
        """Return whether fp16 has skipped the update. The trainer's schedule then stands still."""
        if self._config.precision != "fp16":
            return False
        self._handle.flush()
        return self._progress.gradient_norm is None

    def _epochs_done(self) -> float:
        """Return the trainer's `state.epoch`."""
        config = self._config
        place = self._order.place(self._handle.step)
        micro_batches_in_step = config.batch_size // (config.micro_batch_size or config.batch_size)
        in_epoch = self._data.micro_batches or self._total_steps * micro_batches_in_step
        return place.epoch + place.start // self._order.batch_size * micro_batches_in_step / in_epoch

    def _stoppers(self) -> str:
        """Return what an early end holds for: these callbacks, in this run and not in a branch of it."""
        return f"{self._callbacks.describe()} {self._config.branch_from}"

    # Checkpoints

    def has_leaders_state(self) -> bool:
        return self._callbacks.are_alike

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {name: getattr(trainer.state, name) for name in _SAVED_OF_STATE}
        history = [
            {name: entry[name] for name in entry if not name.endswith(_TIMINGS)} for entry in trainer.state.log_history
        ]
        return {
            "progress": vars(self._progress),
            "state": state | {"log_history": json.dumps(history, default=str)},
            "control": dict(vars(trainer.control)),
            "owners": self._callbacks.names(),
            "attributes": self._callbacks.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        self._progress = _Progress(**saved["progress"])
        if self._progress.stopped_by != self._stoppers():
            self._progress.stopped_by = None
        vars(trainer.state).update(saved["state"], log_history=json.loads(saved["state"]["log_history"]))
        vars(trainer.control).update(saved["control"])
        # The run may be longer now, or have other callbacks.
        is_over = self.has_finished_early() or trainer.state.global_step >= self._total_steps
        trainer.control.should_training_stop = is_over
        self._callbacks.load_state_dict(saved["attributes"], saved["owners"])


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the values that are numbers, apart from timings, the step and the epoch."""
    return {
        name: float(value)
        for name, value in values.items()
        if isinstance(value, numbers.Real) and not name.endswith(_TIMINGS) and name not in ("step", "epoch")
    }
