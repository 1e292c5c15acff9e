"""One part of a step that has several, as in a GAN. This module does not import torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.errors import InputError


@dataclass(frozen=True)
class Phase:
    """A loss with its own optimizers. A Trainer's phases run in order on the same batch, each with its own update.

    Example:
        phases={
            "critic": Phase(step=critic_step, optimizer=lambda gan: Adam(gan.critic.parameters())),
            "generator": Phase(step=generator_step, optimizer=lambda gan: Adam(gan.generator.parameters()), every=5),
        }

    Args:
        step: As for a Trainer. Its values are logged under the phase's name, as in `critic/loss`.
        optimizer: Builds an optimizer, or a list of them. Only their parameters get this loss's gradient.
        scheduler: Builds a scheduler for each of them.
        every: Run only on the steps that are multiples of this.
    """

    step: Callable[..., Mapping[str, Any]]
    optimizer: Callable[[Any], Any]
    scheduler: Callable[[Any], Any] | None = None
    every: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or isinstance(self.every, bool) or self.every < 1:
            raise InputError(f"A Phase's every is {self.every!r}. Give a whole number of 1 or more.")
