"""Finding the lists, dicts, arrays and tables that a dataset holds, so that a resume can tell whether one has changed.

A dataset also holds settings, which may change with the launch. So single values do not count, and neither do the
short lists and arrays of its other objects. Those reach nearly all samples, of which `fingerprint` compares some.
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
from lockstep.data.fingerprint.description import own_fingerprint
from lockstep.data.objects import attributes, is_installed, stored_items

_LONG = 32  # a collection of this length is data, wherever it is
_MOST_SETTINGS = 1000
_MOST_PARTS = 200  # of a list of datasets or tables
_MOST_OBJECTS = 10_000
_MOST_HASHES = 1000

Record = dict[str, dict[str, list[str]]]  # by split and name: the hash at the run's start, and at the checkpoint


class _Held(NamedTuple):
    name: str
    value: Any
    is_direct: bool = False  # it is an attribute of a dataset, or an item of a list that is
    samples: int | None = None  # the length of the nearest dataset that holds it
    share: float = 1.0  # of the size that is hashed whole. The parts of a ConcatDataset divide it


class Holdings:
    """The hashes of a run's datasets, by split.

    A script may change a dataset between epochs. The next launch then finds it either built anew, or as the last one
    left it, as in a notebook. So a checkpoint has both hashes, and either will do.
    """

    def __init__(self, hash_now: Callable[[Any], dict[str, str]]) -> None:
        self._hash_now = hash_now
        self._datasets: dict[str, Any] = {}
        self._first: dict[str, dict[str, str]] = {}
        self._latest: dict[str, dict[str, str]] = {}
        self._period = 0  # in which `_latest` was taken

    def add(self, split: str, dataset: Any, hashes: dict[str, str]) -> None:
        if hashes:
            self._datasets[split] = dataset
            self._first[split] = hashes
            self._latest[split] = hashes

    def shared(self, gather: Callable[[Any], list[Any]]) -> list[dict[str, dict[str, str]]]:
        """Return each rank's hashes. One that a rank lacks is dropped, as only that rank may have seen a cache fill."""
        everyone = gather(self._first)
        for split, hashes in self._first.items():
            names = [name for name in hashes if all(name in theirs.get(split, ()) for theirs in everyone)]
            self._first[split] = {name: hashes[name] for name in names}
        return [
            {split: {name: theirs[split][name] for name in names} for split, names in self._first.items() if names}
            for theirs in everyone
        ]

    def changed(self, saved: Record) -> dict[str, list[str]]:
        """Return the names of all that has other content than a checkpoint allows, by split."""
        changed: dict[str, list[str]] = {}
        for split, allowed in saved.items():
            for name, value in self._first.get(split, {}).items():
                if name in allowed and value not in allowed[name]:
                    changed.setdefault(split, []).append(name)
        return changed

    def go_on_from(self, saved: Record, period: int) -> None:
        """Keep the hashes that the run began with. What was a cache then may look like data now that it is full."""
        self._first = {split: {name: both[0] for name, both in allowed.items()} for split, allowed in saved.items()}
        self._period = period

    def record(self, period: int) -> Record:
        """Return a checkpoint's entry. The data is hashed again only in a new period, such as an epoch."""
        if period != self._period:
            self._latest = {split: self._hash_now(dataset) for split, dataset in self._datasets.items()}
            self._period = period
        return {
            split: {name: [value, self._latest.get(split, {}).get(name, value)] for name, value in hashes.items()}
            for split, hashes in self._first.items()
        }


def hashes(dataset: Any) -> dict[str, str]:
    """Return a hash of each collection that the dataset holds, by a name such as "labels (list)"."""
    found: dict[str, str] = {}
    digests: dict[tuple[int, float], str] = {}  # a collection may be held under several names
    seen: dict[int, Any] = {}  # it keeps the objects alive, so that no other gets their id
    waiting = deque([_Held("", dataset, is_direct=True)])
    while waiting and len(seen) < _MOST_OBJECTS and len(found) < _MOST_HASHES:
        held = waiting.popleft()
        if issubclass(type(held.value), content.SINGLE_VALUES):
            continue
        is_new = id(held.value) not in seen
        seen[id(held.value)] = held.value
        # What cannot be read in this way, such as a proxy of an object that is gone, may still train well.
        with suppress(Exception):
            is_dataset = held.value is dataset or isinstance(held.value, Dataset)
            given = own_fingerprint(held.value) if is_dataset else None
            if given is not None:
                found[f"{held.name} (fingerprint)".lstrip(". ")] = content.digest([str(given)])
            elif _is_data(held):
                key = (id(held.value), held.share)
                digests[key] = digests.get(key) or content.digest(_in_fixed_order(held), held.share)
                found[f"{held.name} ({content.kind_of(held.value)})".lstrip(". ")] = digests[key]
            elif is_new:
                waiting += _parts(held, is_dataset)
    return found


def unchanged(first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
    """Return the hashes that are the same in both. Around a reading of samples, that leaves out the caches."""
    return {name: value for name, value in first.items() if second.get(name) == value}


def _is_data(held: _Held) -> bool:
    value = held.value
    kind = content.kind_of(value)
    if kind == "table":
        return True
    if kind == "array":
        is_trained = isinstance(value, torch.Tensor) and value.requires_grad
        return not is_trained and (held.is_direct or np.prod(value.shape) >= _LONG)
    if kind not in ("list", "set", "dict") or isinstance(value, Dataset):
        return False
    items = list(islice(stored_items(value), _MOST_SETTINGS))
    kinds = {content.kind_of(item) for item in items if item is not None}
    if "table" in kinds or any(isinstance(item, Dataset) for item in items):
        return False
    if kind == "dict" and all(isinstance(key, str) for key in islice(dict.keys(value), _MOST_SETTINGS)):
        # Settings are few, or of several kinds.
        return len(items) == _MOST_SETTINGS or (len(items) >= _LONG and len(kinds) == 1)
    return len(items) >= _LONG or (held.is_direct and kinds <= {"number", "text"})


def _in_fixed_order(held: _Held) -> Any:
    """`list(set(words))` has another order in each process. A list with a text for each sample is no such list."""
    value = held.value
    if type(value) is not list or len(value) == held.samples or len(value) > content.MOST_VALUES:
        return value
    return set(value) if set(map(type, value)) == {str} and len(set(value)) == len(value) else value


def _parts(held: _Held, is_dataset: bool) -> Iterator[_Held]:
    name, value, is_direct, samples, share = held
    kind = content.kind_of(value)
    if is_dataset:
        samples = _length(value)
        for method in ("__getitem__", "__getitems__", "__iter__"):
            yield _Held(f"{name}.{method}", getattr(type(value), method, None), False, samples, share)

    if kind == "dict":
        for key, item in islice(dict.items(value), _MOST_PARTS):
            yield _Held(f"{name}[{key!r:.60}]", item, False, samples, share)
    elif kind == "list":
        items = list(islice(stored_items(value), _MOST_OBJECTS))
        items = items[:: 1 + len(items) // _MOST_PARTS]
        for number, item in enumerate(items):
            yield _Held(f"{name}[{number}]", item, is_direct, samples, share / len(items))

    for attribute, item in _variables(value, is_dataset).items():
        yield _Held(f"{name}.{attribute}", item, is_dataset, samples, share)


def _variables(value: Any, is_dataset: bool) -> dict[str, Any]:
    """Return an object's attributes, or the variables that one of the user's functions reads from outside."""
    if isinstance(value, MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, FunctionType):
        if is_installed(value):
            return {}
        variables = inspect.getclosurevars(value)
        return dict(sorted({**variables.globals, **variables.nonlocals}.items()))
    if isinstance(value, type | ModuleType | torch.nn.Module) and not is_dataset:  # a model is drawn anew, and trained
        return {}
    held = attributes(value)
    if is_installed(type(value)) and not is_dataset:  # a library keeps its caches and handles private
        return {name: item for name, item in held.items() if not name.startswith("_")}
    return held


def _length(dataset: Any) -> int | None:
    with suppress(Exception):  # a stream's __len__ may only raise
        return len(dataset) if isinstance(dataset, Sized) else None
    return None
