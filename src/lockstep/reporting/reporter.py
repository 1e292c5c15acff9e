"""Everything that a run reports, on its way to the log files, the console and the trackers."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from lockstep.compute import metrics
from lockstep.data.order import Batch
from lockstep.errors import InputError, RunError, suggest
from lockstep.job.arguments import prefix
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.reporting.logged_values import as_loggable, as_picture
from lockstep.reporting.metric_buffer import MetricBuffer, StepReport, StepValues
from lockstep.reporting.nonfinite import NonfinitePolicy
from lockstep.reporting.speed import Speed
from lockstep.run import files
from lockstep.run.store import RunStore
from lockstep.run.trackers import Trackers

SPLITS = ("train", "val", "test")
_MOST_WAITING_STEPS = 256

Row = dict[str, Any]


class _Step(NamedTuple):
    """A step whose values are still in the `MetricBuffer`."""

    number: int
    epoch: int
    rates: dict[str, float]
    timing: Row | None  # only a step at which a training row is due has one


class Reporter:
    """Queues steps, rows and pictures, and writes them in step order when it is flushed.

    All ranks call the same methods. Only the leader writes, and only once `open` has given it the folder.

    Attributes:
        metrics: Where each micro-batch's values wait, on the device.
    """

    def __init__(self, runtime: Runtime, state: TrainState, total_steps: int | None) -> None:
        self._config = runtime.config
        self._console = runtime.console
        self._state = state
        self._loss_name = f"{prefix(state.phases[0].name)}loss"
        self._nonfinite = NonfinitePolicy(runtime, state, total_steps)
        self._speed = Speed(runtime, total_steps)
        self._examples = 0  # that this Trainer has trained on
        self.metrics = MetricBuffer(runtime.world)

        self._steps: list[_Step] = []
        self._rows: list[Row] = []
        self._pictures: list[tuple[str, int, Any]] = []  # each with its name and step
        self._rows_after_run: list[Row] = []

        self._store: RunStore | None = None
        self._start_trackers: Callable[[int], Trackers] | None = None
        self._trackers: Trackers | None = None

    def begin(self) -> None:
        """Start to measure the speed, now that the set-up is over."""
        self._speed.begin(self._state.step, self._examples)

    def open(self, store: RunStore, run_id: str, step: int, settings: dict[str, Any]) -> None:
        """On the leader, start to write to the folder, which has been cut back to this step, and to the trackers."""
        self._store = store
        self._console.log_to(store)
        # Cutting back has removed these rows. The script that logged them goes on, and will not repeat them.
        self._rows = [*self._rows_after_run, *self._rows]
        self._rows_after_run = []
        names = self._config.trackers
        self._start_trackers = partial(Trackers, names, store.path, run_id, config=settings, say=self._console.say)
        self._trackers = self._start_trackers(step)

    def close(self) -> None:
        """End the progress bar, and wait for the trackers."""
        self._console.end_bar()
        trackers = self._trackers
        self._trackers = None
        if trackers is not None:
            trackers.close()

    def end_step(self, batch: Batch, report: StepReport) -> None:
        """Queue a step. This does not wait for the device."""
        step = batch.step + 1
        self._examples += batch.examples
        self.metrics.end_step(batch, report)
        is_row_due = step % self._config.log_every == 0
        timing = self._speed.timing_row(step, self._examples) if is_row_due else None
        self._steps.append(_Step(step, batch.epoch, report.rates, timing))

    @property
    def full(self) -> bool:
        """Whether to flush before a report is due, so that memory does not grow with the machine's speed."""
        return len(self._steps) >= _MOST_WAITING_STEPS

    def flush(self) -> None:
        """Write all that is queued. If a step was not finite and ends the run, every rank raises an error."""
        steps = self._steps
        self._steps = []
        values_by_step = self.metrics.collect() if steps else {}

        losses: dict[int, float] = {}
        checksums: dict[int, tuple[int, int]] = {}
        training_rows: list[Row] = []
        timings: list[Row] = []
        error: RunError | None = None
        for step in steps:
            values = values_by_step[step.number]
            error = self._nonfinite.error_for(step.number, values)
            if error is not None:
                break
            losses[step.number] = self._add_to_window(step, values)
            if values.checksums is not None:
                checksums[step.number] = values.checksums
            if step.timing is not None:
                training_rows.append(self._training_row(step.number, step.epoch, step.rates))
                timings.append(step.timing)
                self._state.window = {}

        self._rows = [*training_rows, *self._rows]
        if self._store is not None and checksums:  # first, so that a reader who finds a loss finds its checksums too
            self._store.append_checksums(checksums)
        self._write(losses, timings)
        if error is not None:
            raise error
        if steps:
            counted = [loss for loss in losses.values() if not math.isnan(loss)]
            mean_loss = sum(counted) / len(counted) if counted else math.nan
            self._speed.show_progress(steps[-1].number, self._examples, mean_loss)

    def end_window(self) -> None:
        """Write the row for the last few steps of a run. The window stays open, as the run may be extended."""
        if not self._state.window or self._state.last_logged is None:
            return
        step, epoch, rates = self._state.last_logged
        self._rows.append(self._training_row(step, epoch, rates))
        has_trained = self._examples > self._speed.timed_examples
        self._write({}, [self._speed.timing_row(step, self._examples)] if has_trained else [])

    def add(self, step: int, split: str, values: Mapping[str, Any]) -> Row:
        """Queue a row of metrics.jsonl, and return its values as they will be written."""
        if split not in SPLITS:
            raise InputError(f"There is no split named {split!r}. {suggest(split, SPLITS)}")
        plain = files.finite({name: as_loggable(name, value) for name, value in values.items()})
        self._rows.append({"step": step, "split": split} | plain)
        return plain

    def add_picture(self, step: int, name: str, image: Any) -> None:
        self._pictures.append((name, step, as_picture(image)))

    def queued(self) -> list[Any]:
        """Return the rows and pictures that are waiting to be written."""
        return [*self._rows, *self._pictures]

    def keep_only(self, earlier: list[Any]) -> None:
        """Drop what has been queued since `queued` returned this."""
        kept = set(map(id, earlier))
        self._rows = [row for row in self._rows if id(row) in kept]
        self._pictures = [picture for picture in self._pictures if id(picture) in kept]

    def write_after_run(self, step: int) -> None:
        """Write what has been added since the loop ended."""
        if self._start_trackers is not None:
            self._rows_after_run += self._rows
            self._trackers = self._start_trackers(step)
            self._write({}, [])
            self.close()

    def _add_to_window(self, step: _Step, values: StepValues) -> float:
        """Add a step's values to those of the next training row, and return its loss. A skipped step adds nothing."""
        state = self._state
        sums = values.sums
        is_skipped_as_nonfinite = values.fault is not None and self._config.on_nonfinite == "skip"
        if step.number in self._config.skip_steps or is_skipped_as_nonfinite:
            state.skipped.append(step.number)
            sums = {}
        state.window = metrics.add_up([state.window, sums])
        state.last_logged = (step.number, step.epoch, step.rates)
        return metrics.means(sums).get(self._loss_name, math.nan)

    def _training_row(self, step: int, epoch: int, rates: dict[str, float]) -> Row:
        first_rate = next(iter(rates.values()))
        row = {"step": step, "split": "train", "epoch": epoch, "lr": first_rate, **rates, self._loss_name: math.nan}
        return files.finite(row | metrics.means(self._state.window))

    def _write(self, losses: dict[int, float], timings: list[Row]) -> None:
        """Write these, and the queued rows and pictures. Without a folder, as on the other ranks, they are dropped."""
        rows = sorted(self._rows, key=lambda row: row["step"])
        pictures = self._pictures
        self._rows = []
        self._pictures = []
        if self._store is None or not (losses or rows or timings or pictures):
            return

        self._store.append_logs(losses, rows, timings)
        picture_files = [(step, self._store.write_picture(name, step, image)) for name, step, image in pictures]
        if self._trackers is not None:
            for row in sorted([*rows, *timings], key=lambda row: row["step"]):
                self._trackers.scalars(row["step"], row.get("split", "timing"), row)
            for step, path in picture_files:
                self._trackers.image(step, path)
