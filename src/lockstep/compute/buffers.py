"""Keeping BatchNorm statistics and other buffers the same on any number of ranks.

Every micro-batch starts from the step's buffers. Their changes are summed like gradients and averaged by examples, so
a buffer that nothing changed keeps its bits. Integer buffers take the values that micro-batch 0 left.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from lockstep import compat
from lockstep.errors import InputError


class _Pack:
    """Buffers of one type, with two flat copies of them."""

    def __init__(self, live: list[torch.Tensor]) -> None:
        self.live = live
        self.start, self.start_views = _flat_copy(live)
        self.result, self.result_views = _flat_copy(live)
        self.averaged = self.start.is_floating_point()


def _flat_copy(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return flat, [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def _finite(start: torch.Tensor) -> torch.Tensor:
    """What changes are measured from. A running minimum starts at infinity, and inf - inf is NaN."""
    return start.nan_to_num(0.0, 0.0, 0.0)


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._slots = [(table, name, table[name], table[name].shape) for table, name in compat.buffer_slots(model)]
        self.tensors = list({id(tensor): tensor for _, _, tensor, _ in self._slots}.values())
        dtypes = dict.fromkeys(tensor.dtype for tensor in self.tensors)
        self._packs = [_Pack([tensor for tensor in self.tensors if tensor.dtype == dtype]) for dtype in dtypes]
        self._averaged = [pack for pack in self._packs if pack.averaged]
        self._sizes = [pack.start.numel() for pack in self._averaged]
        self.size = sum(self._sizes)
        self._shared = False

    def rebind(self) -> None:
        """Turn `self.average = ...` in a forward pass into an update in place."""
        for table, name, tensor, shape in self._slots:
            if table.get(name) is None or table[name].shape != shape:
                raise InputError(
                    f"The buffer {name!r} changed its shape during the run. If it is a cache, register it with "
                    "persistent=False. If the first batch sizes it, call the model once inside the model function."
                )
            if table[name] is not tensor:
                tensor.copy_(table[name].detach())
                table[name] = tensor

    def begin(self, micro_batches: int) -> None:
        self._shared = micro_batches > 1
        self.rebind()  # the body of a loop may have assigned one
        for pack in self._packs:
            compat.copy_each(pack.start_views, pack.live)

    def reset(self) -> None:
        self.rebind()
        for pack in self._packs:
            compat.copy_each(pack.live, pack.start_views)

    def take_change(self, number: int, examples: int) -> torch.Tensor | None:
        """After a micro-batch: how it changed the float buffers, times its examples. The buffers are put back."""
        if not self._packs:
            return None
        changes = []
        for pack in self._packs:
            if pack.averaged and self._shared:
                compat.copy_each(pack.result_views, pack.live)
                change = (pack.result - _finite(pack.start)).to(torch.promote_types(pack.start.dtype, torch.float32))
                changes.append(torch.where(pack.result == pack.start, 0.0, change * examples))
            elif number == 0:
                compat.copy_each(pack.result_views, pack.live)
        self.reset()
        return torch.cat(changes) if changes else None

    def finish(self, change: torch.Tensor, examples: int, group: dist.ProcessGroup | None) -> None:
        """Set the step's result, from the sum of all ranks' changes. Rank 0 always runs micro-batch 0."""
        if self._shared and self._averaged:
            for pack, part in zip(self._averaged, change.split(self._sizes), strict=True):
                pack.result.copy_(torch.where(part == 0, pack.start, _finite(pack.start) + part / examples))
        for pack in self._packs:
            if group is not None and not (pack.averaged and self._shared) and pack.result.numel():
                dist.broadcast(pack.result.view(torch.uint8), 0, group=group)
            compat.copy_each(pack.live, pack.result_views)
