"""Spread work over this process's cores."""

import collections
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from lockstep.cluster.processes import allowed_cores
from lockstep.cluster.signals import die_with_parent
from lockstep.errors import RunError

Task = TypeVar("Task")
Result = TypeVar("Result")
_MAX_WORKERS = 32


def parallel_map(function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    """`map`, in order, with only a few results waiting in memory at a time."""
    workers = min(allowed_cores(), len(tasks), _MAX_WORKERS)
    if workers < 2 or multiprocessing.current_process().daemon:
        yield from map(function, tasks)
        return
    # A fork starts at once and does not run the user's script again.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),))
    waiting: collections.deque[Future[Result]] = collections.deque()
    try:
        for task in tasks:
            waiting.append(pool.submit(function, task))
            if len(waiting) > 3 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise RunError(
            "A process that was reading the files was killed, most likely because memory ran out. "
            "Give the job more memory or fewer cores, and run it again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent(parent)
