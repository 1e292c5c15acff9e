"""Seeing through Subsets to the dataset, and to its tensors if it is nothing more."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from lockstep.data.order import MOST_HELD
from lockstep.data.tensors import Tensors

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
Rows = np.ndarray | range | None


def unwrap(dataset: Any) -> tuple[Any, Rows]:
    """The dataset under any Subsets, and the rows of it that they keep. A very long range stays a range."""
    rows: Rows = None
    while type(dataset) is Subset:
        kept: Any = dataset.indices
        dataset = dataset.dataset
        if not (isinstance(kept, range) and len(kept) > MOST_HELD and 0 <= kept.start < kept.stop):
            kept = np.asarray(kept, dtype=np.int64) % len(dataset)
        if isinstance(rows, range):
            rows = kept[rows.start : rows.stop : rows.step]
        else:
            rows = kept if rows is None else among(kept, rows)
    return dataset, rows


def among(rows: Rows, indices: np.ndarray) -> np.ndarray:
    """The rows that a Subset has at these indices."""
    if isinstance(rows, range):
        return rows.start + indices * rows.step
    return indices if rows is None else rows[indices]


def is_plain(dataset: Any) -> bool:
    """Whether reading rows of `dataset.tensors` is all that `__getitem__` does."""
    own = getattr(type(dataset), "__getitem__", None) in (Tensors.__getitem__, TensorDataset.__getitem__)
    return own and not hasattr(dataset, "__getitems__")


def take(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of some rows."""
    if tensor.dtype in _SIGNED:  # torch cannot index the wide unsigned types
        return take(tensor.view(_SIGNED[tensor.dtype]), rows).view(tensor.dtype)
    # index_select would first copy the whole of a tensor that is not contiguous.
    return tensor.index_select(0, rows) if tensor.is_contiguous() else tensor[rows].contiguous()
