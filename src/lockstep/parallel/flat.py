"""A step's sums, laid out in one flat vector.

The vector starts with its head: the changes to the buffers, and then the loss's total and count. The gradients follow.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import nn

from lockstep import compat
from lockstep.errors import InputError

ALIGN = 64
"""Each part starts at a multiple of this, because kernels may sum in another order on memory that is not aligned."""
SPARSE_GRADIENT = "The step gave a sparse gradient, which is not supported. Set sparse=False."


def padded(size: int, multiple: int = ALIGN) -> int:
    """Round `size` up to a multiple."""
    return -(-size // multiple) * multiple


def sum_dtype(parameters: Sequence[torch.Tensor]) -> torch.dtype:
    """Return the type in which these parameters' gradients are summed."""
    has_doubles = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
    return torch.float64 if has_doubles else torch.float32


def layout(parameters: Sequence[nn.Parameter], buffer_size: int) -> list[range]:
    """Return where the head lies in the vector, and then where each gradient does.

    The head comes first because a backward pass tends to finish the vector from its end, and the head is known last.
    """
    sizes = [buffer_size + 2]
    sizes += [parameter.numel() * (2 if parameter.is_complex() else 1) for parameter in parameters]
    bounds = accumulate(map(padded, sizes), initial=0)
    return [range(start, stop) for start, stop in pairwise(bounds)]


class Flat:
    """One such vector, with a view for each part. Its length splits evenly between the ranks."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], buffer_size: int, ranks: int, device: torch.device, on_host: bool
    ) -> None:
        """With `on_host`, it is a GPU's tensor whose memory is the host's. A GPU reaches that at the same address."""
        parts = layout(parameters, buffer_size)
        head, *spans = parts
        end = parts[-1].stop
        length = padded(end, ALIGN * ranks)
        dtype = sum_dtype(parameters)
        self._pinned = torch.zeros(length, dtype=dtype, device="cpu", pin_memory=True) if on_host else None
        if self._pinned is None:
            self.data = torch.zeros(length, dtype=dtype, device=device)
        else:
            self.data = compat.bytes_at(self._pinned.data_ptr(), self._pinned.nbytes, device).view(dtype)
        self.key = object()
        """It stands for this vector, without keeping its memory alive."""
        self.buffer_change = self.data[:buffer_size]
        self.loss = self.data[buffer_size : buffer_size + 2]
        self.grads = [self._view(parameter, span.start) for parameter, span in zip(parameters, spans, strict=True)]
        self.all_grads = self.data[head.stop : end]

    @property
    def is_on_host(self) -> bool:
        return self._pinned is not None

    def close(self) -> None:
        """Prepare to be freed. Its memory lasts as long as this object, since the check of a graph may still use it."""
        if self._pinned is not None:
            # Only a copy tells torch that the GPU is still at work on this memory, so that it is not used again yet.
            self._pinned[:1].to(self.data.device, non_blocking=True)

    def _view(self, parameter: nn.Parameter, start: int) -> torch.Tensor:
        # Fused optimizers need a gradient to have its parameter's layout, such as channels-last.
        strides = torch.empty_like(parameter, device="meta").stride()
        if parameter.is_complex():
            return torch.view_as_complex(self.data.view(-1, 2)).as_strided(parameter.shape, strides, start // 2)
        return self.data.as_strided(parameter.shape, strides, start)

    def put(
        self,
        grads: Iterable[tuple[int, torch.Tensor | None]],
        buffer_change: torch.Tensor | None = None,
        loss: torch.Tensor | None = None,
        *,
        add: bool,
    ) -> None:
        """Write some of a micro-batch's results into the vector, or `add` them to what it holds.

        Each gradient comes with its parameter's number. Adding gives the same bits as writing the results into another
        vector and adding that.
        """
        targets = []
        sources = []
        if loss is not None and add:
            targets.append(self.loss)
            sources.append(loss.to(self.loss.dtype))
        elif loss is not None:
            self.loss.copy_(loss)
        if buffer_change is not None:
            targets.append(self.buffer_change)
            sources.append(buffer_change.to(self.loss.dtype))
        for number, grad in grads:
            view = self.grads[number]
            if grad is not None:
                if grad.is_sparse:
                    raise InputError(SPARSE_GRADIENT)
                targets.append(view)
                sources.append(grad)
            elif not add:
                # x + -0.0 is x for every x, which is not so for +0.0. So skipping an unused parameter changes no bit.
                real_view = torch.view_as_real(view) if view.is_complex() else view
                real_view.fill_(-0.0)
        if add:
            compat.add_each(targets, sources)
        else:
            compat.copy_each(targets, sources)
