"""Validating during a run: when, with which weights, and keeping the best of them."""

from collections.abc import Sequence

from lockstep.compute import models
from lockstep.compute.best import Best, check_metric, higher_is_better
from lockstep.loop.build import Training
from lockstep.loop.console import describe_values
from lockstep.loop.evaluation import Evaluator
from lockstep.run.checkpoints import BEST

Scores = dict[str, float]


class Validator:
    """A signal that cuts a validation short raises SignalledError on all ranks."""

    def __init__(self, training: Training, evaluator: Evaluator, has_body: bool) -> None:
        self._training, self._runtime, self._state = training, training.runtime, training.state
        self._evaluator, self._val, self._has_body = evaluator, training.given.val, has_body

    def check_metric(self, training_names: Sequence[str]) -> None:
        """Look for `best_metric` now, and not only in the first validation."""
        config = self._runtime.config
        if self._val is not None and config.best_metric not in self._runtime.world.broadcast(training_names):
            check_metric(config, list(self._evaluator.evaluate(self._val, self._state.step, sample=True)))

    def run_if_due(self, ends_epoch: bool) -> Scores | None:
        state, every = self._state, self._runtime.config.eval_every
        feeds_schedule = ends_epoch and state.schedule.watches is not None and state.schedule.by_epoch
        if self._val is None or not (feeds_schedule or (state.step % every == 0 if every else ends_epoch)):
            return None
        state.best, state.validation = self._run()
        return state.validation[1]

    def run_closing(self) -> tuple[Best, tuple[int, Scores] | None]:
        """At the end of a launch, unless that step has just been validated. It changes no state."""
        state = self._state
        if self._val is None or (state.validation is not None and state.validation[0] == state.step):
            return state.best, state.validation
        return self._run()

    def save_weights(self, name: str) -> None:
        """Write the weights that validation sees: the moving average, if there is one."""
        self._training.checkpointer.save_weights(name, self._state.update.averaged(models.entries(self._state.model)))

    def _run(self) -> tuple[Best, tuple[int, Scores]]:
        runtime, reporter, step = self._runtime, self._training.reporter, self._state.step
        reporter.flush()
        runtime.clock.lap("other")
        is_last = self._has_body or step == self._training.end
        with self._state.update.using_average():
            scores = self._evaluator.evaluate(self._val, step, self._training.votes.caught, check_graphs=is_last)
        runtime.clock.lap("validation")
        check_metric(runtime.config, list(scores))
        best = self._state.best.after(scores[runtime.config.best_metric], step, higher_is_better(runtime.config))
        epoch, _ = self._training.order.epoch_after(step)
        reporter.add(step, "val", {"epoch": epoch} | scores)
        reporter.flush()
        shown = describe_values({name: value for name, value in scores.items() if name != "count"})
        runtime.console.say(f"epoch {epoch}  step {step}  val {shown}{'  (best)' if best.step == step else ''}")
        if best.step == step:
            self.save_weights(BEST)
        return best, (step, scores)
