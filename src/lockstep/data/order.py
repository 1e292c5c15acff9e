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
"""The shuffled order of a dataset of up to this many samples is built whole."""
_WINDOW = 2**16  # any other order is built in pieces of about this many samples
_FEISTEL_ROUNDS = 10
_KEY_STRIDE = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio

_epoch_seed = lru_cache(maxsize=8)(derive)  # every step of an epoch asks for the same ones


class OtherOrderError(InputError):
    """A resume finds other samples than the run has trained on. A branch may go on with them."""


class MicroBatch(NamedTuple):
    """The unit of work: some samples and their seeds. Nothing in it depends on the number of ranks."""

    number: int  # within its step, or within an evaluation
    order: np.ndarray  # a long stretch of the epoch's indices, so that a device can hold one copy for many steps
    start: int  # its samples are order[start:stop]
    stop: int
    seed: int  # for the random draws of the transform and the step
    sample_seed: int  # with a sample's index, for the random draws of __getitem__
    filler: bool = False  # it is repeated only to keep a rank in step with the others, and counts for nothing

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def indices(self) -> np.ndarray:
        """Return its samples' indices. A stream's are positions in the epoch, and a Mix's index its `Sources`."""
        return self.order[self.start : self.stop]


class Batch(NamedTuple):
    """The micro-batches of one step, for all ranks."""

    step: int  # the number of steps that were finished before it
    epoch: int  # counted from 1
    ends_epoch: bool
    examples: int
    micro_batches: list[MicroBatch]
    seed: int  # for the random draws of the update, and of whatever follows it


class Place(NamedTuple):
    """Where a run stands in its data."""

    step: int = 0  # the number of finished steps
    epoch: int = 0  # the number of finished epochs
    start: int = 0  # the samples that have been read of the next epoch, or with a batch sampler, the micro-batches


class Samples(NamedTuple):
    """The samples of one step, before they have seeds."""

    order: np.ndarray
    edges: list[int]  # where in `order` each micro-batch starts, and where the last one stops
    repeats: bool = False  # whether a sample may come twice in an epoch. It must then get other random draws


@dataclass
class Order:
    """The training order, which turns a step's number into its batch.

    This class reads each sample once an epoch, and is a pure function of its fields. `SamplerOrder`, `MixOrder` and
    `StreamOrder` choose the samples in other ways.
    """

    length: int
    batch_size: int
    micro_batch_size: int
    seed: int = 0
    drop_last: bool = True
    shuffle: bool = True
    origin: Place = Place()  # noqa: RUF009 - where counting begins: the start, unless a branch has changed the batches
    most_held: float = MOST_HELD  # with `Conventions.order` 1, there is no limit

    @property
    def steps_per_epoch(self) -> int | None:
        """Return the number of steps in an epoch, or None if only reading the epoch tells."""
        return self._steps_in(self.length)

    @property
    def most_micro_batches(self) -> int:
        """Return the number of micro-batches in the largest step."""
        return _ceil_div(min(self.batch_size, self.length), self.micro_batch_size)

    def steps_until(self, epochs: int) -> int | None:
        """Return the step that ends so many epochs, or None if that is not known yet."""
        origin = self.origin
        first_epoch_steps = self._steps_in(self.length - origin.start)
        later_epochs = epochs - origin.epoch - 1
        return origin.step + first_epoch_steps + later_epochs * self._steps_in(self.length)

    def place(self, step: int) -> Place:
        """Return where the run stands after so many steps."""
        origin = self.origin
        steps_done = step - origin.step
        first_epoch_steps = self._steps_in(self.length - origin.start)
        if steps_done < first_epoch_steps:
            return Place(step, origin.epoch, origin.start + steps_done * self.batch_size)
        later_epochs, steps_into_epoch = divmod(steps_done - first_epoch_steps, self._steps_in(self.length))
        return Place(step, origin.epoch + 1 + later_epochs, steps_into_epoch * self.batch_size)

    def epoch_after(self, steps: int) -> tuple[int, bool]:
        """Return the epoch of the last of so many steps, counted from 1, and whether that step has ended it."""
        place = self.place(steps)
        if place.start:
            return place.epoch + 1, False
        return place.epoch, True

    def batch(self, step: int) -> Batch:
        """Return the next batch after `step` finished steps."""
        place = self.place(step)
        end = min(place.start + self.batch_size, self.length)
        samples = self._samples(place, end - place.start)
        ends_epoch = self._steps_in(self.length - end) == 0
        return self._seeded_batch(place, samples, ends_epoch)

    def update_seed(self, step: int, *phase: str) -> int:
        """Return the seed of a step's update. Each phase after the first passes its name, to get another seed."""
        return derive(self.seed, "update", step, *phase)

    def _samples(self, place: Place, count: int) -> Samples:
        """Return the `count` samples of the step that starts at this place."""
        key = _epoch_seed(self.seed, "order", place.epoch) if self.shuffle else None
        if key is not None and self.length <= self.most_held:
            return Samples(_shuffled(self.length, key), self._edges(place.start, count))
        window_size = _window_size(self.batch_size)
        # A window starts where a step does, also in a branch whose steps do not start at multiples of the batch size.
        offset = (place.start % window_size) // self.batch_size * self.batch_size
        window_start = place.start - offset
        window = _window(window_start, min(window_start + window_size, self.length), self.length, key)
        return Samples(window, self._edges(offset, count))

    def _edges(self, first: int, count: int) -> list[int]:
        """Return the positions that cut `count` samples into micro-batches."""
        return [*range(first, first + count, self.micro_batch_size), first + count]

    def _seeded_batch(self, place: Place, samples: Samples, ends_epoch: bool) -> Batch:
        """Cut a step's samples into micro-batches, and give each its seeds."""
        step = place.step
        epoch_sample_seed = _epoch_seed(self.seed, "sample", place.epoch)
        micro_batches = []
        for number, (start, stop) in enumerate(pairwise(samples.edges)):
            seed = derive(self.seed, "train", step, number)
            sample_seed = derive(epoch_sample_seed, step, number) if samples.repeats else epoch_sample_seed
            micro_batches.append(MicroBatch(number, samples.order, start, stop, seed, sample_seed))
        examples = samples.edges[-1] - samples.edges[0]
        return Batch(step, place.epoch + 1, ends_epoch, examples, micro_batches, self.update_seed(step))

    def _steps_in(self, samples: int) -> int:
        """Return the number of steps that so many samples make."""
        if samples <= 0:
            return 0
        return samples // self.batch_size if self.drop_last else _ceil_div(samples, self.batch_size)

    # What a checkpoint holds.

    def describe(self) -> dict[str, Any] | None:
        """Return what decides the order besides the settings and the dataset. A resume must match it."""
        return None

    def state_dict(self, step: int) -> dict[str, Any]:
        return {"place": list(self.place(step))}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        """Go on from a checkpoint. Set `origin` first. A branch's parent may have had another kind of order."""

    # The rest is for subclasses that run the user's code to learn a batch. That may fail, or differ between ranks.

    def reads_at(self, step: int) -> bool:
        """Return whether the loop must call `read`, and compare the ranks' `checksum`, before this step's `batch`."""
        return False

    def read(self, step: int) -> Iterator[str]:
        """Read what this step's batch needs. While that takes long, yield a line of progress, or an empty one."""
        return iter(())

    def checksum(self) -> int:
        """Return a 32-bit checksum of what was read last."""
        return 0

    def explain_difference(self) -> str:
        """Return the error message for ranks whose checksums differ."""
        return "The ranks order the train data differently. Give every rank the same command, code and data."

    def follow_changes(self) -> None:
        """Take up any change that the script has made to its data. The loop calls this between two epochs."""

    def close(self) -> None:
        """End any process that reads for this order."""


class Pass(NamedTuple):
    """How an evaluation cuts one pass over a dataset into micro-batches, and which rank is asking."""

    size: int  # of a micro-batch
    seed: int
    ranks: int = 1
    rank: int = 0
    group: int = 1  # so many micro-batches in a row stay on one rank

    def micro_batch(self, number: int, length: int) -> MicroBatch:
        """Return a micro-batch, in the dataset's order. Every pass has the same seeds, so scores can be compared."""
        first = number * self.size
        stop = min(first + self.size, length)
        window_size = _window_size(self.size)
        window_start = first - first % window_size
        window = _window(window_start, min(window_start + window_size, length), length, None)
        seed = derive(self.seed, "eval", number)
        sample_seed = derive(self.seed, "eval-sample")
        return MicroBatch(number, window, first - window_start, stop - window_start, seed, sample_seed)


class _EvaluationShare(Sequence[MicroBatch]):
    """A rank's micro-batches of one pass. Each is made when it is asked for, as there may be billions."""

    def __init__(self, length: int, plan: Pass) -> None:
        self._length = length
        self._plan = plan
        count = _ceil_div(length, plan.size)
        groups = share(_ceil_div(count, plan.group), plan.ranks, plan.rank)
        self._numbers = range(groups.start * plan.group, min(groups.stop * plan.group, count))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: Any) -> Any:
        return self._plan.micro_batch(self._numbers[position], self._length)


def evaluation_share(length: int, size: int, seed: int, ranks: int, rank: int, group: int = 1) -> Sequence[MicroBatch]:
    """Return a rank's micro-batches of one pass over a dataset of this length."""
    return _EvaluationShare(length, Pass(size, seed, ranks, rank, group))


def share(count: int, ranks: int, rank: int) -> range:
    """Return which of `count` micro-batches a rank runs. If there are more ranks than that, the last get none."""
    busy_ranks = min(ranks, count)
    if rank >= busy_ranks:
        return range(count, count)
    return range(_ceil_div(rank * count, busy_ranks), _ceil_div((rank + 1) * count, busy_ranks))


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


# Shuffling. Runs depend on the exact values that these functions give.


@lru_cache(maxsize=2)  # a loader reads ahead into the next epoch
def _shuffled(length: int, key: int) -> np.ndarray:
    # RandomState, because NumPy promises that its streams never change.
    return np.random.RandomState(divmod(key, 2**32)).permutation(length)


@lru_cache(maxsize=4)
def _window(start: int, stop: int, length: int, key: int | None) -> np.ndarray:
    """Return a stretch of an epoch's indices, which are shuffled if there is a key."""
    positions = np.arange(start, stop)
    return positions if key is None else permute(positions, length, key)


def _window_size(batch_size: int) -> int:
    """Return a size that holds whole batches."""
    return max(1, _WINDOW // batch_size) * batch_size


def permute(positions: ArrayLike, length: ArrayLike, key: ArrayLike) -> np.ndarray:
    """Return what stands at these positions of `range(length)` once a key has shuffled it, without building the range.

    Each position may have a length and a key for itself. The shuffle is a Feistel network on a square that just holds
    the range. A value that lands outside the range goes through the network again, which keeps it a permutation (Black
    and Rogaway's cycle walking).
    """
    arguments = [np.asarray(argument, np.uint64) for argument in (positions, length, key)]
    values, lengths, keys = np.broadcast_arrays(*arguments)
    values = values.copy()
    keys = _scramble(keys)
    sides = np.maximum(np.sqrt(lengths).astype(np.uint64) + np.uint64(1), np.uint64(4))  # a tiny square mixes slowly
    unplaced = np.arange(len(values))
    while len(unplaced):
        side = sides[unplaced]
        round_keys = keys[unplaced]
        left, right = np.divmod(values[unplaced], side)
        for _ in range(_FEISTEL_ROUNDS):
            round_keys = round_keys + np.uint64(_KEY_STRIDE)
            mixed = (left + (_scramble(round_keys ^ right) >> np.uint64(1))) % side
            left = right
            right = mixed
        values[unplaced] = left * side + right
        unplaced = unplaced[values[unplaced] >= lengths[unplaced]]
    return values.astype(np.int64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """Apply the output function of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
