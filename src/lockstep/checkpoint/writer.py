"""Writing in the background: a thread, and copies that keep the tensors as they were until it has read them."""

import mmap
import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

from lockstep import compat
from lockstep.run.tensors import pieces
from lockstep.run.tensors.pieces import Pieces

Key = tuple[str, str]  # a tensor's kind and name
Tensors = Mapping[Key, torch.Tensor]
_MOST_BYTES = 6 * 2**30  # of staging on one rank
_SPARE_BYTES = 2**23  # on a CPU, beyond one copy of the weights
_MADV_WIPEONFORK = 18  # Linux's number, which Python does not name


class Staging:
    """A bounded amount of host memory that is used again for each save. Mapping fresh pages would take longer."""

    def __init__(self, device: torch.device, weight_bytes: int) -> None:
        # On a CPU, training needs the same memory, so there is only room for the weights.
        self._room = _MOST_BYTES if device.type == "cuda" else min(_MOST_BYTES, weight_bytes + _SPARE_BYTES)
        self._free: dict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)  # by size, and whether pinned
        self._lock = threading.Lock()

    def take(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return a buffer of bytes that is large enough for a copy of the tensor, or None if there is no room."""
        pinned = tensor.is_cuda
        size = 1 << (tensor.nbytes - 1).bit_length() if pinned else tensor.nbytes  # torch pins powers of two
        with self._lock:
            if self._free[size, pinned]:
                return self._free[size, pinned].pop()
            if size > self._room:
                return None
            self._room -= size
        if pinned or size < 2**22:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return _mapped_bytes(size)

    def give_back(self, buffer: torch.Tensor, pinned: bool) -> None:
        """Keep a buffer for the next tensor of its size."""
        with self._lock:
            self._free[len(buffer), pinned].append(buffer)

    def reserve(self, tensors: Tensors) -> None:
        """Fault in the memory for these before the first save. Pinning is left to the thread that has the GPU."""
        buffers = [self.take(tensor) for tensor in tensors.values() if tensor.is_cpu]
        for buffer in buffers:
            if buffer is not None:
                self.give_back(buffer.zero_(), pinned=False)


def _mapped_bytes(size: int) -> torch.Tensor:
    """Return memory on huge pages, which forked children do not get.

    The checks and the loader fork often. After a fork, each page that the child has shared faults at the next write.
    """
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):  # a kernel may be built without it
                memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)


class HostCopy:
    """The tensors of one save, for the writing thread to read. The first ones are copied, as far as there is room.

    Attributes:
        tensors: All of them, copied or not.
        borrowed: The keys of those that are read where they are. They must not change until `is_read` is set.
    """

    def __init__(self, tensors: Tensors, staging: Staging) -> None:
        self._staging = staging
        self._buffers: list[tuple[torch.Tensor, bool]] = []  # each with whether it is pinned
        self.tensors: dict[Key, Pieces] = {}
        self.borrowed: set[Key] = set()
        self.is_read = threading.Event()
        for key, tensor in tensors.items():
            buffer = staging.take(tensor)
            if buffer is None:
                self.borrowed.add(key)
                self.tensors[key] = pieces.of(tensor.detach(), _to_host)
            else:
                self._buffers.append((buffer, tensor.is_cuda))
                copy = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
                self.tensors[key] = pieces.of(copy)
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.current_stream().synchronize()

    def release(self) -> None:
        """Give the staging memory back, and let training change the borrowed tensors."""
        self.tensors.clear()
        while self._buffers:
            self._staging.give_back(*self._buffers.pop())
        self.is_read.set()


def _to_host(piece: torch.Tensor) -> torch.Tensor:
    if piece.is_cpu:
        return piece
    copy = piece.to("cpu", non_blocking=True)
    # This waits for an event, as the loop may be watching for anything that waits for a stream.
    torch.cuda.current_stream().record_event().synchronize()
    return copy


class _Job(NamedTuple):
    host_copy: HostCopy
    write: Callable[[HostCopy], None]


class Writer:
    """Runs jobs in order on one thread. After a job fails, the rest are dropped and `wait` raises its error."""

    def __init__(self, check: Callable[[], None], device: torch.device) -> None:
        """`check` is called before each job."""
        self._check = check
        self._device = device
        self._names: queue.Queue[str | None] = queue.Queue()  # of the jobs, in order. None ends the thread
        self._waiting: dict[str, _Job] = {}
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="lockstep-writer", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    @property
    def is_busy(self) -> bool:
        return self._names.unfinished_tasks > 0

    def submit(self, name: str, make_copy: Callable[[], HostCopy], write: Callable[[HostCopy], None]) -> HostCopy:
        """Queue a job, and return its copy. It replaces a waiting job of that name, so a slow disk holds nothing up."""
        replaced = self._waiting.pop(name, None)
        if replaced is not None:
            replaced.host_copy.release()  # first, so that the new copy can use its memory
        host_copy = make_copy()
        self._waiting[name] = _Job(host_copy, write)
        self._names.put(name)
        return host_copy

    def wait(self) -> None:
        """Wait for all jobs, and raise the error of one that has failed."""
        self._names.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Wait for all jobs, and end the thread."""
        self._names.put(None)
        self._thread.join()

    def _work(self) -> None:
        compat.run_ops_serially()
        for name in iter(self._names.get, None):
            job = self._waiting.pop(name, None)
            if job is not None:
                self._run(job)
            self._names.task_done()

    def _run(self, job: _Job) -> None:
        try:
            if self._error is None:
                self._check()
                if job.host_copy.borrowed and self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                    torch.cuda.set_stream(_copy_stream(self._device))
                job.write(job.host_copy)
        except Exception as error:
            self._error = error
        finally:
            job.host_copy.release()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals streams out of a small pool for each priority, and this must not be the one that captures graphs.
    return torch.cuda.Stream(device, priority=-1)
