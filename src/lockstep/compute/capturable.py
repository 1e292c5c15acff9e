"""Steering libraries away from reading a GPU's values on the host, which no CUDA graph can hold.

The other route has other kernels, so it is taken on a GPU with or without graphs, and both give the same bits.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

_cross_entropy_loss: Any = torch._C._nn.cross_entropy_loss


@contextmanager
def avoiding_syncs(autocast: AbstractContextManager[Any]) -> Iterator[None]:
    with autocast, ExitStack() as stack:
        stack.enter_context(patch.object(torch._C._nn, "cross_entropy_loss", _cross_entropy))
        # Outside a capture, transformers looks whether an attention mask hides anything.
        checks = sys.modules.get("transformers.utils.import_utils")
        if hasattr(checks, "is_cuda_stream_capturing"):
            stack.enter_context(patch.object(checks, "is_cuda_stream_capturing", _yes))
        yield


def _yes() -> bool:
    return True


def _cross_entropy(logits: Any, target: Any, weight: Any, reduction: int, ignored: int, smoothing: float = 0.0) -> Any:
    """torch picks the weights for a smoothed mean with a boolean mask."""
    mean, total = 1, 2  # torch's codes for the reductions
    if weight is None or not smoothing or reduction != mean or target.is_floating_point():
        return _cross_entropy_loss(logits, target, weight, reduction, ignored, smoothing)
    counted = target != ignored
    return (
        _cross_entropy_loss(logits, target, weight, total, ignored, smoothing)
        / (weight[target * counted] * counted).sum()
    )


def forget_autograd_history(model: nn.Module) -> None:
    """Old-style weight_norm and spectral_norm keep their last result, whose history ties gradients to a stream."""
    for module in model.modules():
        for name, value in vars(module).items():
            if torch.is_tensor(value) and value.grad_fn is not None and module._forward_pre_hooks:
                vars(module)[name] = value.detach()
