"""The order that a user's sampler or batch sampler gives."""

import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from lockstep.config import Config
from lockstep.data import hashing, seeds
from lockstep.data.order import Order, OtherOrderError, Place, Samples
from lockstep.data.sampling.buckets import Buckets
from lockstep.errors import InputError

# The samplers of these modules carry nothing from one epoch to the next, apart from a generator.
_STATELESS_MODULES = ("builtins", "numpy", "torch", "torch.utils.data.sampler", Buckets.__module__)
_MOST_WRAPPERS = 8


class _Epoch(NamedTuple):
    """All that a sampler gives in one epoch."""

    indices: np.ndarray
    edges: np.ndarray | None  # where each of a batch sampler's lists starts, and where the last one stops
    repeats: bool  # whether an index may come twice
    checksum: int


class SamplerOrder(Order):
    """Reads the sampler whole, once for each epoch, under a seed of that epoch's.

    Each list of a batch sampler is a micro-batch. Its order then counts lists, where any other counts samples.
    """

    def __init__(self, sampler: Any, gives_lists: bool, dataset_length: int, config: Config) -> None:
        self._sampler = sampler
        self._gives_lists = gives_lists
        self._dataset_length = dataset_length
        self._name = "batch_sampler" if gives_lists else "sampler"
        _check_sampler(sampler, self._name, dataset_length)

        micro_batch_size = config.micro_batch_size or config.batch_size
        if gives_lists:
            lists_per_step = config.batch_size // micro_batch_size
            super().__init__(len(sampler), lists_per_step, 1, config.seed, config.drop_last)
        else:
            super().__init__(len(sampler), config.batch_size, micro_batch_size, config.seed, config.drop_last)

        first = self._read_epoch(0)
        self._epochs: dict[int, _Epoch | Exception] = {0: first}  # the current one, and those that a loader has reached
        self._first_checksum = first.checksum
        self._checksum = first.checksum  # of the current epoch
        self._saved_checksum: int | None = None  # of the epoch that a resume goes on in, until that has been read
        self._has_begun = False

    def _samples(self, place: Place, count: int) -> Samples:
        epoch = self._epoch(place.epoch)
        if epoch.edges is None:
            edges = self._edges(place.start, count)
        else:
            edges = epoch.edges[place.start : place.start + count + 1].tolist()
        return Samples(epoch.indices, edges, epoch.repeats)

    def describe(self) -> dict[str, Any]:
        description = {"kind": f"a {self._name}", "length": self.length, "fingerprint": f"{self._first_checksum:08x}"}
        if self._gives_lists:
            description["lists in a step"] = self.batch_size
        return description

    def state_dict(self, step: int) -> dict[str, Any]:
        checksum = self._checksum if self._has_begun else self._saved_checksum
        is_within_epoch = self.place(step).start > 0
        return super().state_dict(step) | {"sampler": checksum if is_within_epoch else None}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        self._saved_checksum = saved.get("sampler")
        epoch = self.place(Place(*saved["place"]).step).epoch
        if _may_keep_state(self._sampler):
            # It may count its epochs, or shuffle a list in place. So it is taken through the earlier epochs.
            for earlier_epoch in range(1, epoch):
                self._read_epoch(earlier_epoch)
        if self._saved_checksum is None:
            return
        if self._epoch(epoch).checksum != self._saved_checksum and is_branch:
            # A branch may have other indices, or get its parent's once the Trainer's `state` is loaded.
            self._saved_checksum = None
            del self._epochs[epoch]

    def forget_epochs(self) -> None:
        """Drop the epochs that have been read, because the sampler has been changed since."""
        self._epochs = {}

    def reads_at(self, step: int) -> bool:
        return not self._has_begun or self.place(step).start == 0

    def read(self, step: int) -> Iterator[str]:
        epoch = self.place(step).epoch
        self._epochs = {number: content for number, content in self._epochs.items() if number >= epoch}
        if self._saved_checksum is not None:
            self._check_resumed_epoch(epoch)
        self._checksum = self._epoch(epoch).checksum
        self._saved_checksum = None
        self._has_begun = True
        return iter(())

    def checksum(self) -> int:
        return self._checksum

    def explain_difference(self) -> str:
        return (
            f"The {self._name} gives the ranks different indices. Each must get the whole epoch, as Lockstep shares it "
            "out: do not split it by rank, and draw only from the global generators, or from one that is an attribute."
        )

    def _check_resumed_epoch(self, epoch: int) -> None:
        """Refuse to resume in the middle of an epoch whose indices are not those of the last launch."""
        if self._epoch(epoch).checksum == self._saved_checksum:
            return
        self._epochs = {epoch: self._read_epoch(epoch)}  # by now the sampler has what the Trainer's `state` has kept
        if self._epoch(epoch).checksum != self._saved_checksum:
            raise OtherOrderError(
                f"The run cannot resume: the {self._name} gives other indices for epoch {epoch + 1} than it did in the "
                "last launch. Put it back as it was, and if the script changes it, keep it in the Trainer's state=. "
                "To go on with the new indices, start a new run with branch_from."
            )

    def _epoch(self, epoch: int) -> _Epoch:
        """Return an epoch, which is read only the first time."""
        if epoch not in self._epochs:
            try:
                self._epochs[epoch] = self._read_epoch(epoch)
            except Exception as error:  # a loader that reads ahead meets it first, and the loop must meet it too
                self._epochs[epoch] = error
        content = self._epochs[epoch]
        if isinstance(content, Exception):
            raise content
        return content

    def _read_epoch(self, epoch: int) -> _Epoch:
        items = self._run_sampler(epoch)
        edges = None
        if self._gives_lists:
            if not all(map(_is_list_of_indices, items)):
                raise InputError(
                    "The batch_sampler must give lists of one or more indices. For single indices, use sampler=."
                )
            edges = np.cumsum([0, *map(len, items)])
            items = list(chain.from_iterable(items))

        if isinstance(items[0], tuple):  # an index with options for the dataset, as timm's ScheduledBatchSampler gives
            indices = np.fromiter(items, object, len(items))
            checksum = hashing.crc(items)
            repeats = True
        else:
            indices = self._checked_indices(items)
            checksum = zlib.crc32(indices.data)
            repeats = not np.diff(np.sort(indices)).all()
        if edges is not None:
            checksum = zlib.crc32(edges.data, checksum)
        return _Epoch(indices, edges, repeats, checksum)

    def _run_sampler(self, epoch: int) -> list[Any]:
        """Return all that the sampler gives under this epoch's seed."""
        seed = seeds.derive(self.seed, "sampler", epoch)
        generators = seeds.KeptGenerators(self._sampler)
        with seeds.preserved(), generators.preserved():
            seeds.reseed(seed)
            generators.reseed(seed)
            _set_epoch(self._sampler, epoch)
            one_too_many = islice(self._sampler, self.length + 1)
            # A list is copied at once, as a batch sampler may fill the same one again.
            items = [item[:] if isinstance(item, list) else item for item in one_too_many]
        if len(items) != self.length:
            count = len(items) if len(items) < self.length else "more"
            raise InputError(
                f"The {self._name} had the length {self.length}, but gave {count} in epoch {epoch + 1}. The steps of a "
                "run follow from one length, so have it give that many in every epoch: repeat some, or leave some out."
            )
        return items

    def _checked_indices(self, items: list[Any]) -> np.ndarray:
        """Return the items as indices of the dataset, none of them negative."""
        indices = _as_integers(items)
        if indices is None:
            raise InputError(
                f"The {self._name} gives {items[0]!r:.60} or the like, where an index must stand. Have it give whole "
                "numbers, or for one list of them for each micro-batch, use batch_sampler=."
            )
        length = self._dataset_length
        outside = indices[(indices >= length) | (indices < -length)]
        if len(outside):
            raise InputError(
                f"The {self._name} gives the index {outside[0]}, but the train dataset has {length} samples. "
                "Build it for the dataset that the Trainer gets, after any split."
            )
        return indices % length


def _as_integers(items: list[Any]) -> np.ndarray | None:
    """Return the items as an array, or None if they are not whole numbers. A mask of booleans is not."""
    if isinstance(items[0], bool) or getattr(items[0], "dtype", None) is torch.bool:
        return None
    try:
        return np.fromiter(map(operator.index, items), np.int64, len(items))
    except TypeError:
        return None


def _is_list_of_indices(item: Any) -> bool:
    is_scalar_tensor = getattr(item, "ndim", 1) == 0
    return isinstance(item, Sized) and not is_scalar_tensor and len(item) > 0


def _with_wrapped_samplers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler, the one that it wraps, and so on."""
    for _ in range(_MOST_WRAPPERS):
        yield sampler
        sampler = getattr(sampler, "sampler", None)
        if sampler is None:
            return


def _set_epoch(sampler: Any, epoch: int) -> None:
    """Call the outermost `set_epoch`. torch's BatchSampler has none, though the sampler in it may."""
    for layer in _with_wrapped_samplers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return


def _may_keep_state(sampler: Any) -> bool:
    """Return whether an epoch's indices may depend on the epochs that were read before it."""
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return type(inner).__module__ not in _STATELESS_MODULES


def _has_length(sampler: Any) -> TypeGuard[Sized]:
    try:
        return len(sampler) >= 0
    except (TypeError, NotImplementedError):  # a BatchSampler asks the one that it wraps
        return False


def _check_sampler(sampler: Any, name: str, dataset_length: int) -> None:
    """Refuse a sampler that cannot give the whole epoch to every rank, again and again."""
    if isinstance(sampler, Iterator | str) or not isinstance(sampler, Iterable) or not _has_length(sampler):
        raise InputError(
            f"{name} is a {type(sampler).__name__}. Give a Sampler or a list: something that has __len__, as must any "
            "sampler that it wraps, and can be gone through once for each epoch."
        )
    for layer in _with_wrapped_samplers(sampler):
        if isinstance(layer, DistributedSampler) or getattr(layer, "num_replicas", 1) not in (1, None):
            raise InputError(
                f"The {name} is a {type(layer).__name__}, which gives each rank its own part of the data. The order "
                "would depend on the number of ranks, and Lockstep would share that part out again. Leave it out, or "
                "give a sampler of the whole set, such as a RandomSampler."
            )
    if len(sampler) == 0:
        raise InputError(f"The {name} is empty. Check the indices or the number of samples that it was given.")
    if isinstance(sampler, Buckets) and len(sampler.lengths) != dataset_length:
        raise InputError(
            f"Buckets has {len(sampler.lengths)} lengths, but the train dataset has {dataset_length} samples. "
            "Give it the length of each of that dataset's samples, after any split."
        )
