"""Everything that a run reports, on its way to the log files, the console and the trackers."""

import itertools
import math
import numbers
import resource
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from lockstep import compat
from lockstep.compute import metrics
from lockstep.data.order import Batch
from lockstep.durations import to_seconds
from lockstep.errors import InputError, RunError, suggest
from lockstep.job.arguments import prefix
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.reporting.metric_buffer import Fault, MetricBuffer, StepReport
from lockstep.run import files, logs
from lockstep.run.store import RunStore
from lockstep.run.trackers import Trackers

SPLITS = ("train", "val", "test")
_STEP_PHASES = ("data", "compute", "communication", "update", "other")
_MOST_WAITING = 256  # steps
_MOST_SKIPPED = 20  # in a row
_MOST_OVERFLOWS = 64  # in a row. Each halves the loss scale, so after these no finite gradient overflows


class _Step(NamedTuple):
    number: int
    epoch: int
    rates: dict[str, float]
    timing: dict[str, Any] | None = None  # if a row is due


class Reporter:
    """All ranks call the same methods. Only the leader writes, and only once `open` has given it the folder."""

    def __init__(self, runtime: Runtime, state: TrainState, total_steps: int | None) -> None:
        self._config, self._clock, self._console = runtime.config, runtime.clock, runtime.console
        self._device, self._state, self._total_steps = runtime.device, state, total_steps
        self._runtime, self._loss = runtime, f"{prefix(state.phases[0].name)}loss"
        self.metrics = MetricBuffer(runtime.world)
        self._steps: list[_Step] = []
        self._rows: list[dict[str, Any]] = []
        self._after_run: list[dict[str, Any]] = []
        self._pictures: list[tuple[str, int, Any]] = []
        self._folder: RunStore | None = None
        self._start_trackers: Callable[[int], Trackers] | None = None
        self._trackers: Trackers | None = None
        self._overflows: dict[str, list[int]] = {}  # for each phase, the steps since its last update in fp16
        self._examples = 0
        self._marks: list[tuple[int, float, int]] = []  # step, seconds and examples at the latest reports
        self._timed = 0, self._clock.seconds  # examples and seconds at the last timing row

    def begin(self) -> None:
        self._marks = [(self._state.step, self._clock.used, self._examples)]
        self._timed = self._examples, dict(self._clock.seconds)

    def open(self, folder: RunStore, run_id: str, step: int, described: dict[str, Any]) -> None:
        self._folder, run_dir = folder, folder.path
        names, say = self._config.trackers, self._console.say
        self._start_trackers = partial(Trackers, names, run_dir, run_id, config=described, say=say)
        self._console.log_to(folder)
        # The folder was cut back to its checkpoint, but the script that logged these goes on and will not repeat them.
        self._rows, self._after_run = [*self._after_run, *self._rows], []
        self._trackers = self._start_trackers(step)

    def close(self) -> None:
        self._console.end_bar()
        trackers, self._trackers = self._trackers, None
        if trackers is not None:
            trackers.close()

    def end_step(self, batch: Batch, report: StepReport) -> None:
        self._examples += batch.examples
        self.metrics.end_step(batch, report)
        timing = None if (step := batch.step + 1) % self._config.log_every else self._timing(step)
        self._steps.append(_Step(step, batch.epoch, report.rates, timing))

    @property
    def full(self) -> bool:
        """Fast steps are written before their report is due, so that memory does not follow the machine's speed."""
        return len(self._steps) >= _MOST_WAITING

    def flush(self) -> None:
        """Write what the steps since the last call gave. Raises on every rank if one of them ends the run."""
        steps, self._steps, state = self._steps, [], self._state
        collected = self.metrics.collect() if steps else {}
        rows, timings, losses, error = [], [], {}, None
        for step in steps:
            sums, fault = collected[step.number]
            if error := self._error_for(fault) if fault else self._error_for_overflows(step.number, sums):
                break
            if step.number in self._config.skip_steps or (fault and self._config.on_nonfinite == "skip"):
                state.skipped.append(step.number)
                sums = {}
            losses[step.number] = metrics.means(sums).get(self._loss, math.nan)
            state.window, state.last_logged = metrics.add_up([state.window, sums]), step[:3]
            if step.timing is not None:
                rows.append(self._training_row(*step[:3]))
                timings.append(step.timing)
                state.window = {}
        self._rows[:0] = rows
        self._write([f"{step},{loss!r}" for step, loss in losses.items()], timings)
        if error:
            raise error
        if steps:
            shown = [loss for loss in losses.values() if not math.isnan(loss)]
            self._show(steps[-1].number, sum(shown) / len(shown) if shown else math.nan)

    def _error_for(self, fault: Fault) -> RunError | None:
        advice, skipped = self._runtime.advice, self._state.skipped
        if self._config.on_nonfinite == "skip":
            start = next(fault.step - n + 1 for n in itertools.count(1) if fault.step - n not in skipped[-n:])
            steps = [step for step in range(start, fault.step + 1) if step not in self._config.skip_steps]
            start, in_a_row = steps[0], len(steps)
            if in_a_row < _MOST_SKIPPED and not in_a_row == fault.step == self._total_steps:
                if in_a_row == 1:
                    self._console.say(f"Skipped step {fault.step}. {fault.text}")
                return None
            return RunError(
                f"All {in_a_row} steps from step {start} on were not finite, so the run does nothing but skip. "
                f"{fault.text}\n"
                f"To go back before that with other settings, such as a lower rate: {advice.branch(before=start)}"
            )
        text = fault.text
        if fault.in_gradient:
            spoilt = [name for p, name in self._state.names.items() if not compat.whole(p.detach().isfinite().all())]
            # An optimizer may clean its gradients up, and a parameter that it does not hold may have any.
            if not spoilt:
                self._runtime.notices.warn("a gradient was not finite, but the optimizer has kept the weights finite.")
                return None
            text += f" So {spoilt[0]} is NaN after step {fault.step}, or infinite."
        return RunError(
            f"{text} No checkpoint holds this step.\n"
            f"To look at it: {advice.replay(fault.step)}\n"
            f"To go on without it: {advice.skipping(fault.step)}\n"
            "To go on with a lower rate, clip_grad_norm or repaired data, change that in: "
            f"{advice.branch(before=fault.step)}"
        )

    def _error_for_overflows(self, step: int, sums: metrics.Sums) -> RunError | None:
        """In fp16 a gradient that is NaN looks like an overflow. A step that has one reports no norm."""
        for name in [prefix(phase.name) for phase in self._state.phases if phase.update.fp16]:
            if f"{name}grad_norm" in sums:
                self._overflows.pop(name, None)
            elif f"{name}loss" in sums:
                self._overflows.setdefault(name, []).append(step)
        advice = self._runtime.advice
        for first, *_ in [steps for steps in self._overflows.values() if len(steps) >= _MOST_OVERFLOWS]:
            return RunError(
                f"The fp16 gradient has not been finite in {_MOST_OVERFLOWS} steps from step {first} on, however small "
                "the loss scale, so the run does nothing but skip. Look for sqrt, log, pow or a division at 0.\n"
                f"To look at it: {advice.replay(first)}\n"
                f"To go back before that with other settings, such as bf16: {advice.branch(before=first)}"
            )
        return None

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

    def queued(self) -> list[Any]:
        """Return the rows and pictures that are waiting to be written."""
        return [*self._rows, *self._pictures]

    def keep_only(self, earlier: list[Any]) -> None:
        """Drop what has been queued since `queued` returned this."""
        kept = set(map(id, earlier))
        self._rows = [row for row in self._rows if id(row) in kept]
        self._pictures = [picture for picture in self._pictures if id(picture) in kept]

    def write_after_run(self, step: int) -> None:
        """Write what was added after the loop had ended."""
        if self._start_trackers is not None:
            self._after_run += self._rows
            self._trackers = self._start_trackers(step)
            self._write()
            self.close()

    def _training_row(self, step: int, epoch: int, rates: dict[str, float]) -> dict[str, Any]:
        row = {"step": step, "split": "train", "epoch": epoch, "lr": next(iter(rates.values()))} | rates
        return files.finite(row | {self._loss: math.nan} | metrics.means(self._state.window))

    def _write(self, losses: list[str] | None = None, timings: list[dict[str, Any]] | None = None) -> None:
        rows, pictures = sorted(self._rows, key=lambda row: row["step"]), self._pictures
        self._rows, self._pictures = [], []
        if self._folder is None or not (losses or rows or timings or pictures):
            return
        self._folder.check_owned()
        logs.append(self._folder.path / logs.LOSSES, losses or [])
        logs.append_rows(self._folder.path / logs.METRICS, rows)
        logs.append_rows(self._folder.path / logs.TIMING, timings or [])
        written = [(step, logs.write_picture(self._folder.path, name, step, image)) for name, step, image in pictures]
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
