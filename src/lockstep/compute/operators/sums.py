"""Adding values into cells in a fixed order, with a bounded amount of scratch memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import compat

Kernel = Callable[..., Any]
"""torch's own kernel for the operator that a function replaces."""

SCRATCH_BYTES = 128 << 20
"""Large tensors are worked on in pieces that need about this much."""
BYTES_TO_SORT = 64
"""The scratch memory that it takes to sort one value to its cell."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which values of this type are added."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else dtype


def slices(count: int, bytes_each: int) -> list[slice]:
    """Cut `count` items into slices that each fit the scratch memory, or hold one item."""
    step = max(1, SCRATCH_BYTES // max(1, bytes_each))
    return [slice(start, start + step) for start in range(0, count, step)]


def pieces(tensor: Tensor, bytes_per_channel: int) -> Iterator[tuple[slice, slice]]:
    """Cut a tensor of shape (examples, channels, ...) by examples, and by channels where one example is too large."""
    examples, channels = tensor.shape[:2]
    return itertools.product(slices(examples, channels * bytes_per_channel), slices(channels, bytes_per_channel))


def add_at(places: Tensor, values: Tensor, cells: int) -> Tensor:
    """Return a vector of `cells` sums, to which each value has been added at its place."""
    sums = values.new_zeros(cells, dtype=wide(values.dtype))
    # On a GPU this sorts the places first, and adds the values of each in turn.
    return sums.index_put_((places.flatten(),), values.flatten().to(sums.dtype), accumulate=True)


class Spread:
    """A sparse linear map: row r is added to the cells `places[r, k]`, times `weights[r, k]`.

    An entry whose weight is 0 is left out. Its place may be any number, and a NaN in its row does not reach it.
    """

    def __init__(self, places: Tensor, weights: Tensor, cells: int) -> None:
        rows, entries_per_row = places.shape
        index_type = torch.int32 if max(cells, places.numel()) < 2**31 else torch.int64  # shorter keys sort faster
        weights = weights.flatten()
        is_used = weights != 0
        # The host cannot know how many entries are unused without waiting. So they stay, and read a row of zeros.
        # They are dealt evenly to the cells, because one thread adds all that a cell gets.
        dealt = torch.arange(len(weights), dtype=index_type, device=weights.device) % cells
        sorted_places, order = torch.where(is_used, places.flatten().to(index_type), dealt).sort(stable=True)
        self._rows = torch.where(is_used[order], order // entries_per_row, rows)
        self._weights = weights[order]
        self._starts = torch.searchsorted(sorted_places, torch.arange(cells, dtype=index_type, device=weights.device))

    def __call__(self, values: Tensor, axis: int = 0) -> Tensor:
        """Return the sums, in the weights' type. They have the cells on the axis on which `values` has the rows."""
        # The other axes keep their order in memory, which makes the copy fast.
        strides = values.stride()
        others = sorted(set(range(values.ndim)) - {axis}, key=lambda other: -strides[other])
        order = [axis, *others]
        values = values.permute(order)
        table = self._weights.new_empty(len(values) + 1, *values.shape[1:])
        table[:-1] = values
        table[-1].zero_()
        # Each cell is a bag of rows, and embedding_bag adds a bag's rows in the order given.
        sums = nn.functional.embedding_bag(
            self._rows, table.view(len(table), -1), self._starts, mode="sum", per_sample_weights=self._weights
        )
        return sums.view(-1, *values.shape[1:]).movedim(list(range(values.ndim)), order)


def spread_along_axes(grad: Tensor, spreads: Sequence[Spread | None], result: Tensor) -> Tensor:
    """Fill `result` by applying one spread to each of the last axes of `grad`. None leaves an axis as it is."""
    target = result
    if grad.ndim == len(spreads) + 1:
        grad = grad[None]
        target = result[None]
    steps = [(axis, spread) for axis, spread in enumerate(spreads, 2) if spread is not None]
    # Bringing the last axis to the front is the slowest copy, so it is made where the tensor is smallest.
    if grad.numel() < target.numel():
        steps.reverse()
    largest_channel = math.prod(map(max, grad.shape[2:], target.shape[2:]))
    for piece in pieces(grad, 2 * wide(grad.dtype).itemsize * largest_channel):
        values = grad[piece]
        for axis, spread in steps:
            values = spread(values, axis)
        target[piece] = values
    return result


def empty(shape: Sequence[int], like: Tensor, keep_layout: bool) -> Tensor:
    """Return a new tensor of the type and device of `like`. With `keep_layout`, it is channels-last if that is."""
    layout = compat.memory_format_of(like) if keep_layout else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
