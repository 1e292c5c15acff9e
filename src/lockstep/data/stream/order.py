"""The order of an iterable dataset: what one reader alone would get. Only reading tells where an epoch ends."""

import itertools
import time
from collections.abc import Callable, Container, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep import compat
from lockstep.config import Config
from lockstep.data import hashing
from lockstep.data.objects import reachable
from lockstep.data.order import Batch, MicroBatch, Order, OtherOrderError, Place, Samples
from lockstep.data.samples import Collated
from lockstep.data.seeds import derive
from lockstep.data.stream.collators import Collators, Pending
from lockstep.data.stream.reader import REPEATABILITY_ADVICE, Reading, StreamFeed
from lockstep.errors import InputError
from lockstep.text import counted

MAP_STYLE_ADVICE = (
    "A map-style dataset, such as Shards, Tokens or one that is loaded without streaming, needs none of that."
)
_LINE_SECONDS = 5.0


class Mark(NamedTuple):
    """Where a step has left the stream."""

    step: int = 0
    epoch: int = 0  # of that step, from 0
    used: int = 0  # the samples of that epoch that have been used
    ended: bool = False
    checksum: int | None = None  # of those samples, if they can be checked
    inherited: bool = False  # from the parent of a branch, whose stream may have been another

    @property
    def place(self) -> Place:
        return Place(self.step, self.epoch + 1, 0) if self.ended else Place(self.step, self.epoch, self.used)


class _Step(NamedTuple):
    mark: Mark
    size: int
    own: dict[int, Collated | Exception]


class _Begun(NamedTuple):
    mark: Mark
    size: int
    own: dict[int, Pending]


class _Skipping(NamedTuple):
    epoch: int
    used: int


class _DiffersError(Exception):
    """The stream has not given what it gave before."""


class StreamOrder(Order):
    """Its batches come one by one: it knows only that of the step which was read last."""

    def __init__(self, feed: StreamFeed, share: Callable[[Batch], list[MicroBatch]], config: Config) -> None:
        """`share` picks the micro-batches that this rank needs the samples of."""
        micro = config.micro_batch_size or config.batch_size
        super().__init__(config.batch_size, config.batch_size, micro, config.seed, config.drop_last)
        self._feed, self._share, self._epochs = feed, share, config.epochs
        self._before = self._after = Mark()
        self._size = 0
        self._reader: Generator[Any] | None = None
        self._as_forked: list[Any] = []

    @property
    def steps_per_epoch(self) -> None:
        return None

    def steps_until(self, epochs: int) -> int | None:
        return self._after.step if self._after.place[1:] == (epochs, 0) else None

    def place(self, step: int) -> Place:
        return self._mark(step).place

    def batch(self, step: int) -> Batch:
        assert self._after.step == step + 1
        return self._batch(self._after, self._size)

    def state_dict(self, step: int) -> dict[str, Any]:
        return super().state_dict(step) | {"stream": list(self._mark(step))}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        mark = Mark(*saved.get("stream", saved["place"]))
        self._before = self._after = mark._replace(inherited=True) if is_branch else mark

    def reads_at(self, step: int) -> bool:
        return True

    def read(self, step: int) -> Iterator[str]:
        mark = self._mark(step)
        if self._reader is not None:
            self._take(mark, next(self._reader))
            return
        if mark.used and (mark.checksum is not None or not mark.ended):
            yield (
                f"A stream cannot seek, so the first {counted(mark.used, 'sample')} of epoch {mark.epoch + 1} are "
                f"read again. {MAP_STYLE_ADVICE}"
            )
        try:
            yield from self._open(mark, thorough=False)
            return
        except _DiffersError:
            pass
        try:
            if mark.epoch:
                yield "The stream may carry state from one epoch to the next, so all earlier ones are read again too."
                yield from self._open(mark, thorough=True)
                return
        except _DiffersError:
            pass
        if not mark.inherited:
            raise OtherOrderError(
                f"The run cannot resume: the first {counted(mark.used, 'sample')} of the stream's epoch "
                f"{mark.epoch + 1} are not those that it trained on. Put the data back as it was, and if the script "
                "changes the stream, keep that in the Trainer's state=. To go on with the stream as it is now, start a "
                f"new run with branch_from. {REPEATABILITY_ADVICE}"
            )
        yield "The stream is not the parent's, so the branch goes on from the same position in this one."
        yield from self._open(mark._replace(checksum=None), thorough=False)

    def checksum(self) -> int:
        return hashing.crc(list(self._after[:5]))

    def explain_difference(self) -> str:
        return f"The train stream gives the ranks different samples. {REPEATABILITY_ADVICE}"

    def follow_changes(self) -> None:
        """The reader has the dataset as it was when it forked. What was read before a change cannot be read again."""
        if self._as_forked and _values_in(self._feed.dataset) != self._as_forked:
            self.close()
            self._after = self._after._replace(checksum=None)

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    def _mark(self, step: int) -> Mark:
        return {own.step: own for own in (self._before, self._after)}[step]

    def _take(self, mark: Mark, step: _Step) -> None:
        self._before, (self._after, self._size, self._feed.ready) = mark, step

    def _open(self, mark: Mark, thorough: bool) -> Iterator[str]:
        """Start a reader, and take its first step."""
        self._as_forked, last_line = _values_in(self._feed.dataset), time.monotonic()
        self._reader = self._feed.in_reader(lambda: self._steps(mark, thorough))
        while isinstance(message := next(self._reader), _Skipping):
            line = ""
            if time.monotonic() - last_line >= _LINE_SECONDS:
                share = f" ({message.used / mark.used:.0%})" if message.epoch == mark.epoch and mark.used else ""
                line, last_line = f"  epoch {message.epoch + 1}: {message.used:,} samples{share}", time.monotonic()
            yield line
        if message is None:
            self.close()
            raise _DiffersError
        self._take(mark, message)

    def _batch(self, mark: Mark, size: int) -> Batch:
        first = mark.used - size
        samples = Samples(np.arange(first, mark.used), self._edges(0, size))
        return self._seeded_batch(Place(mark.step - 1, mark.epoch, first), samples, mark.ended)

    # The rest runs in the reader.

    def _steps(self, mark: Mark, thorough: bool) -> Iterator[_Skipping | _Step | None]:
        """The steps after a mark, or None if the stream does not lead up to it.

        Many streams count how often they were started, so each earlier epoch is begun, or if `thorough`, read whole.
        """
        done = mark.place.epoch if mark.checksum is None else mark.epoch
        for epoch in range(done):
            yield from (_Skipping(epoch, count) for count in self._reading(epoch).skip(None if thorough else 1))
            yield _Skipping(epoch, 0)
        step, used = mark.step, mark.used if done == mark.epoch else 0
        for epoch in itertools.count(done) if self._epochs is None else range(done, self._epochs):
            reading, first = self._reading(epoch), step
            yield from (_Skipping(epoch, count) for count in reading.skip(used))
            if used and mark.checksum is not None and (reading.count, reading.checksum) != (used, mark.checksum):
                yield None
                return
            if used and mark.ended:
                yield from (_Skipping(epoch, used) for _ in reading.skip(self.batch_size))  # to its end, as before
            else:
                for message in self._rest_of(reading, step, epoch):
                    step += 1
                    yield message
            if step == first and not used:
                raise InputError(self._too_short(reading.count, epoch))
            used = 0
        raise InputError("The stream has ended before the place that the run had reached. Raise epochs to go on.")

    def _reading(self, epoch: int) -> Reading:
        return Reading(self._feed.dataset, epoch, derive(self.seed, "stream", epoch))

    def _rest_of(self, reading: Reading, step: int, epoch: int) -> Iterator[_Step]:
        full = self._share(self._batch(Mark(step + 1, epoch, self.batch_size), self.batch_size))
        # With drop_last every step is shared out alike, so the other ranks' samples need no memory.
        kept = {at for micro in full for at in micro.indices.tolist()} if self.drop_last else range(self.batch_size)
        with closing(self._feed.collators()) as collators:
            for begun in collators.ahead(self._begun(reading, step, epoch, kept, collators), len(full)):
                yield _Step(begun.mark, begun.size, {number: pending() for number, pending in begun.own.items()})

    def _begun(
        self, reading: Reading, step: int, epoch: int, kept: Container[int], collators: Collators
    ) -> Iterator[_Begun]:
        """A step is passed on once the next has been read, which tells whether it ends the epoch."""

        def next_step() -> _Begun | None:
            nonlocal step
            samples = [own if at in kept else None for at, own in enumerate(itertools.islice(reading, self.batch_size))]
            if not self._steps_in(len(samples)):
                return None
            mark = Mark(step := step + 1, epoch, reading.count, False, reading.checksum)
            micros = {micro.number: micro for micro in self._share(self._batch(mark, len(samples)))}
            own = {n: collators.start(samples[micro.start : micro.stop], micro) for n, micro in micros.items()}
            return _Begun(mark, len(samples), own)

        held = next_step()
        while held is not None:
            try:
                following = next_step()
            except Exception:
                yield held
                raise
            yield held._replace(mark=held.mark._replace(ended=following is None))
            held = following

    def _too_short(self, count: int, epoch: int) -> str:
        gave = f"The train stream gave {counted(count, 'sample')} in epoch {epoch + 1}"
        if count:
            return f"{gave}, so no batch is ever full. Use a --batch-size of at most {count}, or --no-drop-last."
        return f"{gave}. Have its __iter__ start again each time, and not go on with an iterator that is used up."


def _values_in(dataset: Any) -> list[Any]:
    """Something that differs once a script has changed a dataset."""

    def value(thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            return id(thing), compat.version(thing)
        if isinstance(thing, np.ndarray):
            return id(thing), thing.flat[:: 1 + thing.size // 1000].tobytes()
        if isinstance(thing, str | bytes | int | float):
            return thing
        return type(thing), len(thing) if isinstance(thing, list | dict | set) else None

    return list(map(value, reachable(dataset, through_libraries=False)))
