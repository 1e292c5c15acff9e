import os
import signal

import pytest

from lockstep.datasets.pool import parallel_map
from lockstep.errors import RunError


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core uses no workers")
def test_a_killed_worker_is_explained():
    with pytest.raises(RunError, match="memory ran out"):
        list(parallel_map(die, [1, 2]))
