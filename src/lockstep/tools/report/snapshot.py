"""A run as it stood at one moment, so that the parts of a page agree about a run in progress."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.run import lineage
from lockstep.run.reader import Run
from lockstep.tools.provenance import Launch
from lockstep.tools.report.spikes import Spike, find_spikes

COLOURS = 8  # in page.css


@dataclass(frozen=True)
class Snapshot:
    run: Run
    name: str
    colour: int
    summary: dict[str, Any] | None
    launches: list[Launch]
    losses: dict[int, float]
    metrics: list[dict[str, Any]]
    timing: list[dict[str, Any]]
    fork: lineage.Fork | None

    @property
    def start(self) -> int:
        """Return the number of steps that were done before this run's first, by the parent of a branch."""
        return self.fork.step if self.fork else 0

    @cached_property
    def step(self) -> int:
        logged = [*self.losses, *(row["step"] for row in self.metrics)]
        return max([self.start, (self.summary or {}).get("step") or 0, *logged])

    @cached_property
    def spikes(self) -> list[Spike]:
        """Return the spikes in the loss.

        A branch often begins just before one, so its first steps are judged by its parent's last.
        """
        losses = self.losses
        with suppress(InputError):
            losses = lineage.losses(self.run) | losses if self.fork else losses
        return [spike for spike in find_spikes(losses, after=self.start) if spike.peak_step in self.losses]

    @cached_property
    def skipped(self) -> list[int]:
        """Return the steps that were skipped.

        A skipped step has no loss. Nor has one that counted nothing, which only a full summary tells apart.
        """
        steps = sorted(step for step, loss in self.losses.items() if math.isnan(loss))
        if not self.summary or self.status == "failed":
            return steps
        return sorted(set(steps).intersection(self.summary.get("skipped_steps", ())))

    @property
    def has_incidents(self) -> bool:
        return bool(self.spikes or self.skipped)

    def parent_among(self, runs: Sequence["Snapshot"]) -> "Snapshot | None":
        return next((run for run in runs if self.fork and run is not self and run.run.id == self.fork.parent_id), None)

    @property
    def status(self) -> str:
        """Return the run's status in words.

        A run with no summary is running or was killed; its folder cannot tell which.
        """
        return self.summary["status"] if self.summary else "in progress"

    @property
    def seconds(self) -> dict[str, float]:
        return self.timing[-1].get("seconds", {}) if self.timing else {}


def take_snapshots(runs: Sequence[Run]) -> list[Snapshot]:
    snapshots = []
    for index, (run, name) in enumerate(zip(runs, short_names([run.location for run in runs]), strict=True)):
        records = run.summary, run.launches(), run.losses(), run.metrics(), run.timing()
        snapshots.append(Snapshot(run, name, index % COLOURS, *records, lineage.fork_of(run)))
    return snapshots


def short_names(paths: Sequence[Path | str]) -> list[str]:
    """Return the folders' names, with as many parents as it takes to tell them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [str(Path(*each[-depth:])) for each in parts]
