"""Laying a step's sums out in one flat vector: gradients, then buffer changes, then the loss's total and count."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import nn

from lockstep import compat

# Kernels may sum in another order on memory that is not aligned.
ALIGN = 64


def padded(size: int, multiple: int = ALIGN) -> int:
    return -(-size // multiple) * multiple


def sum_dtype(parameters: Sequence[torch.Tensor]) -> torch.dtype:
    return torch.float64 if any(p.dtype in (torch.float64, torch.complex128) for p in parameters) else torch.float32


class Flat:
    """One such vector, with a view for each part. Its length splits evenly between the ranks."""

    def __init__(self, parameters: Sequence[nn.Parameter], buffer_size: int, ranks: int, device: torch.device) -> None:
        *starts, end = accumulate((padded(p.numel() * (1 + p.is_complex())) for p in parameters), initial=0)
        self.data = torch.zeros(
            padded(end + buffer_size + 2, ALIGN * ranks), dtype=sum_dtype(parameters), device=device
        )
        self.grads = [self._view(parameter, start) for parameter, start in zip(parameters, starts, strict=True)]
        self.all_grads = self.data[:end]
        self.buffer_change = self.data[end : end + buffer_size]
        self.loss = self.data[end + buffer_size : end + buffer_size + 2]
        self.shards = self.data.chunk(ranks)

    def _view(self, parameter: nn.Parameter, start: int) -> torch.Tensor:
        # Fused optimizers need a gradient to have its parameter's layout, such as channels-last.
        strides = torch.empty_like(parameter, device="meta").stride()
        if parameter.is_complex():
            return torch.view_as_complex(self.data.view(-1, 2)).as_strided(parameter.shape, strides, start // 2)
        return self.data.as_strided(parameter.shape, strides, start)

    def put(
        self, grads: Sequence[torch.Tensor | None], change: torch.Tensor | None, loss: torch.Tensor, *, add: bool
    ) -> None:
        """Write one micro-batch here, or add it. Adding gives the bits of writing it elsewhere and adding that."""
        targets, sources = [self.loss], [loss.to(self.loss.dtype)]
        if change is not None:
            targets.append(self.buffer_change)
            sources.append(change.to(self.loss.dtype))
        for view, grad in zip(self.grads, grads, strict=True):
            if grad is not None:
                targets.append(view)
                sources.append(grad)
            elif not add:
                # x + -0.0 is x for every x, which +0.0 is not: so skipping an unused parameter changes no bit.
                (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)
        (compat.add_each if add else compat.copy_each)(targets, sources)
