"""Hashing the content of a list, a dict, an array or a table. A file's path counts only by the file's name."""

import datetime
import enum
import hashlib
import numbers
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from lockstep import pytree
from lockstep.data.objects import attributes, stored_items

# A collection is hashed whole up to both of these sizes. A larger one is hashed by evenly spaced parts.
MOST_BYTES = 2**27
MOST_VALUES = 2**19
_BLOCKS = 16  # arrays and tables are read in so many blocks of rows, as single rows of a file would be slow
_DEPTH = 8  # values that are nested more deeply do not count
_OBJECT_COST = 8  # an array or an object takes about as long to hash as so many numbers

_KINDS: dict[str, tuple[type, ...]] = {
    "text": (str, PurePath, enum.Enum, datetime.date),
    "bytes": (bytes, bytearray),
    "number": (numbers.Number, np.bool_),
    "array": (np.ndarray, torch.Tensor),
    "list": (list, tuple, deque),
    "set": (set, frozenset),
    "dict": (dict,),
}
SINGLE_VALUES = (*_KINDS["text"], *_KINDS["number"], bytes, type(None))

# A path is absolute or a URL, or has only plain characters, or ends with an extension.
_PATH = re.compile(r"[~.]{0,2}/|\w+://|[\w./-]++$")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,4}$")


def digest(collection: Any, share: float = 1.0) -> str:
    """Return a short hash of a collection. `share` scales the sizes up to which all of it is hashed."""
    hasher = _Hasher(share)
    hasher.add([collection], _DEPTH)
    return hasher.sha256.hexdigest()[:16]


def kind_of(value: Any) -> str:
    """Return "table", "object" or a key of `_KINDS`."""
    cls: Any = type(value)
    return _kind_of_class(cls)


@cache
def _kind_of_class(cls: type) -> str:
    for kind, classes in _KINDS.items():
        if issubclass(cls, classes):
            return kind
    # A table's library is known by its name, so that none has to be imported.
    modules = {str(base.__module__) for base in cls.__mro__}
    if "datasets.arrow_dataset" in modules:
        return "table"
    is_columnar = any(module.partition(".")[0] in ("pandas", "pyarrow", "polars") for module in modules)
    if is_columnar and hasattr(cls, "__array__") and hasattr(cls, "__len__"):
        return "table"
    return "object"


def array_parts(array: Any, most_bytes: float) -> Iterator[Any]:
    """Yield an array or a tensor whole, or evenly spaced parts of it that have about `most_bytes` together."""
    if array.nbytes <= max(most_bytes, 1024) or array.ndim == 0:
        yield array
        return
    rows_that_fit = int(len(array) * most_bytes / array.nbytes)
    if rows_that_fit >= _BLOCKS:
        for block in _blocks(len(array), rows_that_fit):
            yield array[block]
        return
    # The rows are too large to take whole, so parts of a few rows are taken.
    bytes_per_row = most_bytes / min(len(array), _BLOCKS)
    for block in _blocks(len(array), _BLOCKS):
        for row in array[block]:
            yield from array_parts(row, bytes_per_row)


class _Hasher:
    """Hashes nested values level by level.

    Each `_add_` method takes all the values of one kind on one level, as a call for each of a million values would take
    too long. It leaves some out if they are too many, and passes what they contain to `add`, as the next level.
    """

    def __init__(self, share: float) -> None:
        self.sha256 = hashlib.sha256()
        self.bytes_written = 0
        self._share = share
        self._most_bytes = share * MOST_BYTES
        self._most_values = share * MOST_VALUES

    def add(self, values: list[Any], depth: int) -> None:
        """Hash values of any kinds, and `depth` levels in all."""
        if not values or not depth:
            return
        kinds = {_kind_of_class(cls) for cls in set(map(type, values))}
        groups: dict[str, list[Any]] = defaultdict(list)
        if len(kinds) == 1:
            groups[kinds.pop()] = values
        else:
            kind_of_each = list(map(_kind_of_class, map(type, values)))
            self._write("".join(kind_of_each))
            for kind, value in zip(kind_of_each, values, strict=True):
                groups[kind].append(value)
        for kind, group in groups.items():
            self._write(kind)
            self._ADDERS[kind](self, group, depth - 1)

    def _write(self, data: Any) -> None:
        if isinstance(data, str):
            data = data.encode(errors="backslashreplace")
        view = memoryview(data)
        self.sha256.update(view)
        self.bytes_written += view.nbytes

    def _add_numbers(self, values: list[Any], depth: int) -> None:
        array = np.array(values)
        if array.dtype.hasobject:  # such as a Fraction, or a very large int
            self._write(" ".join(map(str, values)))
        else:
            self._write(array)

    def _add_texts(self, values: list[Any], depth: int) -> None:
        texts = _thinned_by_length(_without_folders(values), self._most_bytes)
        self._write("\0".join(texts))

    def _add_bytes(self, values: list[Any], depth: int) -> None:
        if all(len(value) < 1024 and value.isascii() for value in values):  # they may be paths
            self._add_texts([value.decode() for value in values], depth)
            return
        for value in _thinned_by_length(values, self._most_bytes):
            self._write(value)

    def _add_lists(self, values: list[Any], depth: int) -> None:
        self._write(np.array(list(map(len, values))))
        most_items = max(_BLOCKS, int(self._most_values))
        # Whole rows are left out first. A stride through rows of equal length could miss one of their columns.
        rows = _thinned_by_length(values, most_items)
        if not set(map(type, rows)) <= {list, tuple}:
            rows = [list(stored_items(row)) for row in rows]
        if len(rows) <= _BLOCKS:
            stride = 1 + sum(map(len, rows)) // (most_items + 1)
            rows = [row[::stride] for row in rows]
        self.add(list(chain.from_iterable(rows)), depth)

    def _add_sets(self, values: list[Any], depth: int) -> None:
        self._add_lists([sorted(_sort_keys(value)) for value in values], depth)

    def _add_dicts(self, values: list[Any], depth: int) -> None:
        values = _thinned_by_length(values, self._most_values)
        if len(values) == 1:
            self._add_sorted_dict(values[0], depth)
            return
        self._add_lists([list(dict.keys(value)) for value in values], depth)
        self._add_lists([list(dict.values(value)) for value in values], depth)

    def _add_sorted_dict(self, mapping: Any, depth: int) -> None:
        """Hash a dict in the order of its keys, as one that was filled from a set has another order in each process."""
        stride = _stride(len(mapping), self._most_values)
        entries = dict(islice(dict.items(mapping), 0, None, stride))
        pairs = sorted(zip(_sort_keys(entries), entries.values(), strict=True), key=lambda pair: pair[0])
        self._add_lists([[key for key, _ in pairs]], depth)
        self._add_lists([[value for _, value in pairs]], depth)

    def _add_objects(self, values: list[Any], depth: int) -> None:
        values = _thinned(values, self._most_values / _OBJECT_COST)
        self._add_dicts([_public_data(value) for value in values], depth)

    def _add_arrays(self, values: list[Any], depth: int) -> None:
        arrays = _thinned(values, self._most_values / _OBJECT_COST)
        arrays = [array for array in arrays if getattr(array, "layout", torch.strided) == torch.strided]
        # If they are too large, whole arrays are left out first, and then the same fraction of each that is left.
        stride = 1 + min(len(arrays) // _BLOCKS, int(_numeric_bytes(arrays) / self._most_bytes))
        arrays = arrays[::stride]
        fraction = min(1.0, self._most_bytes / max(1, _numeric_bytes(arrays)))
        item_lists = []
        for array in arrays:
            self._write(str(tuple(array.shape)))
            if _is_numeric(array):
                for part in array_parts(array, fraction * array.nbytes):
                    self._write(_bytes_of(part))
            else:
                item_lists.append(array.flat[:: _stride(array.size, self._most_values)].tolist())
        if item_lists:
            self._add_lists(item_lists, depth)

    def _add_tables(self, values: list[Any], depth: int) -> None:
        for table in values:
            if hasattr(type(table), "with_format"):  # Hugging Face's, whose transform must not run
                table = table.with_format("arrow")
            most_rows = self._share * min(MOST_BYTES / _bytes_per_row(table, depth), MOST_VALUES / 2)
            self._write(str(len(table)))
            for block in _blocks(len(table), int(most_rows)):
                for column in _columns(table, block):
                    self.add([column], depth)

    _ADDERS = {
        "text": _add_texts,
        "bytes": _add_bytes,
        "number": _add_numbers,
        "array": _add_arrays,
        "list": _add_lists,
        "set": _add_sets,
        "dict": _add_dicts,
        "table": _add_tables,
        "object": _add_objects,
    }


def _bytes_per_row(table: Any, depth: int) -> float:
    """Measure the first rows. The size that a library reports depends on how the table was loaded, and on its paths."""
    hasher = _Hasher(share=1.0)
    hasher.add(_columns(table, slice(_BLOCKS)), depth)
    rows_read = max(1, min(len(table), _BLOCKS))
    return max(1, hasher.bytes_written / rows_read)


def _columns(table: Any, rows: slice) -> list[np.ndarray]:
    """Return these rows of a table, or of a single column, as an array for each column."""
    if hasattr(type(table), "iloc"):  # pandas
        part = table.iloc[rows]
        data_columns = [column for _, column in part.items()] if part.ndim == 2 else [part]
        columns = [part.index, *data_columns]
    else:
        part = table[rows]
        if hasattr(type(part), "itercolumns"):  # pyarrow
            columns = part.itercolumns()
        elif hasattr(type(part), "iter_columns"):  # polars
            columns = part.iter_columns()
        else:
            columns = [part]
    return [np.asarray(column) for column in columns]


def _blocks(length: int, rows: int) -> list[slice]:
    """Return evenly spaced slices of `range(length)` that have about so many rows together."""
    if length <= max(rows, _BLOCKS):
        return [slice(length)]
    size = max(1, rows // _BLOCKS)
    starts = [(length - size) * number // (_BLOCKS - 1) for number in range(_BLOCKS)]
    return [slice(start, start + size) for start in starts]


def _stride(count: int, most: float) -> int:
    """Return the stride that leaves about `most` of `count` things."""
    return 1 + int(count / (most + 1))


def _thinned(values: list[Any], most: float) -> list[Any]:
    """Return about `most` evenly spaced values."""
    return values[:: _stride(len(values), most)]


def _thinned_by_length(values: list[Any], most: float) -> list[Any]:
    """Return evenly spaced values whose lengths add up to about `most`, but a few at least."""
    stride = _stride(sum(map(len, values)), most)
    return values[:: min(stride, 1 + len(values) // _BLOCKS)]


def _without_folders(values: Iterable[Any]) -> list[str]:
    """Return the values as text. Data may move, and its folder may be renamed, so only a file's name is kept."""
    texts = list(map(str, values))
    for position, text in enumerate(texts):
        if "/" in text and _is_path(text):
            name = text.rpartition("/")[2]
            texts[position] = name if "." in name else ""
    return texts


def _is_path(text: str) -> bool:
    return "\n" not in text and bool(_PATH.match(text) or _EXTENSION.search(text[-6:]))


def _sort_keys(values: Iterable[Any]) -> list[str]:
    """Return a text for each value to sort it by. It is empty for an object, whose text may hold its address."""
    return _without_folders(value if kind_of(value) in ("text", "number", "list") else "" for value in values)


def _public_data(record: Any) -> dict[str, Any]:
    """Return an object's public attributes, apart from other objects. Those may be shared, such as the settings."""
    public = {name: value for name, value in attributes(record).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if kind_of(value) != "object"}


def _is_numeric(array: Any) -> bool:
    """Return whether an array's bytes can be hashed. Texts may be paths, and the gaps in a record hold anything."""
    return not isinstance(array, np.ndarray) or array.dtype.kind not in "OSUTV"


def _numeric_bytes(arrays: list[Any]) -> int:
    return sum(array.nbytes for array in arrays if _is_numeric(array))


def _bytes_of(array: Any) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        return pytree.raw_bytes(array.cpu()).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
