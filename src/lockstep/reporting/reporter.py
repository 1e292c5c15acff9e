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
from lockstep.reporting.log_copy import LogCopy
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

    Where one rank may have to save without the others, all keep what that needs. So each vote carries a parcel: the
    rank's values if they can be read without waiting, and the leader's new lines, rows and pictures.

    Attributes:
        metrics: Where each micro-batch's values wait, on the device.
        votes_carry_values: Whether every rank has all values of a step once that step's vote is over.
    """

    def __init__(self, runtime: Runtime, state: TrainState, total_steps: int | None) -> None:
        self._config = runtime.config
        self._console = runtime.console
        self._state = state
        self._loss_name = f"{prefix(state.phases[0].name)}loss"
        self._nonfinite = NonfinitePolicy(runtime, state, total_steps)
        self._speed = Speed(runtime, total_steps)
        self._examples = 0  # that this Trainer has trained on
        self._world = runtime.world
        self.metrics = MetricBuffer(runtime.world)
        self.votes_carry_values = runtime.has_survivors and runtime.link.backend == "gloo"  # NCCL leaves the host ahead
        self._shared_step = state.step  # otherwise, the last step whose values every rank has
        self._copy: LogCopy | None = None  # while it is kept up to date
        self._last_copy: LogCopy | None = None  # also after that
        self._shared_rows = 0  # so many of the queued rows and pictures are the leader's on every rank
        self._shared_pictures = 0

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
        if self._steps and (self._world.size == 1 or not self.has_all_values):
            self.share()  # first, so that nothing is lost if that fails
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
        self._write(losses, timings, checksums)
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
        self._write({}, [self._speed.timing_row(step, self._examples)] if has_trained else [], {})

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
            self._write({}, [], {})
            self.close()

    # What the ranks tell each other

    @property
    def has_all_values(self) -> bool:
        """Whether this rank has every rank's values, for all finished steps. It can then flush without the others."""
        return self.votes_carry_values or not self._steps or self._steps[-1].number <= self._shared_step

    def share(self, in_step: bool = False) -> None:
        """Exchange parcels now, with the values. This waits for the device. `in_step` is for after a gradient pass."""
        if self._world.size == 1:  # also a survivor, which has no leader to hear from any more
            self.metrics.unpack([self.metrics.pack()])
        else:
            self.unpack(self._world.all_gather((self.metrics.pack(), self._pack_leaders_logs())))
        self._shared_step = self._state.step + in_step

    def pack(self) -> Any:
        """Return this rank's parcel for a vote."""
        values = self.metrics.pack() if self.votes_carry_values else None
        logs = self._pack_leaders_logs()
        return None if values is None and logs is None else (values, logs)

    def unpack(self, parcels: list[Any]) -> None:
        """Take in each rank's parcel."""
        leaders_values, leaders_logs = parcels[0] or (None, None)
        if leaders_values is not None:
            self.metrics.unpack([values for values, _ in parcels])
        if self._copy is None:
            return
        lines, rows, pictures = leaders_logs or ({}, [], [])
        self._copy.take_in(lines)
        if self._store is None:
            self._rows[self._shared_rows :] = rows
            self._pictures[self._shared_pictures :] = pictures
        self._shared_rows = len(self._rows)
        self._shared_pictures = len(self._pictures)

    def begin_copy(self) -> None:
        """Have every rank keep a copy of the logs' ends from now on. The folder is open."""
        self._copy = LogCopy(self._store)
        self._last_copy = self._copy
        self._shared_rows = 0
        self._shared_pictures = 0
        self.share()

    def end_copy(self) -> None:
        """Leave the copy as it is now. All ranks must call this, unless the loop is ending."""
        self._copy = None

    def write_in_leaders_place(self, store: RunStore) -> None:
        """Complete the logs in a folder that this rank has taken over. The trackers catch up at the next launch."""
        assert self._last_copy is not None
        self._last_copy.write_to(store)
        if self._copy is None:  # these rows belong after the last checkpoint
            self.keep_only([])
        self._copy = None
        self._store = store
        self._console.log_to(store)

    def _pack_leaders_logs(self) -> Any:
        if self._copy is None or self._store is None:
            return None
        logs = self._copy.new_lines(), self._rows[self._shared_rows :], self._pictures[self._shared_pictures :]
        return logs if any(logs) else None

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

    def _write(self, losses: dict[int, float], timings: list[Row], checksums: Mapping[int, tuple[int, int]]) -> None:
        """Write these, and the queued rows and pictures. The other ranks have no folder, and at most keep a copy."""
        rows = sorted(self._rows, key=lambda row: row["step"])
        pictures = self._pictures
        self._rows = []
        self._pictures = []
        self._shared_rows = 0
        self._shared_pictures = 0
        if not (losses or rows or timings or pictures):
            return

        def write(store: RunStore) -> None:
            store.append_checksums(checksums)  # first, so that a reader who finds a loss finds its checksums too
            store.append_logs(losses, rows, timings)
            picture_files = [(step, store.write_picture(name, step, image)) for name, step, image in pictures]
            if self._trackers is not None:
                for row in sorted([*rows, *timings], key=lambda row: row["step"]):
                    self._trackers.scalars(row["step"], row.get("split", "timing"), row)
                for step, path in picture_files:
                    self._trackers.image(step, path)

        if self._store is not None:
            write(self._store)
        if self._copy is not None:
            self._copy.note_write(write)
