"""Taking a DataLoader apart: Lockstep does the batching, the shuffling and the sharing out."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from lockstep.data import hashing, seeds
from lockstep.data.seeds import KeptGenerators
from lockstep.errors import InputError


@dataclass(frozen=True)
class WholeBatch:
    """The collate function for a loader with batch_size=None. Each item is a batch, and counts as one sample."""

    convert: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Any:
        (item,) = items
        return self.convert(item)


def take_apart(train: DataLoader[Any]) -> dict[str, Any]:
    """Return the Trainer's arguments for a training loader."""
    arguments = {"train": train.dataset, "collate": collate_of(train)}
    if has_batch_sampler(train):
        return arguments | {"batch_sampler": train.batch_sampler}
    return arguments if shuffles(train) is not None else arguments | {"sampler": train.sampler}


def has_batch_sampler(loader: DataLoader[Any]) -> bool:
    """Return whether the user has given it one. torch makes one itself for a loader with a batch_size."""
    return loader.batch_size is None and loader.batch_sampler is not None


def collate_of(loader: DataLoader[Any]) -> Any:
    """Return the Trainer's `collate` for a loader, which is None for torch's default."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"{type(loader).__name__} has its own __iter__, but Lockstep reads the dataset itself. Use a DataLoader, "
            "and do that work in its collate_fn."
        )
    if loader.batch_sampler is None:
        return WholeBatch(loader.collate_fn)
    return None if loader.collate_fn is data.default_collate else loader.collate_fn


def shuffles(loader: DataLoader[Any]) -> bool | None:
    """Return whether a loader shuffles, or None if its sampler does anything but read each sample once."""
    sampler: Any = loader.sampler
    if isinstance(loader.dataset, IterableDataset):
        return False
    if type(sampler) is data.DistributedSampler:
        return sampler.shuffle
    if type(sampler) not in (data.RandomSampler, data.SequentialSampler) or getattr(sampler, "replacement", False):
        return None
    if len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        return None
    return type(sampler) is data.RandomSampler


def objections_to_any(loader: DataLoader[Any]) -> Iterator[str]:
    """Yield each reason why reading the loader's dataset would not give what the loader gives."""
    has_other_length = type(loader).__len__ is not DataLoader.__len__ and isinstance(loader.dataset, Sized)
    if has_other_length and len(loader) < DataLoader.__len__(loader):
        yield (
            f"{type(loader).__name__} has its own __len__, at which an epoch is to end, but Lockstep reads the "
            "dataset itself. Use a DataLoader with a shorter sampler, such as RandomSampler(dataset, num_samples=N)."
        )
    if loader.worker_init_fn is not None and loader.num_workers and _needs_worker_init(loader):
        yield (
            "The DataLoader's worker_init_fn changes what the dataset gives, but Lockstep does not call it. Do that "
            "work in the dataset's __init__, or when it first reads a sample. Lockstep seeds each sample by itself."
        )


def _needs_worker_init(loader: DataLoader[Any]) -> bool:
    """Return whether the first sample differs without `worker_init_fn`. Most only seed, which changes nothing."""

    def first_sample(worker_init_fn: Any) -> int:
        probe = DataLoader(
            loader.dataset,
            batch_size=None,
            num_workers=1,
            worker_init_fn=partial(_init_and_seed, worker_init_fn),
            collate_fn=hashing.crc,
            timeout=600,
        )
        with seeds.preserved():
            return next(iter(probe), 0)

    expected = first_sample(loader.worker_init_fn)
    try:
        return first_sample(None) != expected
    except Exception:  # it lacks a file that the function opens, for one
        return True


def _init_and_seed(worker_init_fn: Any, worker: int) -> None:
    if worker_init_fn is not None:
        worker_init_fn(worker)
    seeds.reseed(0)
    KeptGenerators(data.get_worker_info().dataset).reseed(0)  # type: ignore[union-attr]
