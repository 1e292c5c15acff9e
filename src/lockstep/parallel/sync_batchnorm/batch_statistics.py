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
    """For one pass over a step of `count` micro-batches, of which this rank runs those in `numbers`."""

    def __init__(self, count: int, numbers: Sequence[int], world: World, link: Link) -> None:
        self._shares = [share(count, world.size, rank) for rank in range(world.size)]
        self._numbers, self._world, self._group, self.device = numbers, world, link.group, link.device
        self.backward_may_run = False

    def __call__(self, rows: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        """A row for each micro-batch of the step. One that has no samples gets zeros."""
        own = torch.zeros(len(self._shares[0]), width, dtype=torch.float64, device=self.device)
        for number, row in zip(self._numbers, rows, strict=True):
            own[number - self._shares[self._world.rank].start] = row
        self._world.monitor.moves += 1
        if self._group is None:
            return own
        parts = [torch.empty_like(own) for _ in self._shares]
        with self._world.waits:
            dist.all_gather(parts, own, self._group)
        return torch.cat([part[: len(numbers)] for part, numbers in zip(parts, self._shares, strict=True)])


def normalise(
    calls: Sequence[Call], channels: int, sends_gradient: bool, gather: Gather
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """An empty tensor that stands for the layer in autograd's graph, and each call's output.

    Every rank must call this, even with no calls. If the inputs need a gradient, all must run the backward pass too.
    """
    with torch.no_grad(), torch.autocast(gather.device.type, enabled=False):
        sizes, means, variances = gather([_statistics(call.input) for call in calls], 2 * channels + 1).split(
            [1, channels, channels], 1
        )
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
    with torch.enable_grad():  # each call's tensors say whether it wants a gradient
        token, *outputs = _Normalise.apply(layer, anchor, *(tensor for call in calls for tensor in call[:3]))
    return token, outputs


class _Layer(NamedTuple):
    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor  # type: ignore[assignment]
    eps: float
    gather: Gather
    sends_gradient: bool

    def apply(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        """With torch's kernel for evaluation, which takes its statistics as given."""
        return torch.ops.aten.batch_norm(x, *self.typed(x, weight, bias), False, 0.0, self.eps, True)

    def typed(self, x: torch.Tensor, weight: Any, bias: Any) -> list[torch.Tensor]:
        weight = torch.ones_like(self.mean) if weight is None else weight
        bias = torch.zeros_like(self.mean) if bias is None else bias
        return [tensor.to(_wide(x)) for tensor in (weight, bias, self.mean, self.variance)]


class _Normalise(torch.autograd.Function):
    """One node for all of a rank's micro-batches. It keeps only their inputs, as SyncBatchNorm does."""

    @staticmethod
    def forward(context: Any, layer: _Layer, anchor: torch.Tensor, *tensors: Any) -> tuple[torch.Tensor, ...]:
        context.layer = layer
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors[0::3], *tensors[1::3])
        calls = zip(tensors[0::3], tensors[1::3], tensors[2::3], strict=True)
        return anchor.clone(), *(layer.apply(*call) for call in calls)

    @staticmethod
    def backward(context: Any, token: Any, *grads: Any) -> tuple[Any, ...]:
        layer: _Layer = context.layer
        if not layer.gather.backward_may_run:
            raise InputError(
                "The step differentiates through a BatchNorm layer, as a gradient penalty does. That cannot be done "
                "for one micro-batch when sync_batchnorm ties it to the others. Leave sync_batchnorm out."
            )
        inputs, weights = context.saved_tensors[: len(grads)], context.saved_tensors[len(grads) :]
        grads = tuple(torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, grads, strict=True))
        inverse = (layer.variance + layer.eps).rsqrt()
        own = [_affine_gradients(layer, inverse, x, grad) for x, grad in zip(inputs, grads, strict=True)]
        input_grads: list[Any] = [None] * len(grads)
        if layer.sends_gradient:
            sums = layer.gather([torch.cat(pair) for pair in own], 2 * len(inverse)).sum(0)
            along_weight, along_bias = (sums / -layer.count.clamp(min=1)).chunk(2)
            for at, (x, weight, grad) in enumerate(zip(inputs, weights, grads, strict=True)):
                gain = inverse if weight is None else inverse * weight
                through_statistics = layer.apply(x, gain * along_weight, gain * along_bias)
                input_grads[at] = through_statistics.addcmul_(grad, gain.to(_wide(x)).view(-1, *[1] * (x.dim() - 2)))
        found = [grad for input_grad, pair in zip(input_grads, own, strict=True) for grad in (input_grad, *pair)]
        return (
            None,
            None,
            *(grad if need else None for grad, need in zip(found, context.needs_input_grad[2:], strict=True)),
        )


def _statistics(x: torch.Tensor) -> torch.Tensor:
    """How many values a channel has, then each channel's mean, then its variance."""
    unused = x.new_zeros(2, x.shape[1], dtype=_wide(x))  # with these, 16-bit inputs get 32-bit statistics
    mean, variance = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0) if x.numel() else unused
    return torch.cat([x.new_full((1,), x.numel() // x.shape[1], dtype=torch.float64), mean, variance])


def _affine_gradients(layer: _Layer, inverse: torch.Tensor, x: torch.Tensor, grad: torch.Tensor) -> Any:
    """Those of the weight and of the bias."""
    ones, zeros, mean, variance = layer.typed(x, None, None)
    if not x.numel():
        return zeros, zeros.clone()
    saved, wanted = (mean, inverse.to(mean.dtype)), [False, True, True]
    return torch.ops.aten.native_batch_norm_backward(grad, x, ones, mean, variance, *saved, False, layer.eps, wanted)[
        1:
    ]


def _wide(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
