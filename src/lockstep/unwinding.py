"""Leaving a `steps()` loop early. A generator learns only that it is being closed, and has no caller to raise to."""

import atexit
import gc
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Generator
from types import FrameType, TracebackType
from typing import Any

from lockstep.cluster import failures, processes
from lockstep.errors import InputError, RunError

_script_crashed = False
_loops: "weakref.WeakKeyDictionary[Generator[Any, None, None], int]" = weakref.WeakKeyDictionary()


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


def watch(loop: Generator[Any, None, None]) -> None:
    """A script may leave its loop but keep the generator. It must be closed while the other ranks are still there."""
    _loops[loop] = os.getpid()
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # again, so that it runs before the ranks part


def close_loops() -> None:
    for loop, pid in list(_loops.items()):
        if pid == os.getpid() and not loop.gi_running:  # type: ignore[attr-defined]
            loop.close()


def _at_exit() -> None:
    global _script_crashed
    _script_crashed = hasattr(sys, "last_value")
    close_loops()


def exit_with(error: BaseException) -> None:
    """End the process for a failure after a `break`, which Python would only print, to exit later with status 0."""
    if processes.is_interactive():
        return
    if isinstance(error, SystemExit):
        failures.exit_now(error.code if isinstance(error.code, int) else 1)
    if isinstance(error, InputError | RunError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    failures.exit_now(2 if isinstance(error, InputError) else 1)
