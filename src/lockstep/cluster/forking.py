"""Forking: whether ranks can be, which saves each the import of torch, and doing work aside in a fork."""

import contextlib
import ctypes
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
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from lockstep.cluster import numerics, processes, signals
from lockstep.errors import InputError

_CUDA_ERROR_NOT_INITIALIZED = 3
_OMP_PAUSE_HARD = 2
_IDLE_SECONDS = 5.0

T = TypeVar("T")
_stays_frozen = False  # known here, as gc.get_freeze_count() walks every frozen object, and torch alone has 300,000


def prepare() -> str:
    """Get this process ready to start ranks, and return the start method: fork or spawn."""
    wanted = os.environ.get("LOCKSTEP_START_METHOD", "")
    if wanted not in ("", "fork", "spawn"):
        raise InputError(f"LOCKSTEP_START_METHOD is {wanted!r}. Give fork or spawn, or unset it.")
    if wanted == "spawn" or (not wanted and (sys.platform != "linux" or torch.version.hip)):
        return "spawn"
    import_module("torch._dynamo")  # every optimizer imports it, which takes seconds
    if not wanted and (_cuda_is_up() or _autograd_has_threads() or torch.distributed.is_initialized()):
        return "spawn"
    _end_openmp_threads()
    return "fork"


def freeze_for_good() -> None:
    """Take all the objects that exist now out of the garbage collector's sight."""
    global _stays_frozen
    _stays_frozen = True
    gc.freeze()


@contextlib.contextmanager
def garbage_frozen() -> Iterator[None]:
    """Keep children forked in here from collecting this process's objects.

    The destructor of a store or a group joins threads that a child does not have, and that of a CUDA tensor
    calls a driver that it cannot use. Either aborts it.
    """
    global _stays_frozen
    before = _stays_frozen
    if stays := before or gc.get_freeze_count() > 0:
        gc.collect()  # unfreezing is all or nothing, so what is garbage now would never be freed
    freeze_for_good()  # as the children will find it
    try:
        yield
    finally:
        _stays_frozen = before
        if not stays:
            gc.unfreeze()


class AsideError(Exception):
    """The forked process has given no result."""


def aside(
    work: Callable[[Callable[[], None]], T], moved: Callable[[], None], timeout: float | None, may_block: bool
) -> T:
    """The result of `work(beat)` in a forked process, so that nothing which it changes is changed in this one.

    Each `beat()` there calls `moved` here. It is given up after half the `timeout` without one. If it `may_block`, as
    on a thread that the fork has left behind, it is also given up once it has done nothing at all for a few seconds.
    """
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, theirs:
        try:
            with garbage_frozen(), warnings.catch_warnings(action="ignore"):
                parent, child = os.getpid(), os.fork()
                if not child:
                    _work_aside(work, theirs, parent)
        except OSError:
            raise AsideError from None
        theirs.close()
        try:
            limit, activity = (timeout or math.inf) / 2, None
            last_beat = last_activity = time.monotonic()
            while time.monotonic() - last_beat < limit and time.monotonic() - last_activity < _IDLE_SECONDS:
                if ours.poll(0.2):
                    if message := ours.recv_bytes():
                        return pickle.loads(message)
                    moved()
                    last_beat = last_activity = time.monotonic()
                elif activity != (activity := processes.activity(child)) or not may_block:
                    last_activity = time.monotonic()
        except (EOFError, OSError):
            pass
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            moved()
    raise AsideError


def _work_aside(work: Callable[[Callable[[], None]], Any], pipe: Any, parent: int) -> NoReturn:
    try:
        signals.die_with_parent(parent)
        signal.set_wakeup_fd(-1)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        reopen_files()
        torch.set_num_threads(1)  # OpenMP's threads have not come along
        pipe.send_bytes(pickle.dumps(work(lambda: pipe.send_bytes(b""))))
    finally:
        os._exit(0)


def reopen_files() -> None:
    """After a fork, give this process a position of its own in each file that is open for reading.

    Otherwise a seek here would move it for the parent and all siblings, which would then read the wrong samples.
    """
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            descriptor = int(link.name)
            is_file = descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_file and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
                os.close(own)


class Portable:
    """A function that survives the spawn method, even as a closure or from a notebook, with torch's switches."""

    def __init__(self, main: Callable[[], Any]) -> None:
        self.main = main

    def __call__(self) -> Any:
        return self.main()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._pickled(), numerics.read())

    def _pickled(self) -> bytes:
        import cloudpickle

        # A script's own functions go by name, so that they keep their globals in the script's second import.
        if hasattr(sys.modules["__main__"], "__file__"):
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                return pickle.dumps(self.main)
        try:
            return cloudpickle.dumps(self.main)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The function given to launch() cannot be sent to new processes ({error}). "
                "Create that object inside the function."
            ) from None


def _arrive(main: bytes, switches: dict[str, Any]) -> Any:
    numerics.write(switches)  # the script may have set them under its main guard, which this process skips
    return pickle.loads(main)


def _cuda_is_up() -> bool:
    # Even torch.cuda.is_available() starts the driver, and a forked child then cannot use it.
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def _autograd_has_threads() -> bool:
    # A backward pass after torch.export starts them even with no GPU, and a forked child's backward then raises.
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("pt_autograd"):
                return True
    return False


def _end_openmp_threads() -> None:
    # GNU OpenMP in a forked child waits for ever for pool threads that only the parent has.
    with contextlib.suppress(OSError):
        for library in {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}:
            if os.path.basename(library).startswith("libgomp"):
                with contextlib.suppress(OSError, AttributeError):
                    ctypes.CDLL(library, mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
