"""The order that a user's sampler or batch sampler gives."""

import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from lockstep.config import Config
from lockstep.data import hashing, seeds
from lockstep.data.order import Order, OtherOrderError, Place, Samples
from lockstep.data.sampling.buckets import Buckets
from lockstep.data.seeds import KeptGenerators
from lockstep.errors import InputError

# The samplers of these modules carry nothing from one epoch to the next, apart from a generator.
_STATELESS = ("builtins", "numpy", "torch", "torch.utils.data.sampler", Buckets.__module__)


class _Epoch(NamedTuple):
    indices: np.ndarray
    edges: np.ndarray | None  # of a batch sampler's lists
    repeats: bool
    checksum: int


class SamplerOrder(Order):
    """The sampler is read once for each epoch, in turn. With a batch sampler, this order counts its lists."""

    def __init__(self, sampler: Any, gives_lists: bool, samples: int, config: Config) -> None:
        """The dataset has so many `samples`."""
        self._sampler, self._name = sampler, "batch_sampler" if gives_lists else "sampler"
        self._gives_lists, self._dataset_length = gives_lists, samples
        _check(sampler, self._name, samples)
        micro = config.micro_batch_size or config.batch_size
        sizes = (config.batch_size // micro, 1) if gives_lists else (config.batch_size, micro)
        super().__init__(len(sampler), *sizes, config.seed, config.drop_last)
        first = self._read_epoch(0)
        self._first_checksum = self._checksum = first.checksum
        self._epochs: dict[int, _Epoch | Exception] = {0: first}  # the current one, and those that a loader has reached
        self._expected: int | None = None  # the checksum of the epoch that a resume goes on in
        self._has_begun = False

    def _samples(self, place: Place, count: int) -> Samples:
        indices, edges, repeats, _ = self._epoch(place.epoch)
        if edges is None:
            return Samples(indices, self._edges(place.start, count), repeats)
        return Samples(indices, edges[place.start : place.start + count + 1].tolist(), repeats)

    def describe(self) -> dict[str, Any]:
        described = {"kind": f"a {self._name}", "length": self.length, "fingerprint": f"{self._first_checksum:08x}"}
        return described | ({"lists in a step": self.batch_size} if self._gives_lists else {})

    def state_dict(self, step: int) -> dict[str, Any]:
        checksum = self._checksum if self._has_begun else self._expected
        return super().state_dict(step) | {"sampler": checksum if self.place(step).start else None}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        """A sampler may count its own epochs, or shuffle a list in place. So it is taken through the earlier ones."""
        self._expected, place = saved.get("sampler"), self.place(saved["place"][0])
        inner = self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler
        for epoch in range(1, place.epoch) if type(inner).__module__ not in _STATELESS else ():
            self._read_epoch(epoch)
        if self._expected is not None and self._epoch(place.epoch).checksum != self._expected and is_branch:
            self._expected = None  # a branch may have other indices, or get its parent's once `state` is loaded
            del self._epochs[place.epoch]

    def forget_epochs(self) -> None:
        """Have the sampler read again, because it has been changed since."""
        self._epochs = {}

    def reads_at(self, step: int) -> bool:
        return not self._has_begun or self.place(step).start == 0

    def read(self, step: int) -> Iterator[str]:
        epoch = self.place(step).epoch
        self._epochs = {number: own for number, own in self._epochs.items() if number >= epoch}
        if self._expected not in (None, self._epoch(epoch).checksum):
            self._epochs = {epoch: self._read_epoch(epoch)}  # by now it has what the Trainer's `state` has kept
        if self._expected not in (None, self._epoch(epoch).checksum):
            raise OtherOrderError(
                f"The run cannot resume: the {self._name} gives other indices for epoch {epoch + 1} than it did in the "
                "last launch. Put it back as it was, and if the script changes it, keep it in the Trainer's state=. "
                "To go on with the new indices, start a new run with branch_from."
            )
        self._checksum, self._expected, self._has_begun = self._epoch(epoch).checksum, None, True
        return iter(())

    def checksum(self) -> int:
        return self._checksum

    def explain_difference(self) -> str:
        return (
            f"The {self._name} gives the ranks different indices. Each must get the whole epoch, as Lockstep shares it "
            "out: do not split it by rank, and draw only from the global generators, or from one that is an attribute."
        )

    def _epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._epochs:
            try:
                self._epochs[epoch] = self._read_epoch(epoch)
            except Exception as error:  # a loader that reads ahead meets it first, and the loop must meet it too
                self._epochs[epoch] = error
        if isinstance(found := self._epochs[epoch], Exception):
            raise found
        return found

    def _read_epoch(self, epoch: int) -> _Epoch:
        sampler, seed = self._sampler, seeds.derive(self.seed, "sampler", epoch)
        with seeds.preserved(), (generators := KeptGenerators(sampler)).preserved():
            seeds.reseed(seed)
            generators.reseed(seed)
            for own in _nested(sampler):  # torch's BatchSampler does not pass it on
                if hasattr(own, "set_epoch"):
                    own.set_epoch(epoch)
                    break
            # A list is copied at once, as a batch sampler may fill the same one again.
            items = [own[:] if isinstance(own, list) else own for own in islice(sampler, self.length + 1)]
        if len(items) != self.length:
            count = len(items) if len(items) < self.length else "more"
            raise InputError(
                f"The {self._name} had the length {self.length}, but gave {count} in epoch {epoch + 1}. The steps of a "
                "run follow from one length, so have it give that many in every epoch: repeat some, or leave some out."
            )
        edges = None
        if self._gives_lists:
            if not all(isinstance(own, Sized) and getattr(own, "ndim", 1) and len(own) for own in items):
                raise InputError(
                    "The batch_sampler must give lists of one or more indices. For single indices, use sampler=."
                )
            edges, items = np.cumsum([0, *map(len, items)]), [index for own in items for index in own]
        indices = self._as_array(items)
        plain = indices.dtype != object
        checksum = zlib.crc32(indices.data) if plain else hashing.crc(items)
        repeats = not plain or not np.diff(np.sort(indices)).all()
        return _Epoch(indices, edges, repeats, checksum if edges is None else zlib.crc32(edges.data, checksum))

    def _as_array(self, items: list[Any]) -> np.ndarray:
        if isinstance(items[0], tuple):  # an index with options for the dataset, as timm's ScheduledBatchSampler gives
            return np.fromiter(items, object, len(items))
        try:
            if isinstance(items[0], bool) or getattr(items[0], "dtype", None) is torch.bool:
                raise TypeError
            indices = np.fromiter(map(operator.index, items), np.int64, len(items))
        except TypeError:
            raise InputError(
                f"The {self._name} gives {items[0]!r:.60} or the like, where an index must stand. Have it give whole "
                "numbers, or for one list of them for each micro-batch, use batch_sampler=."
            ) from None
        length = self._dataset_length
        if len(outside := indices[(indices >= length) | (indices < -length)]):
            raise InputError(
                f"The {self._name} gives the index {outside[0]}, but the train dataset has {length} samples. "
                "Build it for the dataset that the Trainer gets, after any split."
            )
        return indices % length


def _nested(sampler: Any) -> Iterator[Any]:
    """A sampler, and the one that it wraps, and so on."""
    for _ in range(8):
        yield sampler
        if (sampler := getattr(sampler, "sampler", None)) is None:
            return


def _has_length(sampler: Any) -> TypeGuard[Sized]:
    try:
        return len(sampler) >= 0
    except (TypeError, NotImplementedError):  # a BatchSampler asks the one that it wraps
        return False


def _check(sampler: Any, name: str, samples: int) -> None:
    if isinstance(sampler, Iterator | str) or not isinstance(sampler, Iterable) or not _has_length(sampler):
        raise InputError(
            f"{name} is a {type(sampler).__name__}. Give a Sampler or a list: something that has __len__, as must any "
            "sampler that it wraps, and can be gone through once for each epoch."
        )
    for own in _nested(sampler):
        if isinstance(own, DistributedSampler) or getattr(own, "num_replicas", 1) not in (1, None):
            raise InputError(
                f"The {name} is a {type(own).__name__}, which gives each rank its own part of the data. The order "
                "would depend on the number of ranks, and Lockstep would share that part out again. Leave it out, or "
                "give a sampler of the whole set, such as a RandomSampler."
            )
    if len(sampler) == 0:
        raise InputError(f"The {name} is empty. Check the indices or the number of samples that it was given.")
    if isinstance(sampler, Buckets) and len(sampler.lengths) != samples:
        raise InputError(
            f"Buckets has {len(sampler.lengths)} lengths, but the train dataset has {samples} samples. "
            "Give it the length of each of that dataset's samples, after any split."
        )
