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
from lockstep.data import seeds
from lockstep.data.inputs import exit_as_error
from lockstep.errors import InputError
from lockstep.text import listed

Collate = Callable[[list[Any]], Any]

# torch has no exception type for samples that cannot be stacked, so they are known by these words in its message.
_STACKING_ERRORS = ("equal size", "not resizable", "default_collate", "NoneType")


class Request(NamedTuple):
    """What a reader needs to know of a `MicroBatch`. It is small enough to send to a worker."""

    indices: list[Any]
    sample_seed: int
    seed: int


class Collated(NamedTuple):
    """A micro-batch's samples, after collating."""

    batch: Any
    size: int  # the examples in it, as collate may leave some out


class SampleReader:
    """Reads and collates samples, with the same result in any process.

    Args:
        seeds_kept_generators: Whether to seed the generators that the dataset and `collate` keep, too.
        whole_batches: Whether to call the dataset's `__getitems__`, and not `__getitem__` for each sample.
    """

    def __init__(
        self, dataset: Any, collate: Collate | None, seeds_kept_generators: bool, whole_batches: bool = False
    ) -> None:
        self.dataset = dataset
        self.generators = seeds.KeptGenerators(dataset, collate) if seeds_kept_generators else seeds.KeptGenerators()
        self._collate = collate
        self._whole_batches = whole_batches

    def read(self, request: Request) -> Collated:
        """Read a micro-batch's samples, and collate them."""
        indices = request.indices
        with self.generators.preserved(), one_thread():
            if self._whole_batches:
                self.reseed(seeds.derive(request.seed, "samples"))
                with ErrorContext(lambda: f"reading the samples {listed(indices, 32)}"):
                    samples = self.dataset.__getitems__(indices)
            else:
                samples = [self.sample(index, seed) for index, seed in _with_seeds(indices, request.sample_seed)]
            with ErrorContext(lambda: f"collating the samples {listed(indices, 32)}"):
                return self.collate(samples, len(indices), request.seed)

    def sample(self, index: Any, seed: int) -> Any:
        """Read one sample under this seed."""
        self.reseed(seed)
        with ErrorContext(lambda: f"reading sample {index}"):
            return one_sample(self.dataset, index)

    def collate(self, samples: Any, count: int, seed: int) -> Collated:
        """Collate `count` samples. They are a list, unless the dataset's `__getitems__` has returned something else."""
        if self._collate is None:
            batch = _stack(samples)
            size = len(samples)
        else:
            self.reseed(seeds.derive(seed, "collate"))
            originals = list(samples) if isinstance(samples, list) else None  # collate may change the list
            batch = self._collate(samples)
            size = count if originals is None else _count_examples(batch, originals, self._collate)
        # torch stacks into another memory layout in a worker than in this process, and the layout changes sums.
        return Collated(pytree.map_tensors(_contiguous, batch), size)

    def reseed(self, seed: int) -> None:
        """Seed the global generators, and those that the dataset and `collate` keep."""
        seeds.reseed(seed)
        self.generators.reseed(seed)


def one_sample(dataset: Any, index: Any) -> Any:
    """Return `dataset[index]`, also for a dataset that has only `__getitems__`."""
    if getattr(type(dataset), "__getitem__", None) is Dataset.__getitem__:
        return dataset.__getitems__([index])[0]
    return dataset[index]


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread, as a loader worker does. The number of threads changes sums."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class ErrorContext:
    """Adds "This happened while ..." to an error in its block. `activity` gives the rest, and runs only then."""

    def __init__(self, activity: Callable[[], str]) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SystemExit):
            raise exit_as_error(error, f"This happened while {self._activity()}.") from None
        if isinstance(error, Exception):
            error.add_note(f"This happened while {self._activity()}.")


def _with_seeds(indices: list[Any], sample_seed: int) -> Iterator[tuple[Any, int]]:
    """Yield each index with its seed. An index that a sampler repeats gets another seed each time."""
    times_seen: Counter[str] = Counter()
    for index in indices:
        name = str(index)
        repeat = times_seen[name]
        times_seen[name] += 1
        key = (index, repeat) if repeat else (index,)
        yield index, seeds.derive(sample_seed, *key)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.strided and not tensor.is_contiguous():
        return tensor.contiguous()
    return tensor


def _stack(samples: list[Any]) -> Any:
    """Call torch's `default_collate`, and name the fix if the samples do not fit together."""
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError) as error:
        if not any(words in str(error) for words in _STACKING_ERRORS):
            raise
        raise InputError(
            f"The samples of a micro-batch cannot be stacked: {error}\n"
            "Return tensors of one shape from the dataset, or pass Trainer a collate= function that pads them."
        ) from None


def _count_examples(batch: Any, samples: list[Any], collate: Collate) -> int:
    """Return how many of the samples a user's collate function has kept in the batch."""
    length = _batch_length(batch)
    if length == len(samples):
        return length
    not_none = sum(sample is not None for sample in samples)
    if length is None or length == not_none or length > len(samples):
        return not_none
    # The batch is short, but its first dimension may be time, or one packed sequence. It counts examples only if just
    # as many samples are kept when each is collated alone.
    kept = 0
    for sample in samples:
        try:
            is_kept = _batch_length(collate([copy.deepcopy(sample)])) != 0
        except Exception:  # it may have filtered the sample out, and then failed on the empty list
            continue
        kept += is_kept
        if kept > length:
            break
    return length if kept == length else not_none


def _batch_length(batch: Any) -> int | None:
    """Return the first dimension of a batch's first tensor, 0 for an empty batch, and None if it has no tensor."""
    parts = [leaf for _, leaf in pytree.leaves(batch) if leaf is not None]
    if not parts:
        return 0
    for part in parts:
        if isinstance(part, torch.Tensor | np.ndarray) and part.ndim:
            return len(part)
    return None
