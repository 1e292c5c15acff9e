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
    """Carries out this rank's routes. With several buckets, lanes do so beside the rest of the backward pass."""

    def __init__(self, world: World, link: Link, buckets: Buckets) -> None:
        assert link.group is not None
        self._world = world
        self._group = link.group
        self._uses_nccl = link.backend == "nccl"
        self._buckets = buckets
        self._tags = [next(_tags) for _ in range(1 if self._uses_nccl else _GLOO_LANES)]
        self._ended: SimpleQueue[BaseException | None] = SimpleQueue()
        self._lanes: list[Lane] = []
        if len(buckets.spans) > 1:
            self._lanes = [Lane(link.device, blocks=not self._uses_nccl, ended=self._ended) for _ in self._tags]
        # NCCL's all-gather knows how the GPUs of a node are wired. gloo's would copy everything twice more.
        self._ends_with_all_gather = self._uses_nccl and len(set(world.hosts)) == 1
        self.forget_plan()

    def forget_plan(self) -> None:
        """Let go of the stack's memory. The next `prepare` plans anew."""
        self._planned_count = 0
        self._total = torch.empty(0)
        self._stages: list[list[_Stage]] = []  # for each bucket

    def prepare(self, stack: Sequence[Flat], count: int) -> None:
        """Plan a step of `count` micro-batches, before anything is sent. `stack[0]` will get the total.

        The stack is as the rank's last micro-batch leaves it, so the plan starts with the merges that follow that one.
        """
        if count == self._planned_count:
            return
        self.forget_plan()
        self._total = stack[0].data
        hosts = tuple(self._world.hosts)
        rank = self._world.rank
        bucket_routes = [routes.route(count, hosts, rank, len(span) // ALIGN) for span in self._buckets.spans]
        inbox_length = max(route.inbox for route in bucket_routes) * ALIGN
        inboxes = [self._total.new_empty(inbox_length) for _ in range(max(1, len(self._lanes)))]
        positions = tree.positions_of_rank(count, self._world.size, rank)
        levels_to_merge = positions[-1].merged if positions else range(0)
        for span, route, inbox in zip(self._buckets.spans, bucket_routes, itertools.cycle(inboxes)):
            memory = {level: flat.data[span.start : span.stop] for level, flat in enumerate(stack)}
            memory[routes.INBOX] = inbox
            merges = [(memory[level - 1], memory[level]) for level in levels_to_merge]
            planned = route.stages[:-1] if self._ends_with_all_gather else route.stages
            stages = [_Stage([], [], merges, []), *(_in_tensors(stage, memory) for stage in planned)]
            self._stages.append([stage for stage in stages if any(stage)])
        self._planned_count = count

    def start(self, parameters: Iterable[int]) -> None:
        """Start on the buckets that are complete, now that these parameters have their last gradient in the stack."""
        ready = self._buckets.finish(parameters)
        if ready:
            with self._world.waits:  # NCCL waits for a peer as it first connects to it
                self._submit(ready)

    def complete(self) -> None:
        """Send the rest, and wait for the total. With NCCL only the GPU waits."""
        with self._world.waits:
            if not self._lanes:
                self._sum(0, self._tags[0])
                return
            self._submit(self._buckets.rest())
            for lane in self._lanes:
                lane.end()
            for _ in self._lanes:
                error = self._ended.get()
                if error is not None:
                    raise error
            for lane in self._lanes:
                lane.hand_back()

    def close(self) -> None:
        """End the lanes without waiting for them, as after a failure the other ranks may never answer."""
        for lane in self._lanes:
            lane.end()
            lane.hand_back()
        self.forget_plan()

    def _submit(self, buckets: list[int]) -> None:
        for bucket in buckets:
            lane = bucket % len(self._lanes)
            self._lanes[lane].submit(partial(self._sum, bucket, self._tags[lane]))

    def _sum(self, bucket: int, tag: int) -> None:
        """Run a bucket's stages, which leave its total on every rank."""
        for stage in self._stages[bucket]:
            if stage.sends or stage.receives:
                self._transfer(stage.sends, stage.receives, tag)
            for target, source in stage.adds:
                target.add_(source)
            for target, source in stage.copies:
                target.copy_(source)
        if self._ends_with_all_gather:
            span = self._buckets.spans[bucket]
            total = self._total[span.start : span.stop]
            compat.all_gather_in_place(total, total.view(self._world.size, -1)[self._world.rank], self._group)

    def _transfer(self, sends: list[Transfer], receives: list[Transfer], tag: int) -> None:
        """Send and receive all at once. Messages between two ranks arrive in the order that they were sent."""
        if self._uses_nccl:
            ops = [dist.P2POp(dist.isend, tensor, peer, self._group) for tensor, peer in sends]
            ops += [dist.P2POp(dist.irecv, tensor, peer, self._group) for tensor, peer in receives]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            return
        # gloo sends only from host memory, which matters when ranks share a GPU.
        outgoing = [(tensor.cpu(), peer) for tensor, peer in sends]
        on_host = [tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu") for tensor, _ in receives]
        works = [self._group.recv([buffer], peer, tag) for buffer, (_, peer) in zip(on_host, receives, strict=True)]
        works += [self._group.send([tensor], peer, tag) for tensor, peer in outgoing]
        for work in works:
            work.wait()
        for buffer, (tensor, _) in zip(on_host, receives, strict=True):
            if buffer is not tensor:
                tensor.copy_(buffer)


def _in_tensors(stage: routes.Stage, memory: dict[int, torch.Tensor]) -> _Stage:
    """Turn a stage's places into views of `memory`, which has a tensor for each level."""

    def view(place: routes.Place) -> torch.Tensor:
        return memory[place.level][place.span.start * ALIGN : place.span.stop * ALIGN]

    return _Stage(
        [(view(place), peer) for place, peer in stage.sends],
        [(view(place), peer) for place, peer in stage.receives],
        [(view(target), view(source)) for target, source in stage.adds],
        [(view(target), view(source)) for target, source in stage.copies],
    )
