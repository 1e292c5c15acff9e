"""The training loop's side of the watch for hangs."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lockstep.cluster.health.monitor import INTERRUPT, Monitor
from lockstep.errors import HangError


class Watchdog:
    """While entered, it ends a job in which no rank makes progress for `timeout` seconds, and names the one behind."""

    def __init__(self, monitor: Monitor, timeout: float | None, say: Callable[[str], object]) -> None:
        self._monitor, self.timeout, self._say = monitor, timeout, say
        self._earlier_handler: Any = None
        if not self._monitor.depth:
            self._monitor.timeout = timeout

    def __enter__(self) -> "Watchdog":
        monitor = self._monitor
        monitor.timeout, monitor.say, monitor.thread = self.timeout, self._say, threading.get_ident()
        monitor.moves += 1
        monitor.depth += 1
        monitor.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._monitor.moves += 1
        self._monitor.depth -= 1

    def interrupt_hangs(self) -> None:
        """From now on there is work to save, so a hang in the user's code first raises HangError there."""
        monitor = self._monitor

        def raise_hang(*signal_and_frame: object) -> None:
            if monitor.hang is not None:
                raise HangError(monitor.hang.message)

        if threading.current_thread() is threading.main_thread() and not monitor.may_interrupt:
            monitor.hang = None
            self._earlier_handler = signal.signal(INTERRUPT, raise_hang) or signal.SIG_DFL
            monitor.may_interrupt = True

    def stop_interrupting(self) -> None:
        if self._earlier_handler is not None:
            self._monitor.may_interrupt = False
            signal.signal(INTERRUPT, self._earlier_handler)
            self._earlier_handler = None

    def beat(self, step: int, busy_seconds: float) -> None:
        """Note a finished micro-batch. `busy_seconds` is this rank's own compute and data time so far."""
        monitor = self._monitor
        monitor.step, monitor.busy = step, busy_seconds
        monitor.beats += 1

    def move(self) -> None:
        """Note any other progress."""
        self._monitor.moves += 1

    @contextmanager
    def counting_any_work(self) -> Iterator[None]:
        """For what has no micro-batches to count, such as building a model: computing or downloading is progress."""
        outer, self._monitor.any_work = self._monitor.any_work, True
        try:
            with self:
                yield
        finally:
            self._monitor.any_work = outer

    def reached(self, step: int) -> None:
        """Note the number of finished steps, so that a report names the right one."""
        self._monitor.step = step
        self._monitor.moves += 1

    @contextmanager
    def patient(self, activity: str) -> Iterator[None]:
        """Work that may take long, such as "saving". Waiting for a rank that hangs elsewhere is still a hang."""
        monitor, outer = self._monitor, self._monitor.patient
        monitor.patient = activity
        try:
            yield
        finally:
            monitor.patient = outer
            monitor.moves += 1
