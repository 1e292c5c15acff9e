"""A run as it stood at one moment, so that the parts of a page agree about a run in progress."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.run.reader import Run
from lockstep.tools.provenance import Launch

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

    @property
    def step(self) -> int:
        return max([(self.summary or {}).get("step") or 0, *self.losses, *(row["step"] for row in self.metrics)])

    @property
    def status(self) -> str:
        """A run with no summary is running or was killed; its folder cannot tell which."""
        return self.summary["status"] if self.summary else "in progress"

    @property
    def seconds(self) -> dict[str, float]:
        return self.timing[-1].get("seconds", {}) if self.timing else {}


def take_snapshots(runs: Sequence[Run]) -> list[Snapshot]:
    names = short_names([run.path for run in runs])
    return [
        Snapshot(run, name, index % COLOURS, run.summary, run.launches(), run.losses(), run.metrics(), run.timing())
        for index, (run, name) in enumerate(zip(runs, names, strict=True))
    ]


def short_names(paths: Sequence[Path]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [str(Path(*each[-depth:])) for each in parts]
