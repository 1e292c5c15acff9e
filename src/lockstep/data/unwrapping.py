"""Seeing through Subsets to the dataset, and to its tensors if it is nothing more."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from lockstep.data.tensors import Tensors

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def unwrap(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """The dataset under any Subsets, and the rows of it that they keep."""
    rows = None
    while type(dataset) is Subset:
        kept = np.asarray(dataset.indices, dtype=np.int64) % len(dataset.dataset)  # type: ignore[arg-type]
        dataset, rows = dataset.dataset, kept if rows is None else kept[rows]
    return dataset, rows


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
