"""Reading any map-style dataset, in this process or in loader workers, with the same result."""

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
    def __init__(self, make_reader: Callable[[], SampleReader], device: torch.device, workers: int) -> None:
        super().__init__(device)
        self._make_reader, self._workers, self._pin = make_reader, workers, device.type == "cuda"

    def without_workers(self) -> "LoaderFeed":
        """Return a feed that reads the same micro-batches in this process."""
        feed = copy.copy(self)
        feed._workers = 0
        return feed

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        reader = self._make_reader()  # anew, as the script may have given the dataset other transforms
        if self._workers:
            yield from self._from_workers(reader, work)
            return
        for micro in work:
            try:
                batch, size = reader.read(_request(micro))
                item = Input(micro, batch, size, self)
            except Exception as error:
                item = Input(
                    micro, None, 0, self, BadSampleError(str(error)) if isinstance(error, InputError) else error
                )
            yield item

    def _from_workers(self, reader: SampleReader, work: Iterable[MicroBatch]) -> Iterator[Input]:
        asked: deque[MicroBatch] = deque()

        def requests() -> Iterator[Request]:
            for micro in work:
                asked.append(micro)
                yield _request(micro)

        parcels = start_workers(_InWorker(reader), requests(), self._workers, self._pin, _start_worker)
        try:
            while asked:
                try:
                    content = next(parcels).content
                except Exception as error:
                    content = error
                if isinstance(content, Exception):
                    while asked:  # the workers may be gone, and the run ends with this step anyway
                        yield Input(asked.popleft(), None, 0, self, content)
                    yield from (Input(micro, None, 0, self, content) for micro in work)
                else:
                    yield Input(asked.popleft(), content.batch, content.size, self)
        finally:
            compat.end_loader_workers(parcels)


def start_workers(
    parcels: Dataset[Any], requests: Iterator[Request] | None, workers: int, pin: bool, start: Callable[[int], None]
) -> Iterator["Parcel"]:
    """End them with `compat.end_loader_workers`."""
    # A signal to the whole job reaches the workers too. They inherit this mask, and so outlive it until the save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(), forking.garbage_frozen():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                parcels,
                batch_size=None,
                sampler=requests,
                collate_fn=_unchanged,
                num_workers=workers,
                pin_memory=pin,
                worker_init_fn=partial(_follow_parent, os.getpid(), start),
                multiprocessing_context="fork" if sys.platform == "linux" or requests is None else None,
                generator=torch.Generator(),  # or it would draw from the global one
            )
            return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Parcel:
    """Keeps a batch from torch's own pinning, which rebuilds containers as other types."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def pin_memory(self) -> "Parcel":
        return Parcel(pytree.map_tensors(lambda t: t.pin_memory() if t.layout == torch.strided else t, self.content))


class _InWorker(Dataset[Any]):
    def __init__(self, reader: SampleReader) -> None:
        self._reader = reader

    def __getitem__(self, request: Request) -> Parcel:
        try:
            collated = self._reader.read(request)
        except InputError as error:
            return Parcel(BadSampleError(str(error)))  # torch would wrap its message in a traceback
        return Parcel(shared(collated))


def shared(collated: Collated) -> Collated:
    """With its tensors in shared memory. If that failed on the queue's own thread, it would be a hang."""
    for tensor in pytree.tensors_in(collated):
        if tensor.layout == torch.strided:
            tensor.untyped_storage().share_memory_()
    return collated


def _request(micro: MicroBatch) -> Request:
    return Request(micro.indices.tolist(), micro.sample_seed, micro.seed)


def _unchanged(batch: Any) -> Any:
    return batch


def _follow_parent(parent: int, start: Callable[[int], None], number: int) -> None:
    forking.set_up_child(parent, forking.OnStopSignal.SURVIVE)
    start(number)


def _start_worker(number: int) -> None:
    if (info := torch.utils.data.get_worker_info()) is not None:
        object.__setattr__(info, "dataset", info.dataset._reader.dataset)  # type: ignore[attr-defined]
