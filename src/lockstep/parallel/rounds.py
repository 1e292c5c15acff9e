"""The step of `ddp` and `fsdp`, whose engines need every rank to run equally many forward and backward passes."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.forward import allow_nondeterminism, backward
from lockstep.compute.metrics import Outcome
from lockstep.data.plan import MicroBatch, share
from lockstep.data.seeds import reseed
from lockstep.errors import InputError
from lockstep.parallel.strategy import Job
from lockstep.parallel.waits import Waits


class Rounds:
    """A rank that is short of micro-batches makes up the number with fillers, whose loss is multiplied by zero."""

    gain = 1  # undoes an engine's division by the number of ranks

    def __init__(self, model: nn.Module, world: World, link: Link) -> None:
        self._model, self._world, self._link = model, world, link
        self._job: Job | None = None
        self._waits = Waits()
        self._filling = 0.0  # seconds spent loading fillers, which is no sign of a slow rank

    def share(self, count: int) -> list[int | None]:
        mine = share(count, self._world.size, self._world.rank)
        return [*mine, *[None] * (-(-count // self._world.size) - len(mine))]

    def start(self, job: Job | None) -> None:
        self._model.zero_grad()
        self._job, self._buffers = job, Buffers(self._model)
        allow_nondeterminism()  # a micro-batch that failed halfway could not be run again here

    def gradients(self, work: Iterator[tuple[MicroBatch, Any]], count: int, examples: int, epoch: int) -> torch.Tensor:
        job, rounds = self._job, len(self.share(count))
        assert job is not None
        self._model.zero_grad()
        self._buffers.begin(count)
        sums = torch.zeros(self._buffers.size + 2, dtype=torch.float64, device=self._link.device)
        for number in range(rounds):
            began = time.perf_counter()
            micro, raw = next(work)
            self._filling += (time.perf_counter() - began) * micro.filler
            reseed(micro.seed, self._link.device)
            self._waits.take()
            with self._round(last=number == rounds - 1, filler=micro.filler):
                loss, outcome = self._forward(partial(job.forward, size=micro.size), job.feed.batch(raw))
                if not loss.requires_grad and outcome.row[1] == 0:
                    raise InputError(
                        "Under ddp and fsdp, even a micro-batch that counts nothing must call the model. "
                        "Return Weighted(losses * mask, mask), or use --strategy exact."
                    )
                self._waits.begin()
                backward(loss, job.backward_scale * (0 if micro.filler else self.gain))
                self._waits.end()
            if micro.filler:
                self._buffers.reset()
                continue
            self._buffers.rebind()
            if (change := self._buffers.take_change(micro.number, micro.size)) is not None:
                sums[:-2] += change
            sums[-2:] += outcome.row[:2]
            job.report(micro, outcome, self._waits.take() + self._filling)
            self._filling = 0.0
        dist.all_reduce(sums, group=self._link.group)
        self._buffers.finish(sums[:-2], examples, self._link.group)
        return sums[-2:]

    def _forward(self, function: Callable[..., Any], batch: Any) -> tuple[torch.Tensor, Outcome]:
        """Run `function(model, batch)` through the engine's wrapper."""
        raise NotImplementedError

    def _round(self, last: bool, filler: bool) -> AbstractContextManager[Any]:
        return nullcontext()
