"""The three things that a strategy implements: `Strategy`, `Engine` and `Reducer`.

A `Strategy` stands for one value of `Config.strategy`, and answers what the rest of Lockstep needs to know about it.
It builds an `Engine` around the model, and the engine builds a `Reducer` for each phase.

Neither this module nor a `Strategy`'s own imports torch, because commands that only read a run folder ask them too.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from lockstep.config import STRATEGIES_SUPPORTING, Config

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from lockstep.cluster.notices import Notices
    from lockstep.cluster.world import Link, World
    from lockstep.compute.buffers import Buffers
    from lockstep.compute.metrics import Total
    from lockstep.compute.micro_batch import Slot
    from lockstep.data.order import Batch, MicroBatch
    from lockstep.optim.sharding import Sharding


class Strategy(ABC):
    """What one value of `Config.strategy` means. The answers are the same on any number of processes."""

    name: str
    """The value of `Config.strategy`."""
    promises_equal_bits: bool
    """Whether the result is the same on any number of processes. If so, a step that would break that is refused.
    If not, `check_job` must tell the user, with `notices.leave_promise`."""
    shards_weights = False
    """Whether, on several processes, each holds, saves and loads only a part of the weights.
    They must then be DTensors that are split along dimension 0, in the order of the ranks."""
    supports_graphs = False
    """Whether its steps can be captured in CUDA graphs."""
    supports_channels_last = True
    """Whether convolution weights may be given the channels-last layout."""
    uses_sync_batchnorm_runner = False
    """Whether `sync_batchnorm` is done by `SyncBatchNormRunner`, which holds all of a rank's micro-batches at once."""
    gradient_norm = "torch"
    """A name for the way it computes the gradient's norm. Strategies that differ in this clip to different bits."""

    @property
    def supports_sync_batchnorm(self) -> bool:
        """Whether `Config` accepts `sync_batchnorm` with this strategy."""
        return self.name in STRATEGIES_SUPPORTING["sync_batchnorm"]

    @abstractmethod
    def build_engine(self, model: nn.Module, config: Config, world: World, link: Link, notices: Notices) -> Engine:
        """Move the model to the device, and return the engine that runs it. This comes before the optimizers."""

    def optimizer_sharding(
        self,
        names: dict[nn.Parameter, str],
        all_optimizers: list[Optimizer],
        config: Config,
        world: World,
        link: Link,
        notices: Notices,
    ) -> Callable[[list[Optimizer]], Sharding]:
        """Return a function that spreads the state of one phase's optimizers over the ranks.

        By default every rank keeps all of it, or with `shard_optimizer` the state of the parameters that it owns.
        """
        from lockstep.optim.sharding import Sharding

        if not config.shard_optimizer or world.size == 1:
            return lambda optimizers: Sharding()

        from lockstep.parallel.owners import ByOwner, owners_of

        owners = owners_of(names, all_optimizers, world.size)
        return partial(ByOwner, owners, names, world, link, notices)

    def check_job(  # noqa: B027
        self, config: Config, features: Collection[str], optimizers: list[Optimizer], notices: Notices
    ) -> None:
        """Refuse a job that this strategy cannot train, and tell the user of whatever breaks equal bits.

        `features` has "phases" and "batch_loss" if the Trainer was given those arguments.
        """

    def why_bits_differ_from(self, previous: Strategy, uses_norm: bool, wants_channels_last: bool) -> str | None:
        """Return why a run that resumes with this strategy gets other bits than it would with `previous`, if it does.

        A strategy that does not promise equal bits has said so already, in `check_job`.
        """
        if not (self.promises_equal_bits and previous.promises_equal_bits):
            return None
        if uses_norm and self.gradient_norm != previous.gradient_norm:
            return f"the strategy was {previous.name}, and {self.name} rounds the gradient's norm otherwise"
        if wants_channels_last and self.supports_channels_last != previous.supports_channels_last:
            supporting = self if self.supports_channels_last else previous
            return f"the strategy was {previous.name}, and only {supporting.name} makes convolutions channels-last"
        return None


class Engine(ABC):
    """Runs one model on this rank, together with the other ranks.

    On one process there is nothing to send or to shard, so `build_engine` must return the engine of `exact` there.
    Ask the `Strategy`, not the engine, for anything that decides the bits.
    """

    needs_fillers = False
    """Whether every rank must run equally many forward and backward passes, through the engine's wrapper."""
    can_be_audited = True
    """Whether a micro-batch can be run again outside a step, and must then give the same bits on every rank."""

    @abstractmethod
    def share(self, batch: Batch) -> list[MicroBatch]:
        """Return the micro-batches that this rank runs. Rank 0 must get the first, as `Buffers.share` expects."""

    @abstractmethod
    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        """Return a reducer that sums the gradients of these parameters, and the changes to the buffers.

        Buffers that cannot be averaged are not summed. The reducer calls `Buffers.share` for those.
        """

    def alone(self) -> AbstractContextManager[bool]:
        """Let this rank run the bare model forward and backward without the others. Yield whether that is possible."""
        return nullcontext(True)

    def inference(self) -> AbstractContextManager[Callable[..., Any] | None]:
        """Let this rank run any number of forward passes. Yield the wrapper to call the model through, if any."""
        return nullcontext()


class Reducer(Protocol):
    """Sums a step's micro-batches over all ranks.

    In each step the loop calls `begin`, then `slot` and `add` for each of this rank's micro-batches, then `exchange`,
    and after the vote `finish`.
    """

    used: bytes
    """One flag for each parameter: whether one of this rank's micro-batches has given it a gradient."""

    def begin(self, batch: Batch) -> None:
        """Start a new sum."""

    def slot(self, micro: MicroBatch) -> Slot:
        """Return the place where the next micro-batch's gradient goes."""

    def add(self, used: bytes) -> None:
        """Note that the last slot has been filled, with gradients for the parameters that `used` flags."""

    def exchange(self) -> None:
        """Complete whatever communication the backward pass has started.

        The vote comes next, and may give the step up. `finish` is then never called, so no rank may be left waiting.
        """

    def finish(self, used: bytes) -> Total:
        """Return the sum over all ranks. `used` flags the parameters that have a gradient on any rank."""

    def abandon(self) -> None:
        """Release the other ranks, if that can be done, after a failure that may have left a slot unfilled."""

    def close(self) -> None:
        """Free the reducer's memory, hooks and threads."""


def count_rounds(batch: Batch, ranks: int) -> int:
    """Return how many micro-batches the busiest rank runs."""
    return -(-len(batch.micro_batches) // ranks)


def with_fillers(micro_batches: list[MicroBatch], batch: Batch, ranks: int) -> list[MicroBatch]:
    """Make a rank's micro-batches as many as the busiest rank's, with fillers whose results are dropped."""
    filler = batch.micro_batches[0]._replace(filler=True)
    return micro_batches + [filler] * (count_rounds(batch, ranks) - len(micro_batches))
