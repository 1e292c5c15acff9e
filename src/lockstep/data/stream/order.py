"""The order of an iterable dataset: what one process alone would get. Only reading tells where an epoch ends."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lockstep import compat
from lockstep.config import Config
from lockstep.data import hashing
from lockstep.data.objects import reachable
from lockstep.data.order import Batch, MicroBatch, Order, OtherOrderError, Place, Samples
from lockstep.data.stream.reader import REPEATABILITY_ADVICE, StreamFeed
from lockstep.data.stream.steps import Mismatch, Position, Skipping, Step, StepReader
from lockstep.text import counted

MAP_STYLE_ADVICE = (
    "A map-style dataset, such as Shards, Tokens or one that is loaded without streaming, needs none of that."
)
_LINE_SECONDS = 5.0


class StreamOrder(Order):
    """Takes steps one by one from the stream's reader, so it knows only the batch of the step that was read last.

    Args:
        share: Picks the micro-batches of a batch whose samples this rank needs.
    """

    def __init__(self, feed: StreamFeed, share: Callable[[Batch], list[MicroBatch]], config: Config) -> None:
        micro_batch_size = config.micro_batch_size or config.batch_size
        # Its length is not known. That of one batch makes the largest step a full one.
        super().__init__(config.batch_size, config.batch_size, micro_batch_size, config.seed, config.drop_last)
        self._feed = feed
        self._share = share
        self._epochs = config.epochs
        # The positions before and after the step that was read last, and the number of its samples.
        self._before = Position()
        self._after = Position()
        self._size = 0
        self._reader: Generator[Any] | None = None
        self._dataset_at_fork: list[Any] = []

    @property
    def steps_per_epoch(self) -> None:
        return None

    def steps_until(self, epochs: int) -> int | None:
        place = self._after.place
        return place.step if place.epoch == epochs and place.start == 0 else None

    def place(self, step: int) -> Place:
        return self._position(step).place

    def batch(self, step: int) -> Batch:
        assert self._after.step == step + 1
        return self._batch_ending_at(self._after, self._size)

    def state_dict(self, step: int) -> dict[str, Any]:
        return super().state_dict(step) | {"stream": list(self._position(step))}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        position = Position(*saved.get("stream", saved["place"]))  # a branch's parent may have had no stream
        if is_branch:
            position = position._replace(inherited=True)
        self._before = position
        self._after = position

    def reads_at(self, step: int) -> bool:
        return True

    def read(self, step: int) -> Iterator[str]:
        position = self._position(step)
        if self._reader is None:
            yield from self._start_at(position)
        else:
            self._take(position, next(self._reader))

    def checksum(self) -> int:
        after = self._after
        return hashing.crc([after.step, after.epoch, after.used, after.ended, after.checksum])

    def explain_difference(self) -> str:
        return f"The train stream gives the ranks different samples. {REPEATABILITY_ADVICE}"

    def follow_changes(self) -> None:
        """End the reader if the script has changed the dataset, as the reader has it as it was at the fork."""
        if self._dataset_at_fork and _state_of(self._feed.dataset) != self._dataset_at_fork:
            self.close()
            self._after = self._after._replace(checksum=None)  # what was read before the change cannot be read again

    def close(self) -> None:
        reader = self._reader
        self._reader = None
        if reader is not None:
            reader.close()

    def _position(self, step: int) -> Position:
        """Return the position after so many steps. Only the last two are known."""
        known = {position.step: position for position in (self._before, self._after)}
        return known[step]

    def _take(self, before: Position, step: Step) -> None:
        """Make this the step that was read last, and hand its samples to the feed."""
        self._before = before
        self._after = step.position
        self._size = step.size
        self._feed.ready = step.micro_batches

    def _batch_ending_at(self, position: Position, size: int) -> Batch:
        first = position.used - size
        samples = Samples(np.arange(first, position.used), self._edges(0, size))
        return self._seeded_batch(Place(position.step - 1, position.epoch, first), samples, position.ended)

    def _start_at(self, position: Position) -> Iterator[str]:
        """Start a reader that has the run's samples up to this position, and take its first step. Yield progress."""
        if position.used and (position.checksum is not None or not position.ended):
            yield (
                f"A stream cannot seek, so the first {counted(position.used, 'sample')} of epoch {position.epoch + 1} "
                f"are read again. {MAP_STYLE_ADVICE}"
            )
        matches = yield from self._try_reader(position, rereads_epochs=False)
        if not matches and position.epoch:
            yield "The stream may carry state from one epoch to the next, so all earlier ones are read again too."
            matches = yield from self._try_reader(position, rereads_epochs=True)
        if matches:
            return
        if not position.inherited:
            raise OtherOrderError(
                f"The run cannot resume: the first {counted(position.used, 'sample')} of the stream's epoch "
                f"{position.epoch + 1} are not those that it trained on. Put the data back as it was, and if the "
                "script changes the stream, keep that in the Trainer's state=. To go on with the stream as it is now, "
                f"start a new run with branch_from. {REPEATABILITY_ADVICE}"
            )
        yield "The stream is not the parent's, so the branch goes on from the same position in this one."
        yield from self._try_reader(position._replace(checksum=None), rereads_epochs=False)

    def _try_reader(self, position: Position, rereads_epochs: bool) -> Generator[str, None, bool]:
        """Fork a reader, and take its first step. Return False if the samples up to the position do not match."""

        def share(end: Position, size: int) -> list[MicroBatch]:
            return self._share(self._batch_ending_at(end, size))

        steps = StepReader(self._feed, self.seed, self.batch_size, self.drop_last, self._epochs, share)
        self._dataset_at_fork = _state_of(self._feed.dataset)
        self._reader = self._feed.run_in_reader(lambda: steps.steps_after(position, rereads_epochs))

        last_line = time.monotonic()
        message = next(self._reader)
        while isinstance(message, Skipping):
            if time.monotonic() - last_line >= _LINE_SECONDS:
                last_line = time.monotonic()
                yield _progress_line(message, position)
            else:
                yield ""  # the loop may stop here, on a signal
            message = next(self._reader)
        if isinstance(message, Mismatch):
            self.close()
            return False
        self._take(position, message)
        return True


def _progress_line(skipping: Skipping, goal: Position) -> str:
    line = f"  epoch {skipping.epoch + 1}: {skipping.used:,} samples"
    if skipping.epoch == goal.epoch and goal.used:
        line += f" ({skipping.used / goal.used:.0%})"
    return line


def _state_of(dataset: Any) -> list[Any]:
    """Return a list that differs once a script has changed anything that the dataset can reach."""
    return [_shallow_state(thing) for thing in reachable(dataset, through_libraries=False)]


def _shallow_state(thing: Any) -> Any:
    if isinstance(thing, torch.Tensor):
        return id(thing), compat.version(thing)
    if isinstance(thing, np.ndarray):
        spaced_values = thing.flat[:: 1 + thing.size // 1000]
        return id(thing), spaced_values.tobytes()
    if isinstance(thing, str | bytes | int | float):
        return thing
    length = len(thing) if isinstance(thing, list | dict | set) else None
    return type(thing), length
