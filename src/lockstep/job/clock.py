"""Where a run's time goes."""

import time
from collections.abc import Callable

PHASES = ("setup", "data", "compute", "communication", "update", "validation", "checkpoint", "other")


class Clock:
    """Seconds by phase, over all launches. On a GPU they are the host's, unless `settle` waits for the device."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.waited = 0.0  # of this launch's "compute", for other ranks or the GPU
        self.settle: Callable[[], None] | None = None
        self._now, self._last = now, now()

    def lap(self, phase: str) -> float:
        """Count the time since the last lap as this phase, and return it."""
        if self.settle is not None:
            self.settle()
        now = self._now()
        seconds, self._last = now - self._last, now
        self.seconds[phase] += seconds
        return seconds

    def resume(self, seconds: dict[str, float]) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0) | seconds

    @property
    def busy(self) -> float:
        """This process's own work on micro-batches."""
        return self.seconds["data"] + self.seconds["compute"] - self.waited

    @property
    def used(self) -> float:
        """What counts towards `time_limit`: all but the set-up."""
        return sum(self.seconds.values()) - self.seconds["setup"] + self._now() - self._last
