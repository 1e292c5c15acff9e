"""One BatchNorm layer over a step's whole batch, forward and backward.

Every rank gets each micro-batch's statistics and combines them in the batch's order, so the bits do not depend on who
ran which.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lockstep.cluster.world import Link, World
from lockstep.data.order import share
from lockstep.errors import InputError


class Call(NamedTuple):
    """One micro-batch's arguments to a BatchNorm layer."""

    input: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    running_mean: torch.Tensor | None
    running_var: torch.Tensor | None
    momentum: float
    eps: float


class Gather:
    """Gives every rank a row of numbers from each micro-batch, for one pass over a step."""

    def __init__(self, count: int, numbers: Sequence[int], world: World, link: Link) -> None:
        """The step has `count` micro-batches, of which this rank runs those in `numbers`."""
        self.device = link.device
        self.backward_may_run = False
        """Set once all forward passes have ended. Before that, a backward pass would be one micro-batch's alone."""
        self._shares = [share(count, world.size, rank) for rank in range(world.size)]
        self._numbers = numbers
        self._world = world
        self._group = link.group

    def __call__(self, rows: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        """Return a row for each micro-batch of the step, given this rank's. One that has no samples gets zeros."""
        largest_share = len(self._shares[0])
        first = self._shares[self._world.rank].start
        local_rows = torch.zeros(largest_share, width, dtype=torch.float64, device=self.device)
        for number, row in zip(self._numbers, rows, strict=True):
            local_rows[number - first] = row
        self._world.monitor.note_progress()
        if self._group is None:
            return local_rows
        parts = [torch.empty_like(local_rows) for _ in self._shares]
        with self._world.waits:
            dist.all_gather(parts, local_rows, self._group)
        return torch.cat([part[: len(numbers)] for part, numbers in zip(parts, self._shares, strict=True)])


def normalise(
    calls: Sequence[Call], channels: int, sends_gradient: bool, gather: Gather
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Normalise this rank's calls of one layer by the whole batch's statistics, and update the running ones.

    Return an empty tensor that stands for the layer in autograd's graph, and each call's output. Every rank must call
    this, even with no calls. If the inputs need a gradient (`sends_gradient`), all must run the backward pass too.
    """
    with torch.no_grad(), torch.autocast(gather.device.type, enabled=False):
        statistics = gather([_statistics(call.input) for call in calls], 2 * channels + 1)
        sizes, means, variances = statistics.split([1, channels, channels], 1)
        count = sizes.sum()
        shares = sizes / count.clamp(min=1)
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        unbiased = variance * (count / (count - 1).clamp(min=1))
        for call in calls:
            for running, value in ((call.running_mean, mean), (call.running_var, unbiased)):
                if running is not None:
                    running.lerp_(torch.where(count > 0, value.to(running.dtype), running), call.momentum)
    anchor = torch.empty(0, device=gather.device, requires_grad=sends_gradient)
    layer = _Layer(mean, variance, count, calls[0].eps if calls else 1.0, gather, sends_gradient)
    tensors = [tensor for call in calls for tensor in (call.input, call.weight, call.bias)]
    with torch.enable_grad():  # each call's tensors say whether it wants a gradient
        token, *outputs = _Normalise.apply(layer, anchor, *tensors)
    return token, outputs


class _Layer(NamedTuple):
    """The whole batch's statistics at one layer, and all else that its backward pass needs."""

    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor  # type: ignore[assignment]
    eps: float
    gather: Gather
    sends_gradient: bool

    def apply(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        """Normalise `x` with torch's kernel for evaluation, which takes its statistics as given."""
        return torch.ops.aten.batch_norm(x, *self.kernel_arguments(x, weight, bias), False, 0.0, self.eps, True)

    def kernel_arguments(self, x: torch.Tensor, weight: Any, bias: Any) -> list[torch.Tensor]:
        """Return the weight, bias, mean and variance, in the type that torch's kernels want for `x`."""
        weight = torch.ones_like(self.mean) if weight is None else weight
        bias = torch.zeros_like(self.mean) if bias is None else bias
        return [tensor.to(_statistics_dtype(x)) for tensor in (weight, bias, self.mean, self.variance)]


class _Normalise(torch.autograd.Function):
    """One node for all of a rank's micro-batches. It keeps only their inputs, as SyncBatchNorm does."""

    @staticmethod
    def forward(context: Any, layer: _Layer, anchor: torch.Tensor, *tensors: Any) -> tuple[torch.Tensor, ...]:
        """`tensors` has the input, the weight and the bias of each micro-batch in turn."""
        inputs = tensors[0::3]
        weights = tensors[1::3]
        biases = tensors[2::3]
        context.layer = layer
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs, *weights)
        token = anchor.clone()
        outputs = [layer.apply(x, weight, bias) for x, weight, bias in zip(inputs, weights, biases, strict=True)]
        return token, *outputs

    @staticmethod
    def backward(context: Any, token: Any, *grads: Any) -> tuple[Any, ...]:
        layer: _Layer = context.layer
        if not layer.gather.backward_may_run:
            raise InputError(
                "The step differentiates through a BatchNorm layer, as a gradient penalty does. That cannot be done "
                "for one micro-batch when sync_batchnorm ties it to the others. Leave sync_batchnorm out."
            )
        inputs = context.saved_tensors[: len(grads)]
        weights = context.saved_tensors[len(grads) :]
        grads = tuple(torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, grads, strict=True))
        inverse_std = (layer.variance + layer.eps).rsqrt()
        affine_grads = [_affine_gradients(layer, inverse_std, x, grad) for x, grad in zip(inputs, grads, strict=True)]

        input_grads: list[Any] = [None] * len(grads)
        if layer.sends_gradient:
            # An input's gradient also flows through the statistics. That part is an affine function of the normalised
            # input, whose coefficients are the whole batch's gradients of the weight and of the bias.
            sums = layer.gather([torch.cat(pair) for pair in affine_grads], 2 * len(inverse_std)).sum(0)
            along_weight, along_bias = (sums / -layer.count.clamp(min=1)).chunk(2)
            for index, (x, weight, grad) in enumerate(zip(inputs, weights, grads, strict=True)):
                gain = inverse_std if weight is None else inverse_std * weight
                through_statistics = layer.apply(x, gain * along_weight, gain * along_bias)
                gain_by_channel = gain.to(_statistics_dtype(x)).view(-1, *[1] * (x.dim() - 2))
                input_grads[index] = through_statistics.addcmul_(grad, gain_by_channel)

        results = [None, None]  # for the layer and the anchor
        for input_grad, (weight_grad, bias_grad) in zip(input_grads, affine_grads, strict=True):
            results += [input_grad, weight_grad, bias_grad]
        return tuple(grad if needed else None for grad, needed in zip(results, context.needs_input_grad, strict=True))


def _statistics(x: torch.Tensor) -> torch.Tensor:
    """Return one row: how many values a channel has, then each channel's mean, then each one's variance."""
    zeros = x.new_zeros(2, x.shape[1], dtype=_statistics_dtype(x))  # with these, 16-bit inputs get 32-bit statistics
    mean, variance = torch.batch_norm_update_stats(x, zeros[0], zeros[1], 0.0) if x.numel() else zeros
    values_per_channel = x.new_full((1,), x.numel() // x.shape[1], dtype=torch.float64)
    return torch.cat([values_per_channel, mean, variance])


def _affine_gradients(layer: _Layer, inverse_std: torch.Tensor, x: torch.Tensor, grad: torch.Tensor) -> Any:
    """Return one micro-batch's gradients of the layer's weight and bias."""
    ones, zeros, mean, variance = layer.kernel_arguments(x, None, None)
    if not x.numel():
        return zeros, zeros.clone()
    _, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
        grad, x, ones, mean, variance, mean, inverse_std.to(mean.dtype), False, layer.eps, [False, True, True]
    )
    return weight_grad, bias_grad


def _statistics_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
