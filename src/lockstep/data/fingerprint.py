"""A short description of a dataset that changes when the data does."""

import hashlib
import inspect
import numbers
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from lockstep.data.unwrapping import is_plain, take, unwrap
from lockstep.pytree import leaves, raw_bytes

_BYTES = 2**27  # a tensor up to this size is hashed whole; a larger one by evenly spaced rows
_ROWS = 20_000  # the same for a list of samples
_PLACES = {"__url__", "__local_path__"}  # where WebDataset has found a sample, which may move


def describe(dataset: Any, samples: Iterable[Any], is_old: bool = False) -> dict[str, Any]:
    """`samples` are read only if the dataset offers nothing better."""
    base, rows = unwrap(dataset)
    if is_old and isinstance(rows, range):
        rows = np.arange(rows.start, rows.stop, rows.step)
    digest = hashlib.sha256(b"" if rows is None else repr(rows).encode() if isinstance(rows, range) else rows.tobytes())
    if (own := own_fingerprint(base)) is not None:
        digest.update(str(own).encode(errors="backslashreplace"))
    else:
        _add_all(digest, map(_spaced, base.tensors) if is_plain(base) else samples)
    return {"length": len(dataset), "fingerprint": digest.hexdigest()}


def of_stored_rows(dataset: Any) -> dict[str, str]:
    """Return what a run without `Conventions.checks_data` adds to the description, in place of `holdings`."""
    rows = list(_content(unwrap(dataset)[0])) if reads_samples(dataset) else []
    return {"content": of_values(rows)} if rows else {}


def reads_samples(dataset: Any) -> bool:
    return own_fingerprint(unwrap(dataset)[0]) is None


def of_values(values: Iterable[Any]) -> str:
    _add_all(digest := hashlib.sha256(), values)
    return digest.hexdigest()


def crc(sample: Any, start: int = 0) -> int:
    """A running checksum, quick enough for every sample of a stream."""
    _add_quickly(running := _Crc(start), sample)
    return running.value


class _Crc:
    def __init__(self, value: int) -> None:
        self.value = value

    def update(self, content: Any) -> None:
        self.value = zlib.crc32(content, self.value)


def _add_quickly(digest: _Crc, value: Any) -> None:
    if isinstance(value, bytes):
        digest.update(value)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _PLACES, key=str):
            _add_quickly(digest, value[key])
    elif not isinstance(value, list | tuple):
        _add_all(digest, [value])
    elif set(map(type, value)) <= {int, float, bool}:
        digest.update(repr(value).encode())
    else:
        for item in value:
            _add_quickly(digest, item)


def _spaced(tensor: torch.Tensor) -> torch.Tensor:
    stride = 1 + tensor.nbytes // _BYTES
    return tensor if stride == 1 else take(tensor, torch.arange(0, len(tensor), stride, device=tensor.device))


def _content(dataset: Any) -> Iterator[Any]:
    """All that a dataset stores, where it is known how: in a list, or in a Hugging Face table."""
    if type(dataset) in (list, tuple):
        size = sum(getattr(leaf, "nbytes", 64) for _, leaf in leaves(dataset[0])) * len(dataset)
        rows = dataset[:: 1 + max(len(dataset) // _ROWS, size // _BYTES)]
        # Not text, which may be a path that moves.
        yield from (leaf for _, leaf in leaves(rows) if isinstance(leaf, torch.Tensor | np.ndarray | numbers.Number))
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _content(unwrap(part)[0])
    elif any(kind.__module__ == "datasets.arrow_dataset" for kind in type(dataset).__mro__):
        # Not its `_fingerprint`, which changes when the files are copied, and is random after some transforms.
        stride = 1 + max(len(dataset) // (10 * _ROWS), dataset.data.nbytes // (_BYTES // 16))
        table = dataset.with_format("arrow")[::stride]
        for column in table.columns:
            if "path: string" not in str(column.type):  # pictures and sounds may be stored as paths
                yield from (str(column.slice(at, 1000).to_pylist()) for at in range(0, len(column), 1000))


def _add_all(digest: Any, values: Iterable[Any]) -> None:
    for value in values:
        for _, leaf in leaves(value):
            _add(digest, leaf)


def own_fingerprint(dataset: Any) -> Any:
    """Return the dataset's `fingerprint` attribute, or the result of that method. None if it has neither."""
    own = getattr(dataset, "fingerprint", None)
    if not callable(own):
        return own
    try:
        inspect.signature(own).bind()
    except (TypeError, ValueError):
        return None  # it is about something else, such as one molecule
    return own()


def _add(digest: Any, leaf: Any) -> None:
    if isinstance(leaf, torch.Tensor):
        digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
        digest.update(raw_bytes(leaf.to_dense().cpu()).numpy())
    elif isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        for _, item in leaves(leaf.tolist()):
            _add(digest, item)
    elif isinstance(leaf, str | bytes | numbers.Number):
        digest.update(str(leaf).encode(errors="backslashreplace") + b"\0")
    elif hasattr(leaf, "tobytes"):  # arrays and PIL images
        digest.update(leaf.tobytes())
    elif hasattr(leaf, "__dict__"):  # its repr may hold an address, so only its arrays and plain values count
        for _, item in leaves(vars(leaf)):
            if isinstance(item, torch.Tensor | np.ndarray | str | numbers.Number):
                _add(digest, item)
