"""Laying a step's sums out in one flat vector: buffer changes, then the loss's total and count, then gradients."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import nn

from lockstep import compat
from lockstep.errors import InputError

# Kernels may sum in another order on memory that is not aligned.
ALIGN = 64


def padded(size: int, multiple: int = ALIGN) -> int:
    return -(-size // multiple) * multiple


def sum_dtype(parameters: Sequence[torch.Tensor]) -> torch.dtype:
    return torch.float64 if any(p.dtype in (torch.float64, torch.complex128) for p in parameters) else torch.float32


def layout(parameters: Sequence[nn.Parameter], buffer_size: int) -> list[range]:
    """Where the head is, with the buffers and the loss, and then where each gradient is.

    A backward pass tends to finish the vector from its end, and the head is known last of all.
    """
    sizes = [buffer_size + 2, *(p.numel() * (1 + p.is_complex()) for p in parameters)]
    return [range(*ends) for ends in pairwise(accumulate(map(padded, sizes), initial=0))]


class Flat:
    """One such vector, with a view for each part. Its length splits evenly between the ranks."""

    def __init__(self, parameters: Sequence[nn.Parameter], buffer_size: int, ranks: int, device: torch.device) -> None:
        head, *spans = whole = layout(parameters, buffer_size)
        self.data = torch.zeros(padded(whole[-1].stop, ALIGN * ranks), dtype=sum_dtype(parameters), device=device)
        self.grads = [self._view(parameter, span.start) for parameter, span in zip(parameters, spans, strict=True)]
        self.all_grads = self.data[head.stop : whole[-1].stop]
        self.buffer_change, self.loss = self.data[:buffer_size], self.data[buffer_size : buffer_size + 2]

    def _view(self, parameter: nn.Parameter, start: int) -> torch.Tensor:
        # Fused optimizers need a gradient to have its parameter's layout, such as channels-last.
        strides = torch.empty_like(parameter, device="meta").stride()
        if parameter.is_complex():
            return torch.view_as_complex(self.data.view(-1, 2)).as_strided(parameter.shape, strides, start // 2)
        return self.data.as_strided(parameter.shape, strides, start)

    def put(
        self, grads: Iterable[tuple[int, torch.Tensor | None]], change: torch.Tensor | None = None,
        loss: torch.Tensor | None = None, *, add: bool,
    ) -> None:  # fmt: skip
        """Write some of a micro-batch here, or add it. Adding gives the bits of writing it elsewhere and adding that.

        Each gradient comes with its parameter's number.
        """
        targets, sources = [], []
        if loss is not None and add:
            targets, sources = [self.loss], [loss.to(self.loss.dtype)]
        elif loss is not None:
            self.loss.copy_(loss)
        if change is not None:
            targets.append(self.buffer_change)
            sources.append(change.to(self.loss.dtype))
        for number, grad in grads:
            view = self.grads[number]
            if grad is not None:
                if grad.is_sparse:
                    raise InputError("The step gave a sparse gradient, which is not supported. Set sparse=False.")
                targets.append(view)
                sources.append(grad)
            elif not add:
                # x + -0.0 is x for every x, which +0.0 is not: so skipping an unused parameter changes no bit.
                (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)
        (compat.add_each if add else compat.copy_each)(targets, sources)
