"""What the three strategies have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import nn

from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import Slot
from lockstep.data.order import Batch, MicroBatch, share


class Reducer(Protocol):
    """Sums a step's micro-batches over all ranks. The loop pushes this rank's into it, one by one."""

    used: bytes
    """For each parameter, whether one of this rank's micro-batches has given it a gradient."""

    def begin(self, batch: Batch) -> None: ...

    def slot(self, micro: MicroBatch) -> Slot:
        """Where the next micro-batch's gradient goes."""

    def add(self, used: bytes) -> None:
        """Note that the last slot has been filled."""

    def exchange(self) -> None:
        """After this rank's last micro-batch: send and receive all that another rank may be waiting for already.

        It comes before the step's vote, which may abandon the step.
        """

    def finish(self, used: bytes) -> Total:
        """The sum over all ranks, given the `used` of all of them together."""

    def abandon(self) -> None:
        """After a failure, which may have left a slot unfilled: release the other ranks, if that can be done."""

    def close(self) -> None: ...


class Strategy:
    """How the model is spread over the ranks. It is built before the optimizer is."""

    needs_fillers = False
    """Whether every rank must run equally many forward and backward passes, through the strategy's wrapper."""
    repeats = True
    """Whether it promises equal bits, so that an audit can expect them."""

    def __init__(self, model: nn.Module, world: World, link: Link) -> None:
        self.model, self.world, self.link = model, world, link

    def share(self, batch: Batch) -> list[MicroBatch]:
        """The micro-batches that this rank runs."""
        own = share(len(batch.micro_batches), self.world.size, self.world.rank)
        return batch.micro_batches[own.start : own.stop]

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        raise NotImplementedError

    def alone(self) -> AbstractContextManager[bool]:
        """Gives whether, inside it, a rank can run the bare model forward and backward without the others."""
        return nullcontext(True)

    def inference(self) -> AbstractContextManager[Callable[..., Any] | None]:
        """Inside this, a rank can run the model without the others. It gives the wrapper to call, if any."""
        return nullcontext()
