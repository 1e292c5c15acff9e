"""Experiments on one micro-batch, which show what a step does that micro-batches cannot mean.

They call the user's step more often than training would. So on a CPU they run in a forked process, and on a GPU all
that can be put back is.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from lockstep import compat, pytree
from lockstep.compute import models
from lockstep.compute.attributes import Attributes, Name
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Replayer
from lockstep.compute.metrics import EFFECTS, Weighted, means, measure, read
from lockstep.compute.micro_batch import Runner, Slot
from lockstep.compute.rows import check_rows
from lockstep.compute.step_function import StepFunction
from lockstep.data import seeds
from lockstep.data.inputs import Input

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


class Parts:
    """Runs the step on parts of a micro-batch. A mean over examples does not depend on how they are divided."""

    def __init__(self, model: nn.Module, step: StepFunction, item: Input) -> None:
        self._model, self._step, self._seed, self._size = model, step, item.micro.seed, item.size
        seeds.reseed(self._seed, step.device)
        self._batch = item.feed.transform(item.feed.upload(item.copy().raw))

    def values_that_are_no_means(self, with_loss: bool) -> list[str]:
        count = min(self._size, 8)
        with self._trying(models.evaluating(self._model)):
            seeds.reseed(self._seed, self._step.device)
            untouched = seeds.state(self._step.device)
            output = self._run(0, count)
            scalars = [
                name
                for name, value in output.items()
                if name != EFFECTS and not isinstance(value, Weighted) and not getattr(value, "ndim", 0)
            ]
            names = [name for name in output if (with_loss if name == "loss" else name in scalars)]
            if count < 2 or not names or seeds.state(self._step.device) != untouched:  # parts would draw other numbers
                return []
            outputs = [output, *(self._run(at, at + 1) for at in range(count))]
            whole, *singles = read(
                [measure(own, n, self._step.device)[1] for own, n in zip(outputs, [count, *[1] * count], strict=True)]
            )
            found = []
            for name in names:
                values, value = [means(single)[name] for single in singles if single[name][1]], means(whole)[name]
                # A loss may be a mean over tokens, which weighs the examples unequally.
                low, high = (min(values), max(values)) if "loss" in name else [sum(values) / count] * 2
                margin = 1e-4 + 1e-2 * max(abs(low), abs(high))
                if math.isfinite(low + high + value) and not low - margin <= value <= high + margin:
                    found.append(name)
            return found
        return []

    def buffers_that_are_no_means(self) -> list[str]:
        """Those for which two halves, averaged as micro-batches are, give something else than the whole does."""
        own = {
            f"{prefix}.{name}".lstrip("."): (table, name)
            for prefix, module in self._model.named_modules()
            for table, name in compat.buffer_slots(module, recurse=False)
            if not hasattr(module, "track_running_stats")
        }
        buffers, half = Buffers(self._model), self._size // 2

        def after(start: int, stop: int) -> dict[str, torch.Tensor]:
            with buffers.restored():
                seeds.reseed(self._seed, self._step.device)
                self._run(start, stop)
                return {key: table[name].double().nan_to_num(0, 0, 0) for key, (table, name) in own.items()}

        with self._trying(without_batch_effects(self._model)):
            if own and half:
                start = {key: table[name].double().nan_to_num(0, 0, 0) for key, (table, name) in own.items()}
                first, second, whole = after(0, half), after(half, 2 * half), after(0, 2 * half)
                return [
                    key
                    for key in own
                    if (whole[key] - (first[key] + second[key]) / 2).norm()
                    > 0.4 * (first[key] - second[key]).norm()
                    + 0.05 * (whole[key] - start[key]).norm()
                    + 1e-6 * whole[key].norm()
                ]
        return []

    def _run(self, start: int, stop: int) -> Any:
        def rows(leaf: torch.Tensor) -> torch.Tensor:
            if leaf.shape[:1] != (self._size,):
                raise ValueError  # which dimension counts the examples is not known
            return leaf[start:stop].clone()

        return self._step.function(self._model, pytree.map_tensors(rows, self._batch))  # with no autocast to round it

    @contextmanager
    def _trying(self, mode: AbstractContextManager[Any]) -> Iterator[None]:
        """A step need not work on any part of a batch, and then nothing can be said."""
        with suppress(Exception), mode, Buffers(self._model).restored(), torch.no_grad():
            yield


@contextmanager
def without_batch_effects(model: nn.Module) -> Iterator[None]:
    noisy = [
        module
        for module in model.modules()
        if hasattr(module, "track_running_stats") or "Drop" in type(module).__name__
    ]
    with ExitStack() as stack:
        for module in noisy:
            stack.enter_context(patch.object(module, "training", False))
        yield
