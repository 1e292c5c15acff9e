"""Collating a stream's samples, in its reader or in workers that the reader forks, with the same result."""

import io
import math
import pickle
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import numpy as np
import torch

from lockstep.cluster import forking
from lockstep.data import seeds
from lockstep.data.inputs import BadSampleError, exit_as_error
from lockstep.data.loader import in_shared_memory
from lockstep.data.order import MicroBatch
from lockstep.data.samples import Collate, Collated, SampleReader
from lockstep.errors import InputError

T = TypeVar("T")
Pending = Callable[[], Collated | Exception]
"""Waits until a micro-batch has been collated, and returns it, or the error."""

_worker_readers: list[SampleReader] = []  # in a worker, the last of these is the one that it has inherited


class Collators:
    """Collates the micro-batches of one epoch.

    The workers are forked at the first micro-batch, so that they see the dataset as it is after its `set_epoch`.
    """

    def __init__(self, collate: Collate | None, workers: int) -> None:
        self._reader = SampleReader(None, collate, seeds_kept_generators=True)
        self._workers = workers if collate else 0  # stacking samples costs less than sending them
        self._pool: ProcessPoolExecutor | None = None
        self._processes: set[BaseProcess] = set()

    def start(self, samples: list[Any], micro: MicroBatch) -> Pending:
        """Start to collate a micro-batch's samples. Without workers, or if they cannot be sent, that is done here."""
        first_index = int(micro.indices[0])
        pickled = _pickled(samples) if self._workers else None
        if pickled is None:
            result = _collate(self._reader, samples, micro.seed, first_index)
            return lambda: result
        if self._pool is None:
            keep_reader = partial(_worker_readers.append, self._reader)
            self._pool, self._processes = forking.start_pool(self._workers, forking.OnStopSignal.SURVIVE, keep_reader)
        return self._pool.submit(_collate_in_worker, pickled, micro.seed, first_index).result

    def read_ahead(self, items: Iterable[T], micro_batches_each: int) -> Iterator[T]:
        """Yield the same items, but take them so early that each worker has two micro-batches to collate."""
        items_ahead = math.ceil(2 * self._workers / max(1, micro_batches_each))
        waiting: deque[T] = deque()
        try:
            for item in items:
                waiting.append(item)
                if len(waiting) > items_ahead:
                    yield waiting.popleft()
        except Exception:
            yield from waiting  # an error in the stream comes after the samples before it
            raise
        yield from waiting

    def close(self) -> None:
        """End the workers."""
        has_dead_worker = bool(wait([process.sentinel for process in self._processes], timeout=0))
        if has_dead_worker:
            for process in self._processes:  # the pool would send the others TERM, which they block, and wait
                process.kill()
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def _collate(reader: SampleReader, samples: list[Any], seed: int, first_index: int) -> Collated | Exception:
    """Collate some samples. An error is returned, in a form that can be sent to another process."""
    last_index = first_index + len(samples) - 1
    where = f"This happened while collating the samples {first_index} to {last_index} of the stream."
    try:
        # Each rank collates other samples, so collating must not move the generators that the stream draws from.
        with seeds.preserved(), reader.generators.preserved():
            return in_shared_memory(reader.collate(samples, len(samples), seed))
    except SystemExit as stop:
        return BadSampleError(str(exit_as_error(stop, where)))
    except InputError as error:
        return BadSampleError(f"{error}\n{where}")
    except Exception:
        return RuntimeError(f"collate has failed in the stream's reader:\n{traceback.format_exc()}{where}")


def _collate_in_worker(pickled: bytes, seed: int, first_index: int) -> Collated | Exception:
    return _collate(_worker_readers[-1], pickle.loads(pickled), seed, first_index)


def _pickled(samples: list[Any]) -> bytes | None:
    """Return the samples as bytes, or None if they cannot be sent to a worker as they are."""
    buffer = io.BytesIO()
    try:
        _SamplePickler(buffer).dump(samples)
    except Exception:  # a sample may hold anything
        return None
    return buffer.getvalue()


class _SamplePickler(pickle.Pickler):
    """Refuses views. One would take all of its base along, or arrive in another layout, and the layout changes sums."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor) and thing.untyped_storage().nbytes() > 2 * thing.nbytes + 2**16:
            raise pickle.PicklingError
        if isinstance(thing, np.ndarray) and not (thing.flags.c_contiguous or thing.flags.f_contiguous):
            raise pickle.PicklingError
        return NotImplemented
