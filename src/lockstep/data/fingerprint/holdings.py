"""A dataset's holdings: the lists, dicts, arrays and tables in it. A resume compares a hash of each.

A dataset also holds settings, which may change with the launch. So single values do not count, and neither do the
short lists and arrays of its other objects. Those affect nearly all samples, of which the description hashes some.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from lockstep.data.fingerprint import content
from lockstep.data.fingerprint.description import declared_fingerprint
from lockstep.data.objects import attributes, is_installed, stored_items

_DATA_LENGTH = 32  # a collection of this length is data, wherever it is
_MOST_SETTINGS = 1000  # a dict with so many entries is data, whatever they are
_MOST_PARTS = 200  # of a list of datasets or tables
_MOST_OBJECTS = 10_000
_MOST_HASHES = 1000

Hashes = dict[str, str]
"""A hash of each of a dataset's holdings, by a name such as "labels (list)"."""
Record = dict[str, dict[str, list[str]]]
"""A checkpoint's entry. By split and name, it has the hash at the run's start and the hash at the checkpoint."""


class Holdings:
    """The hashes of what a run's datasets hold, by split.

    A script may change a dataset between epochs. The next launch then finds it either built anew, or as the last one
    left it, as in a notebook. So a checkpoint has both hashes, and either will do.
    """

    def __init__(self, hash_dataset: Callable[[Any], Hashes]) -> None:
        self._hash_dataset = hash_dataset
        self._datasets: dict[str, Any] = {}
        self._at_start: dict[str, Hashes] = {}
        self._latest: dict[str, Hashes] = {}
        self._latest_period = 0

    def add(self, split: str, dataset: Any, hashes: Hashes) -> None:
        """Take note of a dataset, and of its hashes at this launch."""
        if hashes:
            self._datasets[split] = dataset
            self._at_start[split] = hashes
            self._latest[split] = hashes

    def shared(self, gather: Callable[[Any], list[Any]]) -> list[dict[str, Hashes]]:
        """Keep only the holdings that all ranks have, and return each rank's hashes of them.

        A holding that one rank lacks is a cache, which only that rank may have seen filling.
        """
        hashes_by_rank = gather(self._at_start)
        common_by_rank: list[dict[str, Hashes]] = [{} for _ in hashes_by_rank]
        for split, hashes in self._at_start.items():
            split_by_rank = [rank_hashes.get(split, {}) for rank_hashes in hashes_by_rank]
            names = [name for name in hashes if all(name in other for other in split_by_rank)]
            self._at_start[split] = {name: hashes[name] for name in names}
            if names:
                for common, other in zip(common_by_rank, split_by_rank, strict=True):
                    common[split] = {name: other[name] for name in names}
        return common_by_rank

    def changed(self, saved: Record) -> dict[str, list[str]]:
        """Return the names of the holdings that match neither of a checkpoint's two hashes, by split."""
        changed: dict[str, list[str]] = {}
        for split, allowed in saved.items():
            for name, digest in self._at_start.get(split, {}).items():
                if name in allowed and digest not in allowed[name]:
                    changed.setdefault(split, []).append(name)
        return changed

    def go_on_from(self, saved: Record, period: int) -> None:
        """Take over the hashes that the run began with. What was a cache then may seem data now that it is full."""
        self._at_start = {}
        for split, allowed in saved.items():
            self._at_start[split] = {name: at_start for name, (at_start, _) in allowed.items()}
        self._latest_period = period

    def record(self, period: int) -> Record:
        """Return a checkpoint's entry. The data is hashed again only in a new period, such as an epoch."""
        if period != self._latest_period:
            self._latest = {split: self._hash_dataset(dataset) for split, dataset in self._datasets.items()}
            self._latest_period = period
        record: Record = {}
        for split, hashes in self._at_start.items():
            latest = self._latest.get(split, {})
            record[split] = {name: [at_start, latest.get(name, at_start)] for name, at_start in hashes.items()}
        return record


class _Held(NamedTuple):
    """An object that the search through a dataset has reached."""

    path: str  # how it was reached, as in ".splits['train'].labels"
    value: Any
    is_direct: bool = False  # it is an attribute of a dataset, or an item of a list that is
    dataset_length: int | None = None  # of the nearest dataset that holds it
    share: float = 1.0  # of the size that is hashed whole. The parts of a ConcatDataset divide it among them

    def name(self, kind: str) -> str:
        return f"{self.path} ({kind})".lstrip(". ")


def hashes(dataset: Any) -> Hashes:
    """Search a dataset for collections of data, the nearest first, and return a hash of each."""
    found: Hashes = {}
    digests: dict[tuple[int, float], str] = {}  # a collection may be held under several names, and is hashed once
    seen: dict[int, Any] = {}  # it keeps the objects alive, so that no other gets their id
    waiting = deque([_Held("", dataset, is_direct=True)])
    while waiting and len(seen) < _MOST_OBJECTS and len(found) < _MOST_HASHES:
        held = waiting.popleft()
        value = held.value
        if issubclass(type(value), content.SINGLE_VALUES):
            continue
        is_new = id(value) not in seen
        seen[id(value)] = value
        # What cannot be read in this way, such as a proxy of an object that is gone, may still train well.
        with suppress(Exception):
            is_dataset = value is dataset or isinstance(value, Dataset)
            declared = declared_fingerprint(value) if is_dataset else None
            if declared is not None:
                found[held.name("fingerprint")] = content.digest([str(declared)])
            elif _is_data(held):
                key = (id(value), held.share)
                if key not in digests:
                    digests[key] = content.digest(_without_chance_order(held), held.share)
                found[held.name(content.kind_of(value))] = digests[key]
            elif is_new:
                waiting.extend(_parts(held, is_dataset))
    return found


def _is_data(held: _Held) -> bool:
    """Return whether to hash this object. If not, the search goes on inside it."""
    value = held.value
    kind = content.kind_of(value)
    if kind == "table":
        return True
    if kind == "array":
        is_trained = isinstance(value, torch.Tensor) and value.requires_grad
        return not is_trained and (held.is_direct or np.prod(value.shape) >= _DATA_LENGTH)
    if kind not in ("list", "set", "dict") or isinstance(value, Dataset):
        return False

    items = list(islice(stored_items(value), _MOST_SETTINGS))
    item_kinds = {content.kind_of(item) for item in items if item is not None}
    if "table" in item_kinds or any(isinstance(item, Dataset) for item in items):
        return False
    is_long = len(items) >= _DATA_LENGTH
    if kind == "dict" and all(isinstance(key, str) for key in islice(dict.keys(value), _MOST_SETTINGS)):
        # It may hold settings. Those are few, or of several kinds.
        return len(items) == _MOST_SETTINGS or (is_long and len(item_kinds) == 1)
    return is_long or (held.is_direct and item_kinds <= {"number", "text"})


def _without_chance_order(held: _Held) -> Any:
    """Return the collection to hash, as a set if it may be `list(set(words))`, whose order differs in each process."""
    value = held.value
    if type(value) is not list or len(value) > content.MOST_VALUES:
        return value
    if len(value) == held.dataset_length:  # it has an item for each sample, so its order matters
        return value
    is_distinct_texts = set(map(type, value)) == {str} and len(set(value)) == len(value)
    return set(value) if is_distinct_texts else value


def _parts(held: _Held, is_dataset: bool) -> Iterator[_Held]:
    """Yield what an object holds: a dataset's methods that read samples, any items, and any attributes."""
    value = held.value
    dataset_length = _length(value) if is_dataset else held.dataset_length

    def part(suffix: str, item: Any, is_direct: bool = False, share: float = held.share) -> _Held:
        return _Held(held.path + suffix, item, is_direct, dataset_length, share)

    if is_dataset:
        for method in ("__getitem__", "__getitems__", "__iter__"):
            yield part(f".{method}", getattr(type(value), method, None))

    kind = content.kind_of(value)
    if kind == "dict":
        for key, item in islice(dict.items(value), _MOST_PARTS):
            yield part(f"[{key!r:.60}]", item)
    elif kind == "list":
        items = list(islice(stored_items(value), _MOST_OBJECTS))
        items = items[:: 1 + len(items) // _MOST_PARTS]
        for number, item in enumerate(items):
            yield part(f"[{number}]", item, held.is_direct, held.share / len(items))

    for name, item in _variables(value, is_dataset).items():
        yield part(f".{name}", item, is_direct=is_dataset)


def _variables(value: Any, is_dataset: bool) -> dict[str, Any]:
    """Return an object's attributes, or the variables that one of the user's functions reads from outside."""
    if isinstance(value, MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, FunctionType):
        if is_installed(value):
            return {}
        variables = inspect.getclosurevars(value)
        return dict(sorted({**variables.globals, **variables.nonlocals}.items()))
    if is_dataset:
        return attributes(value)
    if isinstance(value, type | ModuleType | torch.nn.Module):  # a model is drawn anew at each launch, and trained
        return {}
    if is_installed(type(value)):  # a library keeps its caches and handles private
        return {name: item for name, item in attributes(value).items() if not name.startswith("_")}
    return attributes(value)


def _length(dataset: Any) -> int | None:
    with suppress(Exception):  # a stream's __len__ may only raise
        return len(dataset) if isinstance(dataset, Sized) else None
    return None
