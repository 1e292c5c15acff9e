"""Validating during a run: when, with which weights, and keeping the best of them."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lockstep.cluster.signals import Caught
from lockstep.compute import models
from lockstep.compute.buffers import Buffers
from lockstep.compute.metrics import RESERVED
from lockstep.data import seeds
from lockstep.errors import InputError
from lockstep.job.arguments import prefix
from lockstep.job.console import describe_values
from lockstep.job.evaluation import Evaluator
from lockstep.job.plan import Plan
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.optim.best import Best, Goal
from lockstep.reporting.reporter import Reporter
from lockstep.run.layout import BEST

Scores = dict[str, float]


class Validation(NamedTuple):
    """What a run is validated on, and which of the scores picks its best weights."""

    sets: dict[str, Any]
    has_val_step: bool
    more_scores: Callable[[], Any] | None  # the user's `validate`, with its argument
    goal: Goal


class Validator:
    """Runs a loop's validations. A signal that cuts one short raises SignalledError on all ranks."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        state: TrainState,
        validation: Validation,
        evaluator: Evaluator,
        reporter: Reporter,
        *,
        caught: Caught,
        check_scores: Callable[[], None],
        save_weights: Callable[[str], None],
        make_room: Callable[[], None],
        has_body: bool,
        is_wanted: Callable[[], bool] | None,
    ) -> None:
        """`check_scores` runs before the run's first validation. `save_weights` writes a weight file of that name.

        `make_room` frees the GPU's memory that a validation may need.
        With `is_wanted`, only that says when to validate.
        """
        self._runtime = runtime
        self._plan = plan
        self._state = state
        self._validation = validation
        self._goal = validation.goal
        self._evaluator = evaluator
        self._reporter = reporter
        self._caught = caught
        self._check_scores = check_scores
        self._save_weights = save_weights
        self._make_room = make_room
        self._has_body = has_body
        self._is_wanted = is_wanted

    def check_best_metric(self, training_names: set[str]) -> None:
        """Refuse a `best_metric` that validation will not give, now and not an epoch later."""
        validation = self._validation
        if not validation.sets or validation.more_scores is not None:
            return
        leaders_names = self._runtime.world.broadcast(training_names)
        expected = {prefix(set_name) + name for set_name in validation.sets for name in leaders_names}
        if validation.has_val_step or self._goal.find(expected) is None:
            self._watched_name(self._evaluator.evaluate(validation.sets, self._state.step, sample=True))

    def is_due(self, ends_epoch: bool) -> bool:
        """Return whether the step that has just finished is still to be followed by a validation."""
        state = self._state
        if self._is_wanted is not None:
            return self._is_wanted() and not state.is_validated
        every = self._runtime.config.eval_every
        is_scheduled = state.step % every == 0 if every else ends_epoch
        feeds_schedule = ends_epoch and any(schedule.watches and schedule.by_epoch for schedule in state.schedules)
        return (is_scheduled or feeds_schedule) and not state.is_validated

    def is_due_at_end(self) -> bool:
        """Return whether a loop that ends here is still to validate."""
        return self._is_wanted is None and not self._state.is_validated

    def run(self) -> tuple[Best, tuple[int, Scores]]:
        """Score the weights, log that, and write them if they are the best. Return the best so far, and the scores."""
        runtime = self._runtime
        state = self._state
        step = state.step
        self._reporter.flush()
        self._make_room()
        runtime.clock.lap("other")
        with state.scoring():
            if state.validation is None:
                self._check_scores()
            check_graphs = self._has_body or step == self._plan.end
            scores = self._evaluator.evaluate(self._validation.sets, step, self._caught, check_graphs=check_graphs)
            if self._validation.more_scores is not None:
                scores |= self._users_scores(self._validation.more_scores, scores)
                self._reporter.share()  # it may have logged on the leader alone
        runtime.clock.lap("validation")

        best = state.best
        watched = self._watched_name(scores)
        if watched:
            best = best.after(scores[watched], step, self._goal.is_higher_better())
        self._log(scores, is_best=best.step == step)
        if best.step == step:
            self._save_weights(BEST)
        return best, (step, scores)

    def _log(self, scores: Scores, is_best: bool) -> None:
        step = self._state.step
        epoch, _ = self._plan.order.epoch_after(step)
        self._reporter.add(step, "val", {"epoch": epoch} | scores)
        self._reporter.flush()
        if scores:
            shown = describe_values({name: value for name, value in scores.items() if name.split("/")[-1] != "count"})
            self._runtime.console.say(f"epoch {epoch}  step {step}  val {shown}{'  (best)' if is_best else ''}")

    def _watched_name(self, scores: Scores) -> str | None:
        """Return the name of the score that picks the best weights, or None if there is no loss and no other choice."""
        if self._goal.metric != "loss" or self._runtime.config.patience or self._goal.find(scores):
            return self._goal.require(scores)
        self._runtime.notices.say("Validation gives no loss, so no best weights are kept. best_metric would pick some.")
        return None

    def _users_scores(self, validate: Callable[[], Any], earlier: Scores) -> Scores:
        """Call the user's `validate` on every rank, in a way that leaves the model and the generators as they were."""
        runtime = self._runtime
        model = self._state.model
        with seeds.preserved(runtime.device), models.in_eval_mode(model), Buffers(model).restored():
            seeds.reseed(seeds.derive(runtime.config.seed, "validate"), runtime.device)
            with runtime.watchdog.counting_any_work():
                returned = validate()
        if returned is None:  # it may only log pictures
            returned = {}
        if not isinstance(returned, Mapping):
            raise InputError(f'validate returned a {type(returned).__name__}. Return a dict, as in {{"auroc": 0.9}}.')
        scores = {name: _as_score(name, value, earlier) for name, value in returned.items()}
        scores_by_rank = runtime.world.all_gather(scores)
        _check_ranks_agree(scores_by_rank)
        return scores_by_rank[0]


def _as_score(name: Any, value: Any, earlier: Scores) -> float:
    is_taken = name in earlier or (name in RESERVED and name != "count")
    if not isinstance(name, str) or is_taken:
        raise InputError(f"validate returned a value named {name!r}, which the validation row has already. Rename it.")
    if not isinstance(value, numbers.Real) and math.prod(getattr(value, "shape", [0])) != 1:
        got = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise InputError(f"validate's {name!r} {got}. Return one number for each name.")
    return float(value.item() if hasattr(value, "item") else value)


def _check_ranks_agree(scores_by_rank: list[Scores]) -> None:
    leaders = scores_by_rank[0]
    for rank, scores in enumerate(scores_by_rank[1:], 1):
        for name in leaders | scores:
            here = leaders.get(name)
            there = scores.get(name)
            are_both_nan = here is not None and there is not None and math.isnan(here) and math.isnan(there)
            if here != there and not are_both_nan:
                raise InputError(
                    f"validate gave {name} = {here} on rank 0, but {there} on rank {rank}. It is called on every "
                    "rank, and must give all the same values. Compute them from trainer.predict or "
                    "trainer.evaluate, which give every rank the whole result."
                )
