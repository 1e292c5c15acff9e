"""The default strategy: a sum in fixed order, which has the same bits on any number of ranks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.micro_batch import Slot
from lockstep.compute.update import Total
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.parallel import tree
from lockstep.parallel.exchange import Exchange
from lockstep.parallel.flat import Flat
from lockstep.parallel.reducer import Reducer, Strategy


class Exact(Strategy):
    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        return FixedSum(parameters, buffers, self.world, self.link)


class FixedSum:
    """Keeps a stack of partial sums, each one flat vector, and merges them along the tree in `tree.py`."""

    def __init__(self, parameters: list[nn.Parameter], buffers: Buffers, world: World, link: Link) -> None:
        self._parameters, self._buffers, self._world, self._link = parameters, buffers, world, link
        self._exchange = None if link.group is None else Exchange(link.group, link.backend)
        self._stack: list[Flat] = []
        self._positions: Iterator[tree.Position] = iter(())
        self._position, self._count, self.used = tree.Position(0, adds=False), 0, b""

    def begin(self, batch: Batch) -> None:
        self._count, self.used = len(batch.micro_batches), bytes(len(self._parameters))
        self._positions = iter(tree.own_positions(self._count, self._world.size, self._world.rank))

    def slot(self, micro: MicroBatch) -> Slot:
        position = self._position = next(self._positions)
        return _FlatSlot(
            self._parameters, self._level(position.level), position.adds, Role.of(micro.number, self._count)
        )

    def add(self, used: bytes) -> None:
        self.used = (int.from_bytes(self.used) | int.from_bytes(used)).to_bytes(len(used))
        for level in range(self._position.level, self._position.level - self._position.merges, -1):
            self._stack[level - 1].data.add_(self._stack[level].data)

    def exchange(self) -> None:
        if self._exchange is not None:
            self._level(0)
            with self._world.waits:
                self._exchange(self._stack, self._count)

    def finish(self, used: bytes) -> Total:
        total, averaging = self._level(0), self._count > 1
        if self._link.group is not None:
            self._buffers.share(self._link.group, averaging)
        return Total(
            self._parameters,
            total.grads,
            used,
            total.loss,
            self._buffers,
            total.buffer_change,
            averaging,
            total.all_grads,
        )

    def close(self) -> None:
        self._stack.clear()

    def _level(self, level: int) -> Flat:
        while len(self._stack) <= level:
            self._stack.append(Flat(self._parameters, self._buffers.size, self._world.size, self._link.device))
        return self._stack[level]


class _FlatSlot(Slot):
    def __init__(self, parameters: list[nn.Parameter], flat: Flat, adds: bool, role: Role) -> None:
        self._parameters, self._flat, self._adds, self.role = parameters, flat, adds, role
        self.key = flat, adds, role

    def tensors(self) -> list[torch.Tensor]:
        return [self._flat.data]

    def collecting(self) -> AbstractContextManager[Any]:
        self._clear()
        return nullcontext()

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        grads = [parameter.grad for parameter in self._parameters]
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise InputError("The step gave a sparse gradient, which is not supported. Set sparse=False.")
        self._flat.put(grads, buffer_change, loss, add=self._adds)
        self._clear()
        return bytes(grad is not None for grad in grads)

    def _clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
