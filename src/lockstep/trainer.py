"""The Trainer: what a script can ask for. The loop itself is in training/loop.py."""

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from lockstep.checks import scoring
from lockstep.cluster import open_loops, replay_request
from lockstep.config import Config
from lockstep.data.checks import check_dataset
from lockstep.data.conventions import Conventions
from lockstep.errors import InputError, check_call, suggest
from lockstep.job import defaults
from lockstep.job.adapter import Adapter
from lockstep.job.arguments import Arguments, named_sets
from lockstep.job.console import describe_values
from lockstep.job.evaluation import Evaluator
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.stopping import ReadError
from lockstep.phase import Phase
from lockstep.replay.inspection import Inspector
from lockstep.run.reader import WEIGHT_FILES
from lockstep.run.remote import download, working_copy
from lockstep.training import build, loop
from lockstep.training.loop import Progress

Which = Literal["last", "ema", "best"]


class Trainer:
    """Trains a model, and resumes the run in `config.run_dir` if there is one. Build it on every rank.

    Example:
        trainer = Trainer(
            Config(run_dir="runs/a", epochs=30, batch_size=128, micro_batch_size=32),
            model=make_model,
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            step=step, train=train_set, val=val_set,
        )
        trainer.fit()

    Args:
        model: Builds the model. It is called after seeding.
        step: `step(model, batch)` returns a dict with a `"loss"`. Each value is one number an example, a scalar mean,
            or a `Weighted`. A third parameter named `step_number` gets the finished steps as a device tensor.
        optimizer: Builds the optimizer from the model, or a list of optimizers that share out its parameters.
        train: A map-style or an iterable dataset. Without one, the trainer only evaluates and predicts, and has no
            run folder.
        val: A dataset, scored each epoch or every `eval_every` steps, and at the end. Or a dict of them.
        sampler: Gives an epoch's indices into `train`, for all ranks together, in place of `shuffle`. It is read once
            an epoch under that epoch's seed, after its `set_epoch`.
        batch_sampler: The same, but it gives a list of indices for each micro-batch. A step has
            `batch_size / micro_batch_size` of them.
        scheduler: Builds a learning-rate scheduler from the optimizer. It is called once for each.
        phases: Several losses, each a `Phase` with its own step and optimizer, in place of those arguments.
        batch_loss: `batch_loss(model, outputs)` computes the loss on the whole batch. The step then returns the
            outputs, as tensors with one row an example.
        val_step: Takes the place of the step in validation and in `evaluate`. It needs no loss.
        validate: `validate(trainer)` returns more scores at each validation, such as ones that are not means.
        collate: Turns a list of samples into a micro-batch.
        state: Other objects to keep in checkpoints, by name. Each needs `state_dict` and `load_state_dict`.
        info: Plain data to keep in the run folder, such as class names. `Run.info` gives it back.
        recipe: The recipe that built this trainer, whose fields the run folder records.
    """

    _adapter = Adapter()  # this one does nothing. AdaptedTrainer has another

    def __init__(
        self,
        config: Config,
        *,
        model: Callable[[], nn.Module],
        step: Callable[..., Any] | None = None,
        optimizer: Callable[[Any], Any] | None = None,
        train: Any = None,
        val: Any = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        scheduler: Callable[[Any], Any] | None = None,
        phases: Mapping[str, Phase] | None = None,
        batch_loss: Callable[..., Mapping[str, Any]] | None = None,
        val_step: Callable[..., Mapping[str, Any]] | None = None,
        validate: Callable[["Trainer"], Mapping[str, Any]] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        state: Mapping[str, Any] | None = None,
        info: Mapping[str, Any] | None = None,
        recipe: Any = None,
    ) -> None:
        if not isinstance(config, Config):
            raise InputError(f"config is a {type(config).__name__}. Give a lockstep.Config, as in Config(**values).")
        open_loops.close_abandoned()
        replay = None
        if train is not None:
            open_loops.close_half_read(working_copy.folder_for(config.run_dir))
            config, replay = replay_request.for_replay(defaults.fill_in(config, train))
        runtime = Runtime(config)
        if train is not None:
            defaults.warn_of_manual_seed(runtime.config, runtime.notices)
        self._runtime = runtime
        self._arguments = Arguments(
            model=model,
            step=step,
            optimizer=optimizer,
            scheduler=scheduler,
            phases=phases,
            batch_loss=batch_loss,
            train=train,
            sampler=sampler,
            batch_sampler=batch_sampler,
            val=val,
            val_step=val_step,
            validate=validate,
            collate=collate,
            state=dict(state or {}),
            info=dict(info or {}),
            recipe=recipe,
            adapter=self._adapter,
        )
        self._training: build.Training | None = None
        with runtime.watchdog.counting_any_work(), runtime.deterministic():
            if train is None:
                # A run's own config names the weights that it started from, which are not the ones to evaluate.
                init_from = None if config.init_from and download.has_run(config.run_dir) else config.init_from
                self._replica = Replica(runtime, self._arguments, Conventions(), init_from, resuming=False)
            else:
                # Only this refers back to the Trainer. Without it, dropping the Trainer frees the GPU's memory at once.
                more_scores = None if validate is None else partial(validate, self)
                self._training = build.build(runtime, self._arguments, more_scores, replay)
                self._replica = self._training.replica
        self._last_loop: Callable[[], open_loops.Steps[Progress] | None] = lambda: None
        self._may_be_untrained = train is None

    def fit(self) -> dict[str, Any]:
        """Train to the end, and return the content of summary.json."""
        training = self._ready_to_train()
        for _ in loop.train(training, self._step_function(training), has_body=False):
            pass
        return training.record.summary

    def steps(self) -> Generator[Progress, None, None]:
        """Train, and yield after each step. A `break` on any rank stops all of them there, as `stop()` does.

        A step's checkpoint is written after the loop's body has run for it. After an exception in the body, the step
        is saved as it was before the body, unless that has changed a tensor. A resume then runs the body for it again.
        """
        training = self._ready_to_train()
        start = partial(loop.train, training, self._step_function(training), has_body=True)
        steps = open_loops.Steps(start, training.votes.others_are_stepping, training.record.store.path)
        self._last_loop = weakref.ref(steps)
        return steps

    def stop(self) -> None:
        """Stop all ranks after the current step, with a checkpoint and a validation. One rank may call it."""
        self._needs_training().votes.stop_asked = True

    def evaluate(self, dataset: Any = None, *, weights: Which | None = None) -> dict[str, float]:
        """Return the exact mean of each of the step's values over a dataset (unset, `val`), and its `count`.

        All ranks must call this. `weights` defaults to the moving average if there is one, else the last weights.
        """
        sets = named_sets(self._arguments.val if dataset is None else dataset)
        if not sets:
            raise InputError("There is nothing to evaluate. Pass a dataset, or give the Trainer a val dataset.")
        with self._evaluating(sets.values(), weights) as evaluator:
            replica = self._replica
            is_unchecked = not all(step.is_settled for step in replica.scoring_steps.values())
            if is_unchecked and replica.scores_by_micro_batch and replica.feeds.conventions.right_by_default:
                scoring.check(self._runtime, replica, sets.values())
            return evaluator.evaluate(sets, self.step)

    def predict(
        self, dataset: Any, fn: Callable[[Any, Any], Any], *, weights: Which | None = None, seed: int | None = None
    ) -> Any:
        """Return `fn(model, batch)` for a whole dataset, joined in dataset order, on the CPU of every rank.

        All ranks must call this. `fn` returns a tensor or a list with an entry for each example, or a tuple or dict of
        those. Tensors whose shapes differ between micro-batches come back as a list with one for each example.

        Every call makes the same random draws, in `fn` and in the dataset, on any number of processes. To sample
        anew, give another `seed`, such as the step's number.
        """
        check_call(fn, "predict's fn", ("model", "batch"), "lambda model, batch: model(batch[0])")
        with self._evaluating([dataset], weights) as evaluator:
            return evaluator.predict(dataset, self.step, fn, seed)

    def log(self, values: Mapping[str, Any] | None = None, /, *, split: str = "train", **more: Any) -> None:
        """Add a row to metrics.jsonl and the trackers, at the current step. The leader's values are the ones kept.

        Until training starts there is no file to write to, so the row is printed, and written once there is one.
        """
        row = {**(values or {}), **more}
        training = self._training
        if training is not None:
            row = training.reporter.add(self.step, split, row)
            if _has_ended(training):
                training.reporter.write_after_run(self.step)
                if split == "test":
                    training.record.add_test(row)
                training.record.store.upload()
        if training is None or not (training.record.in_use or training.record.summary):
            self.print(f"{split} {describe_values(row)}")

    def log_image(self, name: str, image: Any) -> None:
        """Keep a picture: a PIL image, or a (C, H, W) or (H, W) tensor of bytes or of floats from 0 to 1."""
        training = self._needs_training()
        if self.is_leader:
            training.reporter.add_picture(self.step, name, image)
            if _has_ended(training):
                training.reporter.write_after_run(self.step)
                training.record.store.upload()

    def print(self, *values: object, sep: str = " ", end: str = "\n", flush: bool = True) -> None:
        """Print on the leader only, above the progress bar and into train.log."""
        self._runtime.console.say(sep.join(map(str, values)), end)

    @property
    def config(self) -> Config:
        return self._runtime.config

    @property
    def recipe(self) -> Any:
        return self._arguments.recipe

    @property
    def model(self) -> nn.Module:
        """The bare model, on the device."""
        return self._replica.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, in the shape that it was given in: a single one, a list, or a dict by phase."""
        built = {phase.name: phase.as_given for phase in self._needs_training().state.phases}
        return built.get("", built)

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def rank(self) -> int:
        return self._runtime.world.placement.rank

    @property
    def world_size(self) -> int:
        return self._runtime.world.placement.size

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def step(self) -> int:
        """The number of finished steps, over all launches."""
        return self._training.state.step if self._training else 0

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps in an epoch. None for an iterable dataset, whose epochs end where it does."""
        return self._needs_training().plan.order.steps_per_epoch

    @property
    def total_steps(self) -> int | None:
        """The run's length. None if `time_limit` is the only limit, or if `epochs` counts those of a stream."""
        return self._needs_training().plan.total_steps

    def _needs_training(self) -> build.Training:
        if self._training is None:
            raise InputError("This Trainer has no train dataset, so it can only evaluate and predict. Pass train=.")
        return self._training

    def _ready_to_train(self) -> build.Training:
        """End an earlier loop that the script has left open, and return the parts for a new one."""
        steps = self._last_loop()
        if steps is not None and steps.is_paused:
            steps.close()
        open_loops.close_abandoned()  # another trainer's
        return self._needs_training()

    def _step_function(self, training: build.Training) -> loop.TrainStep:
        """Return what the loop is to do with a batch: train on it, or for `lockstep replay`, examine one of them."""
        request = replay_request.inspection()
        if request is None:
            return loop.train_step
        return Inspector(request, self._runtime, self._arguments, training.reporter).run_step

    @contextmanager
    def _evaluating(self, datasets: Iterable[Any], weights: Which | None) -> Iterator[Evaluator]:
        """Check the request, and give the model these weights for the length of the block."""
        for dataset in datasets:
            check_dataset(dataset, "evaluation")
        if weights is not None and weights not in WEIGHT_FILES:
            raise InputError(f"There are no {weights!r} weights. {suggest(weights, WEIGHT_FILES)}")
        if weights == "ema" and self._training and not self.config.ema:
            raise InputError("The run keeps no moving average. Set ema on a new run, or ask for other weights.")
        with self._runtime.working():
            open_loops.close_abandoned()
            if weights is None and self._may_be_untrained:
                self._runtime.world.on_leader(lambda: self._replica.refuse_unused_run(self.config.run_dir))
                self._may_be_untrained = False
            with self._using_weights(weights):
                try:
                    yield Evaluator(self._runtime, self._replica)
                except ReadError as failure:
                    failure.raise_cause()
            self._runtime.announce()

    def _using_weights(self, which: Which | None) -> AbstractContextManager[None]:
        """Return a context in which the model has these weights. A trainer holds the last ones and their average."""
        training = self._training
        if training is None:
            return nullcontext() if which is None else self._replica.using_weights_of(self.config.run_dir, which)
        if which != "best":
            return training.state.scoring(averaged=which != "last")
        training.checkpointer.wait()
        store = training.record.store
        self._runtime.world.on_leader(lambda: store.fetch(store.path / WEIGHT_FILES[which]))
        return self._replica.using_weights_of(store.path, which)


def _has_ended(training: build.Training) -> bool:
    """Return whether a loop has written the summary, and no other is running."""
    return bool(training.record.summary) and not training.record.in_use
