"""Writing in the background: a quick copy of the tensors to the host, and a thread that does the rest."""

import queue
import threading
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]


class Writer:
    """Runs jobs in order on one thread. After a job fails, the rest are dropped and `wait` raises its error."""

    def __init__(self, check: Callable[[], None]) -> None:
        """`check` is called before each job."""
        self._check = check
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="lockstep-writer", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def wait(self) -> None:
        self._jobs.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                if self._error is None:
                    self._check()
                    job()
            except Exception as error:
                self._error = error
            finally:
                self._jobs.task_done()


class HostCopy:
    """Host memory that is used again for each save. Mapping fresh pages would take longer than the copy."""

    def __init__(self) -> None:
        self._held: dict[str, torch.Tensor] = {}

    def reserve(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Fault in the memory for these before the first save. Pinning is left to the thread that has the GPU."""
        for name, tensor in tensors.items():
            if tensor.is_cpu:
                self._held[name] = _host_like(tensor).zero_()

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Contiguous copies, which hold until the next call."""
        copies = {}
        for name, tensor in tensors.items():
            held = self._held.get(name)
            if held is None or held.shape != tensor.shape or held.dtype != tensor.dtype:
                held = _host_like(tensor)
            copies[name] = held.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.current_stream().synchronize()
        self._held = copies
        return copies


class WeightCopies:
    """Host copies of the weights on their way to the disk. As a rule, one is being written and one waits."""

    def __init__(self) -> None:
        self._free = [HostCopy()]
        self._waiting: dict[str, tuple[HostCopy, Callable[[], None]]] = {}
        self._lock = threading.Lock()

    def reserve(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with self._lock:
            for host in self._free:
                host.reserve(tensors)

    def put(self, name: str, tensors: Mapping[str, torch.Tensor], write: Callable[[Tensors], None]) -> None:
        """Copy weights for this file. They replace any that still wait for it, so a slow disk holds nothing up."""
        with self._lock:
            host = self._waiting.pop(name)[0] if name in self._waiting else (self._free or [HostCopy()]).pop()
            self._waiting[name] = host, partial(write, host(tensors))

    def write(self, name: str) -> None:
        """For the writer's thread. There is nothing to do if an earlier job has taken these weights."""
        with self._lock:
            waiting = self._waiting.pop(name, None)
        if waiting is not None:
            waiting[1]()
            with self._lock:
                self._free.append(waiting[0])


def _host_like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda or tensor.nbytes < 2**22:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # NumPy asks the kernel for huge pages, so the first save has far fewer of them to fault in.
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)
