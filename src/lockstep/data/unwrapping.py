"""Seeing through Subsets to the dataset, and to its tensors if it is nothing more."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from lockstep.data.order import MOST_HELD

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
