"""Validating during a run: when, with which weights, and keeping the best of them."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from lockstep.compute import models
from lockstep.compute.buffers import Buffers
from lockstep.compute.metrics import RESERVED
from lockstep.data import seeds
from lockstep.errors import InputError
from lockstep.job.arguments import prefix
from lockstep.job.console import describe_values
from lockstep.job.evaluation import Evaluator
from lockstep.optim.best import Best
from lockstep.run.layout import BEST
from lockstep.training.build import Training

Scores = dict[str, float]


class Validator:
    """A signal that cuts a validation short raises SignalledError on all ranks."""

    def __init__(self, training: Training, evaluator: Evaluator, has_body: bool) -> None:
        self._training, self._runtime, self._state = training, training.runtime, training.state
        self._evaluator, self._given, self._goal, self._has_body = evaluator, training.given, training.goal, has_body

    def check_metric(self, training_names: set[str]) -> None:
        """Look for `best_metric` now, and not only in the first validation."""
        given, names = self._given, self._runtime.world.broadcast(training_names)
        expected = {prefix(own) + name for own in given.val_sets for name in names if given.val_step is None}
        if given.val is not None and given.validate is None and self._goal.find(expected) is None:
            self._watched(self._evaluator.evaluate(given.val_sets, self._state.step, sample=True))

    def is_due(self, ends_epoch: bool) -> bool:
        state, every = self._state, self._runtime.config.eval_every
        feeds_schedule = ends_epoch and any(schedule.watches and schedule.by_epoch for schedule in state.schedules)
        return self._given.is_validated and (feeds_schedule or (state.step % every == 0 if every else ends_epoch))

    def save_weights(self, name: str) -> None:
        """Write the weights that validation sees: the moving average, if there is one."""
        state = self._state
        with state.modes.using(training=False):
            self._training.checkpointer.save_weights(name, state.average.entries(models.entries(state.model)))

    def run(self) -> tuple[Best, tuple[int, Scores]]:
        """Score the weights, log that, and write them if they are the best. Returns the best so far, and the scores."""
        runtime, reporter, step = self._runtime, self._training.reporter, self._state.step
        reporter.flush()
        runtime.clock.lap("other")
        check_graphs, caught = self._has_body or step == self._training.end, self._training.votes.caught
        with self._state.scoring():
            if self._state.validation is None:
                self._training.checks.before_first_validation()
            scores = self._evaluator.evaluate(self._given.val_sets, step, caught, check_graphs=check_graphs)
            if self._given.validate is not None:
                scores |= self._users_scores(scores)
        runtime.clock.lap("validation")
        best = self._state.best
        if name := self._watched(scores):
            best = best.after(scores[name], step, self._goal.is_higher_better())
        epoch, _ = self._training.order.epoch_after(step)
        reporter.add(step, "val", {"epoch": epoch} | scores)
        reporter.flush()
        shown = describe_values({name: value for name, value in scores.items() if name.split("/")[-1] != "count"})
        if scores:
            runtime.console.say(f"epoch {epoch}  step {step}  val {shown}{'  (best)' if best.step == step else ''}")
        if best.step == step:
            self.save_weights(BEST)
        return best, (step, scores)

    def _watched(self, scores: Scores) -> str | None:
        """The name of the value that picks the best weights. With no loss and no other choice, there are none."""
        if self._goal.metric != "loss" or self._runtime.config.patience or self._goal.find(scores):
            return self._goal.require(scores)
        self._runtime.notices.say("Validation gives no loss, so no best weights are kept. best_metric would pick some.")
        return None

    def _users_scores(self, others: Scores) -> Scores:
        runtime, model = self._runtime, self._state.model
        with seeds.preserved(runtime.device), models.in_eval_mode(model), Buffers(model).restored():
            seeds.reseed(seeds.derive(runtime.config.seed, "validate"), runtime.device)
            with runtime.watchdog.counting_any_work():
                given = self._given.validate(self._training.owner())
        given = {} if given is None else given  # it may only log pictures
        if not isinstance(given, Mapping):
            raise InputError(f'validate returned a {type(given).__name__}. Return a dict, as in {{"auroc": 0.9}}.')
        first, *rest = runtime.world.all_gather({name: _score(name, value, others) for name, value in given.items()})
        for rank, own in enumerate(rest, 1):
            for name in first | own:
                here, there = first.get(name), own.get(name)
                if here != there and not (here and there and math.isnan(here) and math.isnan(there)):
                    raise InputError(
                        f"validate gave {name} = {here} on rank 0, but {there} on rank {rank}. It is called on every "
                        "rank, and must give all the same values. Compute them from trainer.predict or "
                        "trainer.evaluate, which give every rank the whole result."
                    )
        return first


def _score(name: Any, value: Any, others: Scores) -> float:
    if not isinstance(name, str) or name in {*RESERVED} - {"count"} or name in others:
        raise InputError(f"validate returned a value named {name!r}, which the validation row has already. Rename it.")
    if not isinstance(value, numbers.Real) and math.prod(getattr(value, "shape", [0])) != 1:
        got = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise InputError(f"validate's {name!r} {got}. Return one number for each name.")
    return float(value.item() if hasattr(value, "item") else value)
