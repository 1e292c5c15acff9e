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
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_COLLECTIVES = ("/torch/distributed/", "/torch/nn/parallel/", "/lockstep/cluster/world.py")
IN_A_DEBUGGER = "in a debugger"
FOR_A_LOADER = ", waiting for a loader worker"
_EXCUSES = {
    "/torch/_dynamo/convert_frame.py": "compiling",
    "/torch/_inductor/compile_fx.py": "compiling",
    "/torch/_inductor/runtime/benchmarking.py": "compiling",
    "/torch/utils/cpp_extension.py": "compiling",
    "/triton/compiler/compiler.py": "compiling",
    "/bdb.py": IN_A_DEBUGGER,
}


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Whereabouts:
    place: str = ""
    """The file, line and function, of the user's own code if it is running."""
    source: str = ""
    waiting: bool = False
    """In a collective, so held up by some other rank."""
    in_user_code: bool = False
    excuse: str = ""
    """What it is doing, if that may rightly take long."""


def look(thread: int, marked_as_waiting: bool = False) -> Whereabouts:
    """Where a thread of this process is now."""
    stacks = _stacks()
    if not (stack := stacks.get(thread)):
        return Whereabouts()
    # On a GPU, autograd's own thread compiles the backward pass.
    files = {frame.file for frames in stacks.values() for frame in frames}
    excuse = next((why for end, why in _EXCUSES.items() if any(file.endswith(end) for file in files)), "")
    called = [frame.file for frame in itertools.takewhile(lambda frame: not _is_ours(frame), stack)]
    if not excuse and "<frozen importlib._bootstrap>" in called:
        excuse = "importing"  # as torch does for its compiler, which takes minutes on some network disks
    top, frame = stack[0], next((frame for frame in stack if not _is_library(frame)), stack[0])
    source = linecache.getline(frame.file, frame.line).strip()
    place = f"{frame.file}:{frame.line} in {frame.function}"
    if top.file.endswith(("selectors.py", "threading.py")) and any("/torch/utils/data/" in file for file in called):
        place += FOR_A_LOADER
    # A marked wait, such as DDP's backward pass, may run the user's hooks.
    waiting = (marked_as_waiting and _is_ours(frame)) or any(part in top.file for part in _COLLECTIVES)
    return Whereabouts(place, source[:200], waiting, not _is_ours(frame), excuse)


def _stacks() -> dict[int, list[_Frame]]:
    """Each thread's frames, innermost first.

    Not from sys._current_frames: Python 3.11 can crash while it makes another thread's frame objects, and holding them
    would run that thread's finalizers here. faulthandler makes no object, and never lets the other threads run.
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
    blocks = re.findall(r"^(?:Current t|T)hread 0x(\w+).*\n((?:  .*\n)*)", text, re.MULTILINE)
    frame = re.compile(r'File "(.*)", line (\d+) in (.*)')
    return {
        int(thread, 16): [_Frame(file, int(line), function) for file, line, function in frame.findall(lines)]
        for thread, lines in blocks
    }


def _is_ours(frame: _Frame) -> bool:
    """Recipes and data sets count as the user's code."""
    return frame.file.startswith(_LOCKSTEP) and not frame.file.startswith(
        (_LOCKSTEP + "recipes", _LOCKSTEP + "datasets")
    )


def _is_library(frame: _Frame) -> bool:
    # Not only this environment's: a container's torch is often in the system's packages.
    is_installed = "/site-packages/" in frame.file or "/dist-packages/" in frame.file
    return (is_installed or frame.file.startswith(_STANDARD)) and not frame.file.startswith(_LOCKSTEP)
