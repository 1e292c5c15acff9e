"""Sets of examples from which the split check can put micro-batches together in any way."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lockstep import pytree
from lockstep.checks.trial import Trial
from lockstep.data.inputs import Input
from lockstep.data.objects import reachable


class Pool:
    """Some examples that have been collated and transformed together.

    Its micro-batches are rows of that one batch. So whatever collate or a transform has mixed or padded stays as it is,
    and only the step is questioned.
    """

    def __init__(self, batch: Any, size: int, cut: Any) -> None:
        self.size = size
        self._batch = batch
        self._cut = cut

    def take(self, rows: list[int]) -> tuple[Any, int]:
        """Return a batch of these examples, and how many it has."""
        return _take(self._batch, self._cut, rows), len(rows)

    def can_swap(self) -> bool:
        return self.size >= 4


class _RereadPool(Pool):
    """For a batch that has no row for each example, such as a graph or a packed sequence. It is collated anew."""

    def __init__(self, trial: Trial, dataset: Any, item: Input) -> None:
        self.size = item.micro.size
        self._trial = trial
        self._dataset = dataset
        self._micro = item.micro

    def take(self, rows: list[int]) -> tuple[Any, int]:
        micro = self._micro._replace(order=self._micro.indices[rows], start=0, stop=len(rows))
        (item,) = self._trial.read(self._dataset, [micro])
        return self._trial.batch_of(item), item.size

    def can_swap(self) -> bool:
        """Not if collate mixes the examples, because they would then interact whatever the step does."""
        if self.size < 4:
            return False
        ab, cd, ad, cb = (_energy(self.take(rows)[0]) for rows in ([0, 1], [2, 3], [0, 3], [2, 1]))
        return math.isclose(ab + cd, ad + cb, rel_tol=1e-6)


class _WholePool(Pool):
    """For a stream's batch that has no row for each example. It can only be run as it is."""

    def take(self, rows: list[int]) -> tuple[Any, int]:
        if rows != list(range(self.size)):
            raise _NoRowsError
        return super().take(rows)


def pools_of(trial: Trial, dataset: Any, micro_batch_size: int, key: int = 0) -> list[Pool]:
    """Return pools of two micro-batches each. Interactions show best in small ones, but a step may need its size."""
    pools = []
    size = max(4, micro_batch_size)
    sizes = [size] if isinstance(dataset, IterableDataset) else [4, 4, min(8, size), size]
    for number, half in enumerate(sizes):
        with suppress(Exception):  # the real step will report data that cannot be read
            pools.append(_pool(trial, dataset, 2 * half, key + number))
    return pools


def _pool(trial: Trial, dataset: Any, size: int, key: int) -> Pool:
    (item,) = trial.examples(dataset, size, 1, key)
    if isinstance(dataset, IterableDataset):
        (smaller,) = trial.examples(dataset, item.micro.size - 1, 1)
    else:
        (smaller,) = trial.read(dataset, [item.micro._replace(stop=item.micro.stop - 1)])
    batch = trial.batch_of(item)
    if item.size != smaller.size:
        with suppress(_NoRowsError):
            return Pool(batch, item.size, _how_to_cut(batch, trial.batch_of(smaller), item.size, smaller.size))
    if isinstance(dataset, IterableDataset):
        return _WholePool(batch, item.size, _SHARED)
    return _RereadPool(trial, dataset, item)


class _NoRowsError(Exception):
    pass


_SHARED = "shared by all examples"
_LISTED = "a list with an entry for each example"


def _how_to_cut(batch: Any, smaller: Any, size: int, smaller_size: int) -> Any:
    """Find where the examples lie in each part of a batch, by comparing it with a batch of fewer examples.

    The result is a tensor's dimension, `_SHARED`, `_LISTED`, or a list with one of these for each child.
    """
    if isinstance(batch, torch.Tensor | np.ndarray):
        for dimension, lengths in enumerate(zip(batch.shape, smaller.shape, strict=False)):
            if lengths == (size, smaller_size):
                return dimension
        if not torch.equal(torch.as_tensor(batch), torch.as_tensor(smaller)):
            raise _NoRowsError
        return _SHARED
    if isinstance(batch, list | tuple) and (len(batch), len(smaller)) == (size, smaller_size):
        return _LISTED
    children = pytree.children(batch)
    smaller_children = pytree.children(smaller)
    if children is None and type(batch) in (bool, int, float, str, type(None)) and batch == smaller:
        return _SHARED
    if children is None or smaller_children is None or len(children) != len(smaller_children):
        raise _NoRowsError
    pairs = zip(children, smaller_children, strict=True)
    return [_how_to_cut(child, other, size, smaller_size) for (_, child), (_, other) in pairs]


def _take(batch: Any, cut: Any, rows: list[int]) -> Any:
    """Return copies, since a step may change its batch in place."""
    if isinstance(cut, list):
        children = [child for _, child in pytree.children(batch) or ()]
        return pytree.with_children(batch, [_take(*pair, rows) for pair in zip(children, cut, strict=True)])
    if cut == _LISTED:
        batch = type(batch)(batch[row] for row in rows)
    elif isinstance(cut, int):
        taken = batch[(slice(None),) * cut + (rows,)]
        return pytree.same_class(taken, batch) if isinstance(batch, torch.Tensor) else taken
    return pytree.map_tensors(torch.clone, batch)


def _energy(batch: Any) -> float:
    """Return a sum over examples, whatever the batch's layout and its padding with zeros."""
    contents = dict(batch) if isinstance(batch, Mapping) else batch
    tensors = [thing for thing in reachable(contents, through_libraries=False) if isinstance(thing, torch.Tensor)]
    return sum(float(tensor.double().square().sum()) for tensor in tensors if tensor.is_floating_point())
