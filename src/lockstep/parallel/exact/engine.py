"""The engine and the reducer of `exact`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import NO_CONTEXT, Slot
from lockstep.data.order import Batch, MicroBatch, share
from lockstep.parallel import tree
from lockstep.parallel.exact.buckets import Buckets, bucket_length
from lockstep.parallel.exact.exchange import Exchange
from lockstep.parallel.exact.streaming import History, Stream
from lockstep.parallel.flat import ALIGN, Flat, layout, padded, sum_dtype
from lockstep.parallel.strategy import Engine, Reducer


class ExactEngine(Engine):
    """Gives each rank a range of consecutive micro-batches, so that it holds whole subtrees of the sum."""

    def __init__(self, model: nn.Module, world: World, link: Link) -> None:
        self._model = model.to(link.device)
        self._world = world
        self._link = link

    def share(self, batch: Batch) -> list[MicroBatch]:
        numbers = share(len(batch.micro_batches), self._world.size, self._world.rank)
        return batch.micro_batches[numbers.start : numbers.stop]

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        return FixedSum(self._model, parameters, buffers, self._world, self._link)


class FixedSum:
    """Keeps a stack of partial sums, each one flat vector, and merges them along the tree in `tree.py`."""

    def __init__(
        self, model: nn.Module, parameters: list[nn.Parameter], buffers: Buffers, world: World, link: Link
    ) -> None:
        self._parameters, self._buffers, self._world, self._link = parameters, buffers, world, link
        parts, multiple = layout(parameters, buffers.size), ALIGN * world.size
        length = padded(parts[-1].stop, multiple)
        each = bucket_length(length, sum_dtype(parameters).itemsize, link.device.type, multiple, len(set(world.hosts)))
        self._buckets, self._sorted = Buckets(parts, length, each), False
        # With one bucket nothing could be sent early, and hooks would cost more time than they save memory.
        self._history = History(model, parameters, each) if parameters and each < length else None
        self._exchange = None if link.group is None else Exchange(world, link, self._buckets)
        self._stack: list[Flat] = []
        self._positions: list[tree.Position] = []
        self._merged, self._taken, self._count, self.used = range(0), 0, 0, b""
        self._is_summing = False  # between this rank's first slot and the exchange

    def begin(self, batch: Batch) -> None:
        self._count, self._taken, self.used = len(batch.micro_batches), 0, bytes(len(self._parameters))
        self._positions = tree.own_positions(self._count, self._world.size, self._world.rank)

    def slot(self, micro: MicroBatch) -> Slot:
        self._is_summing = True
        position, send = self._positions[self._taken], None
        flat, role = self._level(position.level), Role.of(micro.number, self._count)
        self._merged, self._taken = position.merged, self._taken + 1
        if self._exchange is not None and self._taken == len(self._positions):
            self._exchange.prepare(self._stack, self._count)
            self._merged, send = range(0), self._exchange.start  # it merges bucket by bucket
        if self._history is None:
            return _FlatSlot(self._parameters, flat, position.adds, role)
        stream = Stream(self._history, flat, position.adds, send)
        return _StreamingSlot(self._parameters, flat, position.adds, role, stream)

    def add(self, used: bytes) -> None:
        self.used = (int.from_bytes(self.used) | int.from_bytes(used)).to_bytes(len(used))
        for level in self._merged:
            self._stack[level - 1].data.add_(self._stack[level].data)

    def exchange(self) -> None:
        self._is_summing = False
        if self._exchange is None:
            return
        self._level(0)  # an idle rank has made none
        self._exchange.prepare(self._stack, self._count)
        self._exchange.complete()
        if self._history is not None and not self._sorted:
            # A model need not register its parameters in the order that it uses them.
            self._buckets.sort(self._world.highest(self._history.arrivals))
            self._sorted = True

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

    def abandon(self) -> None:
        """Send whatever the stack holds. The others never use the sum, as this rank does not come to the vote."""
        if self._is_summing:
            device = self._link.device
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # this may be another thread
                self._level(max(position.level for position in self._positions))
                self.exchange()

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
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
        return NO_CONTEXT

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        grads = [parameter.grad for parameter in self._parameters]
        self._flat.put(enumerate(grads), buffer_change, loss, add=self._adds)
        self._clear()
        return bytes([grad is not None for grad in grads])

    def _clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


class _StreamingSlot(_FlatSlot):
    """In an eager run, it takes the gradients during the backward pass."""

    def __init__(self, parameters: list[nn.Parameter], flat: Flat, adds: bool, role: Role, stream: Stream) -> None:
        super().__init__(parameters, flat, adds, role)
        self._stream, self._eager = stream, False

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        self._eager = True
        try:
            yield
        finally:
            self._eager = False

    def collecting(self) -> AbstractContextManager[Any]:
        self._stream.restart()
        return super().collecting()

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        with self._stream.moving(loss) if self._eager else nullcontext():
            super().backward(loss, scale, only)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        if not self._eager:
            return super().add(buffer_change, loss)
        used = self._stream.finish(buffer_change, loss)
        self._clear()
        return used
