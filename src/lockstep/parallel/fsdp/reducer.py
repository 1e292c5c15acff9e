"""The reducer of `fsdp`.

A step goes in rounds. In each, every rank runs one micro-batch, and sends each bucket of gradients as soon as the
backward pass has finished it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep import compat, pytree
from lockstep.cluster.notices import Notices
from lockstep.cluster.world import Link, World
from lockstep.compute import metrics
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.checksum import StepChecksums
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import Slot, backward
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.parallel.flat import SPARSE_GRADIENT, sum_dtype
from lockstep.parallel.fsdp.paths import Paths
from lockstep.parallel.fsdp.recasting import recasting
from lockstep.parallel.fsdp.row_sum import RowSum
from lockstep.parallel.fsdp.row_update import largest
from lockstep.parallel.fsdp.units import Call, Listener, Unit, listen

_BUCKET = 2**20  # the fewest values in a bucket, so that small blocks travel together
# To see whether a call changes its weights, a launch's first rounds compare some values of each.
_WATCHED_ROUNDS = 4
_SAMPLED_VALUES = 4096


class FsdpReducer:
    """Keeps a `RowSum` for each bucket of parameters.

    The last bucket is sent after the backward pass, together with the head: the loss's total and count, and the
    changes to the buffers.
    """

    def __init__(
        self,
        parameters: list[nn.Parameter],
        buffers: Buffers,
        units: list[Unit],
        paths: Paths,
        world: World,
        link: Link,
        notices: Notices,
        recasts: bool,
    ) -> None:
        """The last of the `units` is the root. With `recasts`, autograd keeps no 16-bit copies of the weights."""
        self.parameters = parameters
        self.units = units
        self.root = units[-1]
        self.paths = paths
        self.world = world
        self.notices = notices
        self.recasts = recasts
        self._buffers = buffers
        self._link = link

        self.buckets, self.bucket_of = _fill_buckets(units, set(parameters))
        self.last_bucket = len(self.buckets) - 1
        dtype = sum_dtype(parameters)
        self._head = torch.empty(2 + buffers.size, dtype=dtype, device="meta")
        self._sums = [RowSum(bucket, dtype, link) for bucket in self.buckets[:-1]]
        self._sums.append(RowSum([*self.buckets[-1], self._head], dtype, link))
        self._grads: dict[nn.Parameter, torch.Tensor] = {}  # sharded views of the sums
        for bucket, row_sum in zip(self.buckets, self._sums, strict=True):
            for parameter, rows in zip(bucket, row_sum.rows, strict=False):
                unpadded = rows[: len(compat.local(parameter))]
                self._grads[parameter] = compat.sharded_like(parameter, unpadded, copy=False)
        self._checksums = StepChecksums(
            parameters, buffers.committed(), link.device, metrics.is_host(link.device), link.group
        )

        # The step that is under way.
        self.used = b""
        self._count = 0  # of its micro-batches, on all ranks
        self._first_of_round = 0  # the micro-batch that rank 0 has in the current round
        self._runs_filler = False
        self._receive: Callable[[], None] | None = None  # waits for the bucket that is on its way

    def begin(self, batch: Batch) -> None:
        self.used = bytes(len(self.parameters))
        self._count = len(batch.micro_batches)
        self._first_of_round = -self.world.size
        for row_sum in self._sums:
            row_sum.begin(self._count)
        for parameter in self.parameters:
            parameter.grad = None

    def slot(self, micro: MicroBatch) -> Slot:
        self._first_of_round += self.world.size
        self._runs_filler = micro.filler
        return _Round(self, Role.of(micro.number, self._count), micro.filler)

    def send(self, bucket: int, grads: list[torch.Tensor | None]) -> None:
        """Wait for the previous bucket, and start this one, which travels while the next is computed."""
        self.exchange()
        self._receive = self._sums[bucket].send(grads, self._first_of_round)

    def head(self, loss: torch.Tensor, buffer_change: torch.Tensor | None) -> torch.Tensor:
        """Return a micro-batch's loss and its changes to the buffers as one tensor."""
        loss = loss.to(self._head.dtype)
        change = loss.new_zeros(self._buffers.size) if buffer_change is None else buffer_change.to(loss)
        return torch.cat([loss, change])

    def add(self, used: bytes) -> None:
        self.used = bytes(map(max, self.used, used))
        runs_first_micro_batch = self.world.rank == 0 and self._first_of_round == 0
        if self._runs_filler and runs_first_micro_batch:  # the filler stands in for one with no samples
            self._buffers.change(Role.of(0, self._count), 0)

    def exchange(self) -> None:
        receive = self._receive
        self._receive = None
        if receive is not None:
            with self.world.waits:
                receive()

    def finish(self, used: bytes) -> Total:
        group = self._link.group
        assert group is not None
        for row_sum in self._sums:
            row_sum.finish()
        averaging = self._count > 1
        # The head was summed by rows as the gradients were, but every rank needs all of it.
        head_rows = self._sums[-1].rows[-1].real.contiguous()
        head = head_rows.new_empty(self.world.size * len(head_rows))
        with self.world.waits:
            if self._link.backend == "nccl":
                compat.all_gather_in_place(head, head_rows, group)
            else:
                dist.all_gather(list(head.chunk(self.world.size)), head_rows, group=group)
            self._buffers.share(group, averaging)
        loss = head[:2]
        buffer_change = head[2 : len(self._head)]
        grads = [self._grads[parameter] for parameter in self.parameters]
        flat_grads = [row_sum.total for row_sum in self._sums]
        flat_grads[-1] = flat_grads[-1][: -len(head_rows)]
        find_largest = partial(largest, flat_grads, head_rows.dtype, self._link)
        return Total(
            self.parameters,
            grads,
            used,
            loss,
            self._buffers,
            buffer_change,
            averaging,
            largest=find_largest,
            checksums=self._checksums,
        )

    def abandon(self) -> None:
        compat.reset_fsdp(self.root.module)  # a block that was being called still has its whole weights

    def close(self) -> None:
        self._receive = None
        self._sums.clear()
        self._grads.clear()
        self._checksums.close()


def _fill_buckets(units: list[Unit], trained: set[nn.Parameter]) -> tuple[list[list[nn.Parameter]], dict[Unit, int]]:
    """Return the parameters of each bucket, and the bucket of each unit that has trained parameters."""
    *blocks, root = units
    buckets: list[list[nn.Parameter]] = [[]]
    bucket_of = {}
    for unit in [*reversed(blocks), root]:  # as a backward pass tends to meet them
        parameters = [parameter for parameter in unit.parameters if parameter in trained]
        if not parameters:
            continue
        bucket_of[unit] = len(buckets) - 1
        buckets[-1] += parameters
        if not unit.is_root and sum(parameter.numel() for parameter in buckets[-1]) >= _BUCKET:
            buckets.append([])
    return buckets, bucket_of


class _Round(Slot, Listener):
    """One forward and backward pass of this rank. It takes the whole weights' gradients before FSDP can reduce them."""

    def __init__(self, reducer: FsdpReducer, role: Role, is_filler: bool) -> None:
        self.role = role
        self.wrapper = reducer.root.module
        self._reducer = reducer
        self._paths = reducer.paths
        self._is_filler = is_filler
        self._used: set[nn.Parameter] = set()
        self._marks_before_call: dict[Unit, Any] = {}
        self._weights_in_use: list[torch.Tensor] = []  # of the block that is being called
        self._has_begun = False
        self._sends_made = 0  # in all tries, so that a second try does not send a bucket again
        self._forget_try()

    def _forget_try(self) -> None:
        self.in_backward = False
        self._sends_due = 0
        self._closings: dict[Unit, list[torch.Tensor]] = {}
        self._grads: dict[nn.Parameter, torch.Tensor] = {}
        self._scheduled_buckets = {self._reducer.last_bucket}  # something will send these

    @contextmanager
    def collecting(self) -> Iterator[None]:
        if self._has_begun:  # this is a second try, after an op with no deterministic kernel, which all must have met
            self._paths.note("an op that has no deterministic kernel")
            self._paths.compare()
            compat.reset_fsdp(self.wrapper)
        self._has_begun = True
        self._forget_try()
        self._paths.begin()
        listen(self._reducer.units, self)
        try:
            with recasting(lambda: self._weights_in_use) if self._reducer.recasts else nullcontext():
                yield
        finally:
            listen(self._reducer.units, Listener())

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        self._paths.compare()
        if loss.requires_grad:
            # A call's backward pass has collectives, so it must run even if this rank's loss does not depend on it.
            loss = _AlsoReaching.apply(loss, *chain.from_iterable(self._closings.values()))
        self.in_backward = True
        # On one thread, autograd keeps to the order in which the nodes were made.
        with self._reducer.world.waits, torch.autograd.set_multithreading_enabled(False):
            backward(loss, scale)
            # No hook has sent the gradients of a block that returned None.
            for number, bucket in enumerate(self._reducer.buckets[:-1]):
                if any(parameter in self._grads for parameter in bucket):
                    self._send(number)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        reducer = self._reducer
        if not self.in_backward:  # the micro-batch counts nothing, but the other ranks need it in their collectives
            if not self._closings:
                reducer.root.module(lambda model: 0)
            zero = loss.new_zeros((), requires_grad=True)
            self.backward(zero, zero.detach(), None)
        self._closings.clear()
        if any(parameter.grad is not None for parameter in reducer.parameters):
            raise InputError(
                "The step reads a block's weights outside that block's call, where fsdp has only this rank's rows. "
                "Read them inside its forward method, use the optimizer's weight_decay, or use --strategy exact."
            )
        head = None if self._is_filler else reducer.head(loss, buffer_change)
        self._send(reducer.last_bucket, head)
        return bytes(parameter in self._used for parameter in reducer.parameters)

    def entering(self, unit: Unit) -> None:
        if not (self.in_backward or unit.is_root):
            self._paths.enter(unit.name)

    def entered(self, unit: Unit) -> None:
        self._weights_in_use = [] if unit.is_root or self.in_backward else unit.gathered
        if self._paths.rounds <= _WATCHED_ROUNDS and not self.in_backward:
            self._marks_before_call[unit] = _marks(unit)

    def called(self, unit: Unit, call: Call) -> None:
        reducer = self._reducer
        self._weights_in_use = []
        marks = self._marks_before_call.pop(unit, None)
        if marks is not None and not pytree.same_bits(marks, _marks(unit)):
            reducer.notices.leave_promise(
                f"the step changes a weight of {unit.name}, as max_norm does, and fsdp drops that change"
            )
        passes_gradient_on = any(tensor.requires_grad for tensor in pytree.tensors_in([call.inputs, call.output]))
        needs_backward = unit.is_root or unit in reducer.bucket_of or passes_gradient_on
        if not (needs_backward and call.closing.requires_grad):
            return
        self._paths.note(f"the gradient of {unit.name}")
        bucket = reducer.bucket_of.get(unit, reducer.last_bucket)
        if bucket not in self._scheduled_buckets:
            self._scheduled_buckets.add(bucket)
            call.opening.register_hook(lambda grad: self._send(bucket))  # a backward pass comes to the first call last
        self._closings.setdefault(unit, []).append(call.closing)
        refuse_gradients(unit, call, self)

    def recomputed(self, unit: Unit, output: Any) -> Any:
        if unit not in self._closings and torch.is_tensor(output) and compat.is_view(output):
            output = output.clone()  # an in-place ReLU on a view would drop FSDP's hook
        differentiable = [tensor for tensor in pytree.tensors_in(output) if tensor.requires_grad]
        if differentiable:
            torch.autograd.graph.register_multi_grad_hook(differentiable, partial(self._reentered, unit), mode="any")
        return output

    def has_gradient(self, parameter: nn.Parameter, gathered: torch.Tensor) -> None:
        grad = gathered.grad
        gathered.grad = None  # which leaves FSDP nothing to reduce
        if grad is None or self._is_filler:
            return
        if grad.is_sparse:
            raise InputError(SPARSE_GRADIENT)
        if parameter in self._grads:
            self._grads[parameter].add_(grad)
        else:
            self._grads[parameter] = grad
        self._used.add(parameter)

    def _reentered(self, unit: Unit, grad: Any) -> None:
        """Handle a backward pass through a recomputed call, which only reentrant checkpointing makes."""
        reducer = self._reducer
        reducer.notices.leave_promise(
            "reentrant activation checkpointing may sum in another order under fsdp. Pass use_reentrant=False"
        )
        compat.after_this_backward(unit.module.reshard)  # FSDP forgets that for a block that is called twice
        bucket = reducer.bucket_of.get(unit, reducer.last_bucket)
        if bucket != reducer.last_bucket:
            compat.after_this_backward(partial(self._send, bucket))

    def _send(self, bucket: int, *head: torch.Tensor | None) -> None:
        grads = [self._grads.pop(parameter, None) for parameter in self._reducer.buckets[bucket]]
        self._sends_due += 1
        if self._sends_due > self._sends_made:
            self._sends_made = self._sends_due
            self._reducer.send(bucket, [*grads, *head])


class _AlsoReaching(torch.autograd.Function):
    """Returns the loss as it is, but its backward pass also reaches some empty tensors."""

    @staticmethod
    def forward(context: Any, loss: torch.Tensor, *empty: torch.Tensor) -> torch.Tensor:
        context.grads = [tensor.detach() for tensor in empty]
        return loss.detach()

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return grad, *context.grads


def refuse_gradients(unit: Unit, call: Call, listener: Listener) -> None:
    """Refuse any backward pass through this call but Lockstep's, as nothing would gather the weights again for it."""
    if unit.is_root:
        return

    def refuse(grad: torch.Tensor) -> None:
        if not listener.in_backward:
            raise InputError(
                f"The step takes a gradient through {unit.name}, as a gradient penalty does, but fsdp has freed its "
                "weights by then. Use --strategy exact, with --shard-optimizer for memory."
            )

    for tensor in pytree.tensors_in(call.output):
        if tensor.grad_fn is not None:
            tensor.register_hook(refuse)


def _marks(unit: Unit) -> list[tuple[int, torch.Tensor]]:
    """Return each whole weight's version, and some of its values, since a change through `.data` keeps the version."""
    marks = []
    for weight in unit.gathered:
        stride = 1 + weight.numel() // _SAMPLED_VALUES
        marks.append((compat.version(weight), weight.detach().flatten()[::stride].clone()))
    return marks
