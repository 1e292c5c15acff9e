"""A faster gradient for the weights of wide convolutions, on a CPU with AVX2.

There, torch's kernel for it reaches half the speed of its forward pass, and far less on small feature maps.
But the gradient at one position of the kernel is a matrix product, and with channels-last tensors that is quick.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from lockstep import compat

_FEWEST_CHANNELS = 128  # with fewer, copying the operands takes as long as the product saves


@compat.overlapping
def in_place() -> AbstractContextManager[None]:
    """Use the matrix products, unless the CPU is of another kind, for which torch has other kernels."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return nullcontext()
    return compat.replacing_kernels({"convolution_backward": convolution_backward}, "CPU")


def convolution_backward(
    torch_kernel: Callable[..., Any], grad: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, *options: Any
) -> Any:
    """Return the gradients of a convolution's input, weight and bias, as far as the last option asks for them."""
    _, stride, padding, dilation, is_transposed, _, groups, (wants_input, wants_weight, wants_bias) = options
    if not wants_weight or is_transposed or groups != 1 or not _is_worth_it(weight) or not grad.numel():
        return torch_kernel(grad, input, weight, *options)
    of_input = None
    if wants_input:
        of_input = torch_kernel(grad, input, weight, *options[:-1], [True, False, False])[0]
    of_bias = grad.sum((0, 2, 3)) if wants_bias else None
    return of_input, _weight_gradient(grad, input, weight, stride, padding, dilation), of_bias


def _is_worth_it(weight: torch.Tensor) -> bool:
    if weight.dtype != torch.float32 or weight.dim() != 4 or min(weight.shape[:2]) < _FEWEST_CHANNELS:
        return False
    # A kernel of 1 x 1 is contiguous in both layouts, and torch is quick at it.
    return weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()


def _weight_gradient(
    grad: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> torch.Tensor:
    def pairs_along(axis: int) -> list[tuple[slice, slice]]:
        """Return the `_pairs` for each position of the kernel."""
        # An option may have one value for both axes.
        step, padded, spacing = (option[axis % len(option)] for option in (stride, padding, dilation))
        offsets = [position * spacing - padded for position in range(weight.shape[axis])]
        return [_pairs(grad.shape[axis], input.shape[axis], step, offset) for offset in offsets]

    grad = grad.contiguous(memory_format=torch.channels_last)
    input = input.contiguous(memory_format=torch.channels_last)
    result = torch.empty_like(weight)
    out_channels, in_channels = weight.shape[:2]
    columns = pairs_along(-1)
    for row, (grad_rows, input_rows) in enumerate(pairs_along(-2)):
        for column, (grad_columns, input_columns) in enumerate(columns):
            grads = grad[:, :, grad_rows, grad_columns].movedim(1, -1).reshape(-1, out_channels)
            inputs = input[:, :, input_rows, input_columns].movedim(1, -1).reshape(-1, in_channels)
            torch.mm(grads.t(), inputs, out=result[:, :, row, column])
    return result


def _pairs(outputs: int, inputs: int, stride: int, offset: int) -> tuple[slice, slice]:
    """Output `n` reads input `n * stride + offset`. Return the outputs that read no padding so, and their inputs."""
    first = max(0, -(offset // stride))
    last = min(outputs - 1, (inputs - 1 - offset) // stride)
    if last < first:
        return slice(0), slice(0)
    return slice(first, last + 1), slice(first * stride + offset, last * stride + offset + 1, stride)
