"""Deciding together, after each step, whether to report, save or stop.

A signal handler only sets a flag, and only the leader reads a clock. Each rank puts what it knows on a ballot, and the
ballots are merged on the host, so the vote never waits for a GPU and takes effect at the very step that it is cast in.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import SIGUSR1, Signals
from typing import Any, NamedTuple, NoReturn, Protocol

from lockstep.cluster import signals, slurm
from lockstep.config import Config
from lockstep.data.inputs import BadSampleError
from lockstep.durations import to_seconds
from lockstep.errors import InputError, OtherRankFailedError
from lockstep.job.runtime import Runtime

_REPORT_SECONDS = 0.5


class Ballot(NamedTuple):
    """What one rank knows. It travels as one byte a field, and the ranks' ballots are merged by taking the highest."""

    signal: Signals | None = None
    stop: bool = False  # stop() or a break
    write_failed: bool = False
    read_failed: bool = False
    audit: bool = False
    out_of_time: bool = False
    job_ending: bool = False  # Slurm's time limit is near
    save: bool = False
    report: bool = False
    stepping: bool = False  # the rank is back from the loop's body
    elsewhere: bool = False  # it has called something else that needs all ranks: in the body, or after a break

    def encode(self) -> bytes:
        return bytes((self.signal or 0, *self[1:]))

    @classmethod
    def decode(cls, encoded: bytes) -> "Ballot":
        signal = Signals(encoded[0]) if encoded[0] else None
        return cls(signal, *map(bool, encoded[1:]))


class Ending(NamedTuple):
    """Why a loop ends, as summary.json gives it."""

    status: str
    reason: str
    signal: Signals | None = None  # if set, the run ends with no validation, and the process exits
    job_ending: bool = False

    @classmethod
    def by_signal(cls, signal: Signals) -> "Ending":
        return cls("stopped", signal.name, signal)


class SignalledError(Exception):
    """A rank has caught a signal during a validation or a long read, so all have abandoned that."""

    def __init__(self, signal: Signals) -> None:
        self.signal = signal


class ReadError(Exception):
    """A rank could not read its data, so all have abandoned the step or the validation. The state is still whole."""

    def __init__(self, cause: Exception | None, activity: str) -> None:
        self.cause = cause
        """The dataset's error, or None on the ranks that have had none."""
        self.activity = activity
        """What was being read: "step", "order" or "validation"."""

    def raise_cause(self) -> NoReturn:
        """Raise the dataset's error itself, on the rank that has it."""
        if self.cause is None:
            raise OtherRankFailedError("Another rank could not read its data.") from None
        if isinstance(self.cause, BadSampleError):
            raise InputError("\n".join([str(self.cause), *getattr(self.cause, "__notes__", ())])) from None
        raise self.cause from self.cause.__cause__


def ending(vote: Ballot, step: int, total_steps: int | None, out_of_patience: bool) -> Ending | None:
    """Return why the run ends after this step, or None if it goes on."""
    if total_steps is not None and step >= total_steps:
        return Ending("finished", "all steps done")
    if out_of_patience:
        return Ending("finished", "early stopping")
    if vote.signal:
        return Ending.by_signal(vote.signal)
    if vote.out_of_time:
        return Ending("stopped", "time_limit")
    if vote.stop:
        return Ending("stopped", "stop() or break")
    if vote.job_ending:
        return Ending("stopped", "the Slurm job's time is nearly up", SIGUSR1, job_ending=True)
    return None


class Timers:
    """Fills in the part of the leader's ballot that depends on the time."""

    def __init__(self, config: Config, job_end: float | None, now: Callable[[], float] = time.time) -> None:
        every = config.checkpoint_every
        self._save_seconds = to_seconds(every) if isinstance(every, str) else None
        self._time_limit = None if config.time_limit is None else to_seconds(config.time_limit)
        self._now = now
        self._last_save = now()
        self._last_report = self._last_save
        # Two minutes leave room for a large save, but must not swallow a short job.
        self._time_to_leave = None if job_end is None else job_end - min(120.0, 0.2 * (job_end - now()))

    def saved(self) -> None:
        """Start the time until the next checkpoint again."""
        self._last_save = self._now()

    def ballot(self, seconds_used: float, known: Ballot = Ballot(), may_report: bool = True) -> Ballot:  # noqa: B008
        """Return what the rank has `known`, with what is due now."""
        now = self._now()
        report = may_report and now - self._last_report >= _REPORT_SECONDS
        if report:
            self._last_report = now
        out_of_time = self._time_limit is not None and seconds_used >= self._time_limit
        job_ending = self._time_to_leave is not None and now >= self._time_to_leave
        save = self._save_seconds is not None and now - self._last_save >= self._save_seconds
        if not (out_of_time or job_ending or save or report):
            return known
        return known._replace(out_of_time=out_of_time, job_ending=job_ending, save=save, report=report)


class Parcels(Protocol):
    """What travels with the ballots, so that it needs no message of its own."""

    def pack(self) -> Any:
        """Return what this rank has to send, or None. If the message does not arrive, it is asked for again."""

    def unpack(self, parcels: list[Any], /) -> None:
        """Take in what each rank has sent."""


class Votes:
    """Collects what this rank has to put on its ballot, and merges the ballots of all ranks."""

    def __init__(self, runtime: Runtime, parcels: Parcels) -> None:
        self._runtime = runtime
        self._parcels = parcels
        self._world = runtime.world
        self.caught = signals.Caught()
        self.timers = Timers(runtime.config, None)
        self.stop_asked = False
        self.write_failed = False
        self.wants_audit = False
        self.read_error: Exception | None = None
        self._cast: bytes | None = None  # the merged ballots of this step, until they are tallied

    @contextmanager
    def open(self) -> Iterator[None]:
        """Catch signals and run the timers, for the length of a loop."""
        self.timers = Timers(self._runtime.config, slurm.job_end() if self._world.is_leader else None)
        try:
            with signals.catching() as self.caught:
                yield
        finally:
            self.stop_asked = False
            self.read_error = None
            self._cast = None

    @property
    def is_report_due(self) -> bool:
        """Whether the ballots that have been cast in this step ask for the logs to be written after it."""
        return self._cast is not None and Ballot.decode(self._cast).report

    def cast(self, flags: bytes) -> bytes:
        """Merge the ballots during a step. Other flags can travel in the same message, and are returned merged.

        If any rank could not read its data, this raises ReadError on all.
        """
        if self._world.size > 1:
            ballot = self._ballot().encode()
            merged, parcels = self._world.exchange(ballot + flags, self._parcels.pack())
            self._parcels.unpack(parcels)
            self._cast = _merge(self._cast, merged[: len(ballot)])
            flags = merged[len(ballot) :]
        if self.read_error or (self._cast and Ballot.decode(self._cast).read_failed):
            raise ReadError(self.read_error, "step")
        return flags

    def tally(self, again: bool = True) -> Ballot:
        """Return what has been cast in this step. With `again`, add what the ranks have learnt since."""
        if self._world.size == 1:
            return self._ballot()
        votes = self._cast
        self._cast = None
        while again or votes is None:
            # A report is asked for during a step if that can be done, so that `is_report_due` knows of it.
            ballot = self._ballot(may_report=votes is None)._replace(stepping=True)
            merged, parcels = self._world.exchange(ballot.encode(), self._parcels.pack())
            again = self._is_split(merged)  # the others now close their loops, and vote to stop
            if not again:
                self._parcels.unpack(parcels)
            votes = _merge(votes, merged)
        return Ballot.decode(votes)

    def others_are_stepping(self) -> bool:
        """Return whether other ranks have gone on with the loop that this one has paused.

        A `break` does not close a generator that something else still holds, so the loop itself cannot tell.
        """
        merged, _ = self._world.exchange(Ballot(elsewhere=True).encode(), None)
        return self._is_split(merged)

    def _ballot(self, may_report: bool = True) -> Ballot:
        known = Ballot(self.caught.signal, self.stop_asked, self.write_failed, bool(self.read_error), self.wants_audit)
        return self.timers.ballot(self._runtime.clock.used, known, may_report) if self._world.is_leader else known

    def _is_split(self, votes: bytes) -> bool:
        """Return whether some ranks are in the loop and others have left it, and if so, say that."""
        vote = Ballot.decode(votes)
        is_split = vote.stepping and vote.elsewhere
        if is_split:
            line = "A rank has left the loop, or has called evaluate or predict without the others, so all stop."
            self._runtime.console.say(line)
        return is_split


def _merge(earlier: bytes | None, later: bytes) -> bytes:
    return later if earlier is None else bytes(map(max, earlier, later))
