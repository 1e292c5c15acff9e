"""Turn stop signals into a flag that the loop reads. This module does not import torch."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from signal import Signals
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_held: list[Signals] = []  # signals that came between two runs, for the next one


class Caught:
    """The first stop signal that arrived."""

    def __init__(self) -> None:
        self.signal: Signals | None = None
        self._presses: list[float] = []

    def note(self, number: int) -> None:
        """Record a signal. This is all that a handler does."""
        # Slurm sends TERM twice at the time limit, so a second signal must not cut the save short.
        self.signal = self.signal or Signals(number)
        # One Ctrl-C arrives twice: from the terminal and from the launcher.
        is_echo = bool(self._presses) and time.monotonic() - self._presses[-1] <= 0.5
        if number == signal.SIGINT and not is_echo:
            self._presses.append(time.monotonic())

    @property
    def insistent(self) -> bool:
        """Whether Ctrl-C was pressed three times, so that the user wants out, saved or not."""
        return len(self._presses) >= 3


class _Handler:
    """What `handling` installs for one signal. `function` is None once its block has ended."""

    def __init__(self, function: Callable[[int], None], number: int) -> None:
        self.function: Callable[[int], None] | None = function
        self._number = number
        self._previous: Any = signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.function is not None:
            self.function(number)
        if isinstance(self._previous, _Handler):  # the loop that has begun last may be paused, and another running
            self._previous(number, frame)

    def remove(self) -> None:
        """Put the earlier handler back. The loops of two trainers may end in either order."""
        current = signal.getsignal(self._number)
        is_covered = isinstance(current, _Handler) and current is not self
        if not is_covered:
            previous = self._previous
            while isinstance(previous, _Handler) and previous.function is None:
                previous = previous._previous
            signal.signal(self._number, signal.SIG_DFL if previous is None else previous)
        self.function = None


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` for each stop signal, and put the old handlers back afterwards. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    installed = [_Handler(handler, number) for number in numbers]
    try:
        yield
    finally:
        for each in installed:
            each.remove()


@contextmanager
def catching() -> Iterator[Caught]:
    """Note stop signals instead of dying of them. A handler that did more could run in the middle of a collective."""
    caught = Caught()

    def note(number: int) -> None:
        caught.note(number)
        if caught.insistent:
            raise KeyboardInterrupt

    with handling(note):
        while _held:
            caught.note(_held.pop())
        yield caught


class Arrivals:
    """Lets any thread see that a stop signal has come. A handler cannot run while the main thread is stuck in C."""

    def __init__(self) -> None:
        self._receiver, self._sender = socket.socketpair()
        self._receiver.setblocking(False)
        self._sender.setblocking(False)
        self._has_stop_signal = False
        self._is_listening = threading.current_thread() is threading.main_thread()
        if self._is_listening:
            earlier = signal.set_wakeup_fd(self._sender.fileno(), warn_on_full_buffer=False)
            if earlier != -1:  # an event loop needs it
                signal.set_wakeup_fd(earlier)
                self._is_listening = False

    def has_stop_signal(self) -> bool:
        with suppress(OSError):  # nothing has come, or it has been closed
            self._has_stop_signal |= any(number in STOP_SIGNALS for number in self._receiver.recv(4096))
        return self._has_stop_signal

    def close(self) -> None:
        if self._is_listening:
            signal.set_wakeup_fd(-1)
        self._receiver.close()
        self._sender.close()


def pass_on(caught: Signals | None) -> None:
    """Keep a signal that came as a run was ending anyway for the script's next run. Ctrl-C can be pressed again."""
    if caught is not None and caught != signal.SIGINT:
        _held.append(caught)


def take_held() -> Signals | None:
    """Remove and return the signal that was passed on, for a launcher to hand to its ranks."""
    held = _held[0] if _held else None
    _held.clear()
    return held


@contextmanager
def holding_warning() -> Iterator[None]:
    """Keep Slurm's warning for the next `catching`. Between two runs it would kill the job, with no requeue."""
    is_main = threading.current_thread() is threading.main_thread()
    holds = "SLURM_JOB_ID" in os.environ and is_main and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    if holds:
        signal.signal(signal.SIGUSR1, lambda number, frame: _held.append(signal.SIGUSR1))
    try:
        yield
    finally:
        if holds:
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Have this process signalled when its parent dies. The pid is from before the fork, as it may be dead already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)
    else:
        threading.Thread(target=_poll_parent, args=(parent, number), name="lockstep-parent", daemon=True).start()
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def _poll_parent(parent: int, number: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), number)
