"""Facts about a process, and ending one that is frozen. This module does not import torch."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import struct
import sys
import time
from pathlib import Path

from lockstep.errors import InputError

# For cgroup v2 and v1: the file with the limit, and the entry for the memory in use that is no cache of files.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}

_PF_FORKNOEXEC = 0x40  # among the flags that Linux keeps for a process


def allowed_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory(root: Path = Path("/")) -> int:
    """Return how many more bytes of the host's memory this process could take, or 0 if the system does not tell."""
    try:
        kibibytes = (root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, IndexError):
        return 0
    amounts = [1024 * int(kibibytes)]
    # Slurm and containers set their limits on the process's control group, or on one above it.
    for line in groups:
        _, controllers, name = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, used_entry = _CGROUP_FILES[controllers]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError, KeyError):  # it has no limit
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))[used_entry]
                amounts.append(int((folder / limit_file).read_text()) - int(used))
    return max(0, min(amounts))


def allow_open_files(least: int = 64) -> None:
    """Raise a low limit on open files. Too few for the ranks, stores and workers show as hangs, not as errors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < least:
        raise InputError(f"This process may open only {hard} files. Raise the limit, as with `ulimit -n 4096`.")
    if 0 <= soft < least:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < 4096 else 4096, hard))


def is_interactive() -> bool:
    """Return whether this is a prompt or a notebook, where ending the process would lose more than the run."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def stat_fields(pid: int | str) -> list[str]:
    """Return what /proc says of a process after its name: its state, its parent and so on. Raises OSError."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def is_a_fork() -> bool:
    """Return whether this process was forked, and has not started another program since."""
    try:
        return bool(int(stat_fields("self")[6]) & _PF_FORKNOEXEC)
    except OSError:
        return False


def identity(pid: int) -> str:
    """Return a name for a process that no other has, on any machine or later. It is empty with no /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        started = stat_fields(pid)[19]
        return f"{pid} {started} {boot} {os.readlink(f'/proc/{pid}/ns/pid')} {socket.gethostname()}"
    except OSError:
        return ""


def activity(pid: int) -> object:
    """Return a value that changes whenever the process runs, however briefly."""
    try:
        return Path(f"/proc/{pid}/schedstat").read_bytes()
    except OSError:
        return stat_fields(pid)[11:13]  # its CPU time, in coarse ticks


def work_done() -> tuple[float, float]:
    """Return this process's CPU time in units of 50 ms, and what it has read and written in units of 64 KiB.

    The watch for hangs uses less than one unit of each between two looks, and a download or a computation uses more.
    """
    transferred = 0
    with contextlib.suppress(OSError):
        read_and_written = Path("/proc/self/io").read_text().splitlines()[:2]
        transferred = sum(int(line.split()[1]) for line in read_and_written)
    return time.process_time() / 0.05, transferred / 2**16


def kill(process: str) -> bool:
    """Kill the process with this `identity`, and return True, if it runs on this machine."""
    if not process:
        return False
    pid = int(process.split()[0])
    if identity(pid) != process:
        return False
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
    return True


def has_ended(process: str) -> bool:
    """Return whether the process with this `identity` ran on this machine, and runs no more."""
    if not process or process.split()[2:] != identity(os.getpid()).split()[2:]:
        return False
    try:
        return stat_fields(process.split()[0])[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:  # such as too many open files, which tells nothing
        return False


def is_stopped(pid: int) -> bool:
    """Return whether SIGSTOP holds this process."""
    try:
        return stat_fields(pid)[0] == "T"
    except OSError:
        return False


class Reviver:
    """A kernel timer that sends this process CONT unless it is put off in time.

    A rank that is stopped, alone on its host, is out of the others' reach. Once woken, it finds them gone and ends.
    """

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._library = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                library = ctypes.CDLL("librt.so.1")
                event = struct.pack("Pii", 0, signal.SIGCONT, 0).ljust(64, b"\0")  # a sigevent, with SIGEV_SIGNAL
                if library.timer_create(1, event, ctypes.byref(self._timer)) == 0:  # 1: CLOCK_MONOTONIC
                    self._library = library

    def put_off(self, seconds: float) -> None:
        """Set the timer to so many seconds from now. 0 turns it off."""
        if self._library is not None:
            self._library.timer_settime(self._timer, 0, struct.pack("llll", 0, 0, int(seconds), 0), None)
