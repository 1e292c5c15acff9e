"""Which samples and which seed each micro-batch has, and which rank runs it. Pure."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lockstep.data.seeds import derive


class MicroBatch(NamedTuple):
    """The unit of work. Nothing in it depends on the number of ranks."""

    number: int  # within its step, or within an evaluation
    order: np.ndarray  # the whole epoch's, so that a device can hold one copy and slice it
    start: int
    stop: int
    seed: int  # for the draws of the transform and the step
    sample_seed: int  # with a sample's index, for the draws of __getitem__
    filler: bool = False  # repeated only to keep a rank in step with the others; it counts for nothing

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def indices(self) -> np.ndarray:
        return self.order[self.start : self.stop]


class Batch(NamedTuple):
    """What one step reads."""

    step: int  # the steps finished before it
    epoch: int  # from 1
    ends_epoch: bool
    examples: int
    micro_batches: list[MicroBatch]


@dataclass(frozen=True)
class Order:
    """The training order: a step's number gives its batch."""

    length: int
    batch_size: int
    micro_batch_size: int
    seed: int = 0
    drop_last: bool = True
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return self.length // self.batch_size if self.drop_last else -(-self.length // self.batch_size)

    def epoch_after(self, steps: int) -> tuple[int, bool]:
        """The epoch of the last of so many steps, and whether that step has ended it."""
        return -(-steps // self.steps_per_epoch), steps % self.steps_per_epoch == 0

    def batch(self, step: int) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        order, sample_seed = _epoch(self.length, self.seed, epoch, self.shuffle)
        first, size = position * self.batch_size, self.micro_batch_size
        end = min(first + self.batch_size, self.length)
        micro_batches = [
            MicroBatch(n, order, start, min(start + size, end), derive(self.seed, "train", step, n), sample_seed)
            for n, start in enumerate(range(first, end, size))
        ]
        return Batch(step, epoch + 1, position + 1 == self.steps_per_epoch, end - first, micro_batches)


@lru_cache(maxsize=2)  # a loader reads ahead into the next epoch
def _epoch(length: int, seed: int, epoch: int, shuffle: bool) -> tuple[np.ndarray, int]:
    # RandomState, because NumPy promises that its streams never change.
    key = derive(seed, "order", epoch)
    order = np.random.RandomState(divmod(key, 2**32)).permutation(length) if shuffle else np.arange(length)
    return order, derive(seed, "sample", epoch)


def evaluation_share(length: int, size: int, seed: int, ranks: int, rank: int) -> list[MicroBatch]:
    """A rank's part of one pass in dataset order. Every pass draws the same numbers, so scores can be compared."""
    order, sample_seed = np.arange(length), derive(seed, "eval-sample")
    return [
        MicroBatch(n, order, n * size, min((n + 1) * size, length), derive(seed, "eval", n), sample_seed)
        for n in share(-(-length // size), ranks, rank)
    ]


def share(count: int, ranks: int, rank: int) -> range:
    """The micro-batches that a rank runs: a contiguous range. Spare ranks, the last ones, get none."""
    busy = min(ranks, count)
    if rank >= busy:
        return range(count, count)
    return range(-(-rank * count // busy), -(-(rank + 1) * count // busy))
