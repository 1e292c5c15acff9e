"""Deciding together, after each step, whether to report, save or stop.

A signal handler only sets a flag, and only the leader reads a clock. Each rank puts what it knows on a ballot, and the
ballots are merged on the host, so the vote never waits for a GPU and takes effect at the very step that it follows.
"""

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from lockstep.config import Config
from lockstep.durations import to_seconds

_REPORT_SECONDS = 0.5


class Ballot(NamedTuple):
    signal: int = 0
    stop: bool = False  # stop() or a break
    out_of_time: bool = False
    job_ending: bool = False
    save: bool = False
    report: bool = False
    write_failed: bool = False
    stepping: bool = False  # the rank is back from the loop's body
    elsewhere: bool = False  # it has called something else that needs all ranks: in the body, or after a break


class Ending(NamedTuple):
    status: str
    reason: str
    signal: int = 0  # if set, the run ends with no validation, and the process exits
    job_ending: bool = False


def merged(ballot: Ballot, group: dist.ProcessGroup | None) -> Ballot:
    if group is None:
        return ballot
    votes = torch.tensor(ballot, dtype=torch.int32, device="cpu")
    dist.all_reduce(votes, dist.ReduceOp.MAX, group)
    return Ballot(*votes.tolist())


def by_signal(number: int) -> Ending:
    return Ending("stopped", signal.Signals(number).name, number)


def ending(vote: Ballot, step: int, total_steps: int | None, out_of_patience: bool) -> Ending | None:
    """Why the run ends after this step, if it does."""
    if total_steps is not None and step >= total_steps:
        return Ending("finished", "all steps done")
    if out_of_patience:
        return Ending("finished", "early stopping")
    if vote.signal:
        return by_signal(vote.signal)
    if vote.out_of_time:
        return Ending("stopped", "time_limit")
    if vote.stop:
        return Ending("stopped", "stop() or break")
    if vote.job_ending:
        return Ending("stopped", "the Slurm job's time is nearly up", signal.SIGUSR1, job_ending=True)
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

    def ballot(self, used: float, signal: int = 0, stop: bool = False, write_failed: bool = False) -> Ballot:
        now = self._now()
        report = now - self._reported >= _REPORT_SECONDS
        if report:
            self._reported = now
        return Ballot(
            signal=signal,
            stop=stop,
            out_of_time=self._limit is not None and used >= self._limit,
            job_ending=self._leave is not None and now >= self._leave,
            save=self._save_seconds is not None and now - self._saved >= self._save_seconds,
            report=report,
            write_failed=write_failed,
        )
