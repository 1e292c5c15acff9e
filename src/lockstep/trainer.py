"""The Trainer: the loop, and what a script can ask of it."""

import inspect
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from lockstep import unwinding
from lockstep.cluster import world
from lockstep.compute import models
from lockstep.config import Config
from lockstep.data.feeds import check_dataset
from lockstep.errors import InputError, check_call, suggest
from lockstep.parallel import sharing
from lockstep.parts import Given, Parts
from lockstep.progress import Progress
from lockstep.recipe import Recipe
from lockstep.run import redirect
from lockstep.run.console import describe_values
from lockstep.run.reader import WEIGHT_FILES, Run
from lockstep.session import Session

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
        optimizer: Builds the optimizer from the model.
        train: A map-style dataset. Without one, the trainer only evaluates and predicts, and has no run folder.
        val: A map-style dataset, scored each epoch or every `eval_every` steps, and at the end.
        scheduler: Builds a learning-rate scheduler from the optimizer.
        collate: Turns a list of samples into a micro-batch.
        state: Other objects to keep in checkpoints, by name. Each needs `state_dict` and `load_state_dict`.
        info: Plain data to keep in the run folder, such as class names. `Run.info` gives it back.
        recipe: The recipe that built this trainer, whose fields the run folder records.
    """

    def __init__(
        self,
        config: Config,
        *,
        model: Callable[[], nn.Module],
        step: Callable[..., Mapping[str, Any]],
        optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
        train: Any = None,
        val: Any = None,
        scheduler: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        state: Mapping[str, Any] | None = None,
        info: Mapping[str, Any] | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        if not isinstance(config, Config):
            raise InputError(f"config is a {type(config).__name__}. Give a lockstep.Config, as in Config(**values).")
        unwinding.roll_call()
        config, replay = (config, []) if train is None else redirect.for_replay(config)
        given = Given(
            model, step, optimizer, scheduler, train, val, collate, dict(state or {}), dict(info or {}), recipe
        )
        parts = self._parts = Parts(config, given, world.current())
        self._session = None if train is None else Session(parts, replay)
        if self._session is None:
            # A run's own config names the weights that it started from, which are not the ones to evaluate.
            parts.start_weights(None if (Path(config.run_dir) / "run.json").exists() else config.init_from)
            parts.place()
        self._last_loop: Callable[[], Generator[Progress, None, None] | None] = lambda: None
        self._may_be_untrained = self._session is None

    def fit(self) -> dict[str, Any]:
        """Train to the end, and return the content of summary.json."""
        session = self._idle_session()
        for _ in self._loop(session, graphs=self.config.graphs is not False, watched=False):
            pass
        return session.summary

    def steps(self) -> Generator[Progress, None, None]:
        """Train, and yield after each step. A `break` on any rank stops all of them there, as `stop()` does.

        A step's checkpoint is written after the loop's body has run for it. An exception in the body saves nothing.
        """
        session = self._idle_session()
        loop = self._loop(session, graphs=bool(self.config.graphs), watched=True)
        unwinding.watch(loop, session.others_are_stepping)
        self._last_loop = weakref.ref(loop)
        return loop

    def _loop(self, session: Session, graphs: bool, watched: bool) -> Generator[Progress, None, None]:
        left = False
        try:
            with session.run(graphs, watched):
                ending = session.ending_already()
                while ending is None:
                    progress = session.step()
                    if watched and progress is not None:
                        try:
                            yield progress
                        except GeneratorExit:
                            if unwinding.caller_is_raising():
                                raise
                            left = session.stop_asked = True
                        session.training.notice_changes(progress.epoch_end)
                    ending = session.decide()
                session.finish(ending)
        except BaseException as error:
            if left:
                unwinding.exit_with(error)
            raise

    def stop(self) -> None:
        """Stop all ranks after the current step, with a checkpoint and a validation. One rank may call it."""
        self._training_session().stop_asked = True

    def evaluate(self, dataset: Any = None, *, weights: Which | None = None) -> dict[str, float]:
        """The exact mean of each of the step's values over a dataset (unset, `val`), and its `count`.

        All ranks must call this. `weights` defaults to the moving average if there is one, else the last weights.
        """
        dataset = self._parts.given.val if dataset is None else dataset
        if dataset is None:
            raise InputError("There is nothing to evaluate. Pass a dataset, or give the Trainer a val dataset.")
        with self._inference(dataset, weights):
            values = self._parts.pass_over(dataset).evaluate()
        assert not isinstance(values, int)
        return values

    def predict(self, dataset: Any, fn: Callable[[Any, Any], Any], *, weights: Which | None = None) -> Any:
        """`fn(model, batch)` for a whole dataset, joined in dataset order, on the CPU of every rank.

        All ranks must call this. `fn` returns a tensor or a list with an entry for each example, or a tuple or dict of
        those. Tensors whose shapes differ between micro-batches come back as a list with one for each example.
        """
        check_call(fn, "predict's fn", ("model", "batch"), "lambda model, batch: model(batch[0])")
        with self._inference(dataset, weights):
            return self._parts.pass_over(dataset).predict(fn)

    def log(self, values: Mapping[str, Any] | None = None, /, *, split: str = "train", **more: Any) -> None:
        """Add a row to metrics.jsonl and the trackers, at the current step. The leader's values are the ones kept.

        Until training starts there is no file to write to, so the row is printed, and written once there is one.
        """
        values, session = {**(values or {}), **more}, self._session
        if session is not None:
            values = session.training.logbook.add(self.step, split, values)
            session.log_after_run(split, values)
        if session is None or not (session.running or session.summary):
            self.print(f"{split} {describe_values(values)}")

    def log_image(self, name: str, image: Any) -> None:
        """Keep a picture: a PIL image, or a (C, H, W) or (H, W) tensor of bytes or of floats from 0 to 1."""
        session = self._training_session()
        if self.is_leader:
            session.training.logbook.add_picture(self.step, name, image)
            session.log_after_run("train", {})

    def print(self, *values: object, sep: str = " ", end: str = "\n", flush: bool = True) -> None:
        """Print on the leader only, above the progress bar and into train.log."""
        self._parts.console.say(sep.join(map(str, values)), end)

    @property
    def config(self) -> Config:
        return self._parts.config

    @property
    def recipe(self) -> Recipe | None:
        return self._parts.given.recipe

    @property
    def model(self) -> nn.Module:
        """The bare model, on the device."""
        return self._parts.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._training_session().training.optimizer

    @property
    def device(self) -> torch.device:
        return self._parts.device

    @property
    def rank(self) -> int:
        return self._parts.world.rank

    @property
    def world_size(self) -> int:
        return self._parts.world.size

    @property
    def is_leader(self) -> bool:
        return self._parts.world.is_leader

    @property
    def step(self) -> int:
        """The number of finished steps, over all launches."""
        return self._parts.step

    @property
    def steps_per_epoch(self) -> int:
        return self._training_session().training.plan.steps_per_epoch

    @property
    def total_steps(self) -> int | None:
        """None when `time_limit` is the only limit."""
        return self._training_session().training.total_steps

    def _training_session(self) -> Session:
        if self._session is None:
            raise InputError("This Trainer has no train dataset, so it can only evaluate and predict. Pass train=.")
        return self._session

    def _idle_session(self) -> Session:
        """End an earlier loop that a `break` has left open, as one does under a progress bar."""
        if (loop := self._last_loop()) is not None and inspect.getgeneratorstate(loop) == inspect.GEN_SUSPENDED:
            loop.close()
        unwinding.roll_call()  # for another trainer's
        return self._training_session()

    @contextmanager
    def _inference(self, dataset: Any, weights: str | None) -> Iterator[None]:
        check_dataset(dataset, "evaluation")
        if weights is not None and weights not in WEIGHT_FILES:
            raise InputError(f"There are no {weights!r} weights. {suggest(weights, WEIGHT_FILES)}")
        training = self._session and self._session.training
        if weights == "ema" and training and not self.config.ema:
            raise InputError("The run keeps no moving average. Set ema on a new run, or ask for other weights.")
        self._parts.forward.set_step(self.step)
        self._parts.take_threads()
        with self._parts.watchdog:
            unwinding.roll_call()
            if weights is None and self._may_be_untrained:
                self._may_be_untrained = False
                self._parts.note_unused_weights()
            if weights == "best" or (weights is not None and training is None):
                using: Any = self._using_file(weights)
            else:
                using = training.update.using_average() if training and weights != "last" else nullcontext()
            with using:
                yield

    @contextmanager
    def _using_file(self, which: Any) -> Iterator[None]:
        parts, run_dir = self._parts, self._session.folder.path if self._session else self.config.run_dir
        if self._session is not None:
            self._session.training.keeper.wait()
        stored = sharing.from_leader(
            parts.world, lambda: models.fitted(parts.model, Run(run_dir).weights(which), run_dir)
        )
        kept = {key: value.detach().clone() for key, value in models.entries(parts.model).items() if key in stored}
        models.load(parts.model, stored)
        try:
            yield
        finally:
            models.load(parts.model, kept)
