"""Keeping each micro-batch's values on the device, and now and then turning all ranks' into exact means."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lockstep.cluster.world import World
from lockstep.compute import metrics
from lockstep.compute.metrics import Metrics, Sums
from lockstep.data.order import Batch, MicroBatch
from lockstep.optim.update import NO_CHECKSUMS, Stats
from lockstep.text import listed

_Key = tuple[int, str, int]  # the step, the phase's prefix and the micro-batch's number
_Entry = tuple[int, str, MicroBatch, Metrics]  # the step, the phase's prefix, the micro-batch and its values


class StepReport(NamedTuple):
    """What a step has to report besides its micro-batches' values."""

    rates: dict[str, float]
    stats: dict[str, Stats | torch.Tensor]  # for the prefix of each phase that has run
    suspects: list[MicroBatch]  # this rank's micro-batches whose gradient is known not to be finite


class Fault(NamedTuple):
    """Where a loss or a gradient was not finite. The earliest sorts first, and a loss before a gradient."""

    step: int
    in_gradient: bool
    number: int  # of the micro-batch
    text: str


class StepValues(NamedTuple):
    """A step's values, added up over all ranks, and its first fault."""

    sums: Sums
    fault: Fault | None
    checksums: tuple[int, int] | None  # of its gradient and its new weights, if it has made an update that has them


class MetricBuffer:
    """Holds the values of the steps since the last report, so that no step has to wait for the device.

    A rank's values stay on its device until it packs them. Every rank then unpacks those of all ranks.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._entries: list[_Entry] = []
        self._suspects: list[Fault] = []
        self._reports: list[tuple[Batch, StepReport]] = []
        # Of all ranks. A micro-batch that is run again, for a rank that has been lost, must still count once.
        self._sums: dict[_Key, Sums] = {}
        self._faults: list[Fault] = []

    def add(self, step: int, prefix: str, micro: MicroBatch, values: Metrics) -> None:
        """Keep a micro-batch's values. `prefix` is that of its phase."""
        self._entries.append((step, prefix, micro, values))

    def end_step(self, batch: Batch, report: StepReport) -> None:
        self._reports.append((batch, report))
        for micro in report.suspects:
            self._suspects.append(self._gradient_fault(batch, micro))

    def returned(self) -> set[str]:
        """Return the names of the values that are waiting."""
        on_device = {prefix + name for _, prefix, _, values in self._entries for name in values.names}
        return on_device.union(*self._sums.values())

    def pack(self) -> Any:
        """Return the values that this rank has not sent yet. This waits for the device."""
        sums, faults = self._read_micro_batches(self._entries)
        return sums, faults + self._suspects

    def unpack(self, packed_by_rank: list[Any]) -> None:
        """Take in what each rank has packed, this one included."""
        self._entries = []
        self._suspects = []
        for sums, faults in packed_by_rank:
            self._sums |= sums
            self._faults += faults

    def collect(self) -> dict[int, StepValues]:
        """Return the values of each step since the last call, which must all be unpacked. It waits for the device."""
        sums_by_step: dict[int, list[Sums]] = defaultdict(list)
        for (step, _, _), sums in self._sums.items():
            sums_by_step[step].append(sums)
        first_faults: dict[int, Fault] = {}
        for fault in self._faults:
            first_faults[fault.step] = min(fault, first_faults.get(fault.step, fault))
        reports = self._reports
        self._reports = []
        self._sums = {}
        self._faults = []

        collected = {}
        stats_by_step = _read_stats([report for _, report in reports])
        for (batch, _), stats_by_phase in zip(reports, stats_by_step, strict=True):
            step = batch.step + 1
            sums = metrics.add_up(sums_by_step[step])
            for prefix, stats in stats_by_phase.items():
                if math.isfinite(stats.gradient_norm):
                    sums.setdefault(f"{prefix}grad_norm", (stats.gradient_norm, 1.0))
                if stats.nonfinite and step not in first_faults:
                    first_faults[step] = self._gradient_fault(batch, None)
            collected[step] = StepValues(sums, first_faults.get(step), checksums_of_step(stats_by_phase.values()))
        return collected

    def _read_micro_batches(self, entries: list[_Entry]) -> tuple[dict[_Key, Sums], list[Fault]]:
        """Return the sums of each of this rank's micro-batches, and the faults in their losses."""
        all_sums = metrics.read([values for _, _, _, values in entries])
        sums_by_key = {}
        faults = []
        for (step, prefix, micro, values), sums in zip(entries, all_sums, strict=True):
            loss = sum(sums["loss"])  # the total and the count, as either may be at fault
            if not math.isfinite(loss):
                faults.append(self._loss_fault(step, prefix, loss, micro, values))
            named = {prefix + name: pair for name, pair in sums.items()} if prefix else sums
            sums_by_key[step, prefix, micro.number] = named
        return sums_by_key, faults

    def _loss_fault(self, step: int, prefix: str, loss: float, micro: MicroBatch, values: Metrics) -> Fault:
        samples = micro.indices
        relation = "in the micro-batch of"
        if values.losses is not None and values.losses.numel() == micro.size:
            is_nonfinite = ~values.losses.isfinite().reshape(-1).cpu().numpy()
            if is_nonfinite.any():
                samples = samples[is_nonfinite]
                relation = "for"
        noun = "sample" if len(samples) == 1 else "samples"
        text = (
            f"The {prefix}loss is {loss} at step {step} on rank {self._world.rank} ({self._world.host}), "
            f"{relation} the training {noun} {listed(samples.tolist(), 32)}."
        )
        return Fault(step, False, micro.number, text)

    def _gradient_fault(self, batch: Batch, micro: MicroBatch | None) -> Fault:
        """Describe a gradient that is not finite. Without `micro`, it is not known which micro-batch gave it."""
        suspects = [micro] if micro else batch.micro_batches
        samples = [index for suspect in suspects for index in suspect.indices.tolist()]
        where = f"on rank {self._world.rank} ({self._world.host}), in the micro-batch" if micro else "in the batch"
        text = (
            f"The gradient is not finite at step {batch.step + 1}, although the loss is, {where} of the training "
            f"samples {listed(samples, 128)}. Look for sqrt, log, pow or a division at 0 in the step."
        )
        return Fault(batch.step + 1, True, micro.number if micro else 0, text)


def checksums_of_step(phases: Iterable[Stats]) -> tuple[int, int] | None:
    """Join the checksums of a step's phases. Return None if there are none, or if the step was not finite."""
    of_gradient = 0
    of_weights = 0
    for stats in phases:
        if stats.nonfinite:
            return None
        of_gradient = (3 * of_gradient + stats.checksums[0]) % 2**64
        of_weights = (3 * of_weights + stats.checksums[1]) % 2**64
    return None if (of_gradient, of_weights) == NO_CHECKSUMS else (of_gradient, of_weights)


def _read_stats(reports: list[StepReport]) -> list[dict[str, Stats]]:
    """Return each report's statistics as numbers. Those that are on the device come over in one copy."""
    on_device = [stats for report in reports for stats in report.stats.values() if torch.is_tensor(stats)]
    rows = iter(Stats.read(on_device))

    def on_host(stats: Stats | torch.Tensor) -> Stats:
        return stats if isinstance(stats, Stats) else next(rows)

    return [{prefix: on_host(stats) for prefix, stats in report.stats.items()} for report in reports]
