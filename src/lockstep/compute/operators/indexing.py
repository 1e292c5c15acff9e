"""Operators that look values up, write them at an index or count them."""

from typing import Any

import torch
from torch import Tensor

from lockstep import compat
from lockstep.compute.operators.sums import Kernel, add_at, wide

_MAX = 2  # torch's code for that mode of EmbeddingBag


def embedding_bag_backward(
    torch_kernel: Kernel,
    grad: Tensor,
    indices: Tensor,
    bag_of_index: Tensor,
    bag_sizes: Tensor,
    largest: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    padding_index: int = -1,
) -> Tensor:
    """`largest` has the row that gave each bag and feature its maximum. torch's other modes are deterministic."""
    if mode != _MAX:
        return torch_kernel(
            grad, indices, bag_of_index, bag_sizes, largest, rows, scale_by_frequency, mode, weights, padding_index
        )
    bags, features = grad.shape
    if rows == 0:
        return grad.new_zeros(rows, features)
    is_filled = bag_sizes[:bags, None] > 0  # padding does not count
    places = torch.where(is_filled, largest[:bags], 0).long() * features + torch.arange(features, device=grad.device)
    return add_at(places, torch.where(is_filled, grad, 0), rows * features).view(rows, features).to(grad.dtype)


def put_(torch_kernel: Kernel, tensor: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """It is also the backward pass of `take`. Of several values for one cell the last stays, unless they are added."""
    fits = index.dtype == torch.int64 and source.dtype == tensor.dtype and index.numel() == source.numel()
    if not fits or index.numel() == 0 or tensor.numel() == 0:
        with compat.unchecked_determinism():
            return torch_kernel(tensor, index, source, accumulate)  # it raises its error, or has nothing to do
    dtype = wide(tensor.dtype) if accumulate else tensor.dtype
    cells = tensor.flatten().to(dtype)
    cells.index_put_((index.flatten(),), source.flatten().to(dtype), accumulate)
    return tensor.copy_(cells.view(tensor.shape))  # this does nothing where `cells` is a view


def bincount(torch_kernel: Kernel, values: Tensor, weights: Tensor | None = None, least_bins: int = 0) -> Tensor:
    if weights is None:
        return torch_kernel(values, None, least_bins)
    # This checks the arguments, and gives the result's length and type.
    with compat.unchecked_determinism():
        result = torch_kernel(values, weights, least_bins)
    return add_at(values.long(), weights.to(result.dtype), len(result))


def histc(torch_kernel: Kernel, values: Tensor, *options: Any) -> Tensor:
    """Counts come out the same in any order while their type holds them exactly. Beyond that, torch refuses."""
    if values.is_floating_point() and values.numel() > 2 / torch.finfo(values.dtype).eps:
        return torch_kernel(values, *options)
    with compat.unchecked_determinism():
        return torch_kernel(values, *options)


def median(torch_kernel: Kernel, values: Tensor, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Return the median, and the first position that has it. torch's kernel gives any of them."""
    with compat.unchecked_determinism():
        middle, positions = torch_kernel(values, axis, True)
    if values.numel() > 0:
        is_middle = (values == middle) | (values.isnan() & middle.isnan())
        positions = is_middle.view(torch.uint8).argmax(axis, keepdim=True)
        middle = values.gather(axis, positions)  # as 0 and -0 are equal, but have other bits
    return (middle, positions) if keepdim else (middle.squeeze(axis), positions.squeeze(axis))
