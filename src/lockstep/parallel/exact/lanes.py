"""Running transfers and their sums beside the backward pass."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import torch

from lockstep import compat

Job = Callable[[], None]


class Lane:
    """Runs jobs in order. On a GPU they run on a separate stream. Jobs that block the host also get a thread.

    The thread lasts for one step, so that none is alive when the process forks. It is a daemon, which an executor's
    would not be: after a failure it may be waiting for a rank that will never send.
    """

    def __init__(self, device: torch.device, blocks: bool, ended: "SimpleQueue[BaseException | None]") -> None:
        """The lane puts None into `ended` when a step's jobs are done, or a job's error as soon as it is raised."""
        self._device = device
        self._blocks = blocks
        self._ended = ended
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._jobs: SimpleQueue[Job | None] | None = None

    def submit(self, job: Job) -> None:
        """Queue a job. It sees all that has been computed so far."""
        if self._stream is not None:
            computed = torch.cuda.current_stream(self._device).record_event()
            job = partial(_run_after, computed, self._stream, job)
        if not self._blocks:
            job()
            return
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=self._work, args=(self._jobs,), name="lockstep-exchange", daemon=True).start()
        self._jobs.put(job)

    def end(self) -> None:
        """Say that no more jobs come in this step."""
        if self._jobs is None:
            self._ended.put(None)
        else:
            self._jobs.put(None)
        self._jobs = None

    def hand_back(self) -> None:
        """Let whatever is computed from now on see the jobs' results. Call this once the lane has ended."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _work(self, jobs: "SimpleQueue[Job | None]") -> None:
        try:
            compat.run_ops_serially()
            for job in iter(jobs.get, None):
                job()
        except BaseException as error:
            self._ended.put(error)
        else:
            self._ended.put(None)


def _run_after(event: torch.cuda.Event, stream: torch.cuda.Stream, job: Job) -> None:
    stream.wait_event(event)
    with torch.cuda.stream(stream):
        job()
