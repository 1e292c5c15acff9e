"""Writing in the background: a quick copy of the tensors to the host, and a thread that does the rest."""

import queue
import threading
from collections.abc import Callable, Mapping

import numpy as np
import torch


class Writer:
    """Runs jobs in order on one thread. After a job fails, the rest are dropped and `wait` raises its error."""

    def __init__(self) -> None:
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


def _host_like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda or tensor.nbytes < 2**22:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # NumPy asks the kernel for huge pages, so the first save has far fewer of them to fault in.
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)
