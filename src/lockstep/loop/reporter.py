"""Everything that a run reports, on its way to the log files, the console and the trackers."""

import numbers
import resource
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lockstep.compute import metrics
from lockstep.data.order import Batch
from lockstep.durations import to_seconds
from lockstep.errors import InputError, suggest
from lockstep.loop.metric_buffer import MetricBuffer
from lockstep.loop.runtime import Runtime
from lockstep.loop.state import TrainState
from lockstep.run import files, logs
from lockstep.run.trackers import Trackers

SPLITS = ("train", "val", "test")
_STEP_PHASES = ("data", "compute", "communication", "update", "other")
_MOST_WAITING = 256  # steps


class _Step(NamedTuple):
    number: int
    epoch: int
    lr: float
    timing: dict[str, Any] | None = None  # if a row is due


class Reporter:
    """All ranks call the same methods. Only the leader writes, and only once `open` has given it the folder."""

    def __init__(self, runtime: Runtime, state: TrainState, total_steps: int | None) -> None:
        self._config, self._clock, self._console = runtime.config, runtime.clock, runtime.console
        self._device, self._state, self._total_steps = runtime.device, state, total_steps
        self.metrics = MetricBuffer(runtime.world)
        self._steps: list[_Step] = []
        self._rows: list[dict[str, Any]] = []
        self._after_run: list[dict[str, Any]] = []
        self._pictures: list[tuple[str, int, Any]] = []
        self._run_dir: Path | None = None
        self._start_trackers: Callable[[int], Trackers] | None = None
        self._trackers: Trackers | None = None
        self._examples = 0
        self._marks: list[tuple[int, float, int]] = []  # step, seconds and examples at the latest reports
        self._timed = 0, self._clock.seconds  # examples and seconds at the last timing row

    def begin(self) -> None:
        self._marks = [(self._state.step, self._clock.used, self._examples)]
        self._timed = self._examples, dict(self._clock.seconds)

    def open(self, run_dir: Path, run_id: str, step: int, described: dict[str, Any]) -> None:
        self._run_dir, names, say = run_dir, self._config.trackers, self._console.say
        self._start_trackers = partial(Trackers, names, run_dir, run_id, config=described, say=say)
        self._console.log_to(run_dir / "train.log")
        # The folder was cut back to its checkpoint, but the script that logged these goes on and will not repeat them.
        self._rows, self._after_run = [*self._after_run, *self._rows], []
        self._trackers = self._start_trackers(step)

    def close(self) -> None:
        self._console.end_bar()
        trackers, self._trackers = self._trackers, None
        if trackers is not None:
            trackers.close()

    def end_step(self, batch: Batch, lr: float) -> None:
        self._examples += batch.examples
        step = batch.step + 1
        self._steps.append(_Step(step, batch.epoch, lr, None if step % self._config.log_every else self._timing(step)))

    @property
    def full(self) -> bool:
        """Fast steps are written before their report is due, so that memory does not follow the machine's speed."""
        return len(self._steps) >= _MOST_WAITING

    def flush(self) -> None:
        """Write what the steps since the last call gave. Raises on every rank if a loss was not finite."""
        if not self._steps:
            self._write()
            return
        sums, error = self.metrics.collect()
        steps, self._steps = [step for step in self._steps if step.number in sums], []
        rows, timings = [], []
        for step in steps:
            self._state.window = metrics.add_up([self._state.window, sums[step.number]])
            self._state.last_logged = step[:3]
            if step.timing is not None:
                rows.append(self._training_row(*step[:3]))
                timings.append(step.timing)
                self._state.window = {}
        self._rows[:0] = rows
        self._write([f"{step.number},{metrics.means(sums[step.number])['loss']!r}" for step in steps], timings)
        if error is not None:
            raise error
        self._show(steps[-1].number, metrics.means(metrics.add_up(sums.values()))["loss"])

    def end_window(self) -> None:
        """The row for the last few steps of a run. The window stays open, as the run may be extended."""
        if self._state.window and (last := self._state.last_logged):
            self._rows.append(self._training_row(*last))
            self._write(timings=[self._timing(last[0])] if self._examples > self._timed[0] else [])

    def add(self, step: int, split: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Queue a row, and return its values. It is written in step order at the next flush."""
        if split not in SPLITS:
            raise InputError(f"There is no split named {split!r}. {suggest(split, SPLITS)}")
        row = files.finite({name: _loggable(name, value) for name, value in given.items()})
        self._rows.append({"step": step, "split": split} | row)
        return row

    def add_picture(self, step: int, name: str, image: Any) -> None:
        self._pictures.append((name, step, logs.as_picture(image)))

    def write_after_run(self, step: int) -> None:
        """Write what was added after the loop had ended."""
        if self._start_trackers is not None:
            self._after_run += self._rows
            self._trackers = self._start_trackers(step)
            self._write()
            self.close()

    def _training_row(self, step: int, epoch: int, lr: float) -> dict[str, Any]:
        row = {"step": step, "split": "train", "epoch": epoch, "lr": lr}
        return files.finite(row | metrics.means(self._state.window))

    def _write(self, losses: list[str] | None = None, timings: list[dict[str, Any]] | None = None) -> None:
        rows, pictures = sorted(self._rows, key=lambda row: row["step"]), self._pictures
        self._rows, self._pictures = [], []
        if self._run_dir is None:
            return
        logs.append(self._run_dir / logs.LOSSES, losses or [])
        logs.append_rows(self._run_dir / logs.METRICS, rows)
        logs.append_rows(self._run_dir / logs.TIMING, timings or [])
        written = [(step, logs.write_picture(self._run_dir, name, step, image)) for name, step, image in pictures]
        if self._trackers is not None:
            for row in sorted([*rows, *(timings or [])], key=lambda row: row["step"]):
                self._trackers.scalars(row["step"], row.get("split", "timing"), row)
            for step, path in written:
                self._trackers.image(step, path)

    def _timing(self, step: int) -> dict[str, Any]:
        (examples, before), now = self._timed, dict(self._clock.seconds)
        self._timed = (self._examples, now)
        spent = max(1e-9, sum(now[phase] - before[phase] for phase in _STEP_PHASES))
        return {
            "step": step,
            "time": round(time.time(), 3),
            "samples_per_second": round((self._examples - examples) / spent, 3),
            "data_wait": round((now["data"] - before["data"]) / spent, 4),
            "memory": _peak_memory(self._device),
            "seconds": {phase: round(seconds, 4) for phase, seconds in now.items()},
        }

    def _show(self, step: int, loss: float) -> None:
        used = self._clock.used
        self._marks = [*self._marks[-40:], (step, used, self._examples)]
        first_step, first_used, first_examples = self._marks[0]
        seconds = max(1e-9, used - first_used)
        shares, lefts = [0.0], []
        if self._total_steps:
            shares.append(step / self._total_steps)
            lefts.append((self._total_steps - step) * seconds / max(1, step - first_step))
        if self._config.time_limit is not None:
            shares.append(used / to_seconds(self._config.time_limit))
            lefts.append(max(0.0, to_seconds(self._config.time_limit) - used))
        rate = (self._examples - first_examples) / seconds
        self._console.progress(step, self._total_steps, min(1.0, max(shares)), loss, rate, min(lefts, default=None))


def _loggable(name: Any, value: Any) -> Any:
    if not isinstance(name, str) or name in ("step", "split"):
        raise InputError(f"log cannot take a value named {name!r}. Use a text name other than step and split.")
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise InputError(f"log got a {type(value).__name__} for {name!r}. Give one number, or use log_image for a picture.")


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
