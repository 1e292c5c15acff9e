"""Leaving a `steps()` loop early. A generator learns only that it is being closed, and has no caller to raise to."""

import atexit
import gc
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Generator
from types import FrameType, TracebackType
from typing import Any

from lockstep.cluster import failures, processes, world
from lockstep.errors import ExplainedError, exit_status

_script_crashed = False
Loop = Generator[Any, None, None]
_loops: "weakref.WeakKeyDictionary[Loop, tuple[int, Callable[[], bool]]]" = weakref.WeakKeyDictionary()


def caller_is_raising() -> bool:
    """Whether an exception is on its way up through the code that just dropped the running generator.

    Python hides that exception while it closes the generator, but has already made its traceback entry, which
    points at the frame's current instruction. Generator frames are skipped, as closing them leaves such entries too.
    """
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            frames.append(frame)
        frame = frame.f_back
    return _script_crashed or any(
        isinstance(entry, TracebackType) and entry.tb_lasti == entry.tb_frame.f_lasti and entry.tb_frame in frames
        for entry in gc.get_referrers(*frames)
    )


def watch(loop: Loop, others_are_stepping: Callable[[], bool]) -> None:
    """A script may leave its loop but keep the generator. It must be closed while the other ranks are still there."""
    _loops[loop] = os.getpid(), others_are_stepping
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # again, so that it runs before the ranks part


def close_loops() -> None:
    for loop in _paused():
        loop.close()


def close_abandoned() -> None:
    """Before anything that needs all ranks: if the others have gone on with a loop that this one has left, end it."""
    if len(paused := _paused()) == 1 and _loops[paused[0]][1]():  # of several, the others might be in any
        paused[0].close()


def _paused() -> list[Loop]:
    own = [loop for loop, (pid, _) in list(_loops.items()) if pid == os.getpid()]
    return [loop for loop in own if inspect.getgeneratorstate(loop) == inspect.GEN_SUSPENDED]


def _at_exit() -> None:
    global _script_crashed
    _script_crashed = hasattr(sys, "last_value")
    close_loops()


def exit_with(error: BaseException) -> None:
    """End the process for a failure after a `break`, which Python would only print, to exit later with status 0."""
    if processes.is_interactive():
        return
    if isinstance(error, SystemExit):
        world.current().leave(status := exit_status(error))
        failures.exit_now(status)
    if isinstance(error, ExplainedError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    failures.exit_now(exit_status(error))
