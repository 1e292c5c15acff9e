"""Deciding together, after each step, whether to report, save or stop.

A signal handler only sets a flag, and only the leader reads a clock. Each rank puts what it knows on a ballot, and the
ballots are merged on the host, so the vote never waits for a GPU and takes effect at the very step that it is cast in.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import SIGUSR1, Signals
from typing import NamedTuple, NoReturn

from lockstep.cluster import signals, slurm
from lockstep.config import Config
from lockstep.data.inputs import BadSampleError
from lockstep.durations import to_seconds
from lockstep.errors import InputError, OtherRankFailedError
from lockstep.job.runtime import Runtime

_REPORT_SECONDS = 0.5


class Ballot(NamedTuple):
    signal: Signals | None = None
    stop: bool = False  # stop() or a break
    write_failed: bool = False
    read_failed: bool = False
    audit: bool = False
    out_of_time: bool = False
    job_ending: bool = False
    save: bool = False
    report: bool = False
    stepping: bool = False  # the rank is back from the loop's body
    elsewhere: bool = False  # it has called something else that needs all ranks: in the body, or after a break

    def encode(self) -> bytes:
        return bytes((self.signal or 0, *self[1:]))

    @classmethod
    def decode(cls, votes: bytes) -> "Ballot":
        return cls(Signals(votes[0]) if votes[0] else None, *map(bool, votes[1:]))


class Ending(NamedTuple):
    status: str
    reason: str
    signal: Signals | None = None  # if set, the run ends with no validation, and the process exits
    job_ending: bool = False

    @classmethod
    def by_signal(cls, signal: Signals) -> "Ending":
        return cls("stopped", signal.name, signal)


class SignalledError(Exception):
    """A rank has caught a signal during a validation, so all have abandoned it."""

    def __init__(self, signal: Signals) -> None:
        self.signal = signal


class ReadError(Exception):
    """A rank could not read its data, so all have abandoned the step or the validation. The state is still whole."""

    def __init__(self, own: Exception | None, activity: str) -> None:
        self.own, self.activity = own, activity

    def raise_own(self) -> NoReturn:
        """Raise the fault itself, on the rank that has it."""
        if self.own is None:
            raise OtherRankFailedError("Another rank could not read its data.") from None
        if isinstance(self.own, BadSampleError):
            raise InputError("\n".join([str(self.own), *getattr(self.own, "__notes__", ())])) from None
        raise self.own from self.own.__cause__


def ending(vote: Ballot, step: int, total_steps: int | None, out_of_patience: bool) -> Ending | None:
    """Why the run ends after this step, if it does."""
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
    """The part of the leader's ballot that depends on the time."""

    def __init__(self, config: Config, job_end: float | None, now: Callable[[], float] = time.time) -> None:
        every = config.checkpoint_every
        self._save_seconds = to_seconds(every) if isinstance(every, str) else None
        self._limit = None if config.time_limit is None else to_seconds(config.time_limit)
        self._now = now
        self._saved = self._reported = now()
        # Two minutes leave room for a large save, but must not swallow a short job.
        self._leave = None if job_end is None else job_end - min(120.0, 0.2 * (job_end - now()))

    def saved(self) -> None:
        self._saved = self._now()

    def ballot(self, used: float, own: Ballot = Ballot()) -> Ballot:  # noqa: B008
        now = self._now()
        report = now - self._reported >= _REPORT_SECONDS
        if report:
            self._reported = now
        out_of_time = self._limit is not None and used >= self._limit
        job_ending = self._leave is not None and now >= self._leave
        save = self._save_seconds is not None and now - self._saved >= self._save_seconds
        return Ballot(*own[:5], out_of_time, job_ending, save, report)


class Votes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._world = runtime, runtime.world
        self.caught, self.timers = signals.Caught(), Timers(runtime.config, None)
        self.stop_asked = self.write_failed = self.wants_audit = False
        self.read_error: Exception | None = None
        self._cast: bytes | None = None  # the merged ballots of this step, until they are counted

    @contextmanager
    def open(self) -> Iterator[None]:
        """For the length of a loop."""
        self.timers = Timers(self._runtime.config, slurm.job_end() if self._world.is_leader else None)
        try:
            with signals.catching() as self.caught:
                yield
        finally:
            self.stop_asked, self._cast, self.read_error = False, None, None

    def cast(self, more: bytes) -> bytes:
        """Merge the ballots, and in the same message some more flags, which are returned."""
        if self._world.size > 1:
            own = self._ballot().encode()
            merged = self._world.highest(own + more)
            self._cast, more = bytes(map(max, self._cast or own, merged)), merged[len(own) :]
        if self.read_error or (self._cast and Ballot.decode(self._cast).read_failed):
            raise ReadError(self.read_error, "step")
        return more

    def count(self, again: bool = True) -> Ballot:
        """What has been cast in this step, and with `again`, what the ranks have learnt since."""
        if self._world.size == 1:
            return self._ballot()
        votes, self._cast = self._cast, None
        while again or votes is None:
            merged = self._world.highest(self._ballot()._replace(stepping=True).encode())
            again = self._is_split(merged)  # the others now close their loops, and vote to stop
            votes = bytes(map(max, votes or merged, merged))
        return Ballot.decode(votes)

    def others_are_stepping(self) -> bool:
        """For a rank whose loop is paused. A `break` does not close a generator that something else still holds."""
        return self._is_split(self._world.highest(Ballot(elsewhere=True).encode()))

    def _ballot(self) -> Ballot:
        own = Ballot(self.caught.signal, self.stop_asked, self.write_failed, bool(self.read_error), self.wants_audit)
        return self.timers.ballot(self._runtime.clock.used, own) if self._world.is_leader else own

    def _is_split(self, votes: bytes) -> bool:
        vote = Ballot.decode(votes)
        if vote.stepping and vote.elsewhere:
            line = "A rank has left the loop, or has called evaluate or predict without the others, so all stop."
            self._runtime.console.say(line)
        return vote.stepping and vote.elsewhere
