"""What the three strategies have in common."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from lockstep.compute.forward import Forward
from lockstep.compute.metrics import Outcome
from lockstep.compute.replay import Recorder
from lockstep.config import Config
from lockstep.data.feeds import Feed
from lockstep.data.plan import MicroBatch

if TYPE_CHECKING:
    from lockstep.cluster.world import Link, World


@dataclass
class Job:
    """What a strategy needs for as long as a training loop runs."""

    forward: Forward
    feed: Feed
    backward_scale: torch.Tensor
    recorder: Recorder | None
    report: Callable[[MicroBatch, Outcome, float], None]  # a micro-batch's values, and its seconds of waiting
    say: Callable[[str], None]
    leave_promise: Callable[[str], None]


class Strategy(Protocol):
    """Built from the bare model, before the optimizer is."""

    def share(self, count: int) -> list[int | None]:
        """Which of a step's micro-batches this rank runs. None is a filler."""

    def start(self, job: Job | None) -> None:
        """Get ready for a loop, or with None, free what the last one held. Also called when parameters are frozen."""

    def gradients(self, work: Iterator[tuple[MicroBatch, Any]], count: int, examples: int, epoch: int) -> torch.Tensor:
        """Run this rank's share. Leave the sum over all ranks in `.grad`, and return the loss's total and count."""

    def inference(self) -> AbstractContextManager[Callable[..., Any]]:
        """Gives `call(function, *arguments)`, which runs `function(model, *arguments)` without the other ranks."""


def choose(model: nn.Module, config: Config, world: "World", link: "Link") -> Strategy:
    if config.strategy == "ddp" and world.size > 1:
        from lockstep.parallel.ddp import Ddp

        return Ddp(model, config, world, link)
    if config.strategy == "fsdp" and world.size > 1:
        from lockstep.parallel.fsdp import Fsdp

        return Fsdp(model, world, link)
    from lockstep.parallel.exact import Exact

    return Exact(model, world, link)
