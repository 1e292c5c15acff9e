"""The engine and the reducer of `exact`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lockstep.cluster.notices import Notices
from lockstep.cluster.world import Link, World
from lockstep.compute import metrics
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.checksum import StepChecksums
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import NO_CONTEXT, Slot
from lockstep.data.order import Batch, MicroBatch, share
from lockstep.parallel import tree
from lockstep.parallel.exact.buckets import Buckets, bucket_length
from lockstep.parallel.exact.exchange import Exchange
from lockstep.parallel.exact.room import Room
from lockstep.parallel.exact.streaming import GradientStream, History
from lockstep.parallel.flat import ALIGN, Flat, layout, padded, sum_dtype
from lockstep.parallel.strategy import Engine, Reducer


class ExactEngine(Engine):
    """Gives each rank a range of consecutive micro-batches, so that it holds whole subtrees of the sum."""

    def __init__(self, model: nn.Module, world: World, link: Link, notices: Notices) -> None:
        self._model = model.to(link.device)
        self._notices = notices
        self._world = world
        self._link = link

    def share(self, batch: Batch) -> list[MicroBatch]:
        numbers = share(len(batch.micro_batches), self._world.size, self._world.rank)
        return batch.micro_batches[numbers.start : numbers.stop]

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        room = Room(self._link.device, self._world.local_size, self._notices)
        return FixedSum(self._model, parameters, buffers, self._world, self._link, room)


class FixedSum:
    """The `Reducer` of `exact`.

    It keeps a stack of partial sums, each one flat vector, and merges them along the tree in `tree.py`. On several
    ranks, an `Exchange` then finishes the tree. The total ends up at the bottom of the stack.
    """

    def __init__(
        self, model: nn.Module, parameters: list[nn.Parameter], buffers: Buffers, world: World, link: Link, room: Room
    ) -> None:
        self._parameters = parameters
        self._buffers = buffers
        self._world = world
        self._link = link

        parts = layout(parameters, buffers.size)
        multiple = ALIGN * world.size
        length = padded(parts[-1].stop, multiple)
        item_size = sum_dtype(parameters).itemsize
        per_bucket = bucket_length(length, item_size, link.device.type, multiple, nodes=len(set(world.hosts)))
        self._buckets = Buckets(parts, length, per_bucket)
        self._buckets_are_sorted = False
        # With one bucket nothing could be sent early, and hooks would cost more time than they save memory.
        self._history = History(model, parameters, per_bucket) if parameters and per_bucket < length else None
        self._exchange = None if link.group is None else Exchange(world, link, self._buckets)
        self._stack: list[Flat] = []
        self._room = room
        self._sums_begun = 0
        self._checksums = StepChecksums(parameters, buffers.committed(), link.device, metrics.is_host(link.device))

        # The step that is under way.
        self.used = b""
        self._count = 0  # of its micro-batches, on all ranks
        self._positions: list[tree.Position] = []
        self._slots_taken = 0
        self._levels_to_merge = range(0)  # once the last slot is filled
        self._is_summing = False  # between this rank's first slot and the exchange

    def begin(self, batch: Batch) -> None:
        self._sums_begun += 1
        self.used = bytes(len(self._parameters))
        self._count = len(batch.micro_batches)
        self._positions = tree.positions_of_rank(self._count, self._world.size, self._world.rank)
        self._slots_taken = 0
        if self._sums_begun == 2 and any(flat.is_on_host for flat in self._stack):
            self._place_levels_anew()  # only now is it known how much memory the optimizer takes

    def slot(self, micro: MicroBatch) -> Slot:
        self._is_summing = True
        position = self._positions[self._slots_taken]
        self._slots_taken += 1
        self._levels_to_merge = position.merged
        flat = self._level(position.level)
        role = Role.of(micro.number, self._count)
        send = None
        if self._exchange is not None and self._slots_taken == len(self._positions):
            # The last micro-batch's buckets are merged and sent one by one, while its backward pass still runs.
            self._exchange.prepare(self._stack, self._count)
            self._levels_to_merge = range(0)
            send = self._exchange.start
        if self._history is None:
            return _FlatSlot(self._parameters, flat, position.adds, role)
        stream = GradientStream(self._history, flat, position.adds, send)
        return _StreamingSlot(self._parameters, flat, position.adds, role, stream)

    def add(self, used: bytes) -> None:
        self.used = (int.from_bytes(self.used) | int.from_bytes(used)).to_bytes(len(used))
        for level in self._levels_to_merge:
            self._stack[level - 1].data.add_(self._stack[level].data)

    def exchange(self) -> None:
        self._is_summing = False
        if self._exchange is None:
            return
        self._level(0)  # a rank with no micro-batches has made no vector yet
        self._exchange.prepare(self._stack, self._count)
        self._exchange.complete()
        if self._history is not None and not self._buckets_are_sorted:
            # A model need not register its parameters in the order that it uses them.
            self._buckets.sort(self._world.highest(self._history.arrivals))
            self._buckets_are_sorted = True

    def finish(self, used: bytes) -> Total:
        total = self._level(0)
        averaging = self._count > 1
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
            checksums=self._checksums,
        )

    def abandon(self) -> None:
        """Send whatever the stack holds. The others never use the sum, as this rank does not come to the vote."""
        if not self._is_summing:
            return
        device = self._link.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # this may be another thread
            self._level(max(position.level for position in self._positions))
            self.exchange()

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
        self._drop_levels(0)
        self._checksums.close()

    def _place_levels_anew(self) -> None:
        """Make the upper levels again, and all that the step needs with them, before any graph takes their room."""
        self._drop_levels(1)
        self._level(max((position.level for position in self._positions), default=0))
        if self._exchange is not None:
            self._exchange.prepare(self._stack, self._count)

    def _drop_levels(self, first: int) -> None:
        if self._exchange is not None:
            self._exchange.forget_plan()
        while len(self._stack) > first:
            self._stack.pop().close()

    def _level(self, level: int) -> Flat:
        """Return the vector at this level of the stack, which grows as far as is needed."""
        while len(self._stack) <= level:
            on_host = bool(self._stack) and self._room.lacks(self._stack[0].data.nbytes, self._sums_begun > 1)
            self._stack.append(Flat(self._parameters, self._buffers.size, self._world.size, self._link.device, on_host))
        return self._stack[level]


class _FlatSlot(Slot):
    """Moves a micro-batch's gradients into a flat vector, all at once after the backward pass."""

    def __init__(self, parameters: list[nn.Parameter], flat: Flat, adds: bool, role: Role) -> None:
        self._parameters = parameters
        self._flat = flat
        self._adds = adds
        self.role = role
        self.key = (flat.key, adds, role)

    def tensors(self) -> list[torch.Tensor]:
        return [self._flat.data]

    def collecting(self) -> AbstractContextManager[Any]:
        self._clear_grads()
        return NO_CONTEXT

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        grads = [parameter.grad for parameter in self._parameters]
        self._flat.put(enumerate(grads), buffer_change, loss, add=self._adds)
        self._clear_grads()
        return bytes([grad is not None for grad in grads])

    def _clear_grads(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


class _StreamingSlot(_FlatSlot):
    """Moves the gradients during the backward pass. They are also sent then, if the micro-batch runs eagerly."""

    def __init__(
        self, parameters: list[nn.Parameter], flat: Flat, adds: bool, role: Role, stream: GradientStream
    ) -> None:
        super().__init__(parameters, flat, adds, role)
        self._eager_stream = stream
        self._stream: GradientStream | None = None  # of the run that is under way
        self._is_eager = False

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        self._is_eager = True
        try:
            yield
        finally:
            self._is_eager = False

    def collecting(self) -> AbstractContextManager[Any]:
        self._eager_stream.restart()
        self._stream = self._eager_stream if self._is_eager else None
        return super().collecting()

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        # A run that records or checks a graph is undone afterwards, so it must neither send nor be remembered.
        self._stream = self._stream or self._eager_stream.for_graph()
        with self._stream.moving(loss):
            super().backward(loss, scale, only)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        if self._stream is None:
            return super().add(buffer_change, loss)
        used = self._stream.finish(buffer_change, loss)
        self._clear_grads()
        return used
