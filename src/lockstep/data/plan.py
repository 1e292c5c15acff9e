"""Which samples and which seed each micro-batch has, and which rank runs it. Pure: no torch, no processes."""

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


@dataclass(frozen=True)
class Plan:
    """The training order. `done` is always the number of steps finished before the one asked about."""

    length: int
    batch_size: int
    micro_batch_size: int
    seed: int = 0
    drop_last: bool = True
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return self.length // self.batch_size if self.drop_last else -(-self.length // self.batch_size)

    def examples(self, done: int) -> int:
        return min(self.batch_size, self.length - done % self.steps_per_epoch * self.batch_size)

    def count(self, done: int) -> int:
        """How many micro-batches the step has."""
        return -(-self.examples(done) // self.micro_batch_size)

    def micro_batch(self, done: int, number: int) -> MicroBatch:
        epoch, position = divmod(done, self.steps_per_epoch)
        order, sample_seed = _epoch(self.length, self.seed, epoch, self.shuffle)
        start = position * self.batch_size + number * self.micro_batch_size
        stop = min(start + self.micro_batch_size, self.length)
        return MicroBatch(number, order, start, stop, derive(self.seed, "train", done, number), sample_seed)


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
