"""Which samples and which seed each micro-batch has, and which rank runs it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lockstep.data.seeds import derive
from lockstep.errors import InputError

MOST_HELD = 2**24
"""The shuffled order of a set of up to this many samples is built whole."""
_WINDOW = 2**16  # any other order is built in pieces of about this many samples
_ROUNDS = 10
_STRIDE = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
_epoch_seed = lru_cache(maxsize=8)(derive)


class OtherOrderError(InputError):
    """A resume finds other samples than the run has trained on. A branch may go on with them."""


class MicroBatch(NamedTuple):
    """The unit of work. Nothing in it depends on the number of ranks."""

    number: int  # within its step, or within an evaluation
    order: np.ndarray  # a stretch of the epoch's, so that a device can hold one copy for many steps and slice it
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
        """For a stream they are positions in the epoch, and for a Mix, in its sources laid end to end."""
        return self.order[self.start : self.stop]


class Batch(NamedTuple):
    """What one step reads."""

    step: int  # the steps finished before it
    epoch: int  # from 1
    ends_epoch: bool
    examples: int
    micro_batches: list[MicroBatch]
    seed: int  # for the draws of the update, and of whatever follows it


class Place(NamedTuple):
    """Where a run stands in its data."""

    step: int = 0  # the steps that are finished
    epoch: int = 0  # the epochs that are
    start: int = 0  # the samples of the next epoch that have been read, or with a batch sampler, the micro-batches


@dataclass
class Order:
    """The training order: a step's number gives its batch. This one is pure, and reads each sample once an epoch.

    Its kinds differ in which samples a batch has: see `SamplerOrder`, `MixOrder` and `StreamOrder`.
    """

    length: int
    batch_size: int
    micro_batch_size: int
    seed: int = 0
    drop_last: bool = True
    shuffle: bool = True
    origin: Place = Place()  # noqa: RUF009 - not the start only in a branch that has changed its batches
    most_held: float = MOST_HELD  # a run of the first release has no limit

    @property
    def steps_per_epoch(self) -> int | None:
        """None if only reading an epoch tells."""
        return self._steps_in(self.length)

    @property
    def most_micro_batches(self) -> int:
        """Those of the largest step."""
        return -(-min(self.batch_size, self.length) // self.micro_batch_size)

    def steps_until(self, epochs: int) -> int | None:
        """The step that ends so many epochs, if that is known yet."""
        step, epoch, start = self.origin
        return step + self._steps_in(self.length - start) + (epochs - epoch - 1) * self._steps_in(self.length)

    def place(self, step: int) -> Place:
        done, rest = step - self.origin.step, self._steps_in(self.length - self.origin.start)
        if done < rest:
            return Place(step, self.origin.epoch, self.origin.start + done * self.batch_size)
        epochs, position = divmod(done - rest, self._steps_in(self.length))
        return Place(step, self.origin.epoch + 1 + epochs, position * self.batch_size)

    def epoch_after(self, steps: int) -> tuple[int, bool]:
        """The epoch of the last of so many steps, and whether that step has ended it."""
        _, epoch, start = self.place(steps)
        return (epoch + 1, False) if start else (epoch, True)

    def batch(self, step: int) -> Batch:
        place = self.place(step)
        end = min(place.start + self.batch_size, self.length)
        return self._cut(place, self._samples(place, end - place.start), not self._steps_in(self.length - end))

    def update_seed(self, step: int, *phase: str) -> int:
        """Only a phase after the first gives its name."""
        return derive(self.seed, "update", step, *phase)

    def _samples(self, place: Place, count: int) -> "Samples":
        """Those of the step that starts at this place."""
        if self.shuffle and self.length <= self.most_held:
            order, first = _shuffled(self.length, _epoch_seed(self.seed, "order", place.epoch)), place.start
        else:
            size = _window_size(self.batch_size)
            start = place.start - place.start % size // self.batch_size * self.batch_size
            key = _epoch_seed(self.seed, "order", place.epoch) if self.shuffle else None
            order, first = _window(start, min(start + size, self.length), self.length, key), place.start - start
        return Samples(order, self._edges(first, count))

    def _edges(self, first: int, count: int) -> list[int]:
        return [*range(first, first + count, self.micro_batch_size), first + count]

    def _cut(self, place: Place, samples: "Samples", ends_epoch: bool) -> Batch:
        (step, epoch, _), (order, edges, repeats) = place, samples
        sample_seed = _epoch_seed(self.seed, "sample", epoch)
        micro_batches = [
            MicroBatch(
                n, order, start, stop, derive(self.seed, "train", step, n),
                derive(sample_seed, step, n) if repeats else sample_seed,
            )
            for n, (start, stop) in enumerate(pairwise(edges))
        ]  # fmt: skip
        return Batch(step, epoch + 1, ends_epoch, edges[-1] - edges[0], micro_batches, self.update_seed(step))

    def _steps_in(self, samples: int) -> int:
        return max(0, samples // self.batch_size if self.drop_last else -(-samples // self.batch_size))

    # What a checkpoint holds.

    def describe(self) -> dict[str, Any] | None:
        """What decides it besides the settings and the dataset. A resume must match that."""
        return None

    def state_dict(self, step: int) -> dict[str, Any]:
        return {"place": list(self.place(step))}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        """Go on from a checkpoint, once `origin` is set. A branch's parent may have had another kind of order."""

    # The rest is for kinds that must run the user's code to learn a batch. That may fail, or differ between ranks.

    def reads_at(self, step: int) -> bool:
        """Whether the loop must call `read`, and compare the ranks' `checksum`, before it asks for this batch."""
        return False

    def read(self, step: int) -> Iterator[str]:
        """While it takes long, it yields a line about its progress now and then, or an empty one."""
        return iter(())

    def checksum(self) -> int:
        """32 bits, of what was read last."""
        return 0

    def explain_difference(self) -> str:
        """The fix, if the ranks' checksums differ."""
        return "The ranks order the train data differently. Give every rank the same command, code and data."

    def follow_changes(self) -> None:
        """Between two epochs, in case the script has changed its data."""

    def close(self) -> None:
        pass


class Samples(NamedTuple):
    order: np.ndarray
    edges: list[int]  # where in it each micro-batch starts, and the last one stops
    repeats: bool = False  # a sample may come twice in an epoch, and must then get other draws


@lru_cache(maxsize=2)  # a loader reads ahead into the next epoch
def _shuffled(length: int, key: int) -> np.ndarray:
    # RandomState, because NumPy promises that its streams never change.
    return np.random.RandomState(divmod(key, 2**32)).permutation(length)


@lru_cache(maxsize=4)
def _window(start: int, stop: int, length: int, key: int | None) -> np.ndarray:
    return np.arange(start, stop) if key is None else permute(np.arange(start, stop), length, key)


def _window_size(batch_size: int) -> int:
    return max(1, _WINDOW // batch_size) * batch_size


class Pass(NamedTuple):
    """How one pass over a set is cut and shared out, for an evaluation."""

    size: int
    seed: int
    ranks: int = 1
    rank: int = 0
    group: int = 1  # so many micro-batches in a row stay on one rank

    def micro_batch(self, number: int, length: int) -> MicroBatch:
        """In dataset order. Every pass draws the same numbers, so scores can be compared."""
        first, window = number * self.size, _window_size(self.size)
        start = first - first % window
        order, stop = _window(start, min(start + window, length), length, None), min(first + self.size, length)
        seeds = derive(self.seed, "eval", number), derive(self.seed, "eval-sample")
        return MicroBatch(number, order, first - start, stop - start, *seeds)


class _EvaluationShare(Sequence[MicroBatch]):
    def __init__(self, length: int, cut: Pass) -> None:
        count = -(-length // cut.size)
        groups = share(-(-count // cut.group), cut.ranks, cut.rank)
        self._length, self._cut = length, cut
        self._numbers = range(groups.start * cut.group, min(groups.stop * cut.group, count))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        return self._cut.micro_batch(self._numbers[at], self._length)


def evaluation_share(length: int, size: int, seed: int, ranks: int, rank: int, group: int = 1) -> Sequence[MicroBatch]:
    """A rank's part of one pass. Each micro-batch is made when it is asked for."""
    return _EvaluationShare(length, Pass(size, seed, ranks, rank, group))


def share(count: int, ranks: int, rank: int) -> range:
    """The micro-batches that a rank runs: a contiguous range. Spare ranks, the last ones, get none."""
    busy = min(ranks, count)
    if rank >= busy:
        return range(count, count)
    return range(-(-rank * count // busy), -(-(rank + 1) * count // busy))


def permute(positions: ArrayLike, length: ArrayLike, key: ArrayLike) -> np.ndarray:
    """What stands at these positions in `range(length)`, shuffled under a key. Each may have its own length and key.

    It is a Feistel network on a square that just holds the range. A value that lands outside the range goes through the
    network again, which keeps it a permutation (Black and Rogaway's cycle walking). Runs depend on its exact values.
    """
    given = np.broadcast_arrays(*(np.asarray(own, np.uint64) for own in (positions, length, key)))
    values, lengths, keys = given[0].copy(), given[1], _scramble(given[2])
    sides = np.maximum(np.sqrt(lengths).astype(np.uint64) + np.uint64(1), np.uint64(4))  # a tiny square mixes slowly
    todo = np.arange(len(values))
    while len(todo):
        side, own = sides[todo], keys[todo]
        left, right = np.divmod(values[todo], side)
        for _ in range(_ROUNDS):
            own = own + np.uint64(_STRIDE)
            left, right = right, (left + (_scramble(own ^ right) >> np.uint64(1))) % side
        values[todo] = left * side + right
        todo = todo[values[todo] >= lengths[todo]]
    return values.astype(np.int64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
