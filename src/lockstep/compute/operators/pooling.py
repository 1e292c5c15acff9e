"""The backward passes of pooling, and unpooling.

Where no two windows overlap, torch's own kernel adds at most one value to a cell, so it is deterministic and is used.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep import compat
from lockstep.compute.operators.sums import (
    BYTES_TO_SORT,
    Kernel,
    Spread,
    add_at,
    empty,
    pieces,
    slices,
    spread_along_axes,
    wide,
)

_MOST_TURNS = 64  # each takes three launches, so beyond this it is cheaper to sort


def adaptive_average_backward(torch_kernel: Kernel, grad: Tensor, input: Tensor, *, axes: int) -> Tensor:
    if _divides_evenly(grad, input, axes):
        with compat.unchecked_determinism():
            return torch_kernel(grad, input)
    spreads = []
    for inputs, outputs in zip(input.shape[-axes:], grad.shape[-axes:], strict=True):
        numbers = torch.arange(outputs, device=grad.device)
        starts = numbers * inputs // outputs
        ends = ((numbers + 1) * inputs + outputs - 1) // outputs
        weights = 1 / (ends - starts).to(wide(grad.dtype))
        spreads.append(_windows(starts, ends, weights, math.ceil(inputs / outputs) + 1, inputs))
    return spread_along_axes(grad, spreads, empty(input.shape, input, keep_layout=axes == 2))


def average_3d_backward(
    torch_kernel: Kernel,
    grad: Tensor,
    input: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    sizes = _three(kernel_size)
    steps = _three(stride or kernel_size)
    if all(step >= size for step, size in zip(steps, sizes, strict=True)):
        with compat.unchecked_determinism():
            return torch_kernel(grad, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor)
    spreads = []
    for axis, (size, step, margin) in enumerate(zip(sizes, steps, _three(padding), strict=True)):
        inputs = input.shape[axis - 3]
        padded_starts = torch.arange(grad.shape[axis - 3], device=grad.device) * step - margin
        padded_ends = (padded_starts + size).clamp(max=inputs + margin)
        starts = padded_starts.clamp(min=0)
        ends = padded_ends.clamp(max=inputs)
        if divisor is not None:
            counts = torch.full_like(starts, divisor if axis == 0 else 1)
        else:
            counts = padded_ends - padded_starts if count_include_pad else ends - starts
        spreads.append(_windows(starts, ends, 1 / counts.to(wide(grad.dtype)), size, inputs))
    return spread_along_axes(grad, spreads, empty(input.shape, input, keep_layout=False))


def _windows(starts: Tensor, ends: Tensor, weights: Tensor, longest: int, inputs: int) -> Spread:
    """Return the spread that gives each output's gradient, times its weight, to all the cells of its window."""
    places = starts[:, None] + torch.arange(longest, device=starts.device)
    return Spread(places, weights[:, None] * (places < ends[:, None]), inputs)


def adaptive_max_backward(torch_kernel: Kernel, grad: Tensor, input: Tensor, indices: Tensor, *, axes: int) -> Tensor:
    if _divides_evenly(grad, input, axes):
        with compat.unchecked_determinism():
            return torch_kernel(grad, input, indices)
    sizes = zip(input.shape[-axes:], grad.shape[-axes:], strict=True)
    periods = [1 if inputs % outputs == 0 else math.ceil(outputs / inputs) + 1 for inputs, outputs in sizes]
    return _add_to_maxima(grad, indices, periods, empty(input.shape, input, keep_layout=axes == 2))


def max_3d_backward(
    torch_kernel: Kernel,
    grad: Tensor,
    input: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    windows = zip(_three(kernel_size), _three(stride or kernel_size), _three(dilation), strict=True)
    periods = [gap * (size - 1) // step + 1 for size, step, gap in windows]
    if math.prod(periods) == 1:
        with compat.unchecked_determinism():
            return torch_kernel(grad, input, kernel_size, stride, padding, dilation, ceil_mode, indices)
    return _add_to_maxima(grad, indices, periods, empty(input.shape, input, keep_layout=True))


def fractional_max_backward(
    torch_kernel: Kernel,
    grad: Tensor,
    input: Tensor,
    kernel_size: Sequence[int],
    output_size: Sequence[int],
    indices: Tensor,
) -> Tensor:
    # Each window starts at least one cell after the one before it, though rounding may put the last two at one place.
    periods = [size + 1 for size in kernel_size]
    return _add_to_maxima(grad, indices, periods, empty(input.shape, input, keep_layout=False))


def _add_to_maxima(grad: Tensor, indices: Tensor, periods: Sequence[int], result: Tensor) -> Tensor:
    """Fill `result` with each output's gradient, at the cell of its channel that `indices` names.

    Along each axis, outputs that are a period or more apart have windows that share no cell.
    """
    target = result
    if grad.ndim == len(periods) + 1:
        grad = grad[None]
        indices = indices[None]
        target = result[None]
    firsts = [range(min(period, outputs)) for period, outputs in zip(periods, grad.shape[2:], strict=True)]
    must_sort = math.prod(map(len, firsts)) > _MOST_TURNS
    cells = math.prod(target.shape[2:])
    bytes_per_output = BYTES_TO_SORT if must_sort else indices.element_size()
    for piece in pieces(grad, bytes_per_output * math.prod(grad.shape[2:]) + wide(grad.dtype).itemsize * cells):
        part = target[piece]
        if must_sort:
            channel_starts = torch.arange(0, part.numel(), cells, device=grad.device).view(*part.shape[:2], 1)
            sums = add_at(indices[piece].flatten(2) + channel_starts, grad[piece], part.numel())
        else:
            sums = torch.zeros_like(part, dtype=wide(grad.dtype)).flatten(2)
            for first in itertools.product(*firsts):
                turn = (*piece, *(slice(start, None, period) for start, period in zip(first, periods, strict=True)))
                _add_to_distinct_cells(sums, indices[turn].flatten(2), grad[turn].flatten(2).to(sums.dtype))
        part.copy_(sums.view(part.shape))
    return result


def _add_to_distinct_cells(sums: Tensor, places: Tensor, values: Tensor) -> None:
    """No cell gets two values, so the threads' order does not matter. In deterministic mode torch would sort them."""
    with compat.unchecked_determinism():
        sums.scatter_add_(2, places, values)


def max_unpool(
    torch_kernel: Kernel, values: Tensor, indices: Tensor, output_size: Sequence[int], *window: Sequence[int]
) -> Tensor:
    """Write each value to its cell. Of several values for one cell the last stays, as on a CPU."""
    with compat.unchecked_determinism():
        result = torch_kernel(values, indices, output_size, *window)
    # That has checked the arguments and cleared the other cells. It has left to chance which value a cell keeps.
    axes = len(output_size)
    channels = math.prod(values.shape[:-axes])
    values = values.reshape(channels, math.prod(values.shape[-axes:]))
    indices = indices.reshape(values.shape)
    cells = result.view(channels, math.prod(output_size))
    for rows in slices(channels, BYTES_TO_SORT * values.shape[1]):
        cells[rows].scatter_(1, indices[rows], values[rows])  # in deterministic mode, this sorts
    return result


def _divides_evenly(grad: Tensor, input: Tensor, axes: int) -> bool:
    """Return whether adaptive pooling has windows that do not overlap, or none."""
    sizes = zip(input.shape[-axes:], grad.shape[-axes:], strict=True)
    return grad.numel() == 0 or all(inputs % outputs == 0 for inputs, outputs in sizes)


def _three(setting: Sequence[int]) -> list[int]:
    """Return a setting for each of three axes. torch takes one number for all of them too."""
    return list(setting) * (3 // len(setting))
