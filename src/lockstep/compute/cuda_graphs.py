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


def recorder_for(device: torch.device, model: nn.Module) -> Recorder | None:
    return CudaRecorder(device, model) if device.type == "cuda" else None


def make_workspaces(device: torch.device) -> None:
    """cuBLAS keeps one for each stream and thread. Made later, it might be cut from a large freed block, and pin it."""
    torch.cuda.empty_cache()
    with torch.enable_grad():
        square = torch.zeros(8, 8, device=device, requires_grad=True)
        torch.addmm(square[0], square, square).sum().backward()


def fits(free: int, need: int, pooled: int, copies: int) -> bool:
    """A graph keeps all that its function `need`s in a pool, which has `pooled` bytes. Eager runs cannot use those."""
    return 1.1 * (max(0, need - pooled) + max(need, pooled)) + copies <= free


class CudaRecorder:
    def __init__(self, device: torch.device, model: nn.Module) -> None:
        self._device, self._model = device, model
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        # Even graphs that are not used stay: destroying one frees the cuBLAS workspace that the others read.
        self._kept: list[object] = []
        self._need = self._pooled = 0
        self._holds_memory = False

    def rehearse(self, function: Callable[[], Any]) -> Any:
        # A capture that fails halfway is hard to recover from, so the usual cause is looked for first.
        forget_autograd_history(self._model)
        with self._side_stream():
            make_workspaces(self._device)
        self._holds_memory = True
        torch.cuda.empty_cache()  # what the allocator then takes from the driver is the function's peak
        before, reserved = torch.cuda.get_sync_debug_mode(), torch.cuda.memory_reserved(self._device)
        with self._side_stream(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function()
            finally:
                torch.cuda.set_sync_debug_mode(before)
                self._need = max(self._need, torch.cuda.memory_reserved(self._device) - reserved)
                forget_autograd_history(self._model)

    def has_room(self, copies: int) -> bool:
        torch.cuda.empty_cache()
        return fits(torch.cuda.mem_get_info(self._device)[0], self._need, self._pooled, copies)

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        # A module may later replace a cache, such as a table of positions, that this graph goes on reading.
        for module in self._model.modules():
            self._kept += [held for held in (*vars(module).values(), *module.buffers(False)) if torch.is_tensor(held)]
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
        self._pool, self._pooled = torch.cuda.graph_pool_handle(), 0
        gc.collect()
        make_workspaces(self._device)
        return True

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        self._kept.append(graph := torch.cuda.CUDAGraph())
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
        """A failed capture leaves the random generator in capture mode. One that succeeds takes it out again."""
        compat.abandon_graph_pool(self._device, self._pool)
        self._stream, self._pool = torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()
        with suppress(RuntimeError), self._capturing():
            torch.zeros(1, device=self._device)


class Throttle:
    """The driver would queue dozens of replayed steps, and a signal's save would have to wait for all of them."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._ends = deque(torch.cuda.Event() for _ in range(STEPS_AHEAD + 1))

    def end_step(self) -> None:
        """Wait for a step so far back that the GPU still has work."""
        self._ends[0].record(self._stream)
        self._ends.rotate(-1)
        self._ends[0].synchronize()  # it returns at once if it has never been recorded
