"""This rank's training data, step by step."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from signal import Signals
from typing import Any

import torch

from lockstep import pytree
from lockstep.checks.repeatability import Audits
from lockstep.compute import cuda_graphs
from lockstep.data.inputs import Feed, Input, Stream
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.job.adapter import Adapter
from lockstep.job.plan import Plan
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.stopping import ReadError, SignalledError, Votes

_BYTES_FOR_INDICES = 2**20


class BatchSource:
    """Gives each step's batch, and this rank's inputs for it. It reads ahead, so steps must be asked for in order."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        replica: Replica,
        dataset: Any,
        votes: Votes,
        audits: Audits,
        adapter: Adapter | None,
        may_change: bool,
    ) -> None:
        self._world = runtime.world
        self._clock = runtime.clock
        self._console = runtime.console
        self._plan = plan
        self._order = plan.order
        self._feeds = replica.feeds
        self._engine = replica.engine
        self._dataset = dataset
        self._votes = votes
        self._audits = audits
        self._adapter = adapter
        self.may_change = may_change
        """Whether the user's code may change the data between two epochs. Nothing is then read ahead of that."""
        self.feed = self._current_feed()
        self.gpu_bytes: int | None = 0
        """How much of the GPU's memory reading a batch takes, or None if the user's code computes there."""
        self._gpu_to_watch = runtime.device if runtime.device.type == "cuda" else None
        self._step = 0  # of the last batch that was asked for
        self._stream: Stream | None = None
        self._last_input: Input | None = None  # to run again as a filler
        self._batches: dict[int, Batch] = {}  # the current step's, and those that the feed has read ahead in

    def batch(self, step: int) -> Batch:
        """Return the batch that follows so many finished steps. Every rank must call this, and gets the same."""
        self._step = step
        if self._order.reads_at(step):
            self._read_order(step)
        self._batches.pop(step - 1, None)
        return self._cached_batch(step)

    def inputs(self, batch: Batch, repeatable: bool) -> Iterable[Input]:
        """Return this rank's part of a batch. Unless it is `repeatable`, each input is read when it is needed."""
        self._clock.lap("other")
        if batch.step + 1 in self._plan.skip_steps:
            return ()
        inputs = self._read(batch)
        if self._gpu_to_watch is not None:
            inputs = self._counting_gpu_bytes(inputs, self._gpu_to_watch)
            self._gpu_to_watch = None
        if self._audits.are_on:
            inputs = self._audits.before_step(inputs, self.feed)
        if self._adapter is not None:
            inputs = iter(self._adapter.prepare_inputs(inputs))
        return _Repeatable(inputs) if repeatable else inputs

    def read_again(self, batch: Batch) -> Stream:
        """Read this rank's part of a batch once more, without disturbing what has been read ahead."""
        return self.feed.stream(self._share(batch))

    def all_inputs(self, batch: Batch) -> Iterable[Input]:
        """Read the micro-batches of all ranks, for one that has to finish a step without the others."""
        with closing(self.feed.stream(batch.micro_batches)) as stream:
            inputs = list(stream)
        for item in inputs:
            if item.error is not None:
                raise item.error
        return _Repeatable(inputs if self._adapter is None else self._adapter.prepare_inputs(iter(inputs)))

    def reload(self) -> bool:
        """Let new loader workers see the dataset as it is now. Return whether it was copied to the device again."""
        self._close_stream()
        self._order.follow_changes()
        earlier_feed = self.feed
        self.feed = self._current_feed()
        return self.feed is not earlier_feed

    def close(self) -> None:
        self._close_stream()
        self._order.close()

    def _read(self, batch: Batch) -> Iterator[Input]:
        if self._stream is None:
            self._stream = self.feed.stream(self._micro_batches_from(batch.step))
        for item in itertools.islice(self._stream, len(self._engine.share(batch))):
            self._clock.lap("communication" if item.micro.filler else "data")  # a filler is no sign of a slow rank
            if self._world.size > 1:
                self._world.waits.take()  # those since the last micro-batch are no part of the next one's time
            if item.error is not None and self._votes.read_error is None:
                self._votes.read_error = item.error  # the step's vote raises it on every rank
            yield self._input_or_filler(item) if self._engine.needs_fillers else item

    def _counting_gpu_bytes(self, inputs: Iterator[Input], device: torch.device) -> Iterator[Input]:
        """Yield the inputs, and set `gpu_bytes`. If a collate function uses the GPU, the next batch may need more."""
        freed = 0
        for_copies = _BYTES_FOR_INDICES
        _, freed_before = cuda_graphs.temporaries(device)
        for item in inputs:
            freed += cuda_graphs.temporaries(device)[1] - freed_before
            for_copies += 2 * sum(tensor.nbytes for tensor in pytree.tensors_in(item.raw))
            self.gpu_bytes = freed if freed <= for_copies else None
            yield item
            _, freed_before = cuda_graphs.temporaries(device)

    def _cached_batch(self, step: int) -> Batch:
        if step not in self._batches:
            self._batches[step] = self._order.batch(step)
        return self._batches[step]

    def _read_order(self, step: int) -> None:
        """Read a sampler or a stream, and check that all ranks have got the same from it before any of them trains."""
        caught = self._votes.caught
        error = None
        signal = None
        activity = "data"
        self._clock.lap("other")
        try:
            for progress_line in self._order.read(step):
                activity = "setup"  # reading again is no training, and must not use up the time limit
                if progress_line:
                    self._console.say(progress_line)
                signal = caught.signal
                if signal:
                    break
        except Exception as raised:
            error = raised
            signal = caught.signal  # a signal to the whole job ends a stream's own workers too
        self._clock.lap(activity)

        # The highest of a byte and of its complement show whether all ranks have the same one.
        checksum = self._order.checksum().to_bytes(4)
        with_complement = checksum + bytes(255 - byte for byte in checksum)
        highest = self._world.highest(bytes([signal or 0, error is not None]) + with_complement)
        self._clock.lap("communication" if activity == "data" else activity)
        any_signal, any_error = highest[:2]
        if any_signal:
            raise SignalledError(Signals(any_signal))
        if any_error:
            raise ReadError(error, "order")
        if highest[2:] != with_complement:
            raise ReadError(InputError(self._order.explain_difference()), "order")

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None
        self._last_input = None
        self._batches.clear()

    def _share(self, batch: Batch) -> list[MicroBatch]:
        return [] if batch.step + 1 in self._plan.skip_steps else self._engine.share(batch)

    def _micro_batches_from(self, first_step: int) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches from a step on, for the feed to read ahead in."""
        end = self._plan.end
        for step in itertools.count(first_step) if end is None else range(first_step, end):
            if step < self._step:  # this rank has had nothing to read in it
                continue
            try:
                batch = self._cached_batch(step)
            except Exception:  # the loop raises it, once the steps before it are done
                return
            yield from self._share(batch)
            if batch.ends_epoch and self.may_change:
                return

    def _input_or_filler(self, item: Input) -> Input:
        """Replace an empty input with the last real one. DDP and FSDP need a forward pass from every rank."""
        if item.size:
            self._last_input = item
            return item
        if self._last_input is not None:
            return self._last_input._replace(micro=item.micro._replace(filler=True))
        if item.error is not None:
            ReadError(item.error, "step").raise_cause()
        return item

    def _current_feed(self) -> Feed:
        length = self._plan.dataset_length
        if length is not None and len(self._dataset) != length:
            raise InputError(
                f"The train dataset had {length} samples and now has {len(self._dataset)}. The order of a run "
                "follows from one length, so keep it: repeat samples, or give some a weight of 0 with Weighted."
            )
        return self._feeds[self._dataset]


class _Repeatable:
    """Inputs that several phases or an optimizer's closure go through. Each gets copies, as a step may change them."""

    def __init__(self, inputs: Iterable[Input]) -> None:
        self._inputs = list(inputs)

    def __iter__(self) -> Iterator[Input]:
        return (item.copy() for item in self._inputs)
