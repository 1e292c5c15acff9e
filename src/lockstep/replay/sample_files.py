"""The file that a sample came from, where its dataset can tell."""

import bisect
import os
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def file_of(dataset: Any, index: int) -> str | None:
    """Return the file of a sample, or None if the dataset cannot tell.

    It comes from a method `path(index)`, or from a list of `samples` such as torchvision's ImageFolder has. Lockstep's
    datasets whose files hold many samples also tell where in the file it is.
    """
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return file_of(dataset.datasets[part], index - start)
    with suppress(Exception):  # a user's dataset may mean something else by these names
        find = getattr(dataset, "_place_in_file", None) or getattr(dataset, "path", None)
        if callable(find):
            return os.fsdecode(find(index))
        if len(dataset.samples) == len(dataset):
            sample = dataset.samples[index]
            return os.fsdecode(sample[0] if isinstance(sample, tuple | list) else sample)
    return None
