"""Keeping each micro-batch's values on the device, and now and then turning all ranks' into exact means."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from lockstep.cluster.world import World
from lockstep.compute import metrics
from lockstep.compute.metrics import Metrics, Sums
from lockstep.data.order import Batch, MicroBatch
from lockstep.optim.update import Stats
from lockstep.text import listed


class StepReport(NamedTuple):
    """What a step has to report besides its micro-batches' values."""

    rates: dict[str, float]
    stats: dict[str, Stats | torch.Tensor]  # for the prefix of each phase that has run
    suspects: list[MicroBatch]  # this rank's micro-batches whose gradient is known not to be finite


class Fault(NamedTuple):
    """Where a loss or a gradient was not finite. The earliest sorts first, and a loss before a gradient."""

    step: int
    in_gradient: bool
    number: int
    text: str


class StepValues(NamedTuple):
    sums: Sums
    fault: Fault | None


class MetricBuffer:
    def __init__(self, world: World) -> None:
        self._world = world
        self._entries: list[tuple[int, str, MicroBatch, Metrics]] = []
        self._reports: list[tuple[Batch, StepReport]] = []

    def add(self, step: int, prefix: str, micro: MicroBatch, values: Metrics) -> None:
        self._entries.append((step, prefix, micro, values))

    def end_step(self, batch: Batch, report: StepReport) -> None:
        self._reports.append((batch, report))

    def returned(self) -> set[str]:
        """The names of the values that are waiting."""
        return {prefix + name for _, prefix, _, values in self._entries for name in values.names}

    def collect(self) -> dict[int, StepValues]:
        """The values of each step since the last call. All ranks must call this. It waits for the device."""
        entries, reports, self._entries, self._reports = self._entries, self._reports, [], []
        own, faults = [], []
        for (step, prefix, micro, values), sums in zip(entries, metrics.read([e[3] for e in entries]), strict=True):
            own.append((step, {prefix + name: pair for name, pair in sums.items()} if prefix else sums))
            if not math.isfinite(loss := sum(sums["loss"])):
                faults.append(Fault(step, False, micro.number, self._bad_loss(step, prefix, loss, micro, values)))
        for batch, report in reports:
            faults += [self._bad_gradient(batch, micro) for micro in report.suspects]
        parts, first = defaultdict(list), dict[int, Fault]()
        for theirs, their_faults in self._world.all_gather((own, faults)):
            for step, sums in theirs:
                parts[step].append(sums)
            first |= {fault.step: min(fault, first.get(fault.step, fault)) for fault in sorted(their_faults)[::-1]}
        on_device = [stats for _, report in reports for stats in report.stats.values() if torch.is_tensor(stats)]
        read = iter(torch.stack([stats.double() for stats in on_device]).tolist() if on_device else ())
        collected = {}
        for batch, report in reports:
            step, sums = batch.step + 1, metrics.add_up(parts[batch.step + 1])
            for prefix, held in report.stats.items():
                stats = held if isinstance(held, Stats) else Stats(*next(read))
                if math.isfinite(stats.gradient_norm):
                    sums.setdefault(f"{prefix}grad_norm", (stats.gradient_norm, 1.0))
                if stats.nonfinite and step not in first:
                    first[step] = self._bad_gradient(batch, None)
            collected[step] = StepValues(sums, first.get(step))
        return collected

    def _bad_loss(self, step: int, prefix: str, loss: float, micro: MicroBatch, values: Metrics) -> str:
        samples, losses = micro.indices, values.losses
        if exact := losses is not None and losses.numel() == micro.size and not bool(losses.isfinite().all()):
            samples = samples[~losses.isfinite().reshape(-1).cpu().numpy()]  # type: ignore[union-attr]
        return (
            f"The {prefix}loss is {loss} at step {step} on rank {self._world.rank} ({self._world.host}), "
            f"{'for' if exact else 'in the micro-batch of'} the training samples {listed(samples.tolist(), 32)}."
        )

    def _bad_gradient(self, batch: Batch, micro: MicroBatch | None) -> Fault:
        samples = [index for part in ([micro] if micro else batch.micro_batches) for index in part.indices.tolist()]
        where = f"on rank {self._world.rank} ({self._world.host}), in the micro-batch" if micro else "in the batch"
        text = (
            f"The gradient is not finite at step {batch.step + 1}, although the loss is, {where} of the training "
            f"samples {listed(samples, 128)}. Look for sqrt, log, pow or a division at 0 in the step."
        )
        return Fault(batch.step + 1, True, micro.number if micro else 0, text)
