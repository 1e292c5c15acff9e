"""torchvision's `roi_align`, with its own forward kernel and a gradient that is added in a fixed order.

In deterministic mode torchvision gathers every sample of every channel at once, which only a compiler makes fit.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.compute.operators.sums import BYTES_TO_SORT, Spread, slices, wide


class _Options(NamedTuple):
    spatial_scale: float
    pooled_height: int
    pooled_width: int
    sampling_ratio: int  # the samples along each side of a bin. If it is not positive, the box's size decides
    aligned: bool


def roi_align(input: Tensor, boxes: Tensor, *options: Any) -> Tensor:
    """Take the arguments of `torch.ops.torchvision.roi_align`."""
    return _RoiAlign.apply(input, boxes, _Options(*options))


class _RoiAlign(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, boxes: Tensor, options: _Options) -> Tensor:
        context.save_for_backward(boxes)
        context.input_shape = input.shape
        context.options = options
        return torch.ops.torchvision.roi_align(input, boxes, *options)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (boxes,) = context.saved_tensors
        return (
            _input_gradient(grad, boxes.detach().to(wide(grad.dtype)), context.input_shape, context.options),
            None,
            None,
        )


def _input_gradient(grad: Tensor, boxes: Tensor, shape: torch.Size, options: _Options) -> Tensor:
    """Spread each bin's gradient over the four pixels around each of its samples."""
    images, channels, height, width = shape
    bins = (options.pooled_height, options.pooled_width)
    corners = boxes[:, 1:] * options.spatial_scale - (0.5 if options.aligned else 0.0)
    starts = corners[:, :2].flip(1)  # (boxes, 2), as y and x
    sizes = corners[:, 2:].flip(1) - starts
    if not options.aligned:
        sizes = sizes.clamp(min=1)
    bin_sizes = torch.stack([sizes[:, 0] / bins[0], sizes[:, 1] / bins[1]], 1)
    samples = torch.full_like(sizes, options.sampling_ratio) if options.sampling_ratio > 0 else bin_sizes.ceil()

    sums = boxes.new_zeros(images * height * width, channels)
    for chosen, most_samples in _groups(samples, options):
        (rows, row_weights), (columns, column_weights) = (
            _taps(starts[chosen, axis], bin_sizes[chosen, axis], samples[chosen, axis], most_samples, bins[axis], size)
            for axis, size in enumerate((height, width))
        )
        rows = rows + boxes[chosen, 0].long()[:, None, None] * height
        # (boxes, bins down, bins across, taps down, taps across)
        places = rows[:, :, None, :, None] * width + columns[:, None, :, None, :]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        spread = Spread(places.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2), len(sums))
        sums += spread(grad[chosen].permute(0, 2, 3, 1).reshape(-1, channels))
    return sums.view(images, height, width, channels).permute(0, 3, 1, 2).to(grad.dtype)


def _groups(samples: Tensor, options: _Options) -> Iterator[tuple[Any, int]]:
    """Yield some boxes that fit the scratch memory together, and the most samples along a side of their bins."""

    def fitting(count: int, most_samples: int) -> list[slice]:
        taps = options.pooled_height * options.pooled_width * (2 * most_samples) ** 2
        return slices(count, taps * BYTES_TO_SORT)

    if options.sampling_ratio > 0:
        for part in fitting(len(samples), options.sampling_ratio):
            yield part, options.sampling_ratio
        return
    # This waits for the GPU. Boxes of like size go together, so that one large box does not make all the others slow.
    needed = samples.amax(1).nan_to_num(0, 0, 0).cpu()
    rounded = needed.clamp(min=1).log2().ceil()
    for power in rounded.unique():
        numbers = (rounded == power).nonzero()[:, 0]
        most_samples = max(1, int(needed[numbers].max()))
        for part in fitting(len(numbers), most_samples):
            yield numbers[part].to(samples.device), most_samples


def _taps(
    starts: Tensor, bin_sizes: Tensor, samples: Tensor, most_samples: int, bins: int, pixels: int
) -> tuple[Tensor, Tensor]:
    """Return the pixels that each bin reads along one axis, and their weights. Both are (boxes, bins, taps)."""
    starts, bin_sizes, samples = (values[:, None, None] for values in (starts, bin_sizes, samples))
    bin_numbers = torch.arange(bins, dtype=starts.dtype, device=starts.device)[:, None]
    sample_numbers = torch.arange(most_samples, dtype=starts.dtype, device=starts.device)
    positions = starts + bin_numbers * bin_sizes + (sample_numbers + 0.5) * bin_sizes / samples
    counts = (sample_numbers < samples) & (positions >= -1) & (positions <= pixels)
    positions = torch.where(counts, positions, 0).clamp(0, pixels - 1)
    below = positions.floor()
    above = (below + 1).clamp(max=pixels - 1)
    share = torch.where(counts, 1 / samples, 0)
    weight_above = (positions - below) * share
    return torch.cat([below, above], 2).long(), torch.cat([share - weight_above, weight_above], 2)
