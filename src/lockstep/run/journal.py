"""Keeping each micro-batch's values on the device, and now and then turning all ranks' into exact means."""

import math
from collections import defaultdict
from typing import NamedTuple

from lockstep.cluster.world import World
from lockstep.compute import metrics
from lockstep.compute.metrics import Outcome, Sums
from lockstep.data.plan import MicroBatch
from lockstep.errors import RunError

_SHOWN_SAMPLES = 32


class Fault(NamedTuple):
    step: int
    number: int
    rank: int
    loss: float
    samples: list[int]
    exact: bool  # whether these very samples had it, or only their micro-batch


class Journal:
    def __init__(self, world: World) -> None:
        self._world = world
        self._entries: list[tuple[int, MicroBatch, Outcome]] = []

    def add(self, step: int, micro: MicroBatch, outcome: Outcome) -> None:
        self._entries.append((step, micro, outcome))

    def collect(self) -> tuple[dict[int, Sums], RunError | None]:
        """Each step's sums since the last call, up to the first non-finite loss. All ranks must call this."""
        entries, self._entries = self._entries, []
        own = list(zip(entries, metrics.read([outcome for _, _, outcome in entries]), strict=True))
        fault = next((self._fault(*entry, sums) for entry, sums in own if not _is_finite(sums)), None)
        gathered = self._world.all_gather(([(entry[0], sums) for entry, sums in own], fault))
        first = min((fault for _, fault in gathered if fault is not None), default=None)
        parts = defaultdict(list)
        for step, sums in (part for rank_parts, _ in gathered for part in rank_parts):
            if first is None or step < first.step:
                parts[step].append(sums)
        return {step: metrics.add_up(parts[step]) for step in parts}, None if first is None else self._error(first)

    def _fault(self, step: int, micro: MicroBatch, outcome: Outcome, sums: Sums) -> Fault:
        samples, losses = micro.indices, outcome.losses
        exact = losses is not None and losses.numel() == micro.size and not bool(losses.isfinite().all())
        if exact and losses is not None:
            samples = samples[~losses.isfinite().reshape(-1).cpu().numpy()]
        return Fault(step, micro.number, self._world.rank, sum(sums["loss"]), samples.tolist(), exact)

    def _error(self, fault: Fault) -> RunError:
        shown = ", ".join(map(str, fault.samples[:_SHOWN_SAMPLES]))
        more = f" and {len(fault.samples) - _SHOWN_SAMPLES} more" * (len(fault.samples) > _SHOWN_SAMPLES)
        return RunError(
            f"The loss is {fault.loss} at step {fault.step} on rank {fault.rank} ({self._world.hosts[fault.rank]}), "
            f"{'for' if fault.exact else 'in the micro-batch of'} the training samples {shown}{more}. No checkpoint "
            "holds this step. Check those samples; if they are sound, lower the learning rate or set clip_grad_norm."
        )


def _is_finite(sums: Sums) -> bool:
    return math.isfinite(sum(sums["loss"]))
