"""What happens to one micro-batch: seed, transform, forward, backward, and hand the gradient on."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.graph_replay import Replayer
from lockstep.compute.metrics import Metrics, measure
from lockstep.compute.step_function import StepFunction
from lockstep.data.feeds import Input
from lockstep.errors import InputError


class Slot:
    """Where a micro-batch's gradient goes. A reducer gives out one for each. This plain one keeps nothing."""

    key: Hashable = None
    """Slots with equal keys do the same on the device, so one CUDA graph serves them."""
    role = Role.LATER
    wrapper: Callable[..., Any] | None = None
    """DDP or FSDP, if the step has to run inside their forward pass."""

    def tensors(self) -> list[torch.Tensor]:
        """All that `add` changes."""
        return []

    def collecting(self) -> AbstractContextManager[Any]:
        """Entered around the forward and the backward pass."""
        return nullcontext()

    def backward(self, loss: torch.Tensor, scale: torch.Tensor) -> None:
        backward(loss, scale)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        """Take the gradients from `.grad`. Returns a flag for each parameter, which is 1 if it had one."""
        return b""


class Result(NamedTuple):
    metrics: Metrics
    used: bytes


class Runner:
    """Runs a step function on micro-batches. The model is left as it was: only the slot changes."""

    def __init__(
        self, model: nn.Module, step: StepFunction, buffers: Buffers, scale: torch.Tensor | None, replayer: Replayer
    ) -> None:
        """The loss is multiplied by `scale` for the backward pass. Evaluation, which has none, gives None."""
        self._model, self.step, self._buffers, self._scale, self.replayer = model, step, buffers, scale, replayer

    def run(self, item: Input, slot: Slot) -> Result:
        """The replayer seeds the generators, and then calls `_compute` or replays a CUDA graph of it."""
        key = item.feed, item.micro.size, slot.key
        return self.replayer.run(partial(self._compute, item, slot), item.raw, item.micro.seed, key, slot.tensors)

    def _compute(self, item: Input, slot: Slot, raw: Any) -> Result:
        size = item.micro.size
        with self._buffers.restored(), slot.collecting():
            batch = item.feed.transform(raw)
            output = slot.wrapper(self.step, batch) if slot.wrapper else self.step(self._model, batch)
            loss, metrics = measure(output, size, self.step.device)  # sums, not means
            if self._scale is None:
                return Result(metrics._replace(losses=None), b"")
            if loss.requires_grad or metrics.row[1] != 0:  # one that counts nothing may return Weighted(0, 0)
                slot.backward(loss, self._scale)
            return Result(metrics, slot.add(self._buffers.change(slot.role, size), metrics.row[:2]))


def backward(loss: torch.Tensor, scale: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise InputError(
            'The step\'s "loss" does not depend on any trainable parameter. '
            "Look for .item(), .detach() or torch.no_grad() in the step, and for a model that is wholly frozen."
        )
    try:
        loss.backward(scale)
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise InputError(
            "The step's loss has been back-propagated already. Take backward() out of the step, as Lockstep calls it, "
            "and detach any tensor that one micro-batch hands on to the next."
        ) from None
