"""The file that a sample came from, where its dataset can tell."""

import bisect
import os
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def file_of(dataset: Any, index: int) -> str | None:
    """From a method `path(index)`, or from a list of `samples` such as torchvision's ImageFolder has.

    Our own datasets whose files hold many samples also tell where in the file it is.
    """
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return file_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    with suppress(Exception):  # a user's dataset may mean something else by these names
        if callable(find := getattr(dataset, "_place_in_file", None) or getattr(dataset, "path", None)):
            return os.fsdecode(find(index))
        if len(dataset.samples) == len(dataset):
            sample = dataset.samples[index]
            return os.fsdecode(sample[0] if isinstance(sample, tuple | list) else sample)
    return None
