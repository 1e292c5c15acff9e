"""How fast a run goes: the rows of timing.jsonl, and the figures of the progress bar."""

import resource
import sys
import time
from collections import deque
from typing import Any, NamedTuple

import torch

from lockstep.durations import to_seconds
from lockstep.job.runtime import Runtime

_PARTS_OF_A_STEP = ("data", "compute", "communication", "update", "other")
_RECENT_REPORTS = 41  # the progress bar's rate is a mean over these


class _Mark(NamedTuple):
    """Where the run stood at a report."""

    step: int
    seconds: float
    examples: int


class Speed:
    """Turns the clock's readings into rates. `examples` always counts all that the Trainer has trained on.

    Attributes:
        timed_examples: That count at the last timing row.
    """

    def __init__(self, runtime: Runtime, total_steps: int | None) -> None:
        self._runtime = runtime
        self._clock = runtime.clock
        self._total_steps = total_steps
        self._marks: deque[_Mark] = deque(maxlen=_RECENT_REPORTS)
        self._timed_seconds = dict(self._clock.seconds)
        self.timed_examples = 0

    def begin(self, step: int, examples: int) -> None:
        """Measure from here on."""
        self._marks.clear()
        self._marks.append(_Mark(step, self._clock.used, examples))
        self._timed_seconds = dict(self._clock.seconds)
        self.timed_examples = examples

    def timing_row(self, step: int, examples: int) -> dict[str, Any]:
        """Return the row of timing.jsonl for the steps since the last one."""
        seconds = dict(self._clock.seconds)
        spent = {part: seconds[part] - self._timed_seconds[part] for part in _PARTS_OF_A_STEP}
        in_steps = max(1e-9, sum(spent.values()))
        new_examples = examples - self.timed_examples
        self._timed_seconds = seconds
        self.timed_examples = examples
        return {
            "step": step,
            "time": round(time.time(), 3),
            "samples_per_second": round(new_examples / in_steps, 3),
            "data_wait": round(spent["data"] / in_steps, 4),
            "memory": _peak_memory(self._runtime.device),
            "seconds": {part: round(total, 4) for part, total in seconds.items()},
        }

    def show_progress(self, step: int, examples: int, loss: float) -> None:
        """Update the progress bar. With limits on both steps and time, the nearer one counts."""
        now = _Mark(step, self._clock.used, examples)
        self._marks.append(now)
        earlier = self._marks[0]
        elapsed = max(1e-9, now.seconds - earlier.seconds)
        rate = (now.examples - earlier.examples) / elapsed

        shares_done = [0.0]
        seconds_left = []
        if self._total_steps:
            seconds_per_step = elapsed / max(1, step - earlier.step)
            shares_done.append(step / self._total_steps)
            seconds_left.append((self._total_steps - step) * seconds_per_step)
        time_limit = self._runtime.config.time_limit
        if time_limit is not None:
            shares_done.append(now.seconds / to_seconds(time_limit))
            seconds_left.append(max(0.0, to_seconds(time_limit) - now.seconds))
        share = min(1.0, max(shares_done))
        self._runtime.console.progress(step, self._total_steps, share, loss, rate, min(seconds_left, default=None))


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
