"""Steering libraries away from reading a GPU's values on the host, which no CUDA graph can hold.

The other route has other kernels, so it is taken on a GPU with or without graphs, and both give the same bits.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from lockstep import compat

# torch's codes for the reductions
_MEAN = 1
_SUM = 2


@contextmanager
def avoiding_syncs(autocast: AbstractContextManager[Any]) -> Iterator[None]:
    """Enter `autocast`, and make torch and transformers take routes on which the host never waits for the GPU."""
    # Outside a capture, transformers looks whether a mask hides anything. operators/libraries.py lets it, if long.
    with autocast, compat.replacing_cross_entropy(_cross_entropy), compat.transformers_as_in_a_capture():
        yield


def _cross_entropy(logits: Any, target: Any, weight: Any, reduction: int, ignored: int, smoothing: float = 0.0) -> Any:
    """Return torch's cross entropy. For a smoothed mean, torch would pick the class weights with a boolean mask."""
    if weight is None or not smoothing or reduction != _MEAN or target.is_floating_point():
        return compat.torch_cross_entropy(logits, target, weight, reduction, ignored, smoothing)
    counted = target != ignored
    total = compat.torch_cross_entropy(logits, target, weight, _SUM, ignored, smoothing)
    return total / (weight[target * counted] * counted).sum()


def forget_autograd_history(model: nn.Module) -> None:
    """Detach the last result that old-style weight_norm and spectral_norm keep, as it ties gradients to a stream."""
    for module in model.modules():
        for name, value in vars(module).items():
            if torch.is_tensor(value) and value.grad_fn is not None and module._forward_pre_hooks:
                vars(module)[name] = value.detach()
