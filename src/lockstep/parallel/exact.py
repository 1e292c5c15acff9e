"""The default strategy: a sum in fixed order, which has the same bits on any number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.forward import Caller, backward, tolerating_nondeterminism
from lockstep.compute.metrics import Outcome
from lockstep.compute.replay import Replayer
from lockstep.data.plan import MicroBatch, share
from lockstep.errors import InputError
from lockstep.parallel import tree
from lockstep.parallel.exchange import Exchange
from lockstep.parallel.flat import Flat
from lockstep.parallel.strategy import Job

Work = Iterator[tuple[MicroBatch, Any]]


class Exact:
    def __init__(self, model: nn.Module, world: World, link: Link) -> None:
        self._model, self._world, self._link = model, world, link
        self._loop: _Loop | None = None

    def share(self, count: int) -> list[int | None]:
        return list(share(count, self._world.size, self._world.rank))

    def start(self, job: Job | None) -> None:
        self._model.zero_grad()
        self._loop = None if job is None else _Loop(self._model, self._world, self._link, job)

    def gradients(self, work: Work, count: int, examples: int, epoch: int) -> torch.Tensor:
        assert self._loop is not None
        return self._loop.gradients(work, count, examples, epoch)

    def inference(self) -> AbstractContextManager[Callable[..., Any]]:
        return nullcontext(Caller(self._model))


class _Loop:
    """The memory and the graphs of one training loop."""

    def __init__(self, model: nn.Module, world: World, link: Link, job: Job) -> None:
        self._model, self._world, self._link, self._job = model, world, link, job
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._buffers = Buffers(model)
        self._exchange = None if link.group is None else Exchange(link.group, link.backend)
        self._sums: list[Flat] = []  # one for each level of the tree that is open at once
        self._used = bytearray(len(self._parameters))
        self._narrow: dict[nn.Parameter, torch.Tensor] = {}  # gradients of a smaller type than the sum's
        self._replayer = Replayer(
            "step", self._run, self._changed, link.device, job.recorder, job.say, job.leave_promise
        )

    def gradients(self, work: Work, count: int, examples: int, epoch: int) -> torch.Tensor:
        self._buffers.begin(count)
        self._used[:] = bytes(len(self._used))
        total = self._flat(0)
        for level, node in enumerate(tree.pieces(count, self._world.size)[self._world.rank]):
            self._sum(node, level, work, epoch)
        if self._exchange is not None:
            # The host knows which parameters were used, so this never waits for a GPU.
            used = torch.frombuffer(self._used, dtype=torch.uint8)
            agreed = dist.all_reduce(used, dist.ReduceOp.MAX, self._world.control, async_op=True)
            self._exchange(self._sums, count)
            agreed.wait()
        self._buffers.finish(total.buffer_change, examples, self._link.group)
        for parameter, grad, is_used in zip(self._parameters, total.grads, self._used, strict=True):
            parameter.grad = self._in_own_type(parameter, grad) if is_used else None
        return total.loss

    def _sum(self, node: range, level: int, work: Work, epoch: int, add: bool = False) -> None:
        """Run a subtree's micro-batches, and write their sum to the vector at `level` (or add a lone one to it)."""
        if len(node) == 1:
            self._leaf(*next(work), self._flat(level), epoch, add)
            return
        left, right = tree.halves(node)
        self._sum(left, level, work, epoch)
        if len(right) == 1:
            self._sum(right, level, work, epoch, add=True)
        else:
            self._sum(right, level + 1, work, epoch)
            self._flat(level).data.add_(self._flat(level + 1).data)

    def _leaf(self, micro: MicroBatch, raw: Any, into: Flat, epoch: int, add: bool) -> None:
        outcome, grads = tolerating_nondeterminism(
            lambda: self._replayer((raw, micro.size), micro.seed, epoch), self._buffers.reset, self._job.leave_promise
        )
        into.put(grads, self._buffers.take_change(micro.number, micro.size), outcome.row[:2], add=add)
        for position, grad in enumerate(grads):
            if grad is not None:
                self._used[position] = 1
        self._job.report(micro, outcome.copy() if self._replayer.active else outcome, 0.0)

    def _run(self, inputs: tuple[Any, int]) -> tuple[Outcome, list[torch.Tensor | None]]:
        """One micro-batch, from its raw input to its gradients. This is what a CUDA graph holds."""
        raw, size = inputs
        for parameter in self._parameters:
            parameter.grad = None
        try:
            loss, outcome = self._job.forward(self._model, self._job.feed.batch(raw), size)
            if loss.requires_grad or outcome.row[1] != 0:  # an empty micro-batch may return Weighted(0, 0)
                backward(loss, self._job.backward_scale)
        finally:
            self._buffers.rebind()
        grads = [parameter.grad for parameter in self._parameters]
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise InputError("The step gave a sparse gradient, which is not supported. Set sparse=False.")
        return outcome, grads

    def _changed(self) -> list[torch.Tensor]:
        return self._buffers.tensors

    def _flat(self, level: int) -> Flat:
        while len(self._sums) <= level:
            self._sums.append(Flat(self._parameters, self._buffers.size, self._world.size, self._link.device))
        return self._sums[level]

    def _in_own_type(self, parameter: nn.Parameter, grad: torch.Tensor) -> torch.Tensor:
        if grad.dtype == parameter.dtype:
            return grad
        if parameter not in self._narrow:
            self._narrow[parameter] = torch.empty_like(parameter, requires_grad=False)
        return self._narrow[parameter].copy_(grad)
