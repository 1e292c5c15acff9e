"""`sync_batchnorm` under `ddp`, on any device. torch's SyncBatchNorm refuses CPU tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lockstep.cluster.health.waits import Waits


class SyncBatchNorm(TorchFunctionMode):
    """Takes over `F.batch_norm` while it is entered, so the model keeps its classes and its keys."""

    def __init__(self, group: dist.ProcessGroup | None, counts: bool, waits: Waits) -> None:
        super().__init__()
        self._group, self._counts, self._waits = group, counts, waits

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with self._in_modules() if function is torch.Tensor.backward else nullcontext():
            return (self._batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))

    @contextmanager
    def _in_modules(self) -> Iterator[None]:
        """torch turns a mode off for the backward pass, in which activation checkpointing calls modules again."""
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
                running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
        shape = (1, -1, *[1] * (x.dim() - 2))
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        out = (x - mean.to(x.dtype).view(shape)) * scale.to(x.dtype).view(shape)
        return (out if bias is None else out + bias.view(shape)).to(input.dtype)

    def _statistics(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        variance, mean = torch.var_mean(x, dim=[0, *range(2, x.dim())], correction=0)
        mean = mean.double()  # the mean square loses the variance in fewer bits
        own = torch.stack([mean, variance + mean * mean, torch.ones_like(mean)]) * (x.numel() // x.shape[1])
        with self._waits:
            total, squares, count = _SumOverRanks.apply(own * self._counts, self._group)
        return total / count, (squares / count - (total / count) ** 2).clamp(min=0), count


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        context.group = group
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(grad, context.group), None
