"""Keeping each micro-batch's values on the device, and now and then turning all ranks' into exact means."""

import math
from collections import defaultdict
from typing import NamedTuple

from lockstep.cluster.world import World
from lockstep.compute import metrics
from lockstep.compute.metrics import Metrics, Sums
from lockstep.data.order import MicroBatch
from lockstep.errors import RunError
from lockstep.text import listed


class Fault(NamedTuple):
    step: int
    number: int
    rank: int
    loss: float
    samples: list[int]
    exact: bool  # whether these very samples had it, or only their micro-batch


class MetricBuffer:
    def __init__(self, world: World) -> None:
        self._world = world
        self._entries: list[tuple[int, MicroBatch, Metrics]] = []
        self.names: tuple[str, ...] = ()

    def add(self, step: int, micro: MicroBatch, values: Metrics) -> None:
        self._entries.append((step, micro, values))
        self.names = values.names

    def collect(self) -> tuple[dict[int, Sums], RunError | None]:
        """Each step's sums since the last call, up to the first non-finite loss. All ranks must call this."""
        entries, self._entries = self._entries, []
        own = list(zip(entries, metrics.read([values for _, _, values in entries]), strict=True))
        fault = next((self._fault(*entry, sums) for entry, sums in own if not _is_finite(sums)), None)
        gathered = self._world.all_gather(([(entry[0], sums) for entry, sums in own], fault))
        first = min((fault for _, fault in gathered if fault is not None), default=None)
        parts = defaultdict(list)
        for step, sums in (part for rank_parts, _ in gathered for part in rank_parts):
            if first is None or step < first.step:
                parts[step].append(sums)
        return {step: metrics.add_up(parts[step]) for step in parts}, None if first is None else self._error(first)

    def _fault(self, step: int, micro: MicroBatch, values: Metrics, sums: Sums) -> Fault:
        samples, losses = micro.indices, values.losses
        exact = losses is not None and losses.numel() == micro.size and not bool(losses.isfinite().all())
        if exact and losses is not None:
            samples = samples[~losses.isfinite().reshape(-1).cpu().numpy()]
        return Fault(step, micro.number, self._world.rank, sum(sums["loss"]), samples.tolist(), exact)

    def _error(self, fault: Fault) -> RunError:
        return RunError(
            f"The loss is {fault.loss} at step {fault.step} on rank {fault.rank} ({self._world.hosts[fault.rank]}), "
            f"{'for' if fault.exact else 'in the micro-batch of'} the training samples {listed(fault.samples, 32)}. "
            "No checkpoint holds this step. Check those samples; if they are sound, lower the learning rate or set "
            "clip_grad_norm."
        )


def _is_finite(sums: Sums) -> bool:
    return math.isfinite(sum(sums["loss"]))
