"""This rank's training data, step by step, for one loop."""

import itertools
from collections.abc import Iterable, Iterator
from signal import Signals

from lockstep.data.inputs import Feed, Input, Stream
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.job.stopping import ReadError, SignalledError
from lockstep.training.build import Training


class TrainingData:
    def __init__(self, training: Training, may_change: bool) -> None:
        """If the user's code runs between two epochs, the data `may_change`, so nothing is read ahead of that."""
        self._training, self._engine, self._clock = training, training.replica.engine, training.runtime.clock
        self._may_change, self._skipped = may_change, frozenset(training.runtime.config.skip_steps)
        self.feed = self._current_feed()
        self._stream: Stream | None = None
        self._spare: Input | None = None
        self._batches: dict[int, Batch] = {}  # the current step's, and those that the feed has read ahead in

    def batch(self, step: int) -> Batch:
        if self._training.order.reads_at(step):
            self._read_order(step)
        self._batches.pop(step - 1, None)
        return self._batch(step)

    def is_skipped(self, batch: Batch) -> bool:
        return batch.step + 1 in self._skipped

    def read(self, batch: Batch) -> Iterator[Input]:
        """This rank's part of a batch, as it arrives. Batches must be asked for in order."""
        if self._stream is None:
            self._stream = self.feed.stream(self._work(batch.step))
        for item in itertools.islice(self._stream, len(self._share(batch))):
            self._clock.lap("communication" if item.micro.filler else "data")  # a filler is no sign of a slow rank
            self._training.runtime.world.waits.take()
            if item.error is not None:
                self._training.votes.read_error = self._training.votes.read_error or item.error
            yield self._or_filler(item) if self._engine.needs_fillers else item

    def read_again(self, batch: Batch) -> Stream:
        return self.feed.stream(self._share(batch))

    def end_epoch(self) -> bool:
        """Let new loader workers see the dataset as a script has left it. True if it is on the device anew."""
        self._close_stream()
        self._training.order.follow_changes()
        before, self.feed = self.feed, self._current_feed()
        return self.feed is not before

    def close(self) -> None:
        self._close_stream()
        self._training.order.close()

    def _batch(self, step: int) -> Batch:
        if step not in self._batches:
            self._batches[step] = self._training.order.batch(step)
        return self._batches[step]

    def _read_order(self, step: int) -> None:
        """All ranks must have the same batch before any starts on it. If not, the state is still whole."""
        runtime, order, caught = self._training.runtime, self._training.order, self._training.votes.caught
        error, signal, phase = None, None, "data"
        self._clock.lap("other")
        try:
            for line in order.read(step):
                phase = "setup"  # reading again is no training, and must not use up the time limit
                if line:
                    runtime.console.say(line)
                if signal := caught.signal:
                    break
        except Exception as own:
            error, signal = own, caught.signal  # a signal to the whole job ends a stream's own workers too
        self._clock.lap(phase)
        # The highest of a byte and of its complement show whether all ranks have the same one.
        checksum = order.checksum().to_bytes(4)
        both = checksum + bytes(255 - byte for byte in checksum)
        merged = runtime.world.highest(bytes([signal or 0, error is not None]) + both)
        self._clock.lap("communication" if phase == "data" else phase)
        if merged[0]:
            raise SignalledError(Signals(merged[0]))
        if merged[1] or merged[2:] != both:
            raise ReadError(error if merged[1] else InputError(order.explain_difference()), "order")

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = self._spare = None
        self._batches.clear()

    def _share(self, batch: Batch) -> list[MicroBatch]:
        return [] if self.is_skipped(batch) else self._engine.share(batch)

    def _work(self, first: int) -> Iterator[MicroBatch]:
        """This rank's micro-batches from a step on, for a feed to read ahead in."""
        end = self._training.end
        for step in itertools.count(first) if end is None else range(first, end):
            if step < self._training.state.step:  # this rank has had nothing to read in it
                continue
            try:
                batch = self._batch(step)
            except Exception:  # the loop raises it, once the steps before it are done
                return
            yield from self._share(batch)
            if batch.ends_epoch and self._may_change:
                return

    def _or_filler(self, item: Input) -> Input:
        """DDP and FSDP need a forward pass from every rank, even from one that has nothing to run."""
        if item.size:
            self._spare = item
            return item
        if self._spare is None and item.error is not None:
            ReadError(item.error, "step").raise_own()
        return self._spare._replace(micro=item.micro._replace(filler=True)) if self._spare else item

    def _current_feed(self) -> Feed:
        train, length = self._training.given.train, self._training.identity.facts["data"]["train"]["length"]
        if length is not None and len(train) != length:
            raise InputError(
                f"The train dataset had {length} samples and now has {len(train)}. The order of a run "
                "follows from one length, so keep it: repeat samples, or give some a weight of 0 with Weighted."
            )
        return self._training.replica.feeds[train]


class Repeatable:
    """Inputs that can be gone through several times, by several phases or by a closure."""

    def __init__(self, inputs: Iterable[Input]) -> None:
        self._inputs = list(inputs)

    def __iter__(self) -> Iterator[Input]:
        return (item.copy() for item in self._inputs)
