"""What a training stream's reader does: it skips to where the run stands, and then cuts the stream into steps."""

import itertools
from collections.abc import Callable, Container, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.data.order import MicroBatch, Place
from lockstep.data.samples import Collated
from lockstep.data.seeds import derive
from lockstep.data.stream.collators import Collators, Pending
from lockstep.data.stream.reader import StreamEpoch, StreamFeed
from lockstep.errors import InputError
from lockstep.text import counted


class Position(NamedTuple):
    """Where a step has left the stream. A checkpoint holds these fields, in this order."""

    step: int = 0  # the number of steps up to and including it
    epoch: int = 0  # of that step, counted from 0
    used: int = 0  # the samples of that epoch that have been used
    ended: bool = False  # whether that step was the epoch's last
    checksum: int | None = None  # of those samples, if they can be checked
    inherited: bool = False  # whether it comes from the parent of a branch, whose stream may have been another

    @property
    def place(self) -> Place:
        if self.ended:
            return Place(self.step, self.epoch + 1, 0)
        return Place(self.step, self.epoch, self.used)


# The reader's messages.


class Step(NamedTuple):
    """A step that has been read."""

    position: Position
    size: int  # its samples, on all ranks
    micro_batches: dict[int, Collated | Exception]  # this rank's, by number


class Skipping(NamedTuple):
    """The reader is still skipping samples, and has come this far."""

    epoch: int
    used: int


class Mismatch:
    """The skipped samples are not those that the run has trained on."""


class _PendingStep(NamedTuple):
    """A step whose samples have been read, and are being collated."""

    position: Position
    size: int
    micro_batches: dict[int, Pending]


@dataclass
class StepReader:
    """Reads a stream's steps. All of it runs in the reader's process."""

    feed: StreamFeed
    seed: int
    batch_size: int
    drop_last: bool
    epochs: int | None
    share: Callable[[Position, int], list[MicroBatch]]
    """Gives this rank's micro-batches of the step that ends at a position, and has so many samples."""

    def steps_after(self, start: Position, rereads_epochs: bool) -> Iterator[Skipping | Mismatch | Step]:
        """Skip to a position, and yield the steps after it, through all the epochs that are left.

        Many streams count how often they were started, so each earlier epoch is begun. With `rereads_epochs` it is read
        whole, for a stream that carries more than that from one epoch to the next.
        """
        # An epoch that has just ended is read again only if its samples can be checked.
        first_epoch = start.place.epoch if start.checksum is None else start.epoch
        for epoch in range(first_epoch):
            yield from _skip(self._open(epoch), epoch, None if rereads_epochs else 1)
            yield Skipping(epoch, 0)

        step = start.step
        epochs = itertools.count(first_epoch) if self.epochs is None else range(first_epoch, self.epochs)
        for epoch in epochs:
            stream = self._open(epoch)
            is_resumed = epoch == start.epoch and start.used > 0
            if is_resumed:
                yield from _skip(stream, epoch, start.used)
                if start.checksum is not None and (stream.count, stream.checksum) != (start.used, start.checksum):
                    yield Mismatch()
                    return
                if start.ended:
                    for _ in stream.skip(self.batch_size):  # to its end, as the last launch read it
                        yield Skipping(epoch, start.used)
                    continue
            steps_before = step
            for message in self._rest_of_epoch(stream, step, epoch):
                step += 1
                yield message
            if step == steps_before and not is_resumed:
                raise InputError(_explain_no_step(stream.count, epoch))
        raise InputError("The stream has ended before the place that the run had reached. Raise epochs to go on.")

    def _open(self, epoch: int) -> StreamEpoch:
        return StreamEpoch(self.feed.dataset, epoch, derive(self.seed, "stream", epoch))

    def _rest_of_epoch(self, stream: StreamEpoch, steps_done: int, epoch: int) -> Iterator[Step]:
        full_share = self.share(Position(steps_done + 1, epoch, self.batch_size), self.batch_size)
        needed: Container[int] = range(self.batch_size)
        if self.drop_last:  # every step is shared out alike, so the other ranks' samples need no memory
            needed = {index for micro in full_share for index in micro.indices.tolist()}
        with closing(self.feed.new_collators()) as collators:
            numbers = itertools.count(steps_done + 1)
            started = (self._start_step(stream, number, epoch, needed, collators) for number in numbers)
            for step in collators.read_ahead(_to_end_of_epoch(started), micro_batches_each=len(full_share)):
                results = {number: pending() for number, pending in step.micro_batches.items()}
                yield Step(step.position, step.size, results)

    def _start_step(
        self, stream: StreamEpoch, step: int, epoch: int, needed: Container[int], collators: Collators
    ) -> _PendingStep | None:
        """Read a step's samples, and start to collate this rank's share. Return None if too few are left for a step."""
        batch = itertools.islice(stream, self.batch_size)
        samples = [sample if index in needed else None for index, sample in enumerate(batch)]
        if not samples or (self.drop_last and len(samples) < self.batch_size):
            return None
        position = Position(step, epoch, stream.count, checksum=stream.checksum)
        micro_batches = {micro.number: micro for micro in self.share(position, len(samples))}  # fillers repeat some
        pending = {}
        for number, micro in micro_batches.items():
            pending[number] = collators.start(samples[micro.start : micro.stop], micro)
        return _PendingStep(position, len(samples), pending)


def _skip(stream: StreamEpoch, epoch: int, samples: int | None) -> Iterator[Skipping]:
    for count in stream.skip(samples):
        yield Skipping(epoch, count)


def _to_end_of_epoch(steps: Iterator[_PendingStep | None]) -> Iterator[_PendingStep]:
    """Yield the steps before the first None. Each waits for the next, which tells whether it ends the epoch."""
    current = next(steps)
    while current is not None:
        try:
            following = next(steps)
        except Exception:
            yield current  # an error in the stream comes after the steps before it
            raise
        position = current.position._replace(ended=following is None)
        yield current._replace(position=position)
        current = following


def _explain_no_step(samples: int, epoch: int) -> str:
    cause = f"The train stream gave {counted(samples, 'sample')} in epoch {epoch + 1}"
    if samples:
        return f"{cause}, so no batch is ever full. Use a --batch-size of at most {samples}, or --no-drop-last."
    return f"{cause}. Have its __iter__ start again each time, and not go on with an iterator that is used up."
