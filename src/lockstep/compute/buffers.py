"""Keeping BatchNorm statistics and other buffers the same on any number of ranks.

Every micro-batch starts from the step's buffers. Their changes are summed like gradients and averaged by examples, so
a buffer that nothing changed keeps its bits. Integer buffers take the values that micro-batch 0 left.
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep import compat
from lockstep.errors import InputError

_NO_CONTEXT = nullcontext()


class Role(enum.Enum):
    """A micro-batch's place in its step."""

    ONLY = enum.auto()  # nothing is averaged, which keeps the bits of a plain loop
    FIRST = enum.auto()
    LATER = enum.auto()

    @classmethod
    def of(cls, number: int, count: int) -> "Role":
        """Return the role of the micro-batch with this number, in a step that has `count` of them."""
        if count == 1:
            return cls.ONLY
        return cls.FIRST if number == 0 else cls.LATER


class _Pack:
    """Buffers of one type, with two flat copies of them."""

    def __init__(self, live: list[torch.Tensor]) -> None:
        self.live = live  # the model's buffers themselves
        self.start, self.start_views = _flat_copy(live)  # as they were before the micro-batch
        self.result, self.result_views = _flat_copy(live)  # as a micro-batch, and in the end the step, leaves them
        self.override: torch.Tensor | None = None  # as a batch_loss has left them
        self.averaged = self.start.is_floating_point()


def _flat_copy(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return a copy of the tensors as one vector, and a view of that for each."""
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return flat, [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def _finite(start: torch.Tensor) -> torch.Tensor:
    """Return what changes are measured from. A running minimum starts at infinity, and inf - inf is NaN."""
    return start.nan_to_num(0.0, 0.0, 0.0)


class Buffers:
    """A model's buffers: `restored` around each micro-batch, its `change` at the end, and one `commit` a step."""

    def __init__(self, model: nn.Module, slots: Iterable[tuple[dict[str, Any], str]] | None = None) -> None:
        """Unless `slots` are given, these are all the model's buffers that hold state."""
        slots = compat.buffer_slots(model) if slots is None else slots
        self._slots = [(table, name, table[name], table[name].shape) for table, name in slots]
        tensors = list({id(tensor): tensor for _, _, tensor, _ in self._slots}.values())
        dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
        self._packs = [_Pack([tensor for tensor in tensors if tensor.dtype == dtype]) for dtype in dtypes]
        self._averaged = [pack for pack in self._packs if pack.averaged]
        self._sizes = [pack.start.numel() for pack in self._averaged]
        self.size = sum(self._sizes) + 1 if self._averaged else 0
        """The length of a change. Its last number counts the examples."""

    def tensors(self) -> list[torch.Tensor]:
        """Return all the tensors that `commit` changes."""
        return [tensor for pack in self._packs for tensor in (*pack.live, pack.result)]

    def committed(self) -> list[torch.Tensor]:
        """Return the buffers' values in a few flat tensors. They are up to date right after `commit`."""
        return [pack.result for pack in self._packs]

    def rebind(self) -> None:
        """Turn `self.average = ...` into an update in place."""
        for table, name, tensor, shape in self._slots:
            current = table.get(name)
            if current is None or current.shape != shape:
                raise InputError(
                    f"The buffer {name!r} changed its shape during the run. If it is a cache, register it with "
                    "persistent=False. If the first batch sizes it, call the model once inside the model function."
                )
            if current is not tensor:
                tensor.copy_(current.detach())
                table[name] = tensor

    def restored(self) -> AbstractContextManager[None]:
        """Return a context that puts the buffers back at its end, so that no micro-batch sees another's changes."""
        return self._restoring() if self._packs else _NO_CONTEXT

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        for pack in self._packs:
            compat.copy_each(pack.start_views, pack.live)
        try:
            yield
        finally:
            self.rebind()
            for pack in self._packs:
                compat.copy_each(pack.live, pack.start_views)

    def change(self, role: Role, examples: int) -> torch.Tensor | None:
        """Return how the micro-batch that is ending has changed the float buffers, times its examples.

        Return None if nothing is to be averaged. Values that stand as they are are kept for `commit`.
        """
        self.rebind()
        changes = []
        for pack in self._packs:
            if pack.averaged and role is not Role.ONLY:
                compat.copy_each(pack.result_views, pack.live)
                change = (pack.result - _finite(pack.start)).to(torch.promote_types(pack.start.dtype, torch.float32))
                changes.append((change * examples).masked_fill_(pack.result == pack.start, 0))
            elif role is not Role.LATER:
                compat.copy_each(pack.result_views, pack.live)
        if not changes:
            return None
        return torch.cat([*changes, changes[0].new_full((1,), examples)])

    def share(self, group: dist.ProcessGroup, averaging: bool) -> None:
        """Send the values that are not averaged from rank 0, which always runs micro-batch 0."""
        for pack in self._packs:
            if not (pack.averaged and averaging) and pack.result.numel():
                dist.broadcast(pack.result.view(torch.uint8), 0, group=group)

    def allow_override(self) -> None:
        """Prepare for a loop in which `override` is called in every step."""
        for pack in self._packs:
            pack.override = pack.start.clone()

    def override(self) -> None:
        """Make what has been written to the buffers inside this `restored` stand, whatever the micro-batches do."""
        self.rebind()
        for pack in self._packs:
            torch.cat([tensor.detach().reshape(-1) for tensor in pack.live], out=pack.override)

    def commit(self, change: torch.Tensor, averaging: bool, unless: torch.Tensor | None = None) -> None:
        """Set the step's result, given the sum of all its micro-batches' changes.

        `unless` is a flag on the device. If it is true, the buffers stay as they were.
        """
        for pack in self._packs:
            if (pack.averaged and averaging) or unless is not None:
                compat.copy_each(pack.start_views, pack.live)  # an idle rank has taken no copy
        if averaging and self._averaged:
            examples = change[-1]
            for pack, part in zip(self._averaged, change[:-1].split(self._sizes), strict=True):
                pack.result.copy_(torch.where(part == 0, pack.start, _finite(pack.start) + part / examples))
        for pack in self._packs:
            if pack.override is not None:
                pack.result.copy_(torch.where(pack.override != pack.start, pack.override, pack.result))
            if unless is not None:
                pack.result.copy_(torch.where(unless, pack.start, pack.result))
            compat.copy_each(pack.live, pack.result_views)
