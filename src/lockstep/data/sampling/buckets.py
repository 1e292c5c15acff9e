"""Micro-batches of samples that are about equally long."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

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
        given = np.asarray(lengths if hasattr(lengths, "shape") or not isinstance(lengths, Iterable) else list(lengths))
        if given.ndim != 1 or not len(given) or given.dtype.kind not in "iuf" or not (given % 1 == 0).all():
            raise InputError("Give Buckets a list of lengths, with one whole number for each sample of the dataset.")
        self.lengths = given.astype(np.int64)
        if (shortest := self.lengths.min()) < 0:
            raise InputError(f"Sample {self.lengths.argmin()} has the length {shortest}. Give lengths of 0 or more.")
        if (longest := self.lengths.max()) > self.max_tokens:
            raise InputError(
                f"Sample {self.lengths.argmax()} has {longest} tokens, so it does not fit max_tokens={max_tokens}, and "
                f"{(self.lengths > max_tokens).sum()} in all do not. Raise max_tokens to {longest}, or cut them."
            )
        falling, self._edges = np.sort(self.lengths)[::-1], [0]
        while (start := self._edges[-1]) < len(falling):
            self._edges.append(start + self.max_tokens // max(1, int(falling[start])))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[list[int]]:
        shuffled = np.random.permutation(len(self.lengths))
        falling, spans = shuffled[np.argsort(-self.lengths[shuffled], kind="stable")], list(pairwise(self._edges))
        return (falling[slice(*spans[at])].tolist() for at in np.random.permutation(len(spans)))
