"""The engine and the reducer of `ddp`, on several processes.

DistributedDataParallel needs every rank to run equally many forward and backward passes. So a step goes in rounds, and
a rank that has no micro-batch left for the last round runs a filler, whose loss is multiplied by zero.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lockstep import compat
from lockstep.cluster.world import Link, World
from lockstep.compute import determinism
from lockstep.compute.buffers import Buffers, Role
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import Slot, backward
from lockstep.compute.step_function import Caller
from lockstep.config import Config
from lockstep.data.order import Batch, MicroBatch, share
from lockstep.errors import InputError
from lockstep.parallel.ddp.batchnorm import SyncBatchNorm
from lockstep.parallel.strategy import Engine, Reducer, count_rounds, with_fillers


class DdpEngine(Engine):
    """Wraps the model in a DistributedDataParallel for each phase."""

    needs_fillers = True
    can_be_audited = False  # DDP's hooks expect only the passes that go through DDP

    def __init__(self, model: nn.Module, world: World, link: Link, config: Config) -> None:
        self._model = model.to(link.device)
        self._world = world
        self._link = link
        self._config = config

    def share(self, batch: Batch) -> list[MicroBatch]:
        numbers = share(len(batch.micro_batches), self._world.size, self._world.rank)
        return with_fillers(batch.micro_batches[numbers.start : numbers.stop], batch, self._world.size)

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        config = self._config
        # DDP sums the gradients of whatever is trainable when it is made, so other phases' parameters are frozen then.
        trainable = {parameter for parameter in self._model.parameters() if parameter.requires_grad}
        with ExitStack() as unfreezing:
            for parameter in trainable - set(parameters):
                parameter.requires_grad_(False)
                unfreezing.callback(parameter.requires_grad_, True)
            ddp = compat.wrap_in_ddp(
                Caller(self._model),
                process_group=self._link.group,
                find_unused_parameters=config.find_unused_parameters,
                gradient_as_bucket_view=True,
            )
        if config.grad_compression != "none":
            hook = default_hooks.fp16_compress_hook if config.grad_compression == "fp16" else _bf16_hook
            ddp.register_comm_hook(self._link.group, hook)
        return _DdpReducer(parameters, buffers, self._world, self._link, ddp, config.sync_batchnorm)


def _bf16_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    # DDP knows torch's hook by its name, and then refuses it on anything but NCCL. gloo sums bf16 as well.
    return default_hooks.bf16_compress_hook(group, bucket)


class _DdpReducer:
    """Lets DDP sum the gradients in `.grad`, and sums the loss and the buffers' changes itself."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        buffers: Buffers,
        world: World,
        link: Link,
        ddp: Any,
        sync_batchnorm: bool,
    ) -> None:
        assert link.group is not None
        self.world = world
        self.group = link.group
        self.ddp = ddp
        self.sync_batchnorm = sync_batchnorm
        self.used = b""  # DDP finds out itself which parameters have a gradient
        self._parameters = parameters
        self._buffers = buffers
        self._sums = torch.zeros(buffers.size + 2, dtype=torch.float64, device=link.device)
        self.buffer_change = self._sums[:-2]
        self.loss = self._sums[-2:]
        self._count = 0
        self._rounds_left = 0
        determinism.relax()  # a micro-batch that failed halfway could not be run again here

    def begin(self, batch: Batch) -> None:
        self._count = len(batch.micro_batches)
        self._rounds_left = count_rounds(batch, self.world.size)
        self._sums.zero_()
        for parameter in self._parameters:
            parameter.grad = None

    def slot(self, micro: MicroBatch) -> Slot:
        self._rounds_left -= 1
        role = Role.of(micro.number, self._count)
        return _Round(self, role, is_last=self._rounds_left == 0, is_filler=micro.filler)

    def add(self, used: bytes) -> None:
        pass

    def exchange(self) -> None:
        pass

    def finish(self, used: bytes) -> Total:
        averaging = self._count > 1
        dist.all_reduce(self._sums, group=self.group)
        self._buffers.share(self.group, averaging)
        grads = [parameter.grad for parameter in self._parameters]
        used = bytes(grad is not None for grad in grads)
        return Total(self._parameters, grads, used, self.loss, self._buffers, self.buffer_change, averaging)

    def abandon(self) -> None:
        pass  # only DDP's backward pass could release the others

    def close(self) -> None:
        compat.remove_ddp_hooks(self.ddp)


class _Round(Slot):
    """One forward and backward pass through DDP. Only the last round of a step sends the gradients."""

    def __init__(self, reducer: _DdpReducer, role: Role, is_last: bool, is_filler: bool) -> None:
        self.role = role
        self.wrapper = reducer.ddp
        self._reducer = reducer
        self._is_last = is_last
        self._is_filler = is_filler
        self._has_run_backward = False

    @contextmanager
    def collecting(self) -> Iterator[None]:
        reducer = self._reducer
        with ExitStack() as stack:
            if not self._is_last:
                stack.enter_context(reducer.ddp.no_sync())
            if reducer.sync_batchnorm:
                stack.enter_context(SyncBatchNorm(reducer.group, self._is_filler, reducer.world.waits))
            yield

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        world = self._reducer.world
        factor = 0 if self._is_filler else world.size  # DDP divides by the number of ranks, and a sum is wanted
        with world.waits:
            backward(loss, scale * factor, only)
        self._has_run_backward = True

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        if not self._has_run_backward:
            raise InputError(
                "Under ddp, even a micro-batch that counts nothing must call the model. "
                "Return Weighted(losses * mask, mask), or use --strategy exact."
            )
        if not self._is_filler:
            self._reducer.loss.add_(loss)
            if buffer_change is not None:
                self._reducer.buffer_change.add_(buffer_change)
        return b""
