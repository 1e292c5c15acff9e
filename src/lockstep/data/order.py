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


class Place(NamedTuple):
    """Where a run stands in its data."""

    step: int = 0  # the steps that are finished
    epoch: int = 0  # the epochs that are
    start: int = 0  # the samples of the next epoch that have been read


@dataclass(frozen=True)
class Order:
    """The training order: a step's number gives its batch."""

    length: int
    batch_size: int
    micro_batch_size: int
    seed: int = 0
    drop_last: bool = True
    shuffle: bool = True
    origin: Place = Place()  # noqa: RUF009 - not the start only in a branch whose batches have another size

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_in(self.length)

    def steps_until(self, epochs: int) -> int:
        """The step that ends so many epochs."""
        step, epoch, start = self.origin
        return step + self._steps_in(self.length - start) + (epochs - epoch - 1) * self.steps_per_epoch

    def place(self, step: int) -> Place:
        done, rest = step - self.origin.step, self._steps_in(self.length - self.origin.start)
        if done < rest:
            return Place(step, self.origin.epoch, self.origin.start + done * self.batch_size)
        epochs, position = divmod(done - rest, self.steps_per_epoch)
        return Place(step, self.origin.epoch + 1 + epochs, position * self.batch_size)

    def epoch_after(self, steps: int) -> tuple[int, bool]:
        """The epoch of the last of so many steps, and whether that step has ended it."""
        _, epoch, start = self.place(steps)
        return (epoch + 1, False) if start else (epoch, True)

    def batch(self, step: int) -> Batch:
        _, epoch, first = self.place(step)
        order, sample_seed = _epoch(self.length, self.seed, epoch, self.shuffle)
        end, size = min(first + self.batch_size, self.length), self.micro_batch_size
        micro_batches = [
            MicroBatch(n, order, start, min(start + size, end), derive(self.seed, "train", step, n), sample_seed)
            for n, start in enumerate(range(first, end, size))
        ]
        return Batch(step, epoch + 1, not self._steps_in(self.length - end), end - first, micro_batches)

    def _steps_in(self, samples: int) -> int:
        return max(0, samples // self.batch_size if self.drop_last else -(-samples // self.batch_size))


@lru_cache(maxsize=2)  # a loader reads ahead into the next epoch
def _epoch(length: int, seed: int, epoch: int, shuffle: bool) -> tuple[np.ndarray, int]:
    # RandomState, because NumPy promises that its streams never change.
    key = derive(seed, "order", epoch)
    order = np.random.RandomState(divmod(key, 2**32)).permutation(length) if shuffle else np.arange(length)
    return order, derive(seed, "sample", epoch)


def evaluation_share(length: int, size: int, seed: int, ranks: int, rank: int, group: int = 1) -> list[MicroBatch]:
    """A rank's part of one pass in dataset order. Every pass draws the same numbers, so scores can be compared."""
    order, sample_seed = np.arange(length), derive(seed, "eval-sample")
    return [
        MicroBatch(n, order, n * size, min((n + 1) * size, length), derive(seed, "eval", n), sample_seed)
        for first in share(-(-length // (size * group)), ranks, rank)  # a group stays on one rank
        for n in range(first * group, min((first + 1) * group, -(-length // size)))
    ]


def share(count: int, ranks: int, rank: int) -> range:
    """The micro-batches that a rank runs: a contiguous range. Spare ranks, the last ones, get none."""
    busy = min(ranks, count)
    if rank >= busy:
        return range(count, count)
    return range(-(-rank * count // busy), -(-(rank + 1) * count // busy))
