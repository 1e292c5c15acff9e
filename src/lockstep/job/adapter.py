"""The points at which an adapter runs another framework's hooks. A plain Trainer's do nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lockstep.data.conventions import Conventions
from lockstep.data.order import Order
from lockstep.optim.schedule import Schedule


class Wording:
    """The parts of Lockstep's refusals that depend on the framework that the user writes in."""

    place_for_scores = "validate="
    """Where a score of the whole validation set can be computed."""
    way_to_validate = "Give the Trainer a val dataset, or validate=."
    """What gives a run a validation."""

    def name_of(self, value: str) -> str:
        """Return the name under which the user knows one of the step's values."""
        return value

    def way_to_weight(self, value: str) -> str:
        """Return how to write one of the step's values, so that it does not depend on how the batch is cut."""
        return "For a sum, or a mean with a count of its own, return one value an example, or Weighted(total, count)."


class Adapter:
    """Every rank calls each method, in this order."""

    wording = Wording()

    may_stop = False
    """Whether a hook may stop the run, so that the ranks have to vote after it."""

    def use_conventions(self, conventions: Conventions) -> None:
        """Take the rules that the run has begun under, or those of a new run. Nothing has been built yet."""

    def datasets(self) -> dict[str, Any]:
        """Return the adapter's validation datasets, so that a resume can compare them."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Return the adapter's own settings, as plain values. A resume must have the same."""
        return {}

    def plan(self, order: Order, total_steps: int | None) -> None:
        """The model is built, and the optimizers are not yet."""

    def schedules(self, default: Schedule) -> list[Schedule]:
        """Those of one optimizer. No checkpoint has been restored yet."""
        return [default]

    def around_trial(self) -> AbstractContextManager[None]:
        """Entered while a check calls the step, at the start of a launch or for a checkpoint."""
        return nullcontext()

    def before_step(self, follow_changes: Callable[..., None]) -> None:
        """`follow_changes` is the pipeline's."""

    def after_step(self) -> None:
        """A launch repeats this if the last one was cut short in the validation that followed."""

    def after_validation(self) -> None:
        """After each step, with or without one, and before the schedules advance."""

    def after_last_checkpoint(self, is_finished: bool) -> bool:
        """Return whether the model's weights, and not the last checkpoint's, are the ones to publish.

        `is_finished` is false for a run that has only been stopped. A signal and a replay leave this call out.
        """
        return False

    def after_run(self) -> None:
        """The run's files have been written."""
