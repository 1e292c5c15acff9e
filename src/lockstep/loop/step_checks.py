"""Experiments on one micro-batch, which show what a step does that micro-batches cannot mean.

They call the user's step more often than training would. So on a CPU they run in a forked process, and on a GPU all
that can be put back is.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from lockstep import compat, pytree
from lockstep.compute.attributes import Attributes, Name
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Replayer
from lockstep.compute.metrics import measure
from lockstep.compute.micro_batch import Runner, Slot
from lockstep.compute.rows import check_rows
from lockstep.compute.step_function import StepFunction

_COLLECTIVES = ("allreduce", "allgather", "_allgather_base", "all_gather_single", "broadcast", "barrier", "reduce")
_COLLECTIVES_TOO = ("gather", "scatter", "alltoall", "alltoall_base", "all_to_all_single", "reduce_scatter")


class Trial(NamedTuple):
    """What one run of a micro-batch gave."""

    checksum: int  # of its values, its gradients and what it did to the buffers
    finite: bool  # its gradients


class CollectiveCalled(BaseException):
    """Not an Exception, which a step might catch."""


class TrialRunner(Runner):
    """Its `run` gives a Trial, and holds no gradient for longer than it takes to hash it."""

    def __init__(
        self, model: nn.Module, step: StepFunction, scale: torch.Tensor, replayer: Replayer,
        parameters: list[nn.Parameter], gives_rows: bool,
    ) -> None:  # fmt: skip
        super().__init__(model, step, Buffers(model), scale, replayer)
        self._parameters, self._gives_rows = parameters, gives_rows

    def _use(self, output: Any, size: int, slot: Slot, extra: Any) -> Trial:
        if self._gives_rows:
            check_rows(output, size)
            shown = pytree.tensors_in(output)
            loss = torch.stack([rows.float().square().sum() for rows in shown]).sum().double()
        else:
            loss, metrics = measure(output, size, self.step.device)
            shown = [metrics.loss]  # other values may be timings, or counts of calls
        trials = [Trial(checksum([*shown, *(table[name] for table, name in compat.buffer_slots(self._model))]), True)]

        def take(parameter: Any) -> None:
            trials.append(
                Trial(checksum([parameter.grad.to_dense()]), bool(parameter.grad.to_dense().isfinite().all()))
            )
            parameter.grad = None

        grads = {parameter: parameter.grad for parameter in self._model.parameters()}
        with ExitStack() as hooks:
            for parameter in grads:
                hooks.callback(setattr, parameter, "grad", grads[parameter])
                parameter.grad = None
            for parameter in self._parameters:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
            if loss.requires_grad:
                loss.backward(self._scale)
        return Trial(hash(tuple(sorted(trial.checksum for trial in trials))), all(trial.finite for trial in trials))


def checksum(tensors: list[torch.Tensor]) -> int:
    """A CRC, which notices any few flipped bits. torch's own hash is an XOR, in which two can cancel."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(pytree.raw_bytes(tensor.detach().cpu()).numpy().data, value)
    return value


@contextmanager
def refusing_collectives() -> Iterator[None]:
    """Only one micro-batch of each rank would meet in a collective, and ranks with more of them would wait for ever."""

    def refuse(name: str) -> Callable[..., None]:
        def called(*arguments: object, **options: object) -> None:
            raise CollectiveCalled(name)

        return called

    with ExitStack() as stack:
        for name in (*_COLLECTIVES, *_COLLECTIVES_TOO):
            if hasattr(dist.ProcessGroup, name):
                stack.enter_context(patch.object(dist.ProcessGroup, name, refuse(name)))
        yield


def written(attributes: Attributes, run: Callable[[], object]) -> dict[Name, Any]:
    """The attributes that a call assigns or changes in place, each with a mark of its value."""

    def marks() -> dict[Name, Any]:
        return {
            name: (value, torch.is_tensor(value) and compat.version(value)) for name, value in attributes.read().items()
        }

    before = marks()
    run()
    return {
        name: checksum([value]) if torch.is_tensor(value) and value.layout == torch.strided else value
        for name, (value, version) in marks().items()
        if name not in before or before[name][0] is not value or before[name][1] != version
    }
