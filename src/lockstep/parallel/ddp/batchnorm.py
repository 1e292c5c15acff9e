"""`sync_batchnorm` under `ddp`, on any device. torch's SyncBatchNorm refuses CPU tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lockstep.cluster.health.watchdog import Waits


class SyncBatchNorm(TorchFunctionMode):
    """Takes over `F.batch_norm` while it is entered, so the model keeps its classes and its keys."""

    def __init__(self, group: dist.ProcessGroup | None, is_filler: bool, waits: Waits) -> None:
        """A filler joins every all-reduce, but adds nothing to the statistics."""
        super().__init__()
        self._group = group
        self._weight = 0 if is_filler else 1
        self._waits = waits

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if function is torch.Tensor.backward:
            with self._entered_in_modules():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    @contextmanager
    def _entered_in_modules(self) -> Iterator[None]:
        """Enter this mode whenever a module is called.

        torch turns a mode off for the backward pass, in which activation checkpointing calls modules again.
        """
        open_modules: list[nn.Module] = []

        def enter(module: nn.Module, inputs: Any) -> None:
            if not open_modules:
                self.__enter__()
            open_modules.append(module)

        def leave(*hook_arguments: object) -> None:
            open_modules.pop()
            if not open_modules:
                self.__exit__(None, None, None)

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = self._statistics(x)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                unbiased = variance * count / (count - 1).clamp(min=1)
                running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        shape = (1, -1, *[1] * (x.dim() - 2))
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        out = (x - mean.to(x.dtype).view(shape)) * scale.to(x.dtype).view(shape)
        if bias is not None:
            out = out + bias.view(shape)
        return out.to(input.dtype)

    def _statistics(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return each channel's mean, variance and number of values, over all ranks."""
        variance, mean = torch.var_mean(x, dim=[0, *range(2, x.dim())], correction=0)
        mean = mean.double()  # the mean square loses the variance in fewer bits
        values_per_channel = x.numel() // x.shape[1]
        local_sums = torch.stack([mean, variance + mean * mean, torch.ones_like(mean)]) * values_per_channel
        with self._waits:
            total, squares, count = _SumOverRanks.apply(local_sums * self._weight, self._group)
        return total / count, (squares / count - (total / count) ** 2).clamp(min=0), count


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose gradient is an all-reduce too."""

    @staticmethod
    def forward(context: Any, value: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        context.group = group
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(grad, context.group), None
