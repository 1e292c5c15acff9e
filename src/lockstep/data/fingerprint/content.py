"""Hashing the content of a list, a dict, an array or a table. A file's path counts only by the file's name.

Values of one kind are hashed together, level by level, as a call for each of a million values would take too long.
"""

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

from lockstep.data.objects import attributes, stored_items
from lockstep.pytree import raw_bytes

# A collection is hashed whole up to both of these sizes. A larger one is hashed by evenly spaced parts.
MOST_BYTES = 2**27
MOST_VALUES = 2**19
_BLOCKS = 16  # arrays and tables are read in so many blocks of rows, as single rows of a file would be slow
_DEPTH = 8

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
    """Return a short hash. `share` scales the size up to which all is hashed."""
    hasher = _Hasher()
    hasher.add([collection], share, _DEPTH)
    return hasher.sha256.hexdigest()[:16]


def kind_of(value: Any) -> str:
    """Return "table", "object" or a key of _KINDS."""
    cls: Any = type(value)
    return _kind_of_class(cls)


@cache
def _kind_of_class(cls: type) -> str:
    """A table's library is known by its name, so that none has to be imported."""
    for kind, classes in _KINDS.items():
        if issubclass(cls, classes):
            return kind
    modules = {str(base.__module__) for base in cls.__mro__}
    is_columnar = any(module.partition(".")[0] in ("pandas", "pyarrow", "polars") for module in modules)
    is_table = is_columnar and hasattr(cls, "__array__") and hasattr(cls, "__len__")
    return "table" if is_table or "datasets.arrow_dataset" in modules else "object"


def array_parts(array: Any, most_bytes: float) -> Iterator[Any]:
    """Yield an array or a tensor whole, or evenly spaced parts of it that have about `most_bytes` together."""
    if array.nbytes <= max(most_bytes, 1024) or array.ndim == 0:
        yield array
        return
    rows = int(len(array) * most_bytes / array.nbytes)
    if rows >= _BLOCKS:
        yield from (array[block] for block in _blocks(len(array), rows))
        return
    blocks = _blocks(len(array), _BLOCKS)
    for block in blocks:
        for row in array[block]:
            yield from array_parts(row, most_bytes / min(len(array), _BLOCKS))


class _Hasher:
    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()
        self.size = 0

    def add(self, values: list[Any], share: float, depth: int) -> None:
        if not values or not depth:
            return
        kinds = set(map(_kind_of_class, set(map(type, values))))
        groups: dict[str, list[Any]] = defaultdict(list)
        if len(kinds) == 1:
            groups[kinds.pop()] = values
        else:
            each = list(map(_kind_of_class, map(type, values)))
            self._write("".join(each))
            for kind, value in zip(each, values, strict=True):
                groups[kind].append(value)
        for kind, group in groups.items():
            self._write(kind)
            self._ADDERS[kind](self, group, share, depth - 1)

    def _write(self, data: Any) -> None:
        view = memoryview(data.encode(errors="backslashreplace") if isinstance(data, str) else data)
        self.sha256.update(view)
        self.size += view.nbytes

    def _add_numbers(self, values: list[Any], share: float, depth: int) -> None:
        array = np.array(values)
        self._write(" ".join(map(str, values)) if array.dtype.hasobject else array)

    def _add_texts(self, values: list[Any], share: float, depth: int) -> None:
        texts = _fitting(_without_folders(values), share * MOST_BYTES)
        self._write("\0".join(texts))

    def _add_bytes(self, values: list[Any], share: float, depth: int) -> None:
        if all(len(value) < 1024 and value.isascii() for value in values):  # they may be paths
            self._add_texts([value.decode() for value in values], share, depth)
            return
        for value in _fitting(values, share * MOST_BYTES):
            self._write(value)

    def _add_lists(self, values: list[Any], share: float, depth: int) -> None:
        self._write(np.array(list(map(len, values))))
        most = max(_BLOCKS, int(share * MOST_VALUES))
        # Whole rows are left out first. A stride through rows of equal length could miss one of their columns.
        rows = _fitting(values, most)
        if not set(map(type, rows)) <= {list, tuple}:
            rows = [list(stored_items(row)) for row in rows]
        stride = 1 + sum(map(len, rows)) // (most + 1) if len(rows) <= _BLOCKS else 1
        self.add(list(chain.from_iterable(rows if stride == 1 else (row[::stride] for row in rows))), share, depth)

    def _add_sets(self, values: list[Any], share: float, depth: int) -> None:
        self._add_lists([sorted(_as_keys(value)) for value in values], share, depth)

    def _add_dicts(self, values: list[Any], share: float, depth: int) -> None:
        values = _fitting(values, share * MOST_VALUES)
        if len(values) == 1:  # one that was filled from a set has another order in each process
            stride = 1 + int(len(values[0]) / (share * MOST_VALUES + 1))
            entries = dict(islice(dict.items(values[0]), 0, None, stride))
            pairs = sorted(zip(_as_keys(entries), entries.values(), strict=True), key=lambda pair: pair[0])
            self._add_lists([[key for key, _ in pairs]], share, depth)
            self._add_lists([[value for _, value in pairs]], share, depth)
        else:
            self._add_lists(list(map(list, map(dict.keys, values))), share, depth)
            self._add_lists(list(map(list, map(dict.values, values))), share, depth)

    def _add_objects(self, values: list[Any], share: float, depth: int) -> None:
        """Of a record, only the public data counts. Its other objects may be shared ones, such as the settings."""
        records = [
            {name: item for name, item in attributes(value).items() if _is_public_data(name, item)}
            for value in _thinned(values, share * MOST_VALUES / 8)
        ]
        self._add_dicts(records, share, depth)

    def _add_arrays(self, values: list[Any], share: float, depth: int) -> None:
        values = _thinned(values, share * MOST_VALUES / 8)  # each takes as long as several numbers do
        values = [value for value in values if getattr(value, "layout", torch.strided) == torch.strided]
        size = sum(value.nbytes for value in values if not _holds_objects(value))
        values = values[:: 1 + min(len(values) // _BLOCKS, int(size / (share * MOST_BYTES)))]
        part = min(1.0, share * MOST_BYTES / max(1, sum(value.nbytes for value in values if not _holds_objects(value))))
        others = []
        for value in values:
            self._write(str(tuple(value.shape)))
            if _holds_objects(value):
                others.append(value.flat[:: 1 + int(value.size / (share * MOST_VALUES + 1))].tolist())
                continue
            for block in array_parts(value, part * value.nbytes):
                self._write(_bytes_of(block))
        if others:
            self._add_lists(others, share, depth)

    def _add_tables(self, values: list[Any], share: float, depth: int) -> None:
        for table in values:
            if hasattr(type(table), "with_format"):  # Hugging Face's, whose transform must not run
                table = table.with_format("arrow")
            # The size that a library reports depends on how the table was loaded, and on the length of its paths.
            probe = _Hasher()
            first = _columns(table, slice(_BLOCKS))
            probe.add(first, 1.0, depth)
            row_bytes = max(1, probe.size / max(1, min(len(table), _BLOCKS)))
            rows = share * min(MOST_BYTES / row_bytes, MOST_VALUES / 2)
            self._write(str(len(table)))
            for block in _blocks(len(table), int(rows)):
                for column in _columns(table, block):
                    self.add([column], share, depth)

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


def _columns(table: Any, rows: slice) -> list[np.ndarray]:
    """Return these rows of a table, or of a single column, as an array for each column."""
    if hasattr(type(table), "iloc"):  # pandas
        part = table.iloc[rows]
        columns = [part.index, *([column for _, column in part.items()] if part.ndim == 2 else [part])]
    else:
        part = table[rows]
        methods = [name for name in ("itercolumns", "iter_columns") if hasattr(type(part), name)]  # pyarrow, polars
        columns = getattr(part, methods[0])() if methods else [part]
    return [np.asarray(column) for column in columns]


def _blocks(length: int, rows: int) -> list[slice]:
    """Return evenly spaced slices that have about so many rows together."""
    if length <= max(rows, _BLOCKS):
        return [slice(length)]
    size = max(1, rows // _BLOCKS)
    starts = [(length - size) * number // (_BLOCKS - 1) for number in range(_BLOCKS)]
    return [slice(start, start + size) for start in starts]


def _fitting(values: list[Any], most: float) -> list[Any]:
    """Return evenly spaced values whose lengths add up to about `most`, but a few at least."""
    stride = 1 + int(sum(map(len, values)) / (most + 1))
    return values[:: min(stride, 1 + len(values) // _BLOCKS)]


def _thinned(values: list[Any], most: float) -> list[Any]:
    return values[:: 1 + int(len(values) / (most + 1))]


def _without_folders(values: Iterable[Any]) -> list[str]:
    """Return the values as text. Data may move, and its folder may be renamed, so only a file's name is kept."""
    texts = list(map(str, values))
    for at, text in enumerate(texts):
        if "/" in text and "\n" not in text and (_PATH.match(text) or _EXTENSION.search(text[-6:])):
            name = text.rpartition("/")[2]
            texts[at] = name if "." in name else ""
    return texts


def _as_keys(values: Iterable[Any]) -> list[str]:
    """Return texts to sort by. Any other object's text may hold its address."""
    return _without_folders(value if kind_of(value) in ("text", "number", "list") else "" for value in values)


def _is_public_data(name: str, value: Any) -> bool:
    return not name.startswith("_") and kind_of(value) != "object"


def _holds_objects(array: Any) -> bool:
    """Texts may be paths, and the gaps between the fields of a record hold anything."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSUTV"


def _bytes_of(array: Any) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        return raw_bytes(array.cpu()).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
