"""Forked children: the set-up that all of them share, pools of them, and running one function in a child.

This module does not import torch.
"""

import contextlib
import ctypes
import enum
import fcntl
import gc
import math
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TypeVar

from lockstep.cluster import processes
from lockstep.cluster.signals import STOP_SIGNALS, die_with_parent

T = TypeVar("T")
Beat = Callable[[], None]
"""A function to call whenever some progress has been made."""

_IDLE_SECONDS = 5.0
_OMP_PAUSE_HARD = 2
_stays_frozen = False  # known here, as gc.get_freeze_count() walks every frozen object, and torch alone has 300,000


class OnStopSignal(enum.Enum):
    """What a child does with TERM, INT, USR1 and HUP. A terminal or a scheduler sends them to all of a job."""

    EXIT = enum.auto()
    """End as a new Python process would. This is for a rank, whose training loop catches them itself."""
    SURVIVE = enum.auto()
    """Block them all. This is for a worker whose data the training loop needs until it has saved."""
    EXIT_ON_TERM = enum.auto()
    """End on TERM, which is how a pool ends its workers, and leave it to the parent to report Ctrl-C."""
    INHERIT = enum.auto()
    """Keep the parent's handlers. This is for a child that the parent kills in any case."""


def set_up_child(parent: int, on_stop_signal: OnStopSignal) -> None:
    """Prepare a process that has just been forked. `parent` is the parent's pid, as read before the fork.

    The child then dies with its parent, has separate positions in the open files, and treats signals as asked.
    """
    die_with_parent(parent)
    _reopen_files()
    signal.set_wakeup_fd(-1)  # a notebook's event loop must not hear of this process's signals
    match on_stop_signal:
        case OnStopSignal.EXIT:
            for number in STOP_SIGNALS:
                if number == signal.SIGINT:
                    signal.signal(number, _interrupt_once)
                elif signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        case OnStopSignal.SURVIVE:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        case OnStopSignal.EXIT_ON_TERM:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def set_up_future_children(on_stop_signal: OnStopSignal) -> None:
    """Run `set_up_child` in every process that is forked from this one or from its children, whoever forks it."""
    parent = os.getpid()

    def note_parent() -> None:
        nonlocal parent
        parent = os.getpid()

    os.register_at_fork(before=note_parent, after_in_child=lambda: set_up_child(parent, on_stop_signal))


def _interrupt_once(number: int, frame: FrameType | None) -> None:
    # One Ctrl-C arrives twice, and the second must not break into the clean-up.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    raise KeyboardInterrupt


def _reopen_files() -> None:
    """Give this process a separate position in each file that is open for reading.

    Otherwise a seek here would move it for the parent and all siblings, which would then read the wrong samples.
    """
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            descriptor = int(link.name)
            is_file = descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_file and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                reopened = os.open(link, os.O_RDONLY)
                os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
                os.close(reopened)


def end_openmp_threads() -> None:
    """Call this before forking a child that may compute on several threads. They start again when they are needed.

    GNU OpenMP in the child would otherwise wait for ever for threads that only the parent has.
    """
    try:
        mappings = Path("/proc/self/maps").read_text().splitlines()
    except OSError:
        return
    for library in {line.split(maxsplit=5)[-1] for line in mappings if "libgomp" in line}:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(library, mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)


def freeze_for_good() -> None:
    """Take all the objects that exist now out of the garbage collector's sight."""
    global _stays_frozen
    _stays_frozen = True
    gc.freeze()


@contextlib.contextmanager
def garbage_frozen() -> Iterator[None]:
    """Keep children that are forked in here from collecting this process's objects.

    The destructor of a store or a group joins threads that a child does not have, and that of a CUDA tensor
    calls a driver that it cannot use. Either aborts it.
    """
    global _stays_frozen
    was_frozen_here = _stays_frozen
    was_frozen = was_frozen_here or gc.get_freeze_count() > 0
    if was_frozen:
        gc.collect()  # unfreezing is all or nothing, so what is garbage now would never be freed
    freeze_for_good()  # as the children will find it
    try:
        yield
    finally:
        _stays_frozen = was_frozen_here
        if not was_frozen:
            gc.unfreeze()


def is_inherited(thing: object) -> bool:
    """Return whether an instance of a class is from before the last fork, which has frozen all that existed."""
    return not any(thing is other for other in gc.get_objects())


def start_pool(
    size: int, on_stop_signal: OnStopSignal, initializer: Callable[[], None] | None = None
) -> tuple[ProcessPoolExecutor, set[BaseProcess]]:
    """Fork a pool of workers now, and return it with its processes. Each calls `initializer` after its set-up."""
    parent = os.getpid()

    def start_worker() -> None:
        set_up_child(parent, on_stop_signal)
        if initializer is not None:
            initializer()

    pool = ProcessPoolExecutor(size, multiprocessing.get_context("fork"), start_worker)
    earlier_children = multiprocessing.active_children()
    with garbage_frozen(), warnings.catch_warnings(action="ignore"):
        pool.submit(int)  # the first task forks all the workers
    return pool, set(multiprocessing.active_children()).difference(earlier_children)


class ChildError(Exception):
    """The child of `run_in_child` gave no result: it could not be forked, or it raised, crashed or hung."""


def run_in_child(work: Callable[[Beat], T], on_progress: Beat, timeout: float | None, may_block: bool) -> T:
    """Run `work(beat)` in a forked process, so that it changes nothing in this one, and return its result.

    Each `beat()` in the child calls `on_progress` here. The child is given up after half the `timeout` without one.
    Work that `may_block`, as on a thread that the fork has left behind, is also given up after a few idle seconds.
    """
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    parent = os.getpid()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender:
        try:
            with garbage_frozen(), warnings.catch_warnings(action="ignore"):
                child = os.fork()
                if child == 0:
                    _work_and_exit(work, sender, parent)
        except OSError:
            raise ChildError from None
        sender.close()
        try:
            return _wait_for_result(child, receiver, on_progress, (timeout or math.inf) / 2, may_block)
        except (EOFError, OSError):
            raise ChildError from None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            on_progress()


def _work_and_exit(work: Callable[[Beat], Any], sender: Connection, parent: int) -> NoReturn:
    """Be the child of `run_in_child`. An empty message is a beat, and any other is the result."""
    try:
        import torch

        set_up_child(parent, OnStopSignal.INHERIT)
        nowhere = open(os.devnull, "w")  # noqa: SIM115
        sys.stdout = nowhere
        sys.stderr = nowhere
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        torch.set_num_threads(1)  # OpenMP's threads have not come along
        result = work(lambda: sender.send_bytes(b""))
        sender.send_bytes(pickle.dumps(result))
    finally:
        os._exit(0)


def _wait_for_result(child: int, receiver: Connection, on_progress: Beat, patience: float, may_block: bool) -> Any:
    """Return the child's result. Raise ChildError after `patience` seconds with no beat, or once it is blocked."""
    last_beat = time.monotonic()
    last_active = last_beat
    previous_activity = None
    while time.monotonic() - last_beat < patience and time.monotonic() - last_active < _IDLE_SECONDS:
        if receiver.poll(0.2):
            message = receiver.recv_bytes()
            if message:
                return pickle.loads(message)
            on_progress()
            last_beat = time.monotonic()
            last_active = last_beat
        else:
            activity = processes.activity(child)
            if activity != previous_activity or not may_block:
                last_active = time.monotonic()
            previous_activity = activity
    raise ChildError
