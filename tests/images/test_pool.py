import os
import signal
import threading

import pytest

from lockstep.datasets import pool
from lockstep.datasets.pool import parallel_map
from lockstep.errors import RunError


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core uses no workers")
def test_a_killed_worker_is_explained():
    with pytest.raises(RunError, match="memory ran out"):
        list(parallel_map(die, [1, 2]))


def block(_):
    threading.Event().wait()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core uses no workers")
def test_workers_that_are_stuck_end_in_an_error(monkeypatch):
    monkeypatch.setattr(pool, "_STUCK_SECONDS", 0.5)
    with pytest.raises(RunError, match="have done nothing"):
        list(parallel_map(block, [1, 2]))
