"""Micro-batches of samples that are about equally long."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from lockstep.data.checks import check_whole
from lockstep.errors import InputError


class Buckets(Sampler[list[int]]):
    """A batch sampler of like lengths. Each micro-batch, padded to its longest sample, has at most `max_tokens`.

    Each epoch has every sample once and equally many micro-batches. Their order is new, and so is the grouping of
    samples that are equally long. The draws are NumPy's global ones, which the Trainer seeds for each epoch.

    Example:
        Trainer(config, ..., train=texts, batch_sampler=Buckets([len(text) for text in texts], 4096), collate=pad)
    """

    def __init__(self, lengths: Iterable[int], max_tokens: int) -> None:
        self.max_tokens = check_whole(max_tokens, "max_tokens")
        self.lengths = _checked_lengths(lengths, self.max_tokens)
        self._buckets = _buckets(self.lengths, self.max_tokens)

    def __len__(self) -> int:
        return len(self._buckets)

    def __iter__(self) -> Iterator[list[int]]:
        shuffled = np.random.permutation(len(self.lengths))
        longest_first = shuffled[np.argsort(-self.lengths[shuffled], kind="stable")]
        bucket_order = np.random.permutation(len(self._buckets))
        return (longest_first[self._buckets[number]].tolist() for number in bucket_order)


def _buckets(lengths: np.ndarray, max_tokens: int) -> list[slice]:
    """Return each micro-batch as a slice of the samples, once they are sorted with the longest first."""
    longest_first = np.sort(lengths)[::-1]
    buckets = []
    start = 0
    while start < len(lengths):
        padded_length = max(1, int(longest_first[start]))
        stop = start + max_tokens // padded_length
        buckets.append(slice(start, stop))
        start = stop
    return buckets


def _checked_lengths(values: Any, max_tokens: int) -> np.ndarray:
    """Return the lengths as an array of integers, each of which fits `max_tokens`."""
    if isinstance(values, Iterable) and not hasattr(values, "shape"):
        values = list(values)
    lengths = np.asarray(values)
    is_list_of_numbers = lengths.ndim == 1 and len(lengths) > 0 and lengths.dtype.kind in "iuf"
    if not is_list_of_numbers or not (lengths % 1 == 0).all():
        raise InputError("Give Buckets a list of lengths, with one whole number for each sample of the dataset.")
    lengths = lengths.astype(np.int64)
    if lengths.min() < 0:
        raise InputError(f"Sample {lengths.argmin()} has the length {lengths.min()}. Give lengths of 0 or more.")
    longest = lengths.max()
    if longest > max_tokens:
        raise InputError(
            f"Sample {lengths.argmax()} has {longest} tokens, so it does not fit max_tokens={max_tokens}, and "
            f"{(lengths > max_tokens).sum()} in all do not. Raise max_tokens to {longest}, or cut them."
        )
    return lengths
