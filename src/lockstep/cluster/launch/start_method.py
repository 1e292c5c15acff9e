"""How ranks are started: by fork where that is safe, which saves each the import of torch, and otherwise by spawn."""

import contextlib
import ctypes
import os
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lockstep.cluster import forking, numerics, processes
from lockstep.errors import InputError

_CUDA_ERROR_NOT_INITIALIZED = 3


def prepare() -> str:
    """Get this process ready to start ranks, and return the start method: fork or spawn."""
    wanted = os.environ.get("LOCKSTEP_START_METHOD", "")
    if wanted not in ("", "fork", "spawn"):
        raise InputError(f"LOCKSTEP_START_METHOD is {wanted!r}. Give fork or spawn, or unset it.")
    platform_can_fork = sys.platform == "linux" and not torch.version.hip
    if wanted == "spawn" or (not wanted and not platform_can_fork):
        return "spawn"
    import_module("torch._dynamo")  # every optimizer imports it, which takes seconds
    if not wanted and (_cuda_is_up() or _autograd_has_threads() or torch.distributed.is_initialized()):
        return "spawn"
    if _may_have_lost_openmp_threads():
        return wanted or "spawn"
    forking.end_openmp_threads()
    return "fork"


class Portable:
    """A function that can be sent to a spawned process, even a closure or one from a notebook.

    It takes this process's numerical settings of torch along.
    """

    def __init__(self, main: Callable[[], Any]) -> None:
        self.main = main

    def __call__(self) -> Any:
        return self.main()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._pickled(), numerics.read())

    def _pickled(self) -> bytes:
        import cloudpickle

        # A script's functions go by name, so that they keep their globals in the script's second import.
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


def _arrive(main: bytes, settings: dict[str, Any]) -> Any:
    """Rebuild a `Portable`'s function in the spawned process."""
    numerics.write(settings)  # the script may have set them under its main guard, which this process skips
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
    for thread_name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if thread_name.read_text().startswith("pt_autograd"):
                return True
    return False


def _may_have_lost_openmp_threads() -> bool:
    """Return whether this process may have been forked from one with OpenMP threads, as by `multiprocessing`.

    It would wait for ever for those threads to end, and so would its forks at their first use of them.
    OpenMP cannot be asked, so a child makes the attempt.
    """
    if not processes.is_a_fork():
        return False
    try:
        forking.run_in_child(lambda beat: forking.end_openmp_threads(), lambda: None, timeout=60, may_block=True)
    except forking.ChildError:
        return True
    return False
