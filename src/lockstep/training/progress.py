"""What `Trainer.steps()` yields."""

from dataclasses import dataclass, field
from typing import Any

from lockstep.optim.update import Stats


@dataclass(frozen=True)
class Progress:
    """The state of the run after one step. It is the same on every rank."""

    step: int
    """The number of finished steps, from 1."""
    epoch: int
    """The epoch that this step was in, from 1."""
    epoch_end: bool
    """Whether this step was the last of its epoch."""
    val: dict[str, float] | None
    """The validation that followed this step, if one did."""
    _loss: Any = field(repr=False, compare=False)

    @property
    def loss(self) -> float:
        """The whole batch's loss, or NaN for a skipped step. On a GPU, reading it waits for the step to finish."""
        total, count, *_ = Stats.of(self._loss)
        return total / count if count else 0.0
