"""The private parts of torch's thread pools and of the DataLoader's worker processes."""

import ctypes
import multiprocessing
from typing import Any

import torch


def mend_thread_pool() -> None:
    """Make torch's thread pool anew after a fork.

    torch would do that at the pool's first use, but 2.11 aborts if two threads get there at once.
    """
    torch.init_num_threads()


def run_ops_serially() -> None:
    """Make the CPU operators of the calling background thread use no other thread.

    Otherwise that thread keeps a separate pool. Once OpenMP has more threads than cores, they sleep between any two
    operators, and waking them slows the training down. `torch.set_num_threads` would change the count of all threads.
    """
    # The first call on a thread gives it the process's count, so that must come first.
    if torch.get_num_threads() > 1 and torch.backends.openmp.is_available():
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


def end_loader_workers(iterator: Any) -> None:
    """End the worker processes of a DataLoader's iterator, and wait until they are gone."""
    iterator._shutdown_workers()
    for worker in iterator._workers:
        if worker.is_alive():  # torch's last resort is TERM, which our workers block
            worker.kill()
            worker.join()


def allow_child_processes() -> None:
    """Let this loader worker start processes. It is a daemon, and that property cannot be set once it has started."""
    multiprocessing.current_process()._config["daemon"] = False  # type: ignore[attr-defined]


def forget_loader_worker() -> None:
    """Make `get_worker_info()` say, from now on, that this process is no loader worker."""
    torch.utils.data._utils.worker._worker_info = None
