"""Finding the dataset under a Subset, and the rows of it that the Subset keeps."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from lockstep.data.order import MOST_HELD

Rows = np.ndarray | range | None
"""Some rows of a dataset. None stands for all of them."""


def unwrap(dataset: Any) -> tuple[Any, Rows]:
    """Return the dataset under any number of Subsets, and the rows of it that they keep."""
    rows: Rows = None
    while type(dataset) is Subset:
        kept = _rows_of(dataset)
        if rows is None:
            rows = kept
        elif isinstance(rows, range):
            rows = kept[rows.start : rows.stop : rows.step]
        else:
            rows = rows_at(kept, rows)
        dataset = dataset.dataset
    return dataset, rows


def rows_at(rows: Rows, indices: np.ndarray) -> np.ndarray:
    """Turn the indices of a Subset that keeps these `rows` into indices of the dataset under it."""
    if rows is None:
        return indices
    if isinstance(rows, range):
        return rows.start + indices * rows.step
    return rows[indices]


def _rows_of(subset: Any) -> np.ndarray | range:
    """Return a Subset's indices, none of them negative. A range that is too long to build stays a range."""
    indices = subset.indices
    if isinstance(indices, range) and len(indices) > MOST_HELD and 0 <= indices.start < indices.stop:
        return indices
    return np.asarray(indices, dtype=np.int64) % len(subset.dataset)
