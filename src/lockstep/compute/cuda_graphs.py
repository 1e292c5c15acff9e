"""Recording CUDA graphs. `graph_replay.py` decides when one may be used."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.compute.capturable import forget_autograd_history
from lockstep.compute.graph_replay import Recorder

STEPS_AHEAD = 3
# A kernel that reads two tensors of this size and writes a third takes about as long as its launch: 6 us at 3 TB/s.
_LARGE_TENSOR_BYTES = 6 * 2**20
_LARGE_STEP_BYTES = 2**30


def recorder_for(device: torch.device, model: nn.Module) -> Recorder | None:
    """Return a recorder for this device, or None if it has no graphs."""
    return CudaRecorder(device, model) if device.type == "cuda" else None


def make_workspaces(device: torch.device) -> None:
    """Have cuBLAS make its workspaces now. It keeps one for each stream and thread.

    Made later, one might be cut from a large freed block, which could then never be given back.
    """
    torch.cuda.empty_cache()
    with torch.enable_grad():
        square = torch.zeros(8, 8, device=device, requires_grad=True)
        torch.addmm(square[0], square, square).sum().backward()


def fits(free: int, need: int, pooled: int, copies: int) -> bool:
    """Return whether `free` bytes hold a graph, an eager run that checks it, and `copies` bytes more.

    A graph keeps all that its function `need`s in a pool, which has `pooled` bytes. Eager runs cannot use those.
    """
    growth_of_pool = max(0, need - pooled)
    eager_run = max(need, pooled)
    return 1.1 * (growth_of_pool + eager_run) + copies <= free


def temporaries(device: torch.device) -> tuple[int, int]:
    """Return how many tensors this process has freed on the GPU so far, and their bytes in all."""
    stats = torch.cuda.memory_stats(device)
    return stats.get("allocation.all.freed", 0), stats.get("allocated_bytes.all.freed", 0)


def keeps_gpu_busy(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Return whether the work between two readings of `temporaries` is so large that a graph would not speed it up.

    A graph saves only the time of launching kernels, which the host has to spare while the GPU works on large tensors.
    """
    count = after[0] - before[0]
    size = after[1] - before[1]
    return size >= max(_LARGE_STEP_BYTES, count * _LARGE_TENSOR_BYTES)


class CudaRecorder:
    """The `Recorder` for a GPU. It records on a side stream, and all its graphs share one pool of memory."""

    def __init__(self, device: torch.device, model: nn.Module) -> None:
        self._device = device
        self._model = model
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Even graphs that are not used stay: destroying one frees the cuBLAS workspace that the others read.
        self._kept: list[object] = []
        self._need = 0  # the most bytes that a rehearsal has taken
        self._pooled = 0  # the bytes that the graphs' pool holds
        self._holds_memory = False

    def rehearse(self, function: Callable[[], Any]) -> Any:
        # A capture that fails halfway is hard to recover from, so the usual cause is looked for first.
        forget_autograd_history(self._model)
        with self._side_stream():
            make_workspaces(self._device)
        self._holds_memory = True
        torch.cuda.empty_cache()  # what the allocator then takes from the driver is the function's peak
        reserved = torch.cuda.memory_reserved(self._device)
        sync_mode = torch.cuda.get_sync_debug_mode()
        with self._side_stream(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function()
            finally:
                torch.cuda.set_sync_debug_mode(sync_mode)
                self._need = max(self._need, torch.cuda.memory_reserved(self._device) - reserved)
                forget_autograd_history(self._model)

    def has_room(self, copies: int) -> bool:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self._device)
        return fits(free, self._need, self._pooled, copies)

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        # A module may later replace a cache, such as a table of positions, that this graph goes on reading.
        for module in self._model.modules():
            held = (*vars(module).values(), *module.buffers(recurse=False))
            self._kept += [tensor.detach() for tensor in held if torch.is_tensor(tensor)]
        try:
            with self._capturing() as graph:
                outputs = function()
        except Exception:
            self._recover()
            raise
        self._pooled = max(self._pooled, self._need)
        return outputs, graph.replay

    def release(self) -> bool:
        if not self._holds_memory:
            return False
        self._holds_memory = False
        self._kept.clear()
        compat.free_cublas_workspaces()  # one that was made during a capture would keep its pool
        self._pool = torch.cuda.graph_pool_handle()
        self._pooled = 0
        gc.collect()
        make_workspaces(self._device)
        return True

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        self._kept.append(graph)
        collecting = gc.isenabled()
        gc.disable()  # freeing some old graph now would spoil this capture
        try:
            # thread_local, because NCCL's and the loader's threads go on using CUDA meanwhile.
            with self._side_stream(), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                yield graph
        finally:
            if collecting:
                gc.enable()

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        # Waiting for the whole device on both sides also makes it safe to hand memory from one stream to the other.
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    def _recover(self) -> None:
        """Take the random generator out of the capture mode that a failed capture leaves, by one that succeeds."""
        compat.abandon_graph_pool(self._device, self._pool)
        self._stream = torch.cuda.Stream(self._device)
        self._pool = torch.cuda.graph_pool_handle()
        with suppress(RuntimeError), self._capturing():
            torch.zeros(1, device=self._device)


class Throttle:
    """Keeps the host at most `STEPS_AHEAD` steps ahead of the GPU.

    The driver would queue dozens of replayed steps, and a signal's save would have to wait for all of them.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._ends = deque(torch.cuda.Event() for _ in range(STEPS_AHEAD + 1))

    def end_step(self) -> None:
        """Wait for a step so far back that the GPU still has work."""
        self._ends[0].record(self._stream)
        self._ends.rotate(-1)
        self._ends[0].synchronize()  # it returns at once if it has never been recorded
