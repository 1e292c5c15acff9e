"""A dataset's description: its length, and one hash that changes when the data does. A resume must match it."""

import hashlib
import inspect
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from lockstep import pytree
from lockstep.data import hashing
from lockstep.data.tensors import is_tensor_dataset, take
from lockstep.data.unwrapping import Rows, unwrap

_MOST_BYTES = 2**27  # a tensor up to this size is hashed whole, and a larger one by evenly spaced rows
_MOST_ROWS = 20_000  # the same for a list of samples


def describe(dataset: Any, samples: Iterable[Any], expands_ranges: bool) -> dict[str, Any]:
    """Return the length, and a hash of the dataset's declared fingerprint, or else its tensors, or else `samples`.

    Args:
        samples: Some of its samples. They are read only if they are needed.
        expands_ranges: Whether even a very long range of a Subset is hashed index by index (`Conventions.seeding` 1).
    """
    base, rows = unwrap(dataset)
    prefix = _bytes_of_rows(rows, expands_ranges)
    declared = declared_fingerprint(base)
    if declared is not None:
        fingerprint = hashlib.sha256(prefix + str(declared).encode(errors="backslashreplace")).hexdigest()
    elif is_tensor_dataset(base):
        fingerprint = hashing.sha256(map(_spaced_rows, base.tensors), prefix)
    else:
        fingerprint = hashing.sha256(samples, prefix)
    return {"length": len(dataset), "fingerprint": fingerprint}


def declared_fingerprint(dataset: Any) -> Any:
    """Return the dataset's `fingerprint` attribute, or the result of that method. Return None if it has neither."""
    fingerprint = getattr(dataset, "fingerprint", None)
    if not callable(fingerprint):
        return fingerprint
    try:
        inspect.signature(fingerprint).bind()
    except (TypeError, ValueError):
        return None  # it takes arguments, so it is about something else, such as one molecule
    return fingerprint()


def _bytes_of_rows(rows: Rows, expands_ranges: bool) -> bytes:
    if rows is None:
        return b""
    if not isinstance(rows, range):
        return rows.tobytes()
    if expands_ranges:
        return np.arange(rows.start, rows.stop, rows.step).tobytes()
    return repr(rows).encode()


def _spaced_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or evenly spaced rows of it if it is large."""
    stride = 1 + tensor.nbytes // _MOST_BYTES
    if stride == 1:
        return tensor
    return take(tensor, torch.arange(0, len(tensor), stride, device=tensor.device))


# A run without `Conventions.checks_data` has no `holdings`. Its description has a hash of the stored rows instead.


def describe_stored_rows(dataset: Any) -> dict[str, str]:
    """Return the entry that such a run adds to the description. It is empty for most kinds of dataset."""
    base, _ = unwrap(dataset)
    if declared_fingerprint(base) is not None:
        return {}
    values = list(_stored_values(base))
    return {"content": hashing.sha256(values)} if values else {}


def _stored_values(dataset: Any) -> Iterator[Any]:
    """Yield what a dataset stores, if it is a list, a Hugging Face table, or a ConcatDataset of those."""
    if type(dataset) in (list, tuple):
        yield from _values_in_list(dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _stored_values(unwrap(part)[0])
    elif any(cls.__module__ == "datasets.arrow_dataset" for cls in type(dataset).__mro__):
        yield from _values_in_table(dataset)


def _values_in_list(samples: Any) -> Iterator[Any]:
    sample_bytes = sum(getattr(leaf, "nbytes", 64) for _, leaf in pytree.leaves(samples[0]))
    stride = 1 + max(len(samples) // _MOST_ROWS, sample_bytes * len(samples) // _MOST_BYTES)
    for _, leaf in pytree.leaves(samples[::stride]):
        if isinstance(leaf, torch.Tensor | np.ndarray | numbers.Number):  # not text, which may be a path that moves
            yield leaf


def _values_in_table(dataset: Any) -> Iterator[str]:
    # The table's `_fingerprint` will not do: it changes when the files are copied, and is random after some transforms.
    stride = 1 + max(len(dataset) // (10 * _MOST_ROWS), dataset.data.nbytes // (_MOST_BYTES // 16))
    table = dataset.with_format("arrow")[::stride]
    for column in table.columns:
        if "path: string" in str(column.type):  # pictures and sounds may be stored as paths
            continue
        for start in range(0, len(column), 1000):
            yield str(column.slice(start, 1000).to_pylist())
