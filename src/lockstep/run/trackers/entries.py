"""What a tracker is given: rows as they come, and the run folder's history when a launch starts."""

import json
import math
import numbers
import os
import queue
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from lockstep.run import layout, summary

TIMING = "timing"
_LOGS = (layout.METRICS, layout.TIMING)


class Entry(NamedTuple):
    """One row of numbers, or one picture."""

    step: int
    group: str  # a split, "timing", or a picture's name
    values: dict[str, float]  # by full name, such as "val/loss"
    picture: str | None  # a PNG file
    time: float


class Sink(Protocol):
    """A tracker. Built from a `Start`, it holds that history once and only once."""

    def write(self, entries: list[Entry]) -> None: ...

    def close(self) -> None: ...


def batches(entries: "queue.SimpleQueue[Entry | None]") -> Iterator[list[Entry]]:
    """Yield whatever has queued up since the last batch, until None comes."""
    batch = []
    for entry in iter(entries.get, None):
        batch.append(entry)
        if entries.empty():
            yield batch
            batch = []
    if batch:
        yield batch


def scalar_entry(step: int, split: str, row: dict[str, Any], time: float) -> Entry:
    """Return the finite numbers of a row. A row in memory gives the same as that row read from disk."""
    skip = ("step", "time") if split == TIMING else ("step",)
    values = {
        f"{split}/{name}": float(value)
        for name, value in row.items()
        if name not in skip and isinstance(value, numbers.Real) and math.isfinite(value)
    }
    return Entry(step, split, values, None, time)


def picture_entry(step: int, path: Path, time: float) -> Entry:
    # The folder's name is all that a later launch will know of the picture's name.
    return Entry(step, path.parent.name, {}, os.path.abspath(path), time)


@dataclass
class Start:
    """The run as a launch found it. It holds plain values, as it is also sent to another process."""

    run_dir: str
    run_id: str
    step: int
    config: dict[str, Any]
    sizes: dict[str, int]  # of the logs: whatever lies beyond comes as new rows
    pictures: list[tuple[int, str]]  # each with its step

    @classmethod
    def now(cls, run_dir: Path, run_id: str, step: int, config: dict[str, Any]) -> "Start":
        """Describe the run folder as it is now."""
        folder = Path(os.path.abspath(run_dir))
        sizes = {name: (folder / name).stat().st_size for name in _LOGS if (folder / name).exists()}
        pictures = [(taken, str(path)) for taken, path in layout.pictures(folder)]
        plain_config = json.loads(json.dumps(config, default=str))
        return cls(str(folder), run_id, step, plain_config, sizes, pictures)

    def history(self) -> list[Entry]:
        """Return everything that the run folder held, in step order."""
        entries = [scalar_entry(row["step"], TIMING, row, row.get("time", 0.0)) for row in self._rows(layout.TIMING)]
        entries += [scalar_entry(row["step"], row["split"], row, 0.0) for row in self._rows(layout.METRICS)]
        entries += [picture_entry(step, Path(path), 0.0) for step, path in self.pictures]
        entries.sort(key=lambda entry: entry.step)

        # Only timing rows have a time. The others take that of the last one before them.
        time = next((entry.time for entry in entries if entry.time), os.path.getmtime(self.run_dir))
        for index, entry in enumerate(entries):
            time = entry.time or time
            entries[index] = entry._replace(time=time)
        return [entry for entry in entries if entry.values or entry.picture]

    def ending(self) -> Literal["FINISHED", "KILLED", "FAILED"]:
        """Return how the launch has ended, in MLflow's words. One that a signal has stopped or killed is KILLED."""
        ended = summary.read(Path(self.run_dir)) or {}
        if ended.get("status") == "failed":
            return "FAILED"
        is_intended = ended.get("status") == "finished" or ended.get("reason") in ("time_limit", "stop() or break")
        return "FINISHED" if is_intended else "KILLED"

    def _rows(self, name: str) -> Iterator[dict[str, Any]]:
        if not self.sizes.get(name):
            return
        with open(Path(self.run_dir, name), "rb") as file:
            lines = file.read(self.sizes[name]).splitlines()
        for line in lines:
            try:
                yield json.loads(line)
            except ValueError:
                continue  # a line that a crash cut short
