"""Reading any map-style dataset, in this process or in loader workers, with the same result."""

import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from lockstep import compat
from lockstep.cluster.forking import garbage_frozen
from lockstep.cluster.signals import STOP_SIGNALS, die_with_parent
from lockstep.data.order import MicroBatch
from lockstep.data.seeds import derive, reseed
from lockstep.data.upload import Uploader
from lockstep.errors import InputError
from lockstep.pytree import map_tensors

Collate = Callable[[list[Any]], Any]
Request = tuple[list[int], int, int]  # indices, the samples' seed, the micro-batch's seed


class LoaderFeed:
    def __init__(self, dataset: Any, device: torch.device, workers: int, collate: Collate | None) -> None:
        self._reader = _Reader(dataset, collate or _collate)
        self._workers, self._pin, self._upload = workers, device.type == "cuda", Uploader(device)

    def transform(self, raw: Any) -> Any:
        return raw

    def stream(self, work: Iterable[MicroBatch]) -> Generator[tuple[MicroBatch, Any], None, None]:
        if self._workers:
            yield from self._from_workers(work)
            return
        for micro in work:
            with one_thread():
                batch = self._reader[_request(micro)]
            yield micro, self._upload(batch)

    def _from_workers(self, work: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Any]]:
        asked: deque[MicroBatch] = deque()

        def requests() -> Iterator[Request]:
            for micro in work:
                asked.append(micro)
                yield _request(micro)

        # A signal to the whole job reaches the workers too. They inherit this mask, and so outlive it until the save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with warnings.catch_warnings(), garbage_frozen():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                batches = iter(self._loader(requests()))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for batch in batches:
                yield asked.popleft(), self._upload(batch)
        except _BadSampleError as error:
            raise InputError(str(error).rpartition("_BadSampleError: ")[2].strip()) from None
        finally:
            compat.end_loader_workers(batches)

    def _loader(self, requests: Iterator[Request]) -> DataLoader[Any]:
        return DataLoader(
            self._reader,
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=self._workers,
            pin_memory=self._pin,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # or it would draw from the global one
        )


@contextmanager
def one_thread() -> Iterator[None]:
    """Workers compute on one thread, and the thread count changes sums."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class _BadSampleError(Exception):
    """An InputError on its way out of a worker, where torch would wrap its message in a traceback."""


class _Reader(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, request: Request) -> Any:
        indices, sample_seed, seed = request
        samples = []
        try:
            for index in indices:
                reseed(derive(sample_seed, index))
                samples.append(self._dataset[index])
            reseed(derive(seed, "collate"))
            # torch stacks into another layout in a worker than in this process, and layout changes sums.
            return map_tensors(lambda t: t.contiguous() if t.layout == torch.strided else t, self._collate(samples))
        except InputError as error:
            if torch.utils.data.get_worker_info() is None:
                raise
            raise _BadSampleError(str(error)) from None


def _collate(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError) as error:
        if not any(sign in str(error) for sign in ("equal size", "not resizable", "default_collate")):
            raise
        raise InputError(
            f"The samples of a micro-batch cannot be stacked: {error}\n"
            "Return tensors of one shape from the dataset, or pass Trainer a collate= function that pads them."
        ) from None


def _request(micro: MicroBatch) -> Request:
    return micro.indices.tolist(), micro.sample_seed, micro.seed


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(number: int) -> None:
    die_with_parent()
