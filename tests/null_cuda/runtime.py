"""Describe a machine to the null runtime, and read its counters from a process that runs on it."""

import ctypes
import os
from dataclasses import astuple, dataclass, fields

from .build import library


@dataclass(frozen=True)
class Machine:
    gpus: int = 1
    memory_mb: int = 80_000
    """Of each GPU. Processes that share a GPU do not see each other's use."""
    odd_gpu: int | None = None
    """The number of a GPU that is a "Null A100", where the others are a "Null H100"."""
    old_driver: bool = False
    """NVML sees the GPUs, but CUDA does not start."""
    nccl_log: str | os.PathLike | None = None

    def environment(self):
        """This process's environment, changed so that a new process runs on the machine."""
        built = library()
        environment = {
            name: value
            for name, value in os.environ.items()
            if name != "CUDA_VISIBLE_DEVICES" and not name.startswith("NULL_CUDA_")
        }
        # Choices made by timing kernels that do nothing must stay out of the caches that a real GPU would read.
        environment.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # importing the benchmarks sets it
        environment["TRITON_CACHE_DIR"] = str(built.with_name("triton"))
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(built.with_name("inductor"))
        for name, first in (("LD_PRELOAD", built), ("LD_LIBRARY_PATH", built.parent)):
            environment[name] = os.pathsep.join(filter(None, [str(first), environment.get(name)]))
        for field, value in zip(fields(self), astuple(self), strict=True):
            if value is not None:
                environment[f"NULL_CUDA_{field.name.upper()}"] = str(int(value) if isinstance(value, bool) else value)
        return environment


@dataclass(frozen=True)
class Counters:
    """What one process has asked of its GPUs. Subtract an earlier reading to get what happened in between."""

    started: int
    """1 once CUDA has started, after which a forked process cannot use it."""
    launches: int
    """Kernels and memsets outside graphs."""
    copies: int
    """Copies outside graphs, in any direction."""
    nccl_calls: int
    syncs: int
    """Times that the host waited for a stream or a whole GPU."""
    event_waits: int
    graphs: int
    """Captures that succeeded."""
    graph_nodes: int
    replays: int
    replayed_nodes: int
    device_bytes: int
    peak_device_bytes: int
    pinned_bytes: int
    peak_pinned_bytes: int

    def __sub__(self, earlier):
        return Counters(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


def is_active():
    """Whether this process runs on the null runtime."""
    return hasattr(ctypes.CDLL(None), "null_cuda_counters")


def counters():
    read = ctypes.CDLL(None).null_cuda_counters
    read.restype = ctypes.POINTER(ctypes.c_long)
    return Counters(*read()[: len(fields(Counters))])


def stop_before_values():
    """A `gpu` test calls this before it looks at anything that a GPU computed, as zeros would pass for equal bits."""
    if is_active():
        import pytest

        __tracebackhide__ = True  # so that pytest names the test's own line
        pytest.skip("ran up to its comparison of values, which needs a real GPU")
