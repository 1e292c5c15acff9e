"""The Trainer: what a script can ask for. The loop itself is in training/loop.py."""

import copy
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.data import IterableDataset

from lockstep import compat
from lockstep.checks import scoring
from lockstep.cluster import open_loops, replay_request
from lockstep.compute import models
from lockstep.config import Config, is_set, with_defaults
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
from lockstep.replay.inspection import pipeline_for
from lockstep.run import manifest
from lockstep.run.reader import WEIGHT_FILES, Run
from lockstep.training import build, loop
from lockstep.training.progress import Progress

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

    _hooks = Adapter()  # an adapter sets its own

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
            open_loops.close_half_read(config.run_dir)
            config = with_defaults(config, defaults.of_run(config))
            if not config.shuffle and not isinstance(train, IterableDataset):
                config = with_defaults(config, {"drop_last": False})  # or the same last samples would never be read
            config, replay = replay_request.for_replay(config)
        runtime = self._runtime = Runtime(config)
        if train is not None:
            _warn_of_manual_seed(runtime)
        given = self._given = Arguments(
            model=model, step=step, optimizer=optimizer, scheduler=scheduler, phases=phases, batch_loss=batch_loss,
            train=train, val=val, val_step=val_step, validate=validate, collate=collate, state=dict(state or {}),
            info=dict(info or {}), recipe=recipe, sampler=sampler, batch_sampler=batch_sampler, adapter=self._hooks,
        )  # fmt: skip
        # A run's own config names the weights that it started from, which are not the ones to evaluate.
        init_from = None if (Path(config.run_dir) / "run.json").exists() else config.init_from
        with runtime.watchdog.counting_any_work(), runtime.deterministic():
            training = self._training = None if train is None else build.build(runtime, given, self._as_owner(), replay)
            self._replica = training.replica if training else Replica(runtime, given, Conventions(), init_from, False)
        self._last_loop: Callable[[], open_loops.Steps[Progress] | None] = lambda: None
        self._may_be_untrained = self._training is None

    def fit(self) -> dict[str, Any]:
        """Train to the end, and return the content of summary.json."""
        training = self._ready_to_train()
        for _ in loop.train(training, has_body=False, pipeline_for=pipeline_for):
            pass
        return training.record.summary

    def steps(self) -> Generator[Progress, None, None]:
        """Train, and yield after each step. A `break` on any rank stops all of them there, as `stop()` does.

        A step's checkpoint is written after the loop's body has run for it. After an exception in the body, the step
        is saved as it was before the body, unless that has changed a tensor. A resume then runs the body for it again.
        """
        training = self._ready_to_train()
        start = partial(loop.train, training, has_body=True, pipeline_for=pipeline_for)
        steps = open_loops.Steps(start, training.votes.others_are_stepping, training.record.store.path)
        self._last_loop = weakref.ref(steps)
        return steps

    def stop(self) -> None:
        """Stop all ranks after the current step, with a checkpoint and a validation. One rank may call it."""
        self._needs_training().votes.stop_asked = True

    def evaluate(self, dataset: Any = None, *, weights: Which | None = None) -> dict[str, float]:
        """The exact mean of each of the step's values over a dataset (unset, `val`), and its `count`.

        All ranks must call this. `weights` defaults to the moving average if there is one, else the last weights.
        """
        if not (sets := named_sets(self._given.val if dataset is None else dataset)):
            raise InputError("There is nothing to evaluate. Pass a dataset, or give the Trainer a val dataset.")
        with self._evaluating(sets.values(), weights) as evaluator:
            replica = self._replica
            is_unchecked = not all(step.is_settled for step in replica.scoring_steps.values())
            if is_unchecked and replica.scores_by_micro_batch and replica.feeds.conventions.right_by_default:
                scoring.check(self._runtime, replica, sets.values())
            return evaluator.evaluate(sets, self.step)

    def predict(self, dataset: Any, fn: Callable[[Any, Any], Any], *, weights: Which | None = None) -> Any:
        """`fn(model, batch)` for a whole dataset, joined in dataset order, on the CPU of every rank.

        All ranks must call this. `fn` returns a tensor or a list with an entry for each example, or a tuple or dict of
        those. Tensors whose shapes differ between micro-batches come back as a list with one for each example.
        """
        check_call(fn, "predict's fn", ("model", "batch"), "lambda model, batch: model(batch[0])")
        with self._evaluating([dataset], weights) as evaluator:
            return evaluator.predict(dataset, self.step, fn)

    def log(self, values: Mapping[str, Any] | None = None, /, *, split: str = "train", **more: Any) -> None:
        """Add a row to metrics.jsonl and the trackers, at the current step. The leader's values are the ones kept.

        Until training starts there is no file to write to, so the row is printed, and written once there is one.
        """
        values, training = {**(values or {}), **more}, self._training
        if training is not None:
            values = training.reporter.add(self.step, split, values)
            if self._write_after_run(training) and split == "test":
                training.record.add_test(values)
        if training is None or not (training.record.in_use or training.record.summary):
            self.print(f"{split} {describe_values(values)}")

    def log_image(self, name: str, image: Any) -> None:
        """Keep a picture: a PIL image, or a (C, H, W) or (H, W) tensor of bytes or of floats from 0 to 1."""
        training = self._needs_training()
        if self.is_leader:
            training.reporter.add_picture(self.step, name, image)
            self._write_after_run(training)

    def print(self, *values: object, sep: str = " ", end: str = "\n", flush: bool = True) -> None:
        """Print on the leader only, above the progress bar and into train.log."""
        self._runtime.console.say(sep.join(map(str, values)), end)

    @property
    def config(self) -> Config:
        return self._runtime.config

    @property
    def recipe(self) -> Any:
        return self._given.recipe

    @property
    def model(self) -> nn.Module:
        """The bare model, on the device."""
        return self._replica.model

    @property
    def optimizer(self) -> Any:
        """In the shape that it was given in: one optimizer, a list, or a dict by phase."""
        built = {phase.name: phase.as_given for phase in self._needs_training().state.phases}
        return built.get("", built)

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def rank(self) -> int:
        return self._runtime.world.rank

    @property
    def world_size(self) -> int:
        return self._runtime.world.size

    @property
    def is_leader(self) -> bool:
        return self._runtime.world.is_leader

    @property
    def step(self) -> int:
        """The number of finished steps, over all launches."""
        return self._training.state.step if self._training else 0

    @property
    def steps_per_epoch(self) -> int | None:
        """None for an iterable dataset, whose epochs end where it does."""
        return self._needs_training().order.steps_per_epoch

    @property
    def total_steps(self) -> int | None:
        """None when `time_limit` is the only limit, or when `epochs` counts those of an iterable dataset."""
        return self._needs_training().total_steps

    def _as_owner(self) -> Callable[[], "Trainer | None"]:
        """A loop may outlive the script's last reference. Without `validate`, no cycle keeps the GPU's memory."""
        return (lambda: self) if self._given.validate else lambda: None

    def _needs_training(self) -> build.Training:
        if self._training is None:
            raise InputError("This Trainer has no train dataset, so it can only evaluate and predict. Pass train=.")
        return self._training

    def _ready_to_train(self) -> build.Training:
        """End an earlier loop that the script has left open."""
        steps = self._last_loop()
        if steps is not None and steps.is_paused:
            steps.close()
        open_loops.close_abandoned()  # another trainer's
        return self._needs_training()

    def _write_after_run(self, training: build.Training) -> bool:
        if has_ended := bool(training.record.summary) and not training.record.in_use:
            training.reporter.write_after_run(self.step)
        return has_ended

    @contextmanager
    def _evaluating(self, datasets: Iterable[Any], weights: Which | None) -> Iterator[Evaluator]:
        for dataset in datasets:
            check_dataset(dataset, "evaluation")
        if weights is not None and weights not in WEIGHT_FILES:
            raise InputError(f"There are no {weights!r} weights. {suggest(weights, WEIGHT_FILES)}")
        if weights == "ema" and self._training and not self.config.ema:
            raise InputError("The run keeps no moving average. Set ema on a new run, or ask for other weights.")
        with self._runtime.working():
            open_loops.close_abandoned()
            if weights is None and self._may_be_untrained:
                self._runtime.world.on_leader(self._refuse_unused_weights)
                self._may_be_untrained = False
            if weights == "best" or (weights is not None and self._training is None):
                using: Any = self._using_file(weights)
            else:
                using = self._training.state.scoring(weights != "last") if self._training else nullcontext()
            with using:
                try:
                    yield Evaluator(self._runtime, self._replica)
                except ReadError as failure:
                    failure.raise_own()
            self._runtime.announce()

    @contextmanager
    def _using_file(self, which: Which) -> Iterator[None]:
        model, run_dir = self.model, self._training.record.store.path if self._training else self.config.run_dir
        if self._training is not None:
            self._training.checkpointer.wait()
        stored = self._replica.from_leader(
            self._runtime, lambda: models.fitted(model, Run(run_dir).weights(which), run_dir)
        )
        live = {key: value for key, value in models.entries(model).items() if key in stored}
        kept = {key: own.detach().clone() if torch.is_tensor(own) else copy.deepcopy(own) for key, own in live.items()}
        models.load(model, stored)
        try:
            yield
        finally:
            models.load(model, kept)

    def _refuse_unused_weights(self) -> None:
        """The user of a trainer that only evaluates may expect it to have loaded the run in its folder."""
        run_dir = Path(self.config.run_dir)
        if not (run_dir / "run.json").exists():
            return
        run = Run(run_dir)
        live = {key: value for key, value in models.entries(self.model).items() if torch.is_tensor(value)}
        steps = [None, *reversed([manifest.step_of(path) for path in run.checkpoints()])]
        fits = False
        for step, which in itertools.product(steps, WEIGHT_FILES):
            with suppress(InputError):  # the run has no such weights, or they are another model's
                stored = models.fitted(self.model, run.weights(which, step=step), run_dir)  # type: ignore[arg-type]
                fits = True
                if all(_has_values(live[key], stored[key]) for key in live.keys() & stored.keys()):
                    return
        if fits:
            raise InputError(
                f"{run_dir} holds a trained run, but a Trainer without train= does not load it: this model has the "
                "weights that its function gave it.\nFor the run's, pass weights='last' or weights='best'. "
                "To use the model as it is, give the Config another run_dir."
            )


def _has_values(live: torch.Tensor, stored: torch.Tensor) -> bool:
    rows = stored[compat.rows_of(live)] if compat.is_sharded(live) else stored
    return torch.equal(compat.local(live).cpu(), rows.to(live.dtype))


def _warn_of_manual_seed(runtime: Runtime) -> None:
    """Two runs that differ only in the script's own torch.manual_seed() would be the same run."""
    seed = torch.initial_seed()
    is_the_scripts = seed < 2**32 and seed != models.last_seed  # torch's own first seed is far larger, as are ours
    if is_the_scripts and seed != runtime.config.seed and not is_set(runtime.config, "seed"):
        runtime.notices.warn(
            f"the script has called torch.manual_seed({seed}), but Config's seed decides the weights, the order and "
            f"every draw, and that is {runtime.config.seed}. Write Config(seed={seed})."
        )
