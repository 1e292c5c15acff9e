"""Sets of examples from which the split check can put micro-batches together in any way."""

import enum
import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lockstep import pytree
from lockstep.checks.trial import Trial, random_micro_batches
from lockstep.data.inputs import Input
from lockstep.data.objects import reachable

_SMALLEST_MICRO_BATCH = 4
_MOST_TRIES = 6


class _Part(enum.Enum):
    """How a part of a batch that has no dimension of examples relates to them."""

    SHARED = enum.auto()  # it is the same for all
    LISTED = enum.auto()  # it is a list with an entry for each


Layout = Any
"""Where a batch has its examples: a tensor's dimension, a `_Part`, or a list with a layout for each child."""


class _NoRowsError(Exception):
    """The batch cannot be cut into its examples."""


class NothingLeftError(Exception):
    """Collate has left out all of the examples that were asked for."""


class Pool:
    """Some examples that have been collated and transformed together.

    Its micro-batches are rows of that one batch. So whatever collate or a transform has mixed or padded stays as it is,
    and only the step is questioned.
    """

    has_fixed_examples = True
    """Whether an example has the same values in every micro-batch that it is put in."""

    def __init__(self, batch: Any, size: int, layout: Layout) -> None:
        self.size = size
        self.layout = layout
        self._batch = batch

    def take(self, rows: list[int]) -> tuple[Any, int]:
        """Return a batch of these examples, and how many it has."""
        return _take(self._batch, self.layout, rows), len(rows)

    def swaps(self) -> list[list[int]]:
        """Cut it into four parts, and return the rows of (a, b), (c, d), (a, d) and (c, b). Or none, if it cannot."""
        if self.size < 4:
            return []
        half = self.size // 2
        quarter = half // 2
        a, b, c, d = (range(*ends) for ends in itertools.pairwise((0, quarter, half, half + quarter, 2 * half)))
        return [[*left, *right] for left, right in ((a, b), (c, d), (a, d), (c, b))]


class _RereadPool(Pool):
    """For a batch that has no row for each example, such as a graph or a packed sequence. It is collated anew."""

    has_fixed_examples = False

    def __init__(self, trial: Trial, dataset: Any, item: Input) -> None:
        super().__init__(None, item.micro.size, _Part.SHARED)
        self._trial = trial
        self._dataset = dataset
        self._micro = item.micro

    def take(self, rows: list[int]) -> tuple[Any, int]:
        micro = self._micro._replace(order=self._micro.indices[rows], start=0, stop=len(rows))
        items = self._trial.read(self._dataset, [micro])
        if not items:
            raise NothingLeftError
        return self._trial.batch_of(items[0]), items[0].size

    def swaps(self) -> list[list[int]]:
        """Return none also if the examples themselves change with their company, whatever the step does.

        They do if collate mixes them, or if a randomly augmented sample comes twice and so gets other draws.
        """
        swaps = super().swaps()
        if not swaps:
            return []
        ab, cd, ad, cb = (_sum_of_squares(self.take(rows)[0]) for rows in swaps)
        return swaps if math.isclose(ab + cd, ad + cb, rel_tol=1e-6) else []


class _WholePool(Pool):
    """For a stream's batch that has no row for each example. It can only be run as it is."""

    def take(self, rows: list[int]) -> tuple[Any, int]:
        if rows != list(range(self.size)):
            raise _NoRowsError
        return super().take(rows)


def pools_of(trial: Trial, dataset: Any, micro_batch_size: int, key: int = 0) -> list[Pool]:
    """Return pools of two micro-batches each. Another `key` gives other examples.

    Data that cannot be read gives no pool and no error, since the real step will report it.
    """
    size = max(_SMALLEST_MICRO_BATCH, micro_batch_size)
    items = []
    with suppress(Exception):
        if isinstance(dataset, IterableDataset):
            items = trial.examples(dataset, 2 * size, count=1)
        else:
            # Interactions show best in small micro-batches, but a step may need its usual size.
            sizes = [_SMALLEST_MICRO_BATCH, _SMALLEST_MICRO_BATCH, min(8, size), size]
            micro_batches = []
            for number, half in enumerate(sizes):
                micro_batches += random_micro_batches(len(dataset), 2 * half, count=1, key=key + number)
            items = trial.read(dataset, micro_batches)
    pools: list[Pool] = []
    for item in items:
        with suppress(Exception):
            pools.append(_pool(trial, dataset, item, pools[-1].layout if pools else _Part.SHARED))
    return pools


def _pool(trial: Trial, dataset: Any, item: Input, earlier_layout: Layout) -> Pool:
    batch = trial.batch_of(item)
    if _has_only_rows(batch, earlier_layout, item.size):
        return Pool(batch, item.size, earlier_layout)
    is_stream = isinstance(dataset, IterableDataset)

    def layout_against(most: int) -> Layout:
        """Compare the batch with one of at most so many of its samples."""
        # Collate may leave samples out, so it can take a few tries to get another number of examples.
        for fewer in range(most, 0, -1)[:_MOST_TRIES]:
            if is_stream:
                found = trial.examples(dataset, fewer, count=1)
            else:
                found = trial.read(dataset, [item.micro._replace(stop=item.micro.start + fewer)])
            if found and found[0].size != item.size:
                return _layout_of(batch, trial.batch_of(found[0]), item.size, found[0].size)
        raise _NoRowsError

    try:
        layout = layout_against(item.micro.size - 1)
        if not is_stream and not _has_only_rows(batch, layout, item.size):
            # A count of labels also looks shared, if the last example has none.
            layout_against(item.micro.size // 4)
    except _NoRowsError:
        return _WholePool(batch, item.size, _Part.SHARED) if is_stream else _RereadPool(trial, dataset, item)
    return Pool(batch, item.size, layout)


def _layout_of(batch: Any, smaller: Any, size: int, smaller_size: int) -> Layout:
    """Find where the examples lie in each part of a batch, by comparing it with a batch of fewer examples."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        for dimension, lengths in enumerate(zip(batch.shape, smaller.shape, strict=False)):
            if lengths == (size, smaller_size):
                return dimension
        if not torch.equal(torch.as_tensor(batch), torch.as_tensor(smaller)):
            raise _NoRowsError
        return _Part.SHARED
    if isinstance(batch, list | tuple) and (len(batch), len(smaller)) == (size, smaller_size):
        return _Part.LISTED
    if type(batch) in (bool, int, float, str, type(None)) and batch == smaller:
        return _Part.SHARED
    children = _children(batch)
    smaller_children = _children(smaller)
    if children is None or smaller_children is None or len(children) != len(smaller_children):
        raise _NoRowsError
    return [_layout_of(*pair, size, smaller_size) for pair in zip(children, smaller_children, strict=True)]


def _has_only_rows(batch: Any, layout: Layout, size: int) -> bool:
    """Return whether every part of a batch has its `size` examples where the layout says, and none is shared."""
    if isinstance(layout, list):
        children = _children(batch)
        if children is None or len(children) != len(layout):
            return False
        return all(_has_only_rows(*pair, size) for pair in zip(children, layout, strict=True))
    if isinstance(layout, int):
        return tuple(getattr(batch, "shape", ()))[layout : layout + 1] == (size,)
    return layout is _Part.LISTED and isinstance(batch, list | tuple) and len(batch) == size


def _take(batch: Any, layout: Layout, rows: list[int]) -> Any:
    """Return a batch of only these examples. Its tensors are copies, since a step may change its batch in place."""
    if isinstance(layout, list):
        taken = [_take(*pair, rows) for pair in zip(_children(batch) or (), layout, strict=True)]
        return pytree.with_children(batch, taken)
    if isinstance(layout, int):
        selected = batch[(slice(None),) * layout + (rows,)]
        return pytree.same_class(selected, batch) if isinstance(batch, torch.Tensor) else selected
    if layout is _Part.LISTED:
        batch = type(batch)(batch[row] for row in rows)
    return pytree.map_tensors(torch.clone, batch)


def _children(batch: Any) -> list[Any] | None:
    keyed = pytree.children(batch)
    return None if keyed is None else [child for _, child in keyed]


def _sum_of_squares(batch: Any) -> float:
    """Return a number that is a sum over examples, whatever the batch's layout and its padding with zeros."""
    contents = dict(batch) if isinstance(batch, Mapping) else batch
    tensors = [thing for thing in reachable(contents, through_libraries=False) if isinstance(thing, torch.Tensor)]
    return sum(float(tensor.double().square().sum()) for tensor in tensors if tensor.is_floating_point())
