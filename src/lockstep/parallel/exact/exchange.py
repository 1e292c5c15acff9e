"""Finishing the fixed sum across ranks, bucket by bucket, along the routes of `routes.py`."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import torch
import torch.distributed as dist

from lockstep import compat
from lockstep.cluster.world import Link, World
from lockstep.parallel import tree
from lockstep.parallel.exact import routes
from lockstep.parallel.exact.buckets import Buckets
from lockstep.parallel.exact.lanes import Lane
from lockstep.parallel.flat import ALIGN, Flat

Transfer = tuple[torch.Tensor, int]  # what to send or to fill, and the peer
Pair = tuple[torch.Tensor, torch.Tensor]  # a target and a source

_GLOO_LANES = 2  # while one sums or waits for its peer, the other keeps the wire busy
# No two lanes share a tag, so what a failed step has left under way never reaches a later Trainer.
_tags = itertools.count(1)


class _Stage(NamedTuple):
    """A `routes.Stage`, in tensors."""

    sends: list[Transfer]
    receives: list[Transfer]
    adds: list[Pair]
    copies: list[Pair]


class Exchange:
    def __init__(self, world: World, link: Link, buckets: Buckets) -> None:
        assert link.group is not None
        self._world, self._group, self._nccl, self._buckets = world, link.group, link.backend == "nccl", buckets
        self._ended: SimpleQueue[BaseException | None] = SimpleQueue()
        self._tags = [next(_tags) for _ in range(1 if self._nccl else _GLOO_LANES)]
        self._lanes = [Lane(link.device, not self._nccl, self._ended) for _ in self._tags if len(buckets.spans) > 1]
        # NCCL's own all-gather knows how the GPUs of a node are wired. gloo's would copy everything twice more.
        self._gathers = self._nccl and len(set(world.hosts)) == 1
        self._count, self._total = 0, torch.empty(0)
        self._stages: list[list[_Stage]] = []  # for each bucket

    def prepare(self, stack: Sequence[Flat], count: int) -> None:
        """Before anything is sent in a step of `count` micro-batches. `stack[0]` will get the total.

        The stack is as the rank's last micro-batch leaves it, before the merges that follow that one.
        """
        if count == self._count:
            return
        world, self._total, self._stages = self._world, stack[0].data, []
        planned = [
            routes.route(count, tuple(world.hosts), world.rank, len(span) // ALIGN) for span in self._buckets.spans
        ]
        length = max(own.inbox for own in planned) * ALIGN
        inboxes = [self._total.new_empty(length) for _ in range(max(1, len(self._lanes)))]
        last = tree.own_positions(count, world.size, world.rank)[-1:]
        merged = [level for place in last for level in place.merged]
        for span, own, inbox in zip(self._buckets.spans, planned, itertools.cycle(inboxes)):
            sums = {level: flat.data[span.start : span.stop] for level, flat in enumerate(stack)}
            merges = _Stage([], [], [(sums[level - 1], sums[level]) for level in merged], [])
            stages = own.stages[:-1] if self._gathers else own.stages
            bound = [merges, *(_in_tensors(stage, sums | {routes.INBOX: inbox}) for stage in stages)]
            self._stages.append([stage for stage in bound if any(stage)])
        self._count = count

    def start(self, parameters: Iterable[int]) -> None:
        """These parameters have their last gradient in the stack, so send the buckets that they complete."""
        if ready := self._buckets.finish(parameters):
            with self._world.waits:  # NCCL waits for a peer as it first connects to it
                self._submit(ready)

    def complete(self) -> None:
        """Send the rest, and wait for the total. With NCCL only the GPU waits."""
        with self._world.waits:
            if not self._lanes:
                return self._sum(0, self._tags[0])
            self._submit(self._buckets.rest())
            for lane in self._lanes:
                lane.end()
            for lane_error in (self._ended.get() for _ in self._lanes):
                if lane_error is not None:
                    raise lane_error
            for lane in self._lanes:
                lane.hand_back()

    def close(self) -> None:
        """It does not wait: after a failure, the other ranks may never answer."""
        for lane in self._lanes:
            lane.end()
            lane.hand_back()
        self._count, self._total, self._stages = 0, torch.empty(0), []

    def _submit(self, buckets: list[int]) -> None:
        for bucket in buckets:
            number = bucket % len(self._lanes)
            self._lanes[number].submit(partial(self._sum, bucket, self._tags[number]))

    def _sum(self, bucket: int, tag: int) -> None:
        for stage in self._stages[bucket]:
            if stage.sends or stage.receives:
                self._transfer(stage.sends, stage.receives, tag)
            for target, source in stage.adds:
                target.add_(source)
            for target, source in stage.copies:
                target.copy_(source)
        if self._gathers:
            span = self._buckets.spans[bucket]
            total = self._total[span.start : span.stop]
            compat.all_gather_in_place(total, total.view(self._world.size, -1)[self._world.rank], self._group)

    def _transfer(self, sends: list[Transfer], receives: list[Transfer], tag: int) -> None:
        """Messages between two ranks arrive in the order that they were sent."""
        if self._nccl:
            ops = [dist.P2POp(dist.isend, tensor, peer, self._group) for tensor, peer in sends]
            ops += [dist.P2POp(dist.irecv, tensor, peer, self._group) for tensor, peer in receives]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            return
        # gloo sends only from host memory, which matters when ranks share a GPU.
        outgoing = [(tensor.cpu(), peer) for tensor, peer in sends]
        landing = [tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu") for tensor, _ in receives]
        works = [self._group.recv([box], peer, tag) for box, (_, peer) in zip(landing, receives, strict=True)]
        works += [self._group.send([tensor], peer, tag) for tensor, peer in outgoing]
        for work in works:
            work.wait()
        for box, (tensor, _) in zip(landing, receives, strict=True):
            if box is not tensor:
                tensor.copy_(box)


def _in_tensors(stage: routes.Stage, memory: dict[int, torch.Tensor]) -> _Stage:
    def view(place: routes.Place) -> torch.Tensor:
        return memory[place.level][place.span.start * ALIGN : place.span.stop * ALIGN]

    return _Stage(
        [(view(place), peer) for place, peer in stage.sends],
        [(view(place), peer) for place, peer in stage.receives],
        [(view(target), view(source)) for target, source in stage.adds],
        [(view(target), view(source)) for target, source in stage.copies],
    )
