"""Reading an iterable dataset. Each rank forks one reader, which reads all of it and passes on the rank's share."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from lockstep import compat
from lockstep.cluster import forking
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data import hashing, seeds
from lockstep.data.inputs import BadSampleError, Feed, Input, Stream
from lockstep.data.loader import Parcel, start_workers
from lockstep.data.order import MicroBatch, Pass
from lockstep.data.samples import Collate, Collated, ErrorContext
from lockstep.data.stream import single_process as alone
from lockstep.data.stream.collators import Collators, Pending
from lockstep.errors import InputError

REPEATABILITY_ADVICE = (
    "Each rank must get the whole stream, the same each time, as Lockstep shares it out. Do not split it by rank, and "
    "give every shuffle a seed, as in WebDataset(..., seed=0) or shuffle(seed=0), or draw from the global generators."
)
_BEAT_SECONDS = 0.2
_END = object()


class Reading:
    """One epoch of a stream, in the reader."""

    def __init__(self, dataset: Any, epoch: int, seed: int) -> None:
        alone.seed_stream(seed)
        self.count = self.checksum = 0
        with ErrorContext(self._activity):
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)
            self._samples = iter(dataset)

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Any:
        with ErrorContext(self._activity):
            sample = next(self._samples, _END)
        if sample is _END:
            self._samples = iter(())
            raise StopIteration
        self.count, self.checksum = self.count + 1, hashing.crc(sample, self.checksum)
        return sample

    def skip(self, samples: int | None) -> Iterator[int]:
        """So many, or all. It yields its count now and then, as a sign of progress."""
        last = time.monotonic()
        for _ in islice(self, samples):
            if time.monotonic() - last >= _BEAT_SECONDS:
                yield self.count
                last = time.monotonic()

    def _activity(self) -> str:
        return f"reading sample {self.count} of the stream"


class _Work(IterableDataset[Parcel]):
    def __init__(self, dataset: Any, work: Callable[[], Iterable[Any]]) -> None:
        self._dataset, self._work = dataset, work

    def __iter__(self) -> Iterator[Parcel]:
        alone.become_alone(self._dataset)
        try:
            yield from map(Parcel, self._work())
        except InputError as error:
            yield Parcel(BadSampleError(str(error)))  # torch would wrap its message in a traceback


def in_reader(dataset: Any, work: Callable[[], Iterable[Any]], pin: bool, watchdog: Watchdog) -> Generator[Any]:
    """What `work` yields in a process that looks like a lone one. There it runs a little ahead."""

    def start(number: int) -> None:
        compat.allow_child_processes()  # a stream may have workers of its own, as a WebLoader does
        forking.set_up_future_children(forking.OnStopSignal.EXIT_ON_TERM)

    parcels = start_workers(_Work(dataset, work), None, 1, pin, start)
    try:
        for parcel in parcels:
            if isinstance(parcel.content, BadSampleError):
                raise InputError(str(parcel.content))
            watchdog.move()
            yield parcel.content
    finally:
        compat.end_loader_workers(parcels)


class _Part(NamedTuple):
    number: int
    stop: int  # the samples up to its end
    content: Collated | Exception


class StreamFeed(Feed):
    def __init__(
        self, dataset: Any, collate: Collate | None, workers: int, device: torch.device, watchdog: Watchdog
    ) -> None:
        super().__init__(device)
        self.dataset, self._pin, self._watchdog = dataset, device.type == "cuda", watchdog
        self.collators = partial(Collators, collate, workers)
        self.ready: dict[int, Collated | Exception] = {}
        """This rank's micro-batches of the current step, by number. The order puts them here, as it reads them."""

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        for micro in work:
            item = self._input(micro, self.ready[micro.number])
            yield item if self._pin else item.copy()  # a step may change its batch, which may be asked for again

    def one_pass(self, dataset: Any, plan: Pass) -> Stream:
        """The length is not known, so the ranks take turns."""

        def started(reading: Reading, collators: Collators) -> Iterator[tuple[int, int, Pending]]:
            for number in count():
                if not (samples := list(islice(reading, plan.size))):
                    return
                if number // plan.group % plan.ranks == plan.rank:
                    yield number, reading.count, collators.start(samples, plan.micro_batch(number, reading.count))

        def work() -> Iterator[_Part | int]:
            reading = Reading(dataset, 0, seeds.derive(plan.seed, "eval-stream"))
            with closing(self.collators()) as collators:
                for number, stop, pending in collators.ahead(started(reading, collators), 1):
                    yield _Part(number, stop, pending())
            if not reading.count:
                raise InputError("The stream to evaluate is empty. Check its path, and any filter that it has.")
            yield reading.checksum

        self.checksum = None
        try:
            with closing(self.in_reader(work)) as parts:
                for part in parts:
                    if isinstance(part, _Part):
                        yield self._input(plan.micro_batch(part.number, part.stop), part.content)
                    else:
                        self.checksum = part
        except Exception as error:
            yield self._input(plan.micro_batch(0, 1), error)

    def in_reader(self, work: Callable[[], Iterable[Any]]) -> Generator[Any]:
        return in_reader(self.dataset, work, self._pin, self._watchdog)

    def _input(self, micro: MicroBatch, content: Collated | Exception) -> Input:
        if isinstance(content, Exception):
            return Input(micro, None, 0, self, content)
        return Input(micro, content.batch, content.size, self)
