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
from lockstep.data.loader import shared
from lockstep.data.order import MicroBatch
from lockstep.data.samples import Collate, Collated, SampleReader
from lockstep.errors import InputError

T = TypeVar("T")
Pending = Callable[[], Collated | Exception]
"""Waits for a micro-batch."""


class Collators:
    """For one reading. The workers fork at its first micro-batch, so they see the dataset after its `set_epoch`."""

    def __init__(self, collate: Collate | None, workers: int) -> None:
        self._reader = SampleReader(None, collate, seeds_kept_generators=True)
        self._workers = workers if collate else 0  # stacking samples costs less than sending them
        self._pool: ProcessPoolExecutor | None = None
        self._processes: set[BaseProcess] = set()

    def start(self, samples: list[Any], micro: MicroBatch) -> Pending:
        task = micro.seed, int(micro.indices[0])
        if not self._workers or (sent := _as_bytes(samples)) is None:
            done = _collated(self._reader, samples, *task)
            return lambda: done
        if self._pool is None:
            keep_reader = partial(_readers.append, self._reader)
            self._pool, self._processes = forking.start_pool(self._workers, forking.OnStopSignal.SURVIVE, keep_reader)
        return self._pool.submit(_in_worker, sent, *task).result

    def ahead(self, items: Iterable[T], each: int) -> Iterator[T]:
        """The same items, of `each` micro-batches, but taken early enough to keep all the workers busy."""
        waiting: deque[T] = deque()
        try:
            for item in items:
                waiting.append(item)
                if len(waiting) > math.ceil(2 * self._workers / max(1, each)):
                    yield waiting.popleft()
        except Exception:
            yield from waiting  # an error in the stream comes after the samples before it
            raise
        yield from waiting

    def close(self) -> None:
        if wait([process.sentinel for process in self._processes], 0):
            for process in self._processes:  # one has died, and the pool would wait for TERM to end the others
                process.kill()
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def _collated(reader: SampleReader, samples: list[Any], seed: int, first: int) -> Collated | Exception:
    """Each rank collates other samples, so the stream's own draws must stay as they are."""
    where = f"This happened while collating the samples {first} to {first + len(samples) - 1} of the stream."
    try:
        with seeds.preserved(), reader.generators.preserved():
            return shared(reader.collate(samples, len(samples), seed))
    except SystemExit as stop:
        return BadSampleError(str(exit_as_error(stop, where)))
    except InputError as error:
        return BadSampleError(f"{error}\n{where}")
    except Exception:
        return RuntimeError(f"collate has failed in the stream's reader:\n{traceback.format_exc()}{where}")


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """A view would take all of its base along, or arrive in another layout, and layout changes sums."""
        if isinstance(thing, torch.Tensor) and thing.untyped_storage().nbytes() > 2 * thing.nbytes + 2**16:
            raise pickle.PicklingError
        if isinstance(thing, np.ndarray) and not thing.flags.forc:
            raise pickle.PicklingError
        return NotImplemented


def _as_bytes(samples: list[Any]) -> bytes | None:
    """None if they cannot be sent as they are."""
    try:
        _Pickler(buffer := io.BytesIO()).dump(samples)
    except Exception:  # a sample may hold anything
        return None
    return buffer.getvalue()


_readers: list[SampleReader] = []  # in a worker, the one that it has inherited


def _in_worker(sent: bytes, seed: int, first: int) -> Collated | Exception:
    return _collated(_readers[-1], pickle.loads(sent), seed, first)
