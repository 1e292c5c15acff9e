"""A rank's background thread: it reports on the rank, reads the others' reports, and ends a job that has failed."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NoReturn

from lockstep.cluster import failures, processes, signals
from lockstep.cluster.environment import Placement
from lockstep.cluster.failures import Failure
from lockstep.cluster.health import diagnosis, first_failure, stacks
from lockstep.cluster.health.diagnosis import Report
from lockstep.cluster.health.heartbeats import SAVING, Heartbeats
from lockstep.cluster.health.watchdog import DEFAULT_TIMEOUT, INTERRUPT, Progress, to_stderr
from lockstep.durations import describe
from lockstep.errors import OtherRankFailedError

GRACE = 5.0
"""Seconds that a rank gets to end by itself after another has failed."""
_PATIENCE = 12  # times the timeout, for work that may rightly take long
_CAUSE_SECONDS = 180.0  # for a rank that has failed to close its workers and trackers, and to report
_SILENCE_AFTER_SIGNAL = 10.0  # before a rank is given up. Whoever has sent a stop signal will not wait for the timeout


class Monitor(Progress):
    """Looks at the training thread twice a second, and settles how this process ends."""

    def __init__(self, placement: Placement, disconnect: Callable[[], None]) -> None:
        """`disconnect` makes every collective of this rank raise, including one that it is waiting in."""
        super().__init__()
        self.placement = placement
        self.has_lost_ranks = False
        """Whether this rank has given the others up."""
        self.heartbeats: Heartbeats | None = None
        """The connection to the other ranks, if there are any."""
        self.status: int | None = None
        """The exit status, once it is settled."""

        self._report = Report(placement.rank, socket.gethostname(), processes.identity(os.getpid()))
        self._last_progress = -1
        self._last_work = processes.work_done()
        self._stalled_seconds = 0.0
        self._next_note = 0.0  # how long a stall has to be before the user is told of it again
        self._end_of_grace = 0.0
        self._first_failure: Failure | None = None
        self._reviver: processes.Reviver | None = None
        self._pace = diagnosis.Pace()
        self._is_running = False
        self._starting = threading.Lock()
        self._ending = threading.Lock()

        self._disconnect = disconnect
        self._outliving_loops: list[signals.Arrivals] = []  # one for each that is inside `outliving_others`
        self._cause_of_loss: Failure | None = None  # if that was a hang
        self._giving_up = threading.Lock()

    def start(self) -> None:
        """Start the thread, unless it is running. With one process, it stops again when no Watchdog is entered."""
        self._put_off_revival()  # now, as the process may be frozen before the thread first looks
        with self._starting:
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._watch, name="lockstep-watch", daemon=True).start()

    def connect(self, heartbeats: Heartbeats) -> None:
        """Begin to exchange reports with the other ranks."""
        self.heartbeats = heartbeats
        # Slurm and mpirun can end a frozen rank themselves, and Slurm suspends jobs on purpose.
        has_several_hosts = len({report.host for report in heartbeats.reports()}) > 1
        if has_several_hosts and self.placement.launcher == "torchrun" and "SLURM_JOB_ID" not in os.environ:
            self._reviver = processes.Reviver()
        heartbeats.post(self._report, 0.0)
        self.start()

    def fail(self, error: BaseException) -> int:
        """Report an exception of this rank, unless another rank failed first. Return the status to exit with."""
        if isinstance(error, OtherRankFailedError) and self.heartbeats is not None:
            self.heartbeats.wait_for_cause(_CAUSE_SECONDS)
        failure = Failure.of(error, self.placement.rank)
        if failure.secondary and self._cause_of_loss is not None:
            failure = self._cause_of_loss
        return self._settle(failure)

    def leave(self, status: int) -> bool:
        """Tell the other ranks that this one's work is over. Return whether theirs is too."""
        with self._ending:
            if self.heartbeats is None or self.status is not None:
                return False
            self.status = status
            self.heartbeats.close(replace(self._report, left=status, step=self.step, tick=-1))
            # Other launchers kill every rank once one exits with an error, and the leader may still be saving.
            # Otherwise stay only briefly: a closed connection is what tells ranks that still count on this one.
            leader_may_be_saving = status > 128 and self.beats > 0 and failures.mailbox is None
            all_left = self.heartbeats.wait_for("left", self.placement.size, 25 if leader_may_be_saving else 2)
            self.heartbeats.mark("done")
            if all_left and self.placement.serves_store:
                self.heartbeats.wait_for("done", self.placement.size, 2)  # the others still use this rank's store
            return all_left

    # Outliving the other ranks, for checkpoint/rescue.py

    @contextmanager
    def outliving_others(self) -> Iterator[None]:
        """Inside this, the loss of a rank does not end the process. The training thread gets an exception instead."""
        with closing(signals.Arrivals()) as arrivals:
            self._outliving_loops = [*self._outliving_loops, arrivals]
            try:
                yield
            finally:
                self._outliving_loops = [other for other in self._outliving_loops if other is not arrivals]

    def can_put_off(self, error: BaseException) -> bool:
        """Return whether an error is a rank's loss, which code may ignore. The next collective then raises it again."""
        if not self._outliving_loops or not failures.has_lost_peer(error):
            return False
        self._lose_ranks()  # a collective that pairs up with another kind would make gloo abort the process
        return True

    def give_up_others(self) -> bool:
        """Part from the other ranks. Return False if one has reported an error, which may concern the state."""
        assert self.heartbeats is not None
        self._lose_ranks()
        self.must_notice_loss = False
        self.note_progress()
        self.heartbeats.refresh()
        failure = self.heartbeats.first_failure
        return failure is None or failure.is_loss

    def kill_frozen_leader(self) -> bool:
        """Return whether the leader has been found frozen. If it is on this machine, end it, which frees its lock."""
        assert self.heartbeats is not None
        is_frozen = self._cause_of_loss is not None and 0 in self._cause_of_loss.frozen
        if is_frozen:
            processes.kill(self.heartbeats.reports()[0].process)
        return is_frozen

    def _lose_ranks(self, hang: Failure | None = None) -> None:
        """Make the training thread raise, wherever it waits for the others. Only the first call does anything."""
        assert self.heartbeats is not None
        with self._giving_up:
            if self.has_lost_ranks:
                return
            self.has_lost_ranks = True
            self.must_notice_loss = True
            # If another rank has just found one frozen, this one was about to.
            frozen = self._find_frozen(self.heartbeats.reports(), self.timeout / 2) if self.timeout else None
            self._cause_of_loss = hang or self.hang or frozen
            self._disconnect()
        self.heartbeats.announce_loss()

    def _keep_launchers_waiting(self) -> None:
        """Say that this rank is on its way to a save. That must be repeated, so that a frozen rank holds nobody up."""
        assert self.heartbeats is not None
        if failures.post(SAVING, b""):
            self.heartbeats.announce_saving()

    def _is_a_rank_gone(self, reports: list[Report]) -> bool:
        """Return whether another rank has announced a loss, or one on this machine has ended without a word."""
        assert self.heartbeats is not None
        if self.heartbeats.has_loss:
            return True
        if not any(processes.has_ended(report.process) for report in reports if report.host == self._report.host):
            return False
        self.heartbeats.refresh()  # it may have left in good order since the last report
        return any(report.left is None and processes.has_ended(report.process) for report in self.heartbeats.reports())

    # The background thread

    def _watch(self) -> None:
        """Be the background thread."""
        while True:
            seconds = self._sleep()
            if seconds is None:
                return
            self._observe(seconds)
            # If the training thread is ending the job, this one only keeps the rank from looking dead.
            if not self._ending.locked():
                self._react()

    def _sleep(self) -> float | None:
        """Sleep until the next look. Return the seconds that have passed, or None if the thread is to end."""
        interval = min(0.5, (self.timeout or DEFAULT_TIMEOUT) / 4)
        before = time.monotonic()
        time.sleep(interval)
        with self._starting:
            self._is_running = self.status is None and (self.heartbeats is not None or self.depth > 0)
            if not self._is_running:
                return None
        # Time for which this process was itself suspended, by Ctrl-Z or by Slurm, is nobody's hang.
        return min(time.monotonic() - before, 2 * interval)

    def _observe(self, seconds: float) -> None:
        """Write this rank's next report, `seconds` after the last one, and send it."""
        progress = self.moves + self.beats
        self._stalled_seconds = self._stalled_seconds + seconds if progress == self._last_progress else 0.0
        self._last_progress = progress
        is_stalled = self._stalled_seconds > 0
        location = stacks.look(self.thread, self.waits.depth > 0) if is_stalled else stacks.Location()

        is_at_work = self._has_worked() and (self.any_work or self.outside)
        patient = location.slow_activity or self.patient or ("at work" if is_at_work else "")
        is_excused = location.slow_activity or (patient and not location.waiting)
        idle = self._report.idle + seconds if is_stalled and not is_excused else 0.0
        is_out_of_patience = self.timeout and self._stalled_seconds > _PATIENCE * self.timeout
        if is_out_of_patience and location.slow_activity != stacks.IN_A_DEBUGGER:
            patient = ""
            idle = self._stalled_seconds

        self._report = replace(
            self._report,
            tick=self._report.tick + 1,
            step=self.step,
            beats=self.beats,
            busy=self.busy,
            idle=idle,
            watched=self.depth > 0,
            patient=patient,
            place=location.place,
            source=location.source,
            waiting=location.waiting,
            in_user_code=location.in_user_code,
            outside=self.outside,
            run_dir=failures.run_dir,
        )
        if self.heartbeats:
            self.heartbeats.post(self._report, seconds)
        self._put_off_revival()

    def _has_worked(self) -> bool:
        """Return whether the process has computed, read or written much since the last call."""
        before = self._last_work
        self._last_work = processes.work_done()
        return any(now - then > 1 for then, now in zip(before, self._last_work, strict=True))

    def _put_off_revival(self) -> None:
        """Have the kernel wake this process if it is frozen for so long that the others have given it up."""
        if self._reviver is None:
            return
        if not self.timeout:
            self._reviver.put_off(0)
            return
        least_silence = 0.0 if self.depth and not self.patient else diagnosis.LONG_SILENCE  # as the others judge it
        self._reviver.put_off(max(self.timeout, least_silence) + 3 * GRACE)

    def _react(self) -> None:
        """End the process after a failure or a hang on any rank. Otherwise the leader tells of slow ranks."""
        reports = self.heartbeats.reports() if self.heartbeats else [self._report]
        failure = self.heartbeats.first_failure if self.heartbeats else None
        if self._outliving_loops and (self.has_lost_ranks or failure is None or failure.is_loss):
            if failure is not None or self.has_lost_ranks or self._is_a_rank_gone(reports):
                self._lose_ranks()
                self._keep_launchers_waiting()
        elif failure is not None:
            self._follow(failure)
        hang = self._find_hang(reports)
        if hang is not None:
            self._abort(hang)
        elif self.placement.rank == 0:
            say = self.say if self.depth else to_stderr
            for line in (*self._pace.update(reports), *self._describe_long_wait(reports)):
                say(line)

    def _find_hang(self, reports: list[Report]) -> Failure | None:
        hang = None if self.timeout is None else self._diagnose(reports, self.timeout)
        has_stop_signal = any(arrivals.has_stop_signal() for arrivals in self._outliving_loops)
        if hang is None and has_stop_signal and not self.has_lost_ranks:
            return self._find_frozen(reports, _SILENCE_AFTER_SIGNAL)
        return hang

    def _find_frozen(self, reports: list[Report], timeout: float) -> Failure | None:
        hang = self._diagnose(reports, timeout)
        return hang if hang is not None and hang.frozen else None

    def _diagnose(self, reports: list[Report], timeout: float) -> Failure | None:
        unanswered = self.heartbeats.unanswered if self.heartbeats else 0.0
        return diagnosis.find_hang(reports, self.placement.rank, timeout, unanswered)

    def _describe_long_wait(self, reports: list[Report]) -> list[str]:
        """Return a line now and then during a long download, compile or save, so that it does not pass in silence."""
        stalled = self._stalled_seconds
        if not stalled:
            self._next_note = 0.0
        if stalled < max(self._next_note, self.timeout or DEFAULT_TIMEOUT, 60.0):
            return []
        self._next_note = 2 * stalled
        for report in reports:
            if report.patient and not report.waiting:
                return [f"Rank {report.rank} is still {report.patient} after {describe(stalled)}."]
        if any(report.waiting for report in reports):
            late = diagnosis.behind(reports)
            return [f"The other ranks are waiting for rank {late.rank} on {late.host}{diagnosis.at(late)}."]
        return []

    def _abort(self, hang: Failure) -> None:
        """Act on a hang. This is called at each look for as long as the hang lasts."""
        if self.placement.size == 1 and failures.mailbox is None and processes.is_interactive():
            self.say(hang.message)
            self.timeout = None
        elif self.may_interrupt and self.hang is None and not hang.frozen:
            # An exception in the code that hangs lets the ranks save, as after any other failure of the user's code.
            self.hang = hang
            self._end_of_grace = time.monotonic() + GRACE
            if self._report.in_user_code or self._report.place.endswith(stacks.FOR_A_LOADER):
                signal.pthread_kill(self.thread, INTERRUPT)
        elif time.monotonic() <= self._end_of_grace:
            return
        elif self._outliving_loops and not self.has_lost_ranks:
            self._lose_ranks(self.hang or hang)
            self._end_of_grace = time.monotonic() + GRACE
        else:
            failures.exit_now(self._settle(self.hang or hang))

    def _follow(self, failure: Failure) -> NoReturn:
        """End this process because of another rank's failure, unless the training thread soon does so itself."""
        if self.placement.rank == 0 and failures.mailbox is None:
            self._settle(failure)  # at once, as the failed rank waits for this
        time.sleep(GRACE)
        failures.exit_now(self._settle(failure))

    def _settle(self, failure: Failure) -> int:
        """Have the job's first failure, which may be this one, printed and recorded. Return the exit status."""
        with self._ending:
            if self.heartbeats is None:
                return first_failure.settle_alone(failure, self.placement)  # the process may go on to another run
            if self.status is None:
                self._first_failure = first_failure.settle(failure, self.placement, self.heartbeats)
                self.status = self._first_failure.status
            elif self._first_failure is not None and failures.mailbox is None:
                self._first_failure.record(failures.run_dir)  # the Trainer has since recorded its lost connection
            return self.status
