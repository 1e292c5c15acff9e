"""Weights & Biases: one run, whose id is the Lockstep run's."""

import os
import shutil
from pathlib import Path
from typing import Any

import wandb

from lockstep.run.trackers.entries import Entry, Start


class WeightsAndBiases:
    """Sends entries to Weights & Biases.

    W&B's own step can only rise, so each split is drawn against a value of its own, such as `val/step`.
    The run's summary keeps the last of those, which tells a resumed run what the service already has.
    """

    def __init__(self, start: Start) -> None:
        os.environ.pop("WANDB_SERVICE", None)  # the service of a script that uses wandb itself ends with that script
        self._start = start
        self._run = wandb.init(
            id=start.run_id,
            resume="allow",
            dir=start.run_dir,
            project=os.environ.get("WANDB_PROJECT") or "lockstep",
            name=os.environ.get("WANDB_NAME") or Path(start.run_dir).name,
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(start.config, allow_val_change=True)
        self._summary_at_start: dict[str, Any] = {} if self._run.offline else dict(self._run.summary)
        self._defined: set[str] = set()
        self.write(start.history())
        if self._run.offline:
            # An offline run cannot be resumed, so this one holds the whole history and replaces the earlier ones.
            current = Path(self._run.dir).parent
            for folder in Path(start.run_dir, "wandb").glob(f"offline-run-*-{start.run_id}*"):
                if folder.name != current.name:
                    shutil.rmtree(folder, ignore_errors=True)

    def write(self, entries: list[Entry]) -> None:
        for entry in entries:
            axis = f"images/{entry.group}/step" if entry.picture else f"{entry.group}/step"
            names = unsent(entry, axis, self._summary_at_start)
            for name in [name for name in names if name not in self._defined]:
                self._run.define_metric(axis, hidden=True)
                self._run.define_metric(name.replace("*", "_"), step_metric=axis)
                self._defined.add(name)
            row = {name: wandb.Image(entry.picture) if entry.picture else entry.values[name] for name in names}
            if row:
                self._run.log(row | {axis: entry.step})

    def close(self) -> None:
        self._run.finish(exit_code=int(self._start.ending() == "FAILED"))


def unsent(entry: Entry, axis: str, summary: dict[str, Any]) -> list[str]:
    """Return the names in an entry that a run with this summary lacks."""
    names = [f"images/{entry.group}"] if entry.picture else list(entry.values)
    last = summary.get(axis, -1)
    return [name for name in names if entry.step > last or (entry.step == last and name not in summary)]
