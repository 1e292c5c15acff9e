"""The training thread's side of the watch for hangs: it says how far it has come, and when it waits for other ranks.

A background thread, in `monitor.py`, reads that. All that a step calls here only sets a few attributes.
"""

import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lockstep.cluster.failures import Failure
from lockstep.errors import HangError, LostRankError

DEFAULT_TIMEOUT = 600.0
INTERRUPT = signal.SIGURG
"""Makes the training thread raise `Progress.hang`. Few programs use this signal, and it is ignored by default."""


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Waits:
    """`with waits:` marks code that waits for other ranks.

    That tells the rank that is behind, or slow, from those that it holds up.
    """

    def __init__(self) -> None:
        self.depth = 0  # waits can nest, as activation checkpointing runs a forward pass inside the backward one
        self._seconds = 0.0
        self._began = 0.0

    def begin(self) -> None:
        self.depth += 1
        if self.depth == 1:
            self._began = time.perf_counter()

    def end(self, *exception: object) -> None:
        self.depth -= 1
        if self.depth == 0:
            self._seconds += time.perf_counter() - self._began

    __enter__ = begin
    __exit__ = end

    def take(self) -> float:
        """Return the seconds of waiting since the last call."""
        seconds = self._seconds
        self._seconds = 0.0
        return seconds


class Progress(ABC):
    """What the training thread tells the `Monitor`, which derives from this. Each process has one."""

    def __init__(self) -> None:
        self.timeout: float | None = DEFAULT_TIMEOUT
        self.say: Callable[[str], object] = to_stderr
        self.thread = threading.main_thread().ident or 0
        """The training thread."""
        self.depth = 0
        """How many watchdogs are entered. With none, a rank may take as long as it likes."""

        self.step = 0
        self.beats = 0
        """The micro-batches that this rank has finished."""
        self.moves = 0
        """Counts any other progress."""
        self.busy = 0.0
        """The seconds that this rank has spent on computing and reading, without its waits."""
        self.waits = Waits()

        self.patient = ""
        """What the rank is doing, such as "saving", if that may rightly take long."""
        self.outside = False
        """Whether the script is in the body of a `steps()` loop, or has left it with a break."""
        self.any_work = False
        """Whether using the CPU or the disk counts as progress."""

        self.may_interrupt = False
        """Whether the training thread has a handler for `INTERRUPT`."""
        self.hang: Failure | None = None
        """The hang for which the monitor has interrupted the training thread."""
        self.must_notice_loss = False
        """Whether the monitor has found a rank gone, and the training thread has yet to learn of it."""

    def note_progress(self) -> None:
        self.moves += 1

    @abstractmethod
    def start(self) -> None:
        """Start the thread that reads all this, unless it is running."""


class Watchdog:
    """While entered, it ends a job in which no rank makes progress for `timeout` seconds, and names the one behind."""

    def __init__(self, progress: Progress, timeout: float | None, say: Callable[[str], object]) -> None:
        self.timeout = timeout
        self._progress = progress
        self._say = say
        self._earlier_handler: Any = None
        if not progress.depth:
            progress.timeout = timeout

    def __enter__(self) -> "Watchdog":
        progress = self._progress
        progress.timeout = self.timeout
        progress.say = self._say
        progress.thread = threading.get_ident()
        progress.moves += 1
        progress.depth += 1
        progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.moves += 1
        self._progress.depth -= 1

    def beat(self, step: int, busy_seconds: float) -> None:
        """Note a finished micro-batch. `busy_seconds` is this rank's compute and data time so far."""
        progress = self._progress
        progress.step = step
        progress.busy = busy_seconds
        progress.beats += 1
        if progress.must_notice_loss:  # a long validation would otherwise outlast the time that a launcher gives
            raise LostRankError

    def move(self) -> None:
        """Note any other progress."""
        self._progress.moves += 1

    def reached(self, step: int) -> None:
        """Note the number of finished steps, so that a report names the right one."""
        self._progress.step = step
        self._progress.moves += 1

    @contextmanager
    def counting_any_work(self) -> Iterator[None]:
        """Watch work that has no micro-batches, such as building a model. Any computing or downloading is progress."""
        outer = self._progress.any_work
        self._progress.any_work = True
        try:
            with self:
                yield
        finally:
            self._progress.any_work = outer

    @contextmanager
    def patient(self, activity: str) -> Iterator[None]:
        """Allow more time for an activity, such as "saving". Waiting for a rank that hangs is still a hang."""
        progress = self._progress
        outer = progress.patient
        progress.patient = activity
        try:
            yield
        finally:
            progress.patient = outer
            progress.moves += 1

    def interrupt_hangs(self) -> None:
        """From now on, make a hang in the user's code raise HangError there, so that the work so far can be saved."""
        progress = self._progress

        def raise_hang(*signal_and_frame: object) -> None:
            if progress.hang is not None:
                raise HangError(progress.hang.message)

        if threading.current_thread() is threading.main_thread() and not progress.may_interrupt:
            progress.hang = None
            self._earlier_handler = signal.signal(INTERRUPT, raise_hang) or signal.SIG_DFL
            progress.may_interrupt = True

    def stop_interrupting(self) -> None:
        """Undo `interrupt_hangs`."""
        if self._earlier_handler is not None:
            self._progress.may_interrupt = False
            signal.signal(INTERRUPT, self._earlier_handler)
            self._earlier_handler = None
