"""A short description of a dataset that changes when the data does."""

import hashlib
import inspect
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from lockstep.data import hashing
from lockstep.data.tensors import is_plain, take
from lockstep.data.unwrapping import unwrap
from lockstep.pytree import leaves

_BYTES = 2**27  # a tensor up to this size is hashed whole; a larger one by evenly spaced rows
_ROWS = 20_000  # the same for a list of samples


def describe(dataset: Any, samples: Iterable[Any], is_old: bool = False) -> dict[str, Any]:
    """`samples` are read only if the dataset offers nothing better."""
    base, rows = unwrap(dataset)
    if is_old and isinstance(rows, range):
        rows = np.arange(rows.start, rows.stop, rows.step)
    digest = hashlib.sha256(b"" if rows is None else repr(rows).encode() if isinstance(rows, range) else rows.tobytes())
    if (own := own_fingerprint(base)) is not None:
        digest.update(str(own).encode(errors="backslashreplace"))
    else:
        hashing.add_values(digest, map(_spaced, base.tensors) if is_plain(base) else samples)
    return {"length": len(dataset), "fingerprint": digest.hexdigest()}


def of_stored_rows(dataset: Any) -> dict[str, str]:
    """Return what a run without `Conventions.checks_data` adds to the description, in place of `holdings`."""
    rows = list(_content(unwrap(dataset)[0])) if reads_samples(dataset) else []
    return {"content": hashing.sha256(rows)} if rows else {}


def reads_samples(dataset: Any) -> bool:
    return own_fingerprint(unwrap(dataset)[0]) is None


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
