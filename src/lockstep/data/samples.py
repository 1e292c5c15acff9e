"""Reading one micro-batch from a map-style dataset, as a DataLoader would, but with every random draw seeded."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from lockstep import pytree
from lockstep.data.inputs import exit_as_error
from lockstep.data.seeds import KeptGenerators, derive, reseed
from lockstep.errors import InputError
from lockstep.text import listed

Collate = Callable[[list[Any]], Any]


class Request(NamedTuple):
    indices: list[Any]
    sample_seed: int
    seed: int


class Collated(NamedTuple):
    batch: Any
    size: int  # the examples in it, as collate may leave some out


class SampleReader:
    def __init__(self, dataset: Any, collate: Collate | None, seeds_kept: bool, whole_batches: bool = False) -> None:
        """With `whole_batches`, it calls the dataset's `__getitems__`."""
        self._dataset, self._collate, self._whole_batches = dataset, collate, whole_batches
        self.generators = KeptGenerators(dataset, collate) if seeds_kept else KeptGenerators()

    def reseed(self, seed: int) -> None:
        reseed(seed)
        self.generators.reseed(seed)

    def sample(self, index: Any, seed: int) -> Any:
        self.reseed(seed)
        with naming(lambda: f"reading sample {index}"):
            return one_sample(self._dataset, index)

    def __getitem__(self, request: Request) -> Collated:
        indices, sample_seed, seed = request
        with self.generators.preserved(), one_thread():
            if self._whole_batches:
                self.reseed(derive(seed, "samples"))
                with naming(lambda: f"reading the samples {listed(indices, 32)}"):
                    samples = self._dataset.__getitems__(indices)
            else:
                samples = [self.sample(index, derive(sample_seed, *key)) for index, key in _with_keys(indices)]
            with naming(lambda: f"collating the samples {listed(indices, 32)}"):
                return self.collate(samples, len(indices), seed)

    def collate(self, samples: Any, count: int, seed: int) -> Collated:
        if self._collate is None:
            batch, size = _stack(samples), len(samples)
        else:
            self.reseed(derive(seed, "collate"))
            given = list(samples) if isinstance(samples, list) else None
            batch = self._collate(samples)
            size = count if given is None else _examples_in(batch, given, self._collate)
        # torch stacks into another layout in a worker than in this process, and layout changes sums.
        return Collated(pytree.map_tensors(_contiguous, batch), size)


def one_sample(dataset: Any, index: Any) -> Any:
    """A dataset may have only `__getitems__`."""
    if getattr(type(dataset), "__getitem__", None) is Dataset.__getitem__:
        return dataset.__getitems__([index])[0]
    return dataset[index]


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


class naming:
    """Has an error say what it interrupted."""

    def __init__(self, activity: Callable[[], str]) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SystemExit):
            raise exit_as_error(error, f"This happened while {self._activity()}.") from None
        if isinstance(error, Exception):
            error.add_note(f"This happened while {self._activity()}.")


def _with_keys(indices: list[Any]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each index with what its seed follows from. One that a sampler repeats gets new draws each time."""
    times: Counter[str] = Counter()
    for index in indices:
        yield index, (index, times[name]) if times[name := str(index)] else (index,)
        times[name] += 1


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided and not tensor.is_contiguous() else tensor


def _stack(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError) as error:
        if not any(sign in str(error) for sign in ("equal size", "not resizable", "default_collate", "NoneType")):
            raise
        raise InputError(
            f"The samples of a micro-batch cannot be stacked: {error}\n"
            "Return tensors of one shape from the dataset, or pass Trainer a collate= function that pads them."
        ) from None


def _examples_in(batch: Any, samples: list[Any], collate: Collate) -> int:
    """How many of the samples a user's collate function has kept."""
    present, length = sum(sample is not None for sample in samples), _length(batch)
    if length is None or length == present or length >= len(samples):
        return len(samples) if length == len(samples) else present
    # Its first dimension may be time, or one packed sequence. It counts examples if just so many survive alone.
    kept = 0
    for sample in samples:
        try:
            kept += _length(collate([copy.deepcopy(sample)])) != 0
        except Exception:  # as on an empty list
            continue
        if kept > length:
            break
    return length if kept == length else present


def _length(batch: Any) -> int | None:
    """The first dimension of a batch's first tensor, 0 for an empty batch, and None if it shows none."""
    parts = [leaf for _, leaf in pytree.leaves(batch) if leaf is not None]
    arrays = [part for part in parts if isinstance(part, torch.Tensor | np.ndarray) and part.ndim]
    return len(arrays[0]) if arrays else None if parts else 0
