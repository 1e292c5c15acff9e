"""The backward pass of `grid_sample`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep import compat
from lockstep.compute.operators.resizing import neighbours
from lockstep.compute.operators.sums import BYTES_TO_SORT, Kernel, Spread, empty, slices, wide

# torch's codes for `mode`, and for `padding_mode`
_LINEAR = 0
_NEAREST = 1
_CUBIC = 2
_ZEROS = 0
_REFLECTION = 2


def grid_sample_backward(
    torch_kernel: Kernel,
    grad: Tensor,
    input: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    align_corners: bool,
    is_wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    """Return the gradients of the input and of the grid."""
    dtype = wide(grad.dtype)
    wide_grid = grid.to(dtype)
    grid_grad = empty(grid.shape, grid, keep_layout=False)
    if is_wanted[1]:
        # One thread computes all of a point's gradient, so that half of torch's kernel is deterministic.
        with compat.unchecked_determinism():
            found = torch_kernel(
                grad.to(dtype), input.to(dtype), wide_grid, mode, padding, align_corners, [False, True]
            )
        grid_grad = found[1].to(grid.dtype)
    if not is_wanted[0]:
        return None, grid_grad
    return _input_grad(grad, input, wide_grid, mode, padding, align_corners), grid_grad


def cudnn_grid_sample_backward(
    torch_kernel: Kernel, input: Tensor, grid: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """torch gives cuDNN the grids that are bilinear, padded with zeros, and aligned at the corners."""
    return torch.ops.aten.grid_sampler_2d_backward(grad, input, grid, _LINEAR, _ZEROS, True, [True, True])


def _input_grad(grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    result = empty(input.shape, input, keep_layout=False)
    if grad.numel() == 0:
        return result.zero_()
    examples, channels, *sizes = input.shape
    cells = math.prod(sizes)
    grid = grid.flatten(1, -2)  # (examples, points, axes)
    grad = grad.flatten(2)  # (examples, channels, points)
    points = grid.shape[1]
    bytes_per_cell = channels * grid.element_size()
    bytes_per_point = BYTES_TO_SORT * {_NEAREST: 1, _LINEAR: 2, _CUBIC: 4}[mode] ** len(sizes) + 2 * bytes_per_cell
    for group in slices(examples, points * bytes_per_point + cells * bytes_per_cell):
        target = result[group]
        example_starts = torch.arange(0, len(target) * cells, cells, device=grid.device).view(-1, 1, 1)
        total = None
        for some in slices(points, bytes_per_point):
            if mode == _NEAREST:
                places, weights = _nearest(grid[group, some], sizes, padding, align_corners)
            else:
                places, weights = _interpolated(grid[group, some], sizes, mode == _CUBIC, padding, align_corners)
            spread = Spread((places + example_starts).flatten(0, 1), weights.flatten(0, 1), len(target) * cells)
            sums = spread(grad[group, :, some].transpose(1, 2).flatten(0, 1))  # (examples * cells, channels)
            total = sums if total is None else total.add_(sums)
        assert total is not None
        target.copy_(total.view(len(target), *sizes, channels).movedim(-1, 1))
    return result


def _interpolated(
    grid: Tensor, sizes: Sequence[int], is_cubic: bool, padding: int, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Return the cells that each point reads and their weights, both of shape (examples, points, neighbours)."""
    places = grid.new_zeros(*grid.shape[:2], 1, dtype=torch.int64)
    weights = grid.new_ones(places.shape)
    # A point names the last axis first.
    for size, coordinates in zip(sizes, reversed(grid.unbind(-1)), strict=True):
        positions = (coordinates + 1) / 2 * (size - 1) if align_corners else ((coordinates + 1) * size - 1) / 2
        # Bicubic sampling pads each neighbour. Linear sampling moves the point itself.
        if is_cubic:
            near, shares = neighbours(positions, is_cubic)
            near = _padded(near, size, padding, align_corners)
        else:
            near, shares = neighbours(_padded(positions, size, padding, align_corners), is_cubic)
        is_inside = (near >= 0) & (near < size) & shares.isfinite()
        near = torch.where(is_inside, near, 0).long()
        shares = torch.where(is_inside, shares, 0)
        places = (places[..., :, None] * size + near[..., None, :]).flatten(2)
        weights = (weights[..., :, None] * shares[..., None, :]).flatten(2)
    return places, weights


def _padded(positions: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Return the positions inside the input that stand for these, unless it is padded with zeros."""
    if padding == _ZEROS:
        return positions
    if padding == _REFLECTION:
        edge = 0.0 if align_corners else -0.5
        span = size - 1 if align_corners else size
        if span == 0:
            return torch.zeros_like(positions)
        there_and_back = (positions - edge).abs().fmod(2 * span)
        positions = torch.minimum(there_and_back, 2 * span - there_and_back) + edge
    return positions.clamp(0, size - 1)


def _nearest(grid: Tensor, sizes: Sequence[int], padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Do as `_interpolated`, by sampling a picture of the cells' coordinates.

    Halfway between two cells, the last bit decides which one the forward pass has read. Only its kernel can tell.
    """
    examples, points, axes = grid.shape
    # They count from 1, as a point outside reads 0.
    numbers = [torch.arange(1, size + 1, dtype=grid.dtype, device=grid.device) for size in sizes]
    picture = torch.stack(torch.meshgrid(numbers, indexing="ij"))[None]
    in_a_row = grid.reshape(*[1] * axes, examples * points, axes)
    found = torch.grid_sampler(picture, in_a_row, _NEAREST, padding, align_corners).view(axes, examples, points, 1)
    places = torch.zeros_like(found[0], dtype=torch.int64)
    for size, coordinates in zip(sizes, found, strict=True):
        places = places * size + (coordinates.long() - 1)
    return places, (found[0] > 0).to(grid.dtype)
