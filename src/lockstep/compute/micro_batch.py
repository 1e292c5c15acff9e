"""What happens to one micro-batch: seed, transform, forward, backward, and hand the gradient on."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep import compat
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.graph_replay import Replayer
from lockstep.compute.metrics import Metrics, Total, measure
from lockstep.compute.step_function import StepFunction
from lockstep.data.inputs import Feed, Input
from lockstep.data.order import Batch
from lockstep.data.seeds import derive, reseed
from lockstep.errors import InputError

NO_CONTEXT = nullcontext()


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

    def eagerly(self) -> AbstractContextManager[Any]:
        """Entered around a run that neither records nor checks a graph. Only then may `backward` change `tensors`."""
        return NO_CONTEXT

    def collecting(self) -> AbstractContextManager[Any]:
        """Entered around the forward and the backward pass."""
        return NO_CONTEXT

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        backward(loss, scale, only)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        """Take the gradients from `.grad`. Returns a flag for each parameter, which is 1 if it had one."""
        return b""


class Result(NamedTuple):
    metrics: Metrics
    used: bytes


class Runner:
    """Runs a step function on micro-batches. The model is left as it was: only the slot changes."""

    def __init__(
        self, model: nn.Module, step: StepFunction, buffers: Buffers, scale: Any, replayer: Replayer,
        only: list[nn.Parameter] | None = None,
    ) -> None:  # fmt: skip
        """The loss is multiplied by `scale` for the backward pass; evaluation gives None. `only` limits that pass."""
        self._model, self.step, self._buffers, self._scale, self._only = model, step, buffers, scale, only
        self._replayer = replayer

    def run(self, item: Input, slot: Slot) -> Any:
        """The replayer seeds the generators, and then calls `_compute` or replays a CUDA graph of it."""
        if item.size == 0:
            return self._nothing(slot)
        inputs, key = (item.feed.upload(item.raw), self._extra(item)), (item.feed, item.size, slot.key)
        compute = partial(self._compute, item, slot)
        return self._replayer.run(compute, inputs, item.micro.seed, key, slot.tensors, slot.eagerly)

    def _compute(self, item: Input, slot: Slot, inputs: tuple[Any, Any]) -> Any:
        raw, extra = inputs
        with self._buffers.restored(), slot.collecting():
            batch, step = item.feed.transform(raw), self.step.function
            with self.step.running():  # autocast
                output = slot.wrapper(step, batch) if slot.wrapper else step(self._model, batch)
            return self._use(output, item.size, slot, extra)

    def _use(self, output: Any, size: int, slot: Slot, extra: Any) -> Any:
        source = "val_step" if self.step.name == "val_step" else "The step"
        loss, metrics = measure(output, size, self.step.device, source)  # sums, not means
        if self._scale is None:
            return Result(metrics._replace(losses=None), b"")
        if loss.requires_grad or metrics.row[1] != 0:  # one that counts nothing may return Weighted(0, 0)
            slot.backward(loss, self._scale, self._only)
        return Result(metrics, slot.add(self._buffers.change(slot.role, size), metrics.loss))

    def _nothing(self, slot: Slot) -> Result:
        """For a micro-batch whose samples have all been left out."""
        metrics = Metrics.empty(self.step.device)
        with self._buffers.restored(), slot.collecting():
            return Result(metrics, slot.add(self._buffers.change(slot.role, 0), metrics.row))

    # The rest is for kinds of step that need more than one pass over a micro-batch, or the whole batch.

    def prepare(self, inputs: Iterable[Input], batch: Batch | None = None) -> Iterable[Input]:
        return inputs

    def _extra(self, item: Input) -> Any:
        """Tensors that `_use` needs."""

    def take_output(self, item: Input, output: Any, slot: Slot) -> Any:
        """The rest of `run`, for a step that has been called elsewhere."""
        return self._use(output, item.size, slot, self._extra(item))

    def reported(self, item: Input, metrics: Metrics) -> Metrics | None:
        return metrics

    def complete(self, total: Total) -> Total:
        return total

    def set_step(self, step: int) -> None:
        self.step.set_step(step)

    def check_graphs(self, now: bool = False) -> None:
        self._replayer.check(now)


class LaterPhaseRunner(Runner):
    """For a phase after the first. It gets the batch that the first got, but has random draws of its own."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._plain_feed = Feed(self.step.device)

    def prepare(self, inputs: Iterable[Input], batch: Batch | None = None) -> Iterator[Input]:
        for item in inputs:
            reseed(item.micro.seed, self.step.device)
            raw = item.feed.transform(item.feed.upload(item.raw)) if item.size else None
            micro = item.micro._replace(seed=derive(item.micro.seed, self.step.name))
            yield item._replace(micro=micro, raw=raw, feed=self._plain_feed)


def backward(loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None = None) -> None:
    if only == []:  # the script has frozen all of this phase's parameters for now
        return
    if not loss.requires_grad:
        raise InputError(
            'The step\'s "loss" does not depend on any trainable parameter. '
            "Look for .item(), .detach() or torch.no_grad() in the step, and for a model that is wholly frozen."
        )
    try:
        compat.backward(loss, scale, only)
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise InputError(
            "The step's loss has been back-propagated already. Take backward() out of the step, as Lockstep calls it, "
            "and detach any tensor that one micro-batch hands on to the next."
        ) from None
