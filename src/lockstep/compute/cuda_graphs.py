"""Recording CUDA graphs. `graph_replay.py` decides when one may be used."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import torch
from torch import nn

from lockstep import compat, pytree
from lockstep.cluster import processes, world
from lockstep.compute.capturable import forget_autograd_history

STEPS_AHEAD = 3
# A kernel that reads two tensors of this size and writes a third takes about as long as its launch: 6 us at 3 TB/s.
_LARGE_TENSOR_BYTES = 6 * 2**20
_LARGE_STEP_BYTES = 2**30
_FEW_BYTES = 64 * 2**20


class Recorder(Protocol):
    """Records functions on one device. `CudaRecorder` is the real one."""

    can_lend: bool
    """Whether eager code can run in the pool of memory that the graphs share."""

    def rehearse(self, function: Callable[[], Any], in_pool: bool) -> Any:
        """Run eagerly, and raise if the function waits for the device."""

    def lending(self) -> AbstractContextManager[None]:
        """Return a context in which new tensors get their memory from the graphs' pool."""

    def leftovers(self) -> list[torch.Tensor]:
        """Return the memory in the pool that is in use, apart from the graphs' outputs."""

    def copies_to_host(self, size: int) -> bool:
        """Return whether a check is to keep its copies of so many bytes of state on the host."""

    def has_room(self, more: int, for_eager_run: bool = True) -> bool:
        """Return whether a graph of what was rehearsed leaves memory for an eager run, and so many bytes `more`."""

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Return the function's outputs, and a replay that writes new values into them."""

    def release(self) -> bool:
        """Free all graphs' memory. Return False if there were none."""


def recorder_for(device: torch.device, model: nn.Module) -> Recorder | None:
    """Return a recorder for this device, or None if it has no graphs."""
    return CudaRecorder(device, model) if device.type == "cuda" else None


def make_workspaces(device: torch.device) -> None:
    """Have cuBLAS make its workspaces now. It keeps one for each stream and thread.

    Made later, one might be cut from a large freed block, which could then never be given back.
    """
    torch.cuda.empty_cache()
    with torch.inference_mode(False), torch.enable_grad():
        square = torch.zeros(8, 8, device=device, requires_grad=True)
        product = torch.addmm(square[0], square, square)
        product.register_hook(lambda grad: torch.addmm(grad[0], grad, grad))  # as a checkpointed layer would
        product.sum().backward()


def fits(free: int, need: int, pooled: int, more: int, for_eager_run: bool = True) -> bool:
    """Return whether `free` bytes hold a graph, an eager run beside it or else a few small tensors, and `more` bytes.

    A graph keeps all that its function `need`s in a pool, which has `pooled` bytes. Checks can borrow those, but a new
    shape or the script's own code cannot.
    """
    growth_of_pool = max(0, need - pooled)
    beside = max(need, pooled) if for_eager_run else _FEW_BYTES
    return 1.1 * (growth_of_pool + beside) + more <= free


def belongs_on_host(size: int, in_use: int, spare_on_host: int) -> bool:
    """Return whether a check keeps its copies of `size` bytes of state on the host.

    The GPU is quicker, so it gets them if they add little to the bytes that are `in_use` there. A check holds two,
    and they may take half of what the host can spare for this rank.
    """
    copies = 2 * size
    return max(_FEW_BYTES, in_use // 10) < copies <= spare_on_host // 2


def temporaries(device: torch.device) -> tuple[int, int]:
    """Return how many tensors this process has freed on the GPU so far, and their bytes in all."""
    stats = torch.cuda.memory_stats(device)
    return stats.get("allocation.all.freed", 0), stats.get("allocated_bytes.all.freed", 0)


def cached_bytes(device: torch.device) -> int:
    """Return the bytes that torch has taken from the GPU and could give to any new tensor. A graph's are not."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot(include_traces=False)
        if segment["device"] == device.index and not any(segment["segment_pool_id"])
    )


def keeps_gpu_busy(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Return whether the work between two readings of `temporaries` is so large that a graph would not speed it up.

    A graph saves only the time of launching kernels, which the host has to spare while the GPU works on large tensors.
    """
    count = after[0] - before[0]
    size = after[1] - before[1]
    return size >= max(_LARGE_STEP_BYTES, count * _LARGE_TENSOR_BYTES)


class _Pool:
    """The memory that all graphs share. Between two replays, only their outputs in it matter."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.handle = torch.cuda.graph_pool_handle()
        self.outputs: list[torch.Tensor] = []
        self._is_held = False
        self.is_lent = False

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Give the current stream's new tensors their memory from here."""
        if not self._is_held:
            compat.hold_graph_pool(self._device, self.handle)
            self._is_held = True
        self.is_lent = True
        try:
            with compat.allocating_from_pool(self._device, self.handle):
                yield
        finally:
            self.is_lent = False

    def size(self) -> int:
        return sum(segment["total_size"] for segment in self._segments())

    def leftovers(self) -> list[torch.Tensor]:
        """Return the bytes of each block that is in use, and is no graph's output."""
        known = {output.untyped_storage().data_ptr() for output in self.outputs}
        return [block for block in self._blocks(in_use=True) if block.data_ptr() not in known]

    def wipe(self) -> None:
        """Zero the free blocks. A graph that lacks a kernel could otherwise find an eager run's result in its place."""
        compat.zero_each([block.view(torch.int64) for block in self._blocks(in_use=False)])

    def close(self) -> None:
        self.outputs.clear()
        if self._is_held:
            compat.release_graph_pool(self._device, self.handle)
            self._is_held = False

    def _blocks(self, in_use: bool) -> list[torch.Tensor]:
        return [
            compat.bytes_at(block["address"], block["size"], self._device)
            for segment in self._segments()
            for block in segment["blocks"]
            if (block["state"] == "active_allocated") == in_use
        ]

    def _segments(self) -> list[dict[str, Any]]:
        return torch.cuda.memory_snapshot(self.handle, include_traces=False) if self._is_held else []


class CudaRecorder:
    """The `Recorder` for a GPU. It records on a side stream, and all its graphs share one pool of memory."""

    def __init__(self, device: torch.device, model: nn.Module) -> None:
        self._device = device
        self._model = model
        self._stream = torch.cuda.Stream(device)
        self._pool = _Pool(device)
        self.can_lend = torch.cuda.get_allocator_backend() == "native"
        # Even graphs that are not used stay: destroying one frees the cuBLAS workspace that the others read.
        self._kept: list[object] = []
        self._need = 0  # the most bytes that a rehearsal has taken
        self._pooled = 0  # the bytes that the graphs' pool holds
        self._holds_memory = False

    def rehearse(self, function: Callable[[], Any], in_pool: bool) -> Any:
        # A capture that fails halfway is hard to recover from, so the usual cause is looked for first.
        forget_autograd_history(self._model)
        with self._side_stream():
            make_workspaces(self._device)
        self._holds_memory = True
        torch.cuda.empty_cache()  # what the allocator then takes from the driver is the function's peak
        reserved = torch.cuda.memory_reserved(self._device)
        sync_mode = torch.cuda.get_sync_debug_mode()
        with self._side_stream(), self._pool.allocating() if in_pool else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function()
            finally:
                torch.cuda.set_sync_debug_mode(sync_mode)
                taken = torch.cuda.memory_reserved(self._device) - reserved
                if in_pool:
                    self._pooled = self._pool.size()
                self._need = max(self._need, self._pooled if in_pool else taken)
                forget_autograd_history(self._model)

    @contextmanager
    def lending(self) -> Iterator[None]:
        if self._pool.is_lent:  # one check runs inside another
            yield
            return
        if torch.cuda.mem_get_info(self._device)[0] < self._pooled:
            torch.cuda.empty_cache()  # the pool may have to grow, and inside torch would not free its cache for that
        forget_autograd_history(self._model)
        # The pool's blocks serve only the side stream. The host does not wait, as a lost rank may have stalled NCCL.
        main_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream), self._pool.allocating():
                yield
        finally:
            main_stream.wait_stream(self._stream)
            forget_autograd_history(self._model)

    def leftovers(self) -> list[torch.Tensor]:
        if not self._pool.leftovers():
            return []
        gc.collect()
        return self._pool.leftovers()

    def has_room(self, more: int, for_eager_run: bool = True) -> bool:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self._device)
        return fits(free, self._need, self._pooled, more, for_eager_run)

    def copies_to_host(self, size: int) -> bool:
        spare_on_host = processes.available_memory() // world.current().local_size
        return belongs_on_host(size, torch.cuda.memory_reserved(self._device), spare_on_host)

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        # A module may later replace a cache, such as a table of positions, that this graph goes on reading.
        for module in self._model.modules():
            held = (*vars(module).values(), *module.buffers(recurse=False))
            self._kept += [tensor.detach() for tensor in held if torch.is_tensor(tensor)]
        self._pool.wipe()
        try:
            with self._capturing() as graph:
                outputs = function()
        except Exception:
            self._recover()
            raise
        self._pool.outputs += [tensor.detach() for tensor in pytree.tensors_in(outputs) if compat.is_ordinary(tensor)]
        self._pooled = max(self._pooled, self._need)
        return outputs, graph.replay

    def release(self) -> bool:
        if not self._holds_memory:
            return False
        self._holds_memory = False
        self._kept.clear()
        compat.free_cublas_workspaces()  # one that was made during a capture would keep its pool
        self._begin_new_pool()
        gc.collect()
        make_workspaces(self._device)
        return True

    def _begin_new_pool(self) -> None:
        self._pool.close()
        self._pool = _Pool(self._device)
        self._pooled = 0

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        self._kept.append(graph)
        collecting = gc.isenabled()
        gc.disable()  # freeing some old graph now would spoil this capture
        try:
            # thread_local, because NCCL's and the loader's threads go on using CUDA meanwhile.
            with self._side_stream(), torch.cuda.graph(graph, self._pool.handle, self._stream, "thread_local"):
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
        compat.abandon_graph_pool(self._device, self._pool.handle)
        self._stream = torch.cuda.Stream(self._device)
        self._begin_new_pool()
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
