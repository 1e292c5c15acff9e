"""The backward passes of `interpolate` and of padding. Both act on each axis by itself."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lockstep.compute.operators.sums import Kernel, Spread, empty, pieces, spread_along_axes, wide


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Return Keys' cubic convolution filter."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2).clamp(max=0).square()
    return torch.where(distance < 1, near, far)


def neighbours(positions: Tensor, is_cubic: bool) -> tuple[Tensor, Tensor]:
    """Return the 2 or 4 whole positions around each position, and their weights, on a new last axis."""
    reach = 2 if is_cubic else 1
    steps = torch.arange(1 - reach, 1 + reach, dtype=positions.dtype, device=positions.device)
    below = positions.floor()[..., None]
    distances = (positions[..., None] - below - steps).abs()
    return below + steps, _cubic(distances, -0.75) if is_cubic else 1 - distances


def resize_backward(
    torch_kernel: Kernel,
    grad: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    align_corners: bool,
    *scale_factors: float | None,
    is_cubic: bool = False,
    antialias: bool = False,
    keep_layout: bool = False,
) -> Tensor:
    result = empty(input_size, grad, keep_layout)
    if result.shape == grad.shape:
        return result.copy_(grad)  # as in torch, whatever the scale factors are

    @functools.cache  # the axes of a square picture share one
    def spread(inputs: int, outputs: int, factor: float | None) -> Spread | None:
        scale = _scale(inputs, outputs, align_corners, factor)
        if inputs == outputs and scale == 1:
            return None
        numbers = torch.arange(outputs, dtype=wide(grad.dtype), device=grad.device)
        if antialias:
            places, weights = _antialiased(scale * (numbers + 0.5), scale, inputs, is_cubic)
        else:
            positions = scale * numbers if align_corners else scale * (numbers + 0.5) - 0.5
            places, weights = neighbours(positions if is_cubic else positions.clamp(min=0), is_cubic)
        return Spread(places.clamp(0, inputs - 1), weights, inputs)

    axes = itertools.zip_longest(input_size[2:], output_size, scale_factors)  # torch leaves out the last Nones
    return spread_along_axes(grad, [spread(*axis) for axis in axes], result)


def _scale(inputs: int, outputs: int, align_corners: bool, factor: float | None) -> float:
    """Return how many input cells lie between two output cells."""
    if align_corners:
        return (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0
    return 1 / factor if factor is not None and factor > 0 else inputs / outputs


def _antialiased(centres: Tensor, scale: float, inputs: int, is_cubic: bool) -> tuple[Tensor, Tensor]:
    """Return each output's input cells and weights. To shrink, the filter is made as much wider as the cells are."""
    width = max(scale, 1.0)
    reach = 2 * width if is_cubic else width
    centres = centres[:, None]
    steps = torch.arange(2 * math.ceil(reach) + 1, dtype=centres.dtype, device=centres.device)
    places = (centres - reach + 0.5).floor().clamp(min=0) + steps
    ends = (centres + reach + 0.5).floor().clamp(max=inputs)
    distances = (places - centres + 0.5).abs() / width
    weights = (_cubic(distances, -0.5) if is_cubic else _triangle(distances)) * (places < ends)
    return places, weights / weights.sum(1, keepdim=True)


def pad_backward(torch_kernel: Kernel, grad: Tensor, input: Tensor, padding: Sequence[int], *, reflect: bool) -> Tensor:
    """Add the margins' gradient to the cells that they were copied from."""
    result = empty(input.shape, input, keep_layout=False)
    target = result
    if grad.ndim == len(padding) // 2 + 1:
        grad = grad[None]
        target = result[None]
    # Negative padding crops. What it has cut off gets a gradient of 0.
    cropped = [max(-amount, 0) for amount in padding]
    margins = [max(amount, 0) for amount in padding]
    for piece in pieces(grad, wide(grad.dtype).itemsize * math.prod(grad.shape[2:])):
        values = grad[piece].to(wide(grad.dtype), copy=True)
        if any(cropped):
            values = nn.functional.pad(values, cropped)
        for number, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True)):
            values = _fold(values, -1 - number, before, after, reflect)
        target[piece] = values
    return result


def _fold(values: Tensor, axis: int, before: int, after: int, reflect: bool) -> Tensor:
    """Add one axis's margins to its middle, in place, and return the middle."""
    length = values.shape[axis] - before - after
    first, middle, last = values.split([before, length, after], axis)
    if reflect:
        middle.narrow(axis, 1, before).add_(first.flip(axis))
        middle.narrow(axis, length - 1 - after, after).add_(last.flip(axis))
    else:
        middle.narrow(axis, 0, 1).add_(first.sum(axis, keepdim=True))
        middle.narrow(axis, length - 1, 1).add_(last.sum(axis, keepdim=True))
    return middle
