"""A rank's background watch: it reports on the rank, reads the others' reports, and ends a job that has failed."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from lockstep.cluster import failures, processes
from lockstep.cluster.environment import Placement
from lockstep.cluster.failures import Failure
from lockstep.cluster.health import diagnosis, first_failure, stacks
from lockstep.cluster.health.diagnosis import Report
from lockstep.cluster.health.heartbeats import Heartbeats
from lockstep.cluster.health.waits import Waits
from lockstep.durations import describe
from lockstep.errors import OtherRankFailedError

GRACE = 5.0
"""Seconds that a rank gets to end by itself after another has failed."""
INTERRUPT = signal.SIGURG
"""Makes the training thread raise `Monitor.hang`. Hardly any program uses this signal, and by default it is ignored."""
_DEFAULT_TIMEOUT = 600.0
_PATIENCE = 12  # times the timeout, for work that may rightly take long
_CAUSE_SECONDS = 180.0  # for a rank that has failed to close its workers and trackers, and to report


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Monitor:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.heartbeats: Heartbeats | None = None
        self.status: int | None = None
        """The exit status, once it is settled."""

        # The training thread writes these, through a Watchdog. The watch only reads them.
        self.timeout: float | None = _DEFAULT_TIMEOUT
        self.say: Callable[[str], object] = to_stderr
        self.thread = threading.main_thread().ident or 0
        self.step, self.beats, self.busy = 0, 0, 0.0
        self.moves, self.depth, self.patient = 0, 0, ""
        self.waits, self.outside, self.any_work = Waits(), False, False
        self.may_interrupt = False
        self.hang: Failure | None = None
        """The hang for which the training thread has been interrupted."""
        self._end_of_grace = 0.0

        self._own = Report(placement.rank, socket.gethostname(), processes.identity(os.getpid()))
        self._seen, self._stalled, self._next_note = -1, 0.0, 0.0
        self._work = processes.work_done()
        self._first: Failure | None = None
        self._reviver: processes.Reviver | None = None
        self._pace = diagnosis.Pace()
        self._running, self._starting = False, threading.Lock()
        self._ending = threading.Lock()

    def start(self) -> None:
        """Start the watch, unless it runs. With one process, it stops again when no Watchdog is entered."""
        self._put_off_revival()  # now, as the process may be frozen before the watch first looks
        with self._starting:
            if not self._running:
                self._running = True
                threading.Thread(target=self._watch, name="lockstep-watch", daemon=True).start()

    def connect(self, heartbeats: Heartbeats) -> None:
        self.heartbeats = heartbeats
        # Slurm and mpirun can end a frozen rank themselves, and Slurm suspends jobs on purpose.
        several_hosts = len({report.host for report in heartbeats.reports()}) > 1
        if several_hosts and self.placement.launcher == "torchrun" and "SLURM_JOB_ID" not in os.environ:
            self._reviver = processes.Reviver()
        heartbeats.post(self._own, 0.0)
        self.start()

    def note_progress(self) -> None:
        self.moves += 1

    def fail(self, error: BaseException) -> int:
        """Settle an exception of this rank. Returns the status to exit with."""
        if isinstance(error, OtherRankFailedError) and self.heartbeats is not None:
            self.heartbeats.wait_for_cause(_CAUSE_SECONDS)
        return self._end(Failure.of(error, self.placement.rank))

    def leave(self, status: int) -> bool:
        """Say that this rank's work is over. True if the others' is too."""
        with self._ending:
            if self.heartbeats is None or self.status is not None:
                return False
            self.status = status
            self.heartbeats.close(replace(self._own, left=status, step=self.step, tick=-1))
            # Other launchers kill every rank once one exits with an error, and the leader may still be saving.
            # Else stay only briefly: closed connections are what tells ranks that still count on this one.
            saving = status > 128 and self.beats > 0 and failures.mailbox is None
            everyone = self.heartbeats.wait_for("left", self.placement.size, 25 if saving else 2)
            self.heartbeats.mark("done")
            if everyone and self.placement.rank == 0 and not self.placement.launcher_serves:
                self.heartbeats.wait_for("done", self.placement.size, 2)  # the others still use this rank's store
            return everyone

    def _watch(self) -> None:
        while (seconds := self._sleep()) is not None:
            self._observe(seconds)
            if self._ending.locked():
                continue  # the training thread is ending the job, and meanwhile must not look dead
            reports = self.heartbeats.reports() if self.heartbeats else [self._own]
            if self.heartbeats and self.heartbeats.first:
                self._follow(self.heartbeats.first)
            elif hang := self._find_hang(reports):
                self._abort(hang)
            elif self.placement.rank == 0:
                for line in (*self._pace.update(reports), *self._long_wait(reports)):
                    (self.say if self.depth else to_stderr)(line)

    def _sleep(self) -> float | None:
        interval, before = min(0.5, (self.timeout or _DEFAULT_TIMEOUT) / 4), time.monotonic()
        time.sleep(interval)
        with self._starting:
            self._running = self.status is None and (self.heartbeats is not None or self.depth > 0)
            # Time for which this process was itself suspended, by Ctrl-Z or by Slurm, is nobody's hang.
            return min(time.monotonic() - before, 2 * interval) if self._running else None

    def _observe(self, seconds: float) -> None:
        progress = self.moves + self.beats
        self._stalled = self._stalled + seconds if progress == self._seen else 0.0
        self._seen = progress
        look = stacks.look(self.thread, self.waits.depth > 0) if self._stalled else stacks.Whereabouts()
        before, self._work = self._work, processes.work_done()
        has_worked = any(now - then > 1 for then, now in zip(before, self._work, strict=True))
        busy = has_worked and (self.any_work or self.outside)
        patient = look.excuse or self.patient or ("at work" if busy else "")
        excused = look.excuse or (patient and not look.waiting)
        idle = self._own.idle + seconds if self._stalled and not excused else 0.0
        if self.timeout and self._stalled > _PATIENCE * self.timeout and look.excuse != stacks.IN_A_DEBUGGER:
            patient = ""
            idle = self._stalled
        self._own = replace(
            self._own,
            tick=self._own.tick + 1,
            step=self.step,
            beats=self.beats,
            busy=self.busy,
            idle=idle,
            watched=self.depth > 0,
            patient=patient,
            place=look.place,
            source=look.source,
            waiting=look.waiting,
            in_user_code=look.in_user_code,
            outside=self.outside,
            run_dir=failures.run_dir,
        )
        if self.heartbeats:
            self.heartbeats.post(self._own, seconds)
        self._put_off_revival()

    def _put_off_revival(self) -> None:
        if self._reviver:
            least = 0.0 if self.depth and not self.patient else diagnosis.LONG_SILENCE  # as the others judge it
            self._reviver.put_off(max(self.timeout, least) + 3 * GRACE if self.timeout else 0)

    def _find_hang(self, reports: list[Report]) -> Failure | None:
        if self.timeout is None:
            return None
        unanswered = self.heartbeats.unanswered if self.heartbeats else 0.0
        return diagnosis.find_hang(reports, self.placement.rank, self.timeout, unanswered)

    def _long_wait(self, reports: list[Report]) -> list[str]:
        # A long download, compile or save is no failure, but it should not pass in silence.
        if not self._stalled:
            self._next_note = 0.0
        if self._stalled < max(self._next_note, self.timeout or _DEFAULT_TIMEOUT, 60.0):
            return []
        self._next_note = 2 * self._stalled
        if patient := [report for report in reports if report.patient and not report.waiting]:
            return [f"Rank {patient[0].rank} is still {patient[0].patient} after {describe(self._stalled)}."]
        if any(report.waiting for report in reports):
            late = diagnosis.behind(reports)
            return [f"The other ranks are waiting for rank {late.rank} on {late.host}{diagnosis.at(late)}."]
        return []

    def _abort(self, hang: Failure) -> None:
        if self.placement.size == 1 and failures.mailbox is None and processes.is_interactive():
            self.say(hang.message)
            self.timeout = None
        elif self.may_interrupt and self.hang is None and not hang.frozen:
            # An exception in the code that hangs lets the ranks save, as after any other failure of the user's code.
            self.hang = hang
            self._end_of_grace = time.monotonic() + GRACE
            if self._own.in_user_code or self._own.place.endswith(stacks.FOR_A_LOADER):
                signal.pthread_kill(self.thread, INTERRUPT)
        elif time.monotonic() > self._end_of_grace:
            failures.exit_now(self._end(self.hang or hang))

    def _follow(self, first: Failure) -> None:
        if self.placement.rank == 0 and failures.mailbox is None:
            self._end(first)  # at once, as the failed rank waits for this
        time.sleep(GRACE)
        failures.exit_now(self._end(first))

    def _end(self, failure: Failure) -> int:
        with self._ending:
            if self.heartbeats is None:
                return first_failure.settle_alone(failure, self.placement)  # the process may go on to another run
            if self.status is None:
                self._first = first_failure.settle(failure, self.placement, self.heartbeats)
                self.status = self._first.status
            elif self._first is not None and failures.mailbox is None:
                self._first.record(failures.run_dir)  # the Trainer has since written down its own lost connection
            return self.status
