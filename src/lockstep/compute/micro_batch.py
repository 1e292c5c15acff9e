"""What happens to one micro-batch: seed, upload, transform, forward, backward, and hand the gradient on."""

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
_NOT_UPLOADED = object()


def batch_of(item: Input, device: torch.device) -> Any:
    """Seed the random generators for this micro-batch, upload it, and return it as its transform leaves it."""
    reseed(item.micro.seed, device)
    return item.feed.transform(item.feed.upload(item.raw))


def forward(
    item: Input,
    function: Callable[..., Any],
    model: nn.Module,
    device: torch.device,
    autocast: AbstractContextManager[Any] = NO_CONTEXT,
    wrapper: Callable[..., Any] | None = None,
    uploaded: Any = _NOT_UPLOADED,
) -> Any:
    """Seed, upload and transform a micro-batch, and return `function(model, batch)`.

    Training, evaluation, the checks and the adapters all call a step through here.

    Args:
        autocast: It is entered around the call, but not around the transform.
        wrapper: DDP or FSDP, if the call has to run inside their forward pass.
        uploaded: The micro-batch on the device, if the caller has seeded and uploaded already. A CUDA graph can do
            neither, so whatever may be recorded as one gives this.
    """
    batch = batch_of(item, device) if uploaded is _NOT_UPLOADED else item.feed.transform(uploaded)
    with autocast:
        return function(model, batch) if wrapper is None else wrapper(function, batch)


def backward(loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None = None) -> None:
    """Add the gradient of `loss * scale` to `.grad`, for all parameters or `only` for these."""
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
        if "backward through the graph a second time" in str(error):
            error.add_note(
                "Lockstep calls backward() on the step's loss, so take any backward() out of the step. Detach any "
                "tensor that one micro-batch hands on to the next. If the step calls torch.autograd.grad, give that "
                "retain_graph=True."
            )
        raise


class Slot:
    """Where a micro-batch's gradient goes. A reducer gives out one for each. This plain one keeps nothing."""

    key: Hashable = None
    """Slots with equal keys do the same on the device, so one CUDA graph serves them."""
    role = Role.LATER
    wrapper: Callable[..., Any] | None = None
    """DDP or FSDP, if the step has to run inside their forward pass."""

    def tensors(self) -> list[torch.Tensor]:
        """Return all the tensors that `add` changes."""
        return []

    def eagerly(self) -> AbstractContextManager[Any]:
        """Return a context for a run that neither records nor checks a graph.

        Only inside it may `backward` do what cannot be undone by restoring the `tensors`, such as sending them.
        """
        return NO_CONTEXT

    def collecting(self) -> AbstractContextManager[Any]:
        """Return a context that is entered around the forward and the backward pass."""
        return NO_CONTEXT

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        backward(loss, scale, only)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        """Take the gradients from `.grad`. Return a flag for each parameter, which is 1 if it had a gradient."""
        return b""


class Result(NamedTuple):
    """What running a micro-batch gives, apart from the gradient, which has gone into its slot."""

    metrics: Metrics
    used: bytes  # the flags from `Slot.add`


class Runner:
    """Runs a step function on micro-batches. The model is left as it was: only the slot changes."""

    def __init__(
        self,
        model: nn.Module,
        step: StepFunction,
        buffers: Buffers,
        scale: Any,
        replayer: Replayer,
        only: list[nn.Parameter] | None = None,
    ) -> None:
        """The loss is multiplied by `scale` for the backward pass; evaluation gives None. `only` limits that pass."""
        self.step = step
        self._model = model
        self._buffers = buffers
        self._scale = scale
        self._replayer = replayer
        self._only = only

    def run(self, item: Input, slot: Slot) -> Any:
        """Run one micro-batch into its slot, and return its `Result`.

        The replayer seeds the generators, and then calls `_compute` or replays a CUDA graph of it.
        """
        if item.size == 0:
            return self._nothing(slot)
        inputs = (item.feed.upload(item.raw), self._extra(item))
        graph_key = (item.feed, item.size, slot.key)
        compute = partial(self._compute, item, slot)
        changed = partial(self._changed_tensors, slot)
        return self._replayer.run(compute, inputs, item.micro.seed, graph_key, changed, slot.eagerly)

    def _changed_tensors(self, slot: Slot) -> list[torch.Tensor]:
        """Return what a graph's check is to compare. The buffers' changes are in the slot, if they are averaged."""
        return [*slot.tensors(), *self._buffers.committed()] if slot.role is Role.ONLY else slot.tensors()

    def _compute(self, item: Input, slot: Slot, inputs: tuple[Any, Any]) -> Any:
        """Do all of a micro-batch's work on the device. This is what a CUDA graph records."""
        uploaded, extra = inputs
        step = self.step
        with self._buffers.restored(), slot.collecting():
            output = forward(item, step.function, self._model, step.device, step.running(), slot.wrapper, uploaded)
            return self._use(output, item.size, slot, extra)

    def _use(self, output: Any, size: int, slot: Slot, extra: Any) -> Any:
        """Turn the step's output into sums, back-propagate the loss, and hand the gradient to the slot."""
        source = "val_step" if self.step.name == "val_step" else "The step"
        loss, metrics = measure(output, size, self.step.device, source)
        if self._scale is None:
            return Result(metrics._replace(losses=None), b"")
        # A micro-batch that counts nothing may return Weighted(0, 0), which has no graph.
        if loss.requires_grad or metrics.row[1] != 0:
            slot.backward(loss, self._scale, self._only)
        used = slot.add(self._buffers.change(slot.role, size), metrics.loss)
        return Result(metrics, used)

    def _nothing(self, slot: Slot) -> Result:
        """Fill the slot of a micro-batch whose samples have all been left out."""
        metrics = Metrics.empty(self.step.device)
        with self._buffers.restored(), slot.collecting():
            used = slot.add(self._buffers.change(slot.role, 0), metrics.row)
            return Result(metrics, used)

    def set_step(self, step: int) -> None:
        """Set the `step_number` that the step function is given."""
        self.step.set_step(step)

    def check_graphs(self, now: bool = False) -> None:
        """Compare the CUDA graphs with eager runs, `now` or when that is due."""
        self._replayer.check(now)

    # The rest is for kinds of step that need more than one pass over a micro-batch, or need the whole batch.

    def prepare(self, inputs: Iterable[Input], batch: Batch | None = None) -> Iterable[Input]:
        """Look at this rank's micro-batches before any of them runs, and return those to give to `run`."""
        return inputs

    def _extra(self, item: Input) -> Any:
        """Return the tensors that `_use` needs besides the step's output. A graph takes them as inputs."""

    def take_output(self, item: Input, output: Any, slot: Slot) -> Any:
        """Do the rest of `run`, for a step that has been called elsewhere."""
        return self._use(output, item.size, slot, self._extra(item))

    def reported(self, item: Input, metrics: Metrics) -> Metrics | None:
        """Return the values to log for this micro-batch, or None if another one reports them."""
        return metrics

    def complete(self, total: Total) -> Total:
        """Return the step's sums, with whatever no micro-batch has contributed."""
        return total


class LaterPhaseRunner(Runner):
    """Runs a phase after the first. It gets the batch that the first phase got, but other random draws."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._plain_feed = Feed(self.step.device)

    def prepare(self, inputs: Iterable[Input], batch: Batch | None = None) -> Iterator[Input]:
        for item in inputs:
            transformed = batch_of(item, self.step.device) if item.size else None
            micro = item.micro._replace(seed=derive(item.micro.seed, self.step.name))
            yield item._replace(micro=micro, raw=transformed, feed=self._plain_feed)
