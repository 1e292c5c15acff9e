"""Reading an iterable dataset. Each rank forks one reader, which reads all of it and passes on the rank's share."""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from lockstep import compat
from lockstep.cluster import forking
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data import hashing, seeds
from lockstep.data.inputs import BadSampleError, Feed, Stream
from lockstep.data.loader import Parcel, as_input, start_workers
from lockstep.data.order import MicroBatch, Pass
from lockstep.data.samples import Collate, Collated, ErrorContext
from lockstep.data.stream import single_process
from lockstep.data.stream.collators import Collators, Pending
from lockstep.errors import InputError

REPEATABILITY_ADVICE = (
    "Each rank must get the whole stream, the same each time, as Lockstep shares it out. Do not split it by rank, and "
    "give every shuffle a seed, as in WebDataset(..., seed=0) or shuffle(seed=0), or draw from the global generators."
)
_PROGRESS_SECONDS = 0.2
_END = object()


class StreamEpoch:
    """Iterates over one epoch of a stream, and keeps a count and a checksum of its samples. Use it only in a reader."""

    def __init__(self, dataset: Any, epoch: int, seed: int) -> None:
        self.count = 0
        self.checksum = 0
        single_process.seed_stream(seed)
        with ErrorContext(self._activity):
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)
            self._samples = iter(dataset)

    def __iter__(self) -> "StreamEpoch":
        return self

    def __next__(self) -> Any:
        with ErrorContext(self._activity):
            sample = next(self._samples, _END)
        if sample is _END:
            self._samples = iter(())  # some iterators start again after their end
            raise StopIteration
        self.checksum = hashing.crc(sample, self.checksum)
        self.count += 1
        return sample

    def skip(self, samples: int | None) -> Iterator[int]:
        """Read and drop so many samples, or all if that is None. Yield the count now and then, to show progress."""
        last_yield = time.monotonic()
        for _ in itertools.islice(self, samples):
            if time.monotonic() - last_yield >= _PROGRESS_SECONDS:
                yield self.count
                last_yield = time.monotonic()

    def _activity(self) -> str:
        return f"reading sample {self.count} of the stream"


def run_in_reader(
    dataset: Any, work: Callable[[], Iterable[Any]], pin_memory: bool, watchdog: Watchdog
) -> Generator[Any]:
    """Fork a reader for the dataset, and yield what `work()` yields there. The reader runs a little ahead."""
    parcels = start_workers(_ReaderDataset(dataset, work), None, 1, pin_memory, _allow_children)
    try:
        for parcel in parcels:
            if isinstance(parcel.content, BadSampleError):
                raise InputError(str(parcel.content))
            watchdog.move()
            yield parcel.content
    finally:
        compat.end_loader_workers(parcels)


class _ReaderDataset(IterableDataset[Parcel]):
    """The reader is the one worker of a DataLoader over this dataset."""

    def __init__(self, dataset: Any, work: Callable[[], Iterable[Any]]) -> None:
        self._dataset = dataset
        self._work = work

    def __iter__(self) -> Iterator[Parcel]:
        single_process.hide_other_processes(self._dataset)
        try:
            yield from map(Parcel, self._work())
        except InputError as error:
            yield Parcel(BadSampleError(str(error)))  # torch would wrap its message in a traceback


def _allow_children(worker_number: int) -> None:
    """Let the reader start processes. A stream may have workers itself, as a WebLoader does."""
    compat.allow_child_processes()
    forking.set_up_future_children(forking.OnStopSignal.EXIT_ON_TERM)


class _PassPart(NamedTuple):
    """A micro-batch of an evaluation, as the reader sends it."""

    number: int
    stop: int  # the stream's samples up to its end
    result: Collated | Exception


class StreamFeed(Feed):
    """The feed of an iterable dataset. In training, `StreamOrder` does the reading, and this feed hands it on."""

    def __init__(
        self, dataset: Any, collate: Collate | None, workers: int, device: torch.device, watchdog: Watchdog
    ) -> None:
        super().__init__(device)
        self.dataset = dataset
        self.ready: dict[int, Collated | Exception] = {}
        """This rank's micro-batches of the current step, by number. The order puts them here, as it reads them."""
        self._collate = collate
        self._workers = workers
        self._on_gpu = device.type == "cuda"
        self._watchdog = watchdog

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        for micro in work:
            item = as_input(micro, self.ready[micro.number], self)
            # A step may change its batch, which may be asked for again. On a GPU, uploading it makes the copy.
            yield item if self._on_gpu else item.copy()

    def one_pass(self, dataset: Any, plan: Pass) -> Stream:
        self.checksum = None
        try:
            with closing(self.run_in_reader(lambda: self._read_pass(dataset, plan))) as messages:
                for message in messages:
                    if isinstance(message, _PassPart):
                        yield as_input(plan.micro_batch(message.number, message.stop), message.result, self)
                    else:
                        self.checksum = message
        except Exception as error:
            yield as_input(plan.micro_batch(0, 1), error, self)

    def run_in_reader(self, work: Callable[[], Iterable[Any]]) -> Generator[Any]:
        """Fork a reader for this feed's dataset, and yield what `work()` yields there."""
        return run_in_reader(self.dataset, work, self._on_gpu, self._watchdog)

    def new_collators(self) -> Collators:
        return Collators(self._collate, self._workers)

    def _read_pass(self, dataset: Any, plan: Pass) -> Iterator[_PassPart | int]:
        """Yield this rank's micro-batches of one pass, and then the checksum of all samples. This runs in a reader."""
        samples = StreamEpoch(dataset, 0, seeds.derive(plan.seed, "eval-stream"))
        with closing(self.new_collators()) as collators:
            started = _start_collating(samples, plan, collators)
            for number, stop, pending in collators.read_ahead(started, micro_batches_each=1):
                yield _PassPart(number, stop, pending())
        if not samples.count:
            raise InputError("The stream to evaluate is empty. Check its path, and any filter that it has.")
        yield samples.checksum


def _start_collating(stream: StreamEpoch, plan: Pass, collators: Collators) -> Iterator[tuple[int, int, Pending]]:
    """Start to collate each of this rank's micro-batches. Yield its number, its end in the stream, and its result."""
    for number in itertools.count():
        samples = list(itertools.islice(stream, plan.size))
        if not samples:
            return
        rank = (number // plan.group) % plan.ranks  # the length is not known, so the ranks take turns
        if rank == plan.rank:
            yield number, stream.count, collators.start(samples, plan.micro_batch(number, stream.count))
