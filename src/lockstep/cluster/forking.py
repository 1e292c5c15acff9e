"""Decide whether ranks can be forked, which saves each of them the import of torch."""

import contextlib
import ctypes
import gc
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lockstep.cluster import numerics
from lockstep.errors import InputError

_CUDA_ERROR_NOT_INITIALIZED = 3
_OMP_PAUSE_HARD = 2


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


@contextlib.contextmanager
def garbage_frozen() -> Iterator[None]:
    """Keep children forked in here from collecting this process's objects.

    The destructor of a store or a group joins threads that a child does not have, and that of a CUDA tensor
    calls a driver that it cannot use. Either aborts it.
    """
    ours = gc.get_freeze_count() == 0
    gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()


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
