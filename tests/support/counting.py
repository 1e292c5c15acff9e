"""What each step asks of the null runtime's GPU, counted so that the machine's speed makes no difference."""

import math
import sys
from typing import NamedTuple

import null_cuda

from lockstep.checks import repeatability
from lockstep.compute import graph_replay
from lockstep.job import stopping


class Step(NamedTuple):
    validated: bool
    spent: null_cuda.Counters


def counted_steps(trainer):
    """Train to the end, and return a `Step` for each step's number. Call it in a process of `null_gpu`.

    Progress lines, audits and the graphs' later checks go by the clock, so a busy machine would run more of them. They
    are put off here, and `make bench` counts them in. The checks that a new graph, a validation or a save needs remain.
    """
    stopping._REPORT_SECONDS = math.inf
    graph_replay.CHECK_SHARE = repeatability.AUDIT_SHARE = sys.float_info.min
    steps, before = {}, null_cuda.counters()
    for progress in trainer.steps():
        after = null_cuda.counters()
        steps[progress.step], before = Step(progress.val is not None, after - before), after
    return steps
