"""Spread work over this process's cores."""

import collections
import multiprocessing
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import TypeVar

from lockstep.cluster import forking, processes
from lockstep.durations import describe
from lockstep.errors import RunError

Task = TypeVar("Task")
Result = TypeVar("Result")
_MAX_WORKERS = 32
_STUCK_SECONDS = 1800.0  # a file that comes back from an archive may take many minutes to open
_LOOKS = 10  # at the workers, within that time


def parallel_map(function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order, with only a few results waiting in memory at a time."""
    size = min(processes.allowed_cores(), len(tasks), _MAX_WORKERS)
    if size < 2 or multiprocessing.current_process().daemon:
        yield from map(function, tasks)
        return
    # A fork starts at once and does not run the user's script again.
    pool, workers = forking.start_pool(size, forking.OnStopSignal.EXIT_ON_TERM)
    waiting: collections.deque[Future[Result]] = collections.deque()
    try:
        for task in tasks:
            waiting.append(pool.submit(function, task))
            if len(waiting) > 3 * size:
                yield _result(waiting.popleft(), workers)
        while waiting:
            yield _result(waiting.popleft(), workers)
    except BrokenProcessPool:
        raise RunError(
            "A process that was reading the files was killed, most likely because memory ran out. "
            "Give the job more memory or fewer cores, and run it again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _result(future: Future[Result], workers: Collection[BaseProcess]) -> Result:
    """Wait for a task's result. It may take any time, as long as some worker runs now and then."""
    previous_activity = None
    idle_looks = 0
    while not wait([future], _STUCK_SECONDS / _LOOKS).done:
        try:
            activity = [processes.activity(worker.pid) for worker in workers if worker.pid]
        except OSError:
            continue  # there is no /proc, or a worker has just died, which the pool reports
        idle_looks = idle_looks + 1 if activity == previous_activity else 0
        previous_activity = activity
        if idle_looks == _LOOKS:
            for worker in workers:
                worker.kill()
            raise RunError(
                f"The processes that read the files have done nothing for {describe(_STUCK_SECONDS)}. "
                "Check that the storage with the data still answers, and run it again."
            )
    return future.result()
