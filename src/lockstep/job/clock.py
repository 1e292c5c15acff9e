"""Where a run's time goes."""

import time
from collections.abc import Callable

ACTIVITIES = ("setup", "data", "compute", "communication", "update", "validation", "checkpoint", "other")


class Clock:
    """Counts seconds by activity, over all launches. They are the host's, unless `settle` waits for the GPU."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.waited = 0.0  # of this launch's "compute", for other ranks or the GPU
        self.settle: Callable[[], None] | None = None
        self._now = now
        self._last = now()

    def lap(self, activity: str) -> float:
        """Count the time since the last lap as this activity, and return it."""
        if self.settle is not None:
            self.settle()
        now = self._now()
        seconds = now - self._last
        self._last = now
        self.seconds[activity] += seconds
        return seconds

    def resume(self, seconds: dict[str, float]) -> None:
        """Go on from the seconds that a checkpoint has saved."""
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0) | seconds

    @property
    def busy(self) -> float:
        """The seconds of this process's own work on micro-batches."""
        return self.seconds["data"] + self.seconds["compute"] - self.waited

    @property
    def used(self) -> float:
        """The seconds that count towards `time_limit`: all but the set-up."""
        return sum(self.seconds.values()) - self.seconds["setup"] + self._now() - self._last
