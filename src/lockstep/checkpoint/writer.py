"""Writing in the background: a thread, and snapshots that keep the tensors as they were until it has read them."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch

from lockstep import compat
from lockstep.run.tensors import pieces
from lockstep.run.tensors.pieces import Pieces

Key = tuple[str, str]  # a tensor's kind and name
Tensors = Mapping[Key, torch.Tensor]
_MOST_BYTES = 6 * 2**30  # of staging on one rank
_SPARE_BYTES = 2**23  # on a CPU, beyond one copy of the weights


class Staging:
    """A bounded amount of host memory that is used again for each save. Mapping fresh pages would take longer."""

    def __init__(self, device: torch.device, weight_bytes: int) -> None:
        """On a CPU, the memory is that which training needs, so there is only room for the weights."""
        self._room = _MOST_BYTES if device.type == "cuda" else min(_MOST_BYTES, weight_bytes + _SPARE_BYTES)
        self._free: dict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)
        self._lock = threading.Lock()

    def take(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Bytes for a copy of the tensor, if there is room."""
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
        # NumPy asks the kernel for huge pages, so the first save has far fewer of them to fault in.
        return torch.from_numpy(np.empty(size, np.uint8))

    def give_back(self, buffer: torch.Tensor, pinned: bool) -> None:
        with self._lock:
            self._free[len(buffer), pinned].append(buffer)

    def reserve(self, tensors: Tensors) -> None:
        """Fault in the memory for these before the first save. Pinning is left to the thread that has the GPU."""
        for buffer in [self.take(tensor) for tensor in tensors.values() if tensor.is_cpu]:
            if buffer is not None:
                self.give_back(buffer.zero_(), pinned=False)


class Snapshot:
    """Copies of as many tensors as there is room for, the first ones first. The others are only borrowed.

    Those must stay as they are until `is_read` is set.
    """

    def __init__(self, tensors: Tensors, staging: Staging) -> None:
        self._staging, self._buffers = staging, list[tuple[torch.Tensor, bool]]()
        self.tensors: dict[Key, Pieces] = {}
        self.borrowed: set[Key] = set()
        self.is_read = threading.Event()
        for name, tensor in tensors.items():
            if (buffer := staging.take(tensor)) is None:
                self.borrowed.add(name)
                self.tensors[name] = pieces.of(tensor.detach(), _to_host)
            else:
                self._buffers.append((buffer, tensor.is_cuda))
                copy = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                self.tensors[name] = pieces.of(copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda))
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.current_stream().synchronize()

    def release(self) -> None:
        self.tensors.clear()
        while self._buffers:
            self._staging.give_back(*self._buffers.pop())
        self.is_read.set()


def _to_host(piece: torch.Tensor) -> torch.Tensor:
    if piece.is_cpu:
        return piece
    # An event, as the loop may be looking for anything that waits for a stream.
    copy = piece.to("cpu", non_blocking=True)
    torch.cuda.current_stream().record_event().synchronize()
    return copy


class Writer:
    """Runs jobs in order on one thread. After a job fails, the rest are dropped and `wait` raises its error."""

    def __init__(self, check: Callable[[], None], device: torch.device) -> None:
        """`check` is called before each job."""
        self._check, self._device = check, device
        self._names: queue.Queue[str | None] = queue.Queue()
        self._waiting: dict[str, tuple[Snapshot, Callable[[Snapshot], None]]] = {}
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="lockstep-writer", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    @property
    def is_busy(self) -> bool:
        return self._names.unfinished_tasks > 0

    def submit(self, name: str, take: Callable[[], Snapshot], job: Callable[[Snapshot], None]) -> Snapshot:
        """It replaces a job of that name that still waits, so a slow disk holds nothing up."""
        if replaced := self._waiting.pop(name, None):
            replaced[0].release()
        self._waiting[name] = (snapshot := take()), job
        self._names.put(name)
        return snapshot

    def wait(self) -> None:
        self._names.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._names.put(None)
        self._thread.join()

    def _work(self) -> None:
        compat.run_ops_serially()
        while (name := self._names.get()) is not None:
            if waiting := self._waiting.pop(name, None):
                self._run(*waiting)
            self._names.task_done()

    def _run(self, snapshot: Snapshot, job: Callable[[Snapshot], None]) -> None:
        try:
            if self._error is None:
                self._check()
                if snapshot.borrowed and self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                    torch.cuda.set_stream(_copy_stream(self._device))
                job(snapshot)
        except Exception as error:
            self._error = error
        finally:
            snapshot.release()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals streams out of a small pool for each priority, and this must not be the one that captures graphs.
    return torch.cuda.Stream(device, priority=-1)
