"""The `ddp` strategy: DistributedDataParallel, which sends gradients while the backward pass still runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from lockstep import compat
from lockstep.cluster.world import Link, World
from lockstep.compute.forward import Caller
from lockstep.compute.metrics import Outcome
from lockstep.config import Config
from lockstep.parallel.rounds import Rounds
from lockstep.parallel.strategy import Job
from lockstep.parallel.sync_batchnorm import SyncBatchNorm


class Ddp(Rounds):
    def __init__(self, model: nn.Module, config: Config, world: World, link: Link) -> None:
        super().__init__(model, world, link)
        self._config, self.gain = config, world.size
        self._ddp: DistributedDataParallel | None = None

    def start(self, job: Job | None) -> None:
        super().start(job)
        if self._ddp is not None:
            compat.remove_ddp_hooks(self._ddp)
            self._ddp = None
        if job is None:
            return
        self._ddp = compat.wrap_in_ddp(
            Caller(self._model),
            process_group=self._link.group,
            find_unused_parameters=self._config.find_unused_parameters,
            gradient_as_bucket_view=True,
        )
        if self._config.grad_compression != "none":
            hook = default_hooks.fp16_compress_hook if self._config.grad_compression == "fp16" else _bf16_hook
            self._ddp.register_comm_hook(self._link.group, hook)

    def _forward(self, function: Callable[..., Any], batch: Any) -> tuple[torch.Tensor, Outcome]:
        assert self._ddp is not None
        return self._ddp(function, batch)

    @contextmanager
    def _round(self, last: bool, filler: bool) -> Iterator[None]:
        assert self._ddp is not None
        with ExitStack() as stack:
            if not last:
                stack.enter_context(self._ddp.no_sync())
            if self._config.sync_batchnorm:
                stack.enter_context(SyncBatchNorm(self._link.group, not filler, self._waits))
            yield

    def inference(self) -> AbstractContextManager[Callable[..., Any]]:
        return nullcontext(Caller(self._model))


def _bf16_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    # DDP knows torch's hook by its name, and then refuses it on anything but NCCL. gloo sums bf16 as well.
    return default_hooks.bf16_compress_hook(group, bucket)
