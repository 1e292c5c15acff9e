"""Tell from a thread's Python stack what it is doing. This module does not import torch."""

import faulthandler
import itertools
import linecache
import os
import re
import sysconfig
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

_LOCKSTEP = f"{resources.files('lockstep')}{os.sep}"
_AS_USER_CODE = (_LOCKSTEP + "recipes", _LOCKSTEP + "datasets")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_COLLECTIVES = ("/torch/distributed/", "/torch/nn/parallel/", "/lockstep/cluster/world.py")
"""A thread whose innermost frame is in one of these is waiting for other ranks."""
IN_A_DEBUGGER = "in a debugger"
FOR_A_LOADER = ", waiting for a loader worker"
_SLOW_ACTIVITIES = {
    "/torch/_dynamo/convert_frame.py": "compiling",
    "/torch/_inductor/compile_fx.py": "compiling",
    "/torch/_inductor/runtime/benchmarking.py": "compiling",
    "/torch/utils/cpp_extension.py": "compiling",
    "/triton/compiler/compiler.py": "compiling",
    "/bdb.py": IN_A_DEBUGGER,
}
_THREAD = re.compile(r"^(?:Current t|T)hread 0x(\w+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Location:
    """Where a thread is, and what that says about it."""

    place: str = ""
    """The file, line and function of the innermost frame that is not a library's."""
    source: str = ""
    """That line's text."""
    waiting: bool = False
    """Whether it is in a collective, and so held up by some other rank."""
    in_user_code: bool = False
    slow_activity: str = ""
    """What it is doing, such as "compiling", if that may rightly take long."""


def look(thread: int, marked_as_waiting: bool = False) -> Location:
    """Return where a thread of this process is now."""
    stacks = _stacks()
    stack = stacks.get(thread)
    if not stack:
        return Location()
    innermost = stack[0]
    frame = next((frame for frame in stack if not _is_library(frame)), innermost)
    # These are the files that Lockstep's innermost frame has called into.
    called_files = [frame.file for frame in itertools.takewhile(lambda frame: not _is_lockstep(frame), stack)]

    place = f"{frame.file}:{frame.line} in {frame.function}"
    is_blocked = innermost.file.endswith(("selectors.py", "threading.py"))
    if is_blocked and any("/torch/utils/data/" in file for file in called_files):
        place += FOR_A_LOADER
    is_in_collective = any(part in innermost.file for part in _COLLECTIVES)
    return Location(
        place=place,
        source=linecache.getline(frame.file, frame.line).strip()[:200],
        # A marked wait, such as DDP's backward pass, may run the user's hooks.
        waiting=is_in_collective or (marked_as_waiting and _is_lockstep(frame)),
        in_user_code=not _is_lockstep(frame),
        slow_activity=_slow_activity(stacks, called_files),
    )


def _slow_activity(stacks: dict[int, list[_Frame]], called_files: list[str]) -> str:
    # All threads count, because on a GPU it is autograd's thread that compiles the backward pass.
    files = {frame.file for stack in stacks.values() for frame in stack}
    for ending, activity in _SLOW_ACTIVITIES.items():
        if any(file.endswith(ending) for file in files):
            return activity
    if "<frozen importlib._bootstrap>" in called_files:
        return "importing"  # as torch does for its compiler, which takes minutes on some network disks
    return ""


def _stacks() -> dict[int, list[_Frame]]:
    """Return each thread's frames, innermost first.

    sys._current_frames would not do: Python 3.11 can crash while it makes another thread's frame objects, and holding
    them would run that thread's finalizers here. faulthandler makes no object, and never lets the other threads run.
    """
    try:
        reader, writer = os.pipe()
    except OSError:
        return {}
    with open(reader, "rb") as received:
        try:
            os.set_blocking(writer, False)  # a full pipe must cut the text short, as nothing reads it yet
            faulthandler.dump_traceback(writer, all_threads=True)
        finally:
            os.close(writer)
        os.set_blocking(reader, False)  # a process forked meanwhile would hold the pipe open
        text = (received.read() or b"").decode("unicode_escape", errors="replace")
    stacks = {}
    for thread, lines in _THREAD.findall(text):
        stacks[int(thread, 16)] = [_Frame(file, int(line), function) for file, line, function in _FRAME.findall(lines)]
    return stacks


def _is_lockstep(frame: _Frame) -> bool:
    """Return whether a frame is Lockstep's. Those of recipes and datasets count as the user's code."""
    return frame.file.startswith(_LOCKSTEP) and not frame.file.startswith(_AS_USER_CODE)


def _is_library(frame: _Frame) -> bool:
    # Not only this environment's: a container's torch is often in the system's packages.
    is_installed = "/site-packages/" in frame.file or "/dist-packages/" in frame.file
    return (is_installed or frame.file.startswith(_STANDARD)) and not frame.file.startswith(_LOCKSTEP)
