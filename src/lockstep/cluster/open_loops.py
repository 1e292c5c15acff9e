"""Leaving a `steps()` loop early. A generator learns only that it is being closed, and has no caller to raise to."""

import atexit
import gc
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, TypeVar

from lockstep.cluster import failures, processes, world
from lockstep.errors import ExplainedError, exit_status

T = TypeVar("T")
_script_crashed = False
_loops: "weakref.WeakSet[Steps[Any]]" = weakref.WeakSet()


class Steps(Generator[T, None, None]):
    """What `Trainer.steps()` returns: a generator whose training loop ends as soon as a `for` over it is left.

    A plain generator would stay open for as long as a variable or a progress bar holds it, with its steps unsaved.
    """

    def __init__(
        self, start: Callable[[], Generator[T, None, None]], others_are_stepping: Callable[[], bool], run_dir: Path
    ) -> None:
        self._start = start
        self._loop = start()
        self._was_left = False
        self._is_in_a_for = False
        self._pid = os.getpid()
        self.others_are_stepping = others_are_stepping
        self.run_dir = run_dir
        _loops.add(self)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)  # again, so that it runs before the ranks part

    def __iter__(self) -> Generator[T, None, None]:
        """Yield the steps from an inner generator, which Python closes at a `break`, as only the `for` holds it."""
        self._is_in_a_for = True
        try:
            while True:
                yield self.send(None)
        except StopIteration:
            return
        except GeneratorExit:
            self._was_left = self.is_paused
            self._loop.close()
        finally:
            self._is_in_a_for = False

    def send(self, value: None) -> T:
        if self._was_left:  # a script may take a few steps at a time, as with islice
            self._was_left = False
            self._loop = self._start()
        return next(self._loop)

    def throw(self, *error: Any) -> T:  # type: ignore[override]
        return self._loop.throw(*error)

    def close(self) -> None:
        self._was_left = False
        self._loop.close()

    @property
    def is_paused(self) -> bool:
        """Whether the loop has begun and waits at a step. A forked child's copy of it does not count."""
        return self._pid == os.getpid() and inspect.getgeneratorstate(self._loop) == inspect.GEN_SUSPENDED

    @property
    def is_half_read(self) -> bool:
        """Whether steps have been taken with `next`, so that nothing tells when the script has had enough."""
        return self.is_paused and not self._is_in_a_for


def caller_is_raising() -> bool:
    """Return whether an exception is on its way up through the code that just dropped the running generator.

    Python hides that exception while it closes the generator, but has already made its traceback entry, which
    points at the frame's current instruction. Generator frames are skipped, as closing them leaves such entries too.
    """
    if _script_crashed:
        return True
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            frames.append(frame)
        frame = frame.f_back
    return any(
        isinstance(entry, TracebackType) and entry.tb_lasti == entry.tb_frame.f_lasti and entry.tb_frame in frames
        for entry in gc.get_referrers(*frames)
    )


def close_loops(after_a_crash: bool = False) -> None:
    """End the loops that the script still holds. That must happen while the other ranks are still there."""
    global _script_crashed
    _script_crashed = after_a_crash
    try:
        for loop in _paused():
            loop.close()
    finally:
        _script_crashed = False


def close_abandoned() -> None:
    """End a loop that this rank has left and the others have gone on with. Call this before any collective."""
    paused = _paused()
    if len(paused) == 1 and paused[0].others_are_stepping():  # of several, the others might be in any
        paused[0].close()


def close_half_read(run_dir: str | Path) -> None:
    """Let a new Trainer take over from an earlier one of this process, as when a notebook's cell is run again."""
    for loop in _paused():
        if loop.is_half_read and loop.run_dir.resolve() == Path(run_dir).resolve():
            loop.close()


def _paused() -> list[Steps[Any]]:
    return [loop for loop in list(_loops) if loop.is_paused]


def _at_exit() -> None:
    close_loops(after_a_crash=hasattr(sys, "last_value"))


def exit_with(error: BaseException) -> None:
    """End the process for a failure after a `break`, which Python would only print, to exit later with status 0."""
    if processes.is_interactive():
        return
    if isinstance(error, SystemExit):
        status = exit_status(error)
        world.current().leave(status)
        failures.exit_now(status)
    if isinstance(error, ExplainedError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    failures.exit_now(exit_status(error))
