"""Refusing arguments that cannot be used as a dataset, or as a size."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from lockstep.errors import InputError


def check_dataset(dataset: Any, name: str) -> None:
    """Raise an InputError, with the fix, unless this is an iterable dataset or a map-style one with samples."""
    if isinstance(dataset, DataLoader):
        raise InputError(f"{name} is a DataLoader. Pass its dataset, and any sampler as sampler=: Lockstep batches.")
    if isinstance(dataset, IterableDataset):
        return
    if isinstance(dataset, Subset) and isinstance(dataset.dataset, IterableDataset):
        raise InputError(
            f"{name} is a Subset of an iterable dataset, which has no indices. Cut the stream itself, as with take() "
            "or islice(), or give a map-style dataset."
        )
    if isinstance(dataset, Mapping) and dataset and all(isinstance(key, str) for key in dataset):
        raise InputError(
            f"{name} is a {type(dataset).__name__}, not a dataset. If it holds splits, give one of them, such as "
            f"[{next(iter(dataset))!r}]. If it holds columns, wrap them: lockstep.Tensors(x, y)."
        )
    if isinstance(dataset, str | Mapping) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"{name} is a {type(dataset).__name__}, not a dataset. Give an object with __len__ and __getitem__, "
            "such as lockstep.Tensors(x, y), or an IterableDataset."
        )
    if getattr(type(dataset), "__getitem__", None) is Dataset.__getitem__ and not hasattr(dataset, "__getitems__"):
        raise InputError(f"The {name} dataset has no __getitem__. Give it one that returns the sample at an index.")
    if isinstance(dataset, tuple) and dataset and all(isinstance(part, torch.Tensor | np.ndarray) for part in dataset):
        raise InputError(f"{name} is a tuple of tensors. Wrap them: lockstep.Tensors(x, y).")
    if len(dataset) == 0:
        raise InputError(f"The {name} dataset is empty. Check its path, and any filter or split that made it.")


def check_whole(value: Any, name: str) -> int:
    """Return the value as an int. It may be a float such as 1e6, but must be whole, and 1 or more."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 1 <= float(value) < math.inf or value % 1 != 0:
        raise InputError(f"{name} is {value!r}. Give a whole number of 1 or more.")
    return int(value)
