"""Rounds, for `ddp`: its engine needs every rank to run equally many forward and backward passes."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep.cluster.world import Link, World
from lockstep.compute import determinism
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import Slot, backward
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError


class RoundsReducer:
    """The engine sums the gradients in `.grad`. This sums the loss and the buffers' changes."""

    def __init__(
        self, parameters: list[nn.Parameter], buffers: Buffers, world: World, link: Link, wrapper: Any, gain: int = 1
    ) -> None:
        """`gain` undoes an engine's division by the number of ranks."""
        self._parameters, self._buffers, self.world, self.link = parameters, buffers, world, link
        self.wrapper, self.gain, self.used = wrapper, gain, b""
        self.sums = torch.zeros(buffers.size + 2, dtype=torch.float64, device=link.device)
        self._count = self._rounds_left = 0
        determinism.relax()  # a micro-batch that failed halfway could not be run again here

    def around(self, last: bool, filler: bool) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def begin(self, batch: Batch) -> None:
        self._count = len(batch.micro_batches)
        self._rounds_left = -(-self._count // self.world.size)
        self.sums.zero_()
        for parameter in self._parameters:
            parameter.grad = None

    def slot(self, micro: MicroBatch) -> Slot:
        self._rounds_left -= 1
        role = Role.of(micro.number, self._count)
        return _Round(self, role, last=not self._rounds_left, filler=micro.filler)

    def add(self, used: bytes) -> None:
        pass

    def exchange(self) -> None:
        pass

    def finish(self, used: bytes) -> Total:
        assert self.link.group is not None
        dist.all_reduce(self.sums, group=self.link.group)
        self._buffers.share(self.link.group, averaging := self._count > 1)
        grads = [parameter.grad for parameter in self._parameters]
        used = bytes(grad is not None for grad in grads)
        return Total(self._parameters, grads, used, self.sums[-2:], self._buffers, self.sums[:-2], averaging)

    def abandon(self) -> None:
        pass  # only DDP's own backward pass could release the others

    def close(self) -> None:
        pass


class _Round(Slot):
    def __init__(self, reducer: RoundsReducer, role: Role, last: bool, filler: bool) -> None:
        self._reducer, self._last, self._filler, self._has_gradient = reducer, last, filler, False
        self.role, self.wrapper = role, reducer.wrapper

    def collecting(self) -> AbstractContextManager[Any]:
        return self._reducer.around(self._last, self._filler)

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        with self._reducer.world.waits:
            gain = 0 if self._filler else self._reducer.gain
            backward(loss, scale if gain == 1 else scale * gain, only)
        self._has_gradient = True

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        if not self._has_gradient:
            raise InputError(
                "Under ddp, even a micro-batch that counts nothing must call the model. "
                "Return Weighted(losses * mask, mask), or use --strategy exact."
            )
        if not self._filler:
            self._reducer.sums[-2:] += loss
            if buffer_change is not None:
                self._reducer.sums[:-2] += buffer_change
        return b""
