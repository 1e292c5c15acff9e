"""The `ddp` strategy: DistributedDataParallel, which sends gradients while the backward pass still runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lockstep import compat
from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.step_function import Caller
from lockstep.config import Config
from lockstep.data.order import Batch, MicroBatch, share
from lockstep.parallel.ddp.batchnorm import SyncBatchNorm
from lockstep.parallel.ddp.rounds import RoundsReducer
from lockstep.parallel.strategy import Engine, Reducer


class DdpEngine(Engine):
    needs_fillers = True
    can_be_audited = False  # DDP's hooks expect its own passes

    def __init__(self, model: nn.Module, world: World, link: Link, config: Config) -> None:
        self.model, self.world, self.link = model.to(link.device), world, link
        self._config = config

    def share(self, batch: Batch) -> list[MicroBatch]:
        """A rank that is short of micro-batches makes up the number with fillers, whose loss is multiplied by zero."""
        numbers = share(len(batch.micro_batches), self.world.size, self.world.rank)
        rounds = -(-len(batch.micro_batches) // self.world.size)
        fillers = [batch.micro_batches[0]._replace(filler=True)] * (rounds - len(numbers))
        return batch.micro_batches[numbers.start : numbers.stop] + fillers

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        config, group = self._config, self.link.group
        options = {"find_unused_parameters": config.find_unused_parameters, "gradient_as_bucket_view": True}
        # DDP sums the gradients of whatever is trainable when it is made.
        others = {parameter for parameter in self.model.parameters() if parameter.requires_grad} - set(parameters)
        with ExitStack() as thawing:
            for parameter in others:
                thawing.callback(parameter.requires_grad_(False).requires_grad_, True)
            ddp = compat.wrap_in_ddp(Caller(self.model), process_group=group, **options)
        if config.grad_compression != "none":
            hook = default_hooks.fp16_compress_hook if config.grad_compression == "fp16" else _bf16_hook
            ddp.register_comm_hook(group, hook)
        return _DdpReducer(parameters, buffers, self.world, self.link, ddp, config.sync_batchnorm)


class _DdpReducer(RoundsReducer):
    def __init__(
        self, parameters: list[nn.Parameter], buffers: Buffers, world: World, link: Link, ddp: Any, sync: bool
    ) -> None:
        super().__init__(parameters, buffers, world, link, ddp, gain=world.size)
        self._sync_batchnorm = sync

    @contextmanager
    def around(self, last: bool, filler: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if not last:
                stack.enter_context(self.wrapper.no_sync())
            if self._sync_batchnorm:
                stack.enter_context(SyncBatchNorm(self.link.group, not filler, self.world.waits))
            yield

    def close(self) -> None:
        compat.remove_ddp_hooks(self.wrapper)


def _bf16_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    # DDP knows torch's hook by its name, and then refuses it on anything but NCCL. gloo sums bf16 as well.
    return default_hooks.bf16_compress_hook(group, bucket)
