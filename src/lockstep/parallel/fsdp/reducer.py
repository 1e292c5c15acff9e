"""A step under `fsdp`: in a round every rank runs one micro-batch, and sends each block's gradient when it is done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep import compat, pytree
from lockstep.cluster.notices import Notices
from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import Slot, backward
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.parallel.flat import sum_dtype
from lockstep.parallel.fsdp.paths import Paths
from lockstep.parallel.fsdp.recasting import recasting
from lockstep.parallel.fsdp.row_sum import RowSum
from lockstep.parallel.fsdp.row_update import largest
from lockstep.parallel.fsdp.units import Call, Listener, Unit, listen

_BUCKET = 2**20  # values at least, so that small blocks travel together
_WATCHED_ROUNDS, _SAMPLED = 4, 4096  # at a launch's start, and values of each weight: to see if a call changes it


class FsdpReducer:
    def __init__(
        self, parameters: list[nn.Parameter], buffers: Buffers, units: list[Unit], paths: Paths, world: World,
        link: Link, notices: Notices, recasts: bool,
    ) -> None:  # fmt: skip
        """The last of the `units` is the root."""
        self.parameters, self.buffers, self.units, self.paths = parameters, buffers, units, paths
        self.world, self._link, self.notices, self.recasts = world, link, notices, recasts
        dtype, trained = sum_dtype(parameters), set(parameters)
        own = {unit: found for unit in units if (found := [p for p in unit.parameters if p in trained])}
        self.buckets, self.bucket_of = list[list[nn.Parameter]]([[]]), dict[Unit, int]()
        for unit in filter(own.__contains__, [*units[-2::-1], units[-1]]):  # as a backward pass tends to meet them
            self.bucket_of[unit] = len(self.buckets) - 1
            self.buckets[-1] += own[unit]
            if not unit.is_root and sum(parameter.numel() for parameter in self.buckets[-1]) >= _BUCKET:
                self.buckets.append([])
        self.last = len(self.buckets) - 1
        """That bucket goes after the backward pass, with the head: the loss's total and count, and buffer changes."""
        self._head = torch.empty(2 + buffers.size, dtype=dtype, device="meta")
        self._sums = [RowSum(bucket, dtype, link) for bucket in self.buckets[:-1]]
        self._sums.append(RowSum([*self.buckets[-1], self._head], dtype, link))
        self._grads = {
            parameter: compat.sharded_like(parameter, rows[: len(compat.local(parameter))], copy=False)
            for bucket, summed in zip(self.buckets, self._sums, strict=True)
            for parameter, rows in zip(bucket, summed.rows, strict=False)
        }
        self._arrive: Callable[[], None] | None = None
        self._count = self._first = 0
        self._is_empty, self.used = False, b""

    def begin(self, batch: Batch) -> None:
        self._count, self._first = len(batch.micro_batches), -self.world.size
        self.used = bytes(len(self.parameters))
        for own in self._sums:
            own.begin(self._count)
        for parameter in self.parameters:
            parameter.grad = None

    def slot(self, micro: MicroBatch) -> Slot:
        self._first += self.world.size
        self._is_empty = micro.filler
        return _Round(self, Role.of(micro.number, self._count), micro.filler)

    def send(self, bucket: int, tensors: list[torch.Tensor | None]) -> None:
        """One bucket travels while the next is computed."""
        self.exchange()
        self._arrive = self._sums[bucket].send(tensors, self._first)

    def head(self, loss: torch.Tensor, change: torch.Tensor | None) -> torch.Tensor:
        loss = loss.to(self._head.dtype)
        return torch.cat([loss, loss.new_zeros(self.buffers.size) if change is None else change.to(loss)])

    def add(self, used: bytes) -> None:
        self.used = bytes(map(max, self.used, used))
        if self._is_empty and self._first == self.world.rank == 0:  # it stands in for one with no samples
            self.buffers.change(Role.of(0, self._count), 0)

    def exchange(self) -> None:
        arrive, self._arrive = self._arrive, None
        if arrive is not None:
            with self.world.waits:
                arrive()

    def finish(self, used: bytes) -> Total:
        assert self._link.group is not None
        for own in self._sums:
            own.finish()
        ours = self._sums[-1].rows[-1].real.contiguous()
        head = ours.new_empty(self.world.size * len(ours))
        with self.world.waits:
            if self._link.backend == "nccl":
                compat.all_gather_in_place(head, ours, self._link.group)
            else:
                dist.all_gather(list(head.chunk(self.world.size)), ours, group=self._link.group)
            self.buffers.share(self._link.group, averaging := self._count > 1)
        grads, change = [self._grads[p] for p in self.parameters], head[2 : len(self._head)]
        *totals, last = (own.total for own in self._sums)
        peak = partial(largest, [*totals, last[: -len(ours)]], ours.dtype, self._link)
        return Total(self.parameters, grads, used, head[:2], self.buffers, change, averaging, largest=peak)

    def abandon(self) -> None:
        compat.reset_fsdp(self.units[-1].module)  # a block that was being called still has its whole weights

    def close(self) -> None:
        self._arrive = None
        self._sums.clear()
        self._grads.clear()


class _Round(Slot, Listener):
    def __init__(self, reducer: FsdpReducer, role: Role, filler: bool) -> None:
        self._reducer, self._paths, self._filler = reducer, reducer.paths, filler
        self.role, self.wrapper = role, reducer.units[-1].module
        self._closings: dict[Unit, list[torch.Tensor]] = {}
        self._grads: dict[nn.Parameter, torch.Tensor] = {}
        self._used: set[nn.Parameter] = set()
        self._before: dict[Unit, Any] = {}
        self._weights: list[torch.Tensor] = []  # of the block that is being called
        self._hooked: set[int] = set()  # buckets
        self._due = self._sent = 0  # they differ while a round is run again
        self._has_begun = False

    @contextmanager
    def collecting(self) -> Iterator[None]:
        if self._has_begun:  # after an op that has no deterministic kernel, which all ranks must have met
            self._paths.note("an op that has no deterministic kernel")
            self._paths.compare()
            compat.reset_fsdp(self.wrapper)
        self._has_begun, self.in_backward, self._due, self._closings, self._grads = True, False, 0, {}, {}
        self._hooked = {self._reducer.last}
        self._paths.begin()
        listen(self._reducer.units, self)
        try:
            with recasting(lambda: self._weights) if self._reducer.recasts else nullcontext():
                yield
        finally:
            listen(self._reducer.units, Listener())

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        self._paths.compare()
        if loss.requires_grad:
            loss = _AlsoReaching.apply(loss, *(closing for own in self._closings.values() for closing in own))
        self.in_backward = True
        # On one thread, autograd keeps to the order in which the nodes were made.
        with self._reducer.world.waits, torch.autograd.set_multithreading_enabled(False):
            backward(loss, scale)
            for number, bucket in enumerate(self._reducer.buckets[:-1]):  # of a block that has returned None
                if any(parameter in self._grads for parameter in bucket):
                    self._send(number)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        if not self.in_backward:  # it counts nothing, but the other ranks need it in their collectives
            if not self._closings:
                self._reducer.units[-1].module(lambda model: 0)
            nothing = loss.new_zeros((), requires_grad=True)
            self.backward(nothing, nothing.detach(), None)
        self._closings.clear()
        if any(parameter.grad is not None for parameter in self._reducer.parameters):
            raise InputError(
                "The step reads a block's weights outside that block's call, where fsdp has only this rank's rows. "
                "Read them inside its forward method, use the optimizer's weight_decay, or use --strategy exact."
            )
        self._send(self._reducer.last, None if self._filler else self._reducer.head(loss, buffer_change))
        return bytes(parameter in self._used for parameter in self._reducer.parameters)

    def entering(self, unit: Unit) -> None:
        if not (self.in_backward or unit.is_root):
            self._paths.enter(unit.name)

    def entered(self, unit: Unit) -> None:
        self._weights = [] if unit.is_root or self.in_backward else unit.gathered
        if self._paths.rounds <= _WATCHED_ROUNDS and not self.in_backward:
            self._before[unit] = _marks(unit)

    def called(self, unit: Unit, call: Call) -> None:
        self._weights = []
        if unit in self._before and not pytree.same_bits(self._before.pop(unit), _marks(unit)):
            self._reducer.notices.leave_promise(
                f"the step changes a weight of {unit.name}, as max_norm does, and fsdp drops that change"
            )
        tensors = pytree.tensors_in([call.inputs, call.output])
        needed = unit.is_root or unit in self._reducer.bucket_of or any(own.requires_grad for own in tensors)
        if needed and call.closing.requires_grad:
            self._paths.note(f"the gradient of {unit.name}")
            if (bucket := self._reducer.bucket_of.get(unit, self._reducer.last)) not in self._hooked:
                self._hooked.add(bucket)  # a backward pass comes to the first call last
                call.opening.register_hook(lambda grad: self._send(bucket))
            self._closings.setdefault(unit, []).append(call.closing)
            refuse_gradients(unit, call, self)

    def recomputed(self, unit: Unit, output: Any) -> Any:
        if unit not in self._closings and torch.is_tensor(output) and compat.is_view(output):
            output = output.clone()  # an in-place ReLU on a view would drop FSDP's hook
        if needing := [tensor for tensor in pytree.tensors_in(output) if tensor.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(needing, partial(self._reentered, unit), mode="any")
        return output

    def has_gradient(self, parameter: nn.Parameter, gathered: torch.Tensor) -> None:
        grad, gathered.grad = gathered.grad, None  # which leaves FSDP nothing to reduce
        if grad is None or self._filler:
            return
        if grad.is_sparse:
            raise InputError("The step gave a sparse gradient, which is not supported. Set sparse=False.")
        self._grads[parameter] = self._grads[parameter].add_(grad) if parameter in self._grads else grad
        self._used.add(parameter)

    def _reentered(self, unit: Unit, grad: Any) -> None:
        self._reducer.notices.leave_promise(
            "reentrant activation checkpointing may sum in another order under fsdp. Pass use_reentrant=False"
        )
        compat.after_this_backward(unit.module.reshard)  # FSDP forgets that for a block that is called twice
        if (bucket := self._reducer.bucket_of.get(unit, self._reducer.last)) != self._reducer.last:
            compat.after_this_backward(partial(self._send, bucket))

    def _send(self, bucket: int, *head: torch.Tensor | None) -> None:
        grads = [self._grads.pop(parameter, None) for parameter in self._reducer.buckets[bucket]]
        self._due += 1
        if self._due > self._sent:
            self._sent = self._due
            self._reducer.send(bucket, [*grads, *head])


class _AlsoReaching(torch.autograd.Function):
    """The loss as it is, but its backward pass also reaches some empty tensors."""

    @staticmethod
    def forward(context: Any, loss: torch.Tensor, *empty: torch.Tensor) -> torch.Tensor:
        context.grads = [tensor.detach() for tensor in empty]
        return loss.detach()

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return grad, *context.grads


def refuse_gradients(unit: Unit, call: Call, listener: Listener) -> None:
    """Outside Lockstep's own backward pass, nothing would gather a block's weights again."""

    def refuse(grad: torch.Tensor) -> None:
        if not listener.in_backward:
            raise InputError(
                f"The step takes a gradient through {unit.name}, as a gradient penalty does, but fsdp has freed its "
                "weights by then. Use --strategy exact, with --shard-optimizer for memory."
            )

    for tensor in () if unit.is_root else pytree.tensors_in(call.output):
        if tensor.grad_fn is not None:
            tensor.register_hook(refuse)


def _marks(unit: Unit) -> list[tuple[int, torch.Tensor]]:
    """A change through `.data` leaves the version as it is."""
    return [(compat.version(p), p.detach().flatten()[:: 1 + p.numel() // _SAMPLED].clone()) for p in unit.gathered]
