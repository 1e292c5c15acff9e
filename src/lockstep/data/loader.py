"""The feed of any map-style dataset. It reads in this process or in DataLoader workers, with the same result."""

import copy
import os
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lockstep import compat, pytree
from lockstep.cluster import forking
from lockstep.cluster.signals import STOP_SIGNALS
from lockstep.data.inputs import BadSampleError, Feed, Input, Stream
from lockstep.data.order import MicroBatch
from lockstep.data.samples import Collated, Request, SampleReader
from lockstep.errors import InputError


class LoaderFeed(Feed):
    """Reads a map-style dataset sample by sample. A micro-batch's raw input is its collated batch.

    An error in reading is not raised here. It arrives in the input, so that the ranks can stop together.
    """

    def __init__(self, make_reader: Callable[[], SampleReader], device: torch.device, workers: int) -> None:
        super().__init__(device)
        self._make_reader = make_reader
        self._workers = workers
        self._pin_memory = device.type == "cuda"

    def without_workers(self) -> "LoaderFeed":
        """Return a feed that reads the same micro-batches in this process."""
        feed = copy.copy(self)
        feed._workers = 0
        return feed

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        reader = self._make_reader()  # anew, as the script may have given the dataset other transforms
        if self._workers:
            yield from self._read_in_workers(reader, work)
        else:
            yield from self._read_here(reader, work)

    def _read_here(self, reader: SampleReader, work: Iterable[MicroBatch]) -> Iterator[Input]:
        for micro in work:
            result: Collated | Exception
            try:
                result = reader.read(_request(micro))
            except InputError as error:
                result = BadSampleError(str(error))  # as a worker would send it
            except Exception as error:
                result = error
            yield as_input(micro, result, self)

    def _read_in_workers(self, reader: SampleReader, work: Iterable[MicroBatch]) -> Iterator[Input]:
        requested: deque[MicroBatch] = deque()  # what the DataLoader has taken from `work`, and not yet returned

        def requests() -> Iterator[Request]:
            for micro in work:
                requested.append(micro)
                yield _request(micro)

        parcels = start_workers(_WorkerDataset(reader), requests(), self._workers, self._pin_memory, _show_dataset)
        try:
            while requested:
                try:
                    result = next(parcels).content
                except Exception as error:
                    result = error
                if isinstance(result, Exception):
                    # The workers may be gone, and the run ends with this step anyway. So all the rest gets this error.
                    yield from (as_input(micro, result, self) for micro in requested)
                    yield from (as_input(micro, result, self) for micro in work)
                    return
                yield as_input(requested.popleft(), result, self)
        finally:
            compat.end_loader_workers(parcels)


def as_input(micro: MicroBatch, result: Collated | Exception, feed: Feed) -> Input:
    """Return the input for a micro-batch that has been collated, or that could not be read."""
    if isinstance(result, Exception):
        return Input(micro, None, 0, feed, result)
    return Input(micro, result.batch, result.size, feed)


def _request(micro: MicroBatch) -> Request:
    return Request(micro.indices.tolist(), micro.sample_seed, micro.seed)


class Parcel:
    """What a worker sends. The wrapper keeps a batch from torch's pinning, which rebuilds containers as other types."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def pin_memory(self) -> "Parcel":
        return Parcel(pytree.map_tensors(_pinned, self.content))


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.layout == torch.strided else tensor


def start_workers(
    dataset: Dataset[Parcel],
    requests: Iterator[Request] | None,
    workers: int,
    pin_memory: bool,
    worker_init: Callable[[int], None],
) -> Iterator[Parcel]:
    """Start a DataLoader's workers, and return its iterator. End them with `compat.end_loader_workers`.

    Args:
        requests: What to index the dataset with. None for an iterable dataset, whose worker is always forked.
        worker_init: Runs in each worker at its start, with the worker's number.
    """
    # A signal to the whole job reaches the workers too. They inherit this mask, and so outlive it until the save.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(), forking.garbage_frozen():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=requests,
                collate_fn=_unchanged,
                num_workers=workers,
                pin_memory=pin_memory,
                worker_init_fn=partial(_start_worker, os.getpid(), worker_init),
                multiprocessing_context="fork" if sys.platform == "linux" or requests is None else None,
                generator=torch.Generator(),  # or it would draw from the global one
            )
            return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


# The rest runs in a worker.


class _WorkerDataset(Dataset[Parcel]):
    """What the DataLoader reads: each of its samples is a whole micro-batch."""

    def __init__(self, reader: SampleReader) -> None:
        self.reader = reader

    def __getitem__(self, request: Request) -> Parcel:
        try:
            collated = self.reader.read(request)
        except InputError as error:
            return Parcel(BadSampleError(str(error)))  # torch would wrap its message in a traceback
        return Parcel(in_shared_memory(collated))


def in_shared_memory(collated: Collated) -> Collated:
    """Move a batch's tensors to shared memory now. If that failed later, on the queue's thread, the job would hang."""
    for tensor in pytree.tensors_in(collated):
        if tensor.layout == torch.strided:
            tensor.untyped_storage().share_memory_()
    return collated


def _unchanged(parcel: Any) -> Any:
    return parcel


def _start_worker(parent: int, worker_init: Callable[[int], None], number: int) -> None:
    forking.set_up_child(parent, forking.OnStopSignal.SURVIVE)
    worker_init(number)


def _show_dataset(number: int) -> None:
    """Make `get_worker_info().dataset` the user's dataset, as it is under a plain DataLoader."""
    info = torch.utils.data.get_worker_info()
    if info is not None:
        object.__setattr__(info, "dataset", info.dataset.reader.dataset)  # type: ignore[attr-defined]
