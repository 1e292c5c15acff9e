"""Bringing all ranks back to one whole state after the user's code has failed, so that the finished steps are saved."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from lockstep.checkpoint.restore_point import NOTHING_TO_UNDO, RestorePoint, SchedulesPoint, WholePoint
from lockstep.cluster import failures
from lockstep.errors import HangError, OtherRankFailedError, RunError
from lockstep.job.arguments import Arguments
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState

# A restore point may take this long in every step. Beyond that, the points are spaced out to this share of the time.
_FREE_SECONDS = 0.002
_SHARE_OF_TIME = 0.05


def is_worth_saving_after(error: BaseException) -> bool:
    """Return whether to try a save. Lockstep's own errors, such as a NaN, say that the state must not be saved."""
    if isinstance(error, HangError | OtherRankFailedError):
        return True
    return not isinstance(error, RunError | KeyboardInterrupt) and not failures.has_lost_peer(error)


class Rows(Protocol):
    """The rows that wait to be logged. Those of code that is taken back must be taken back too."""

    def flush(self) -> None: ...

    def queued(self) -> Any: ...

    def keep_only(self, queued: Any, /) -> None: ...


class Rescue:
    """Keeps a restore point from before the user's code that runs next. The loop says which code that is."""

    def __init__(
        self, runtime: Runtime, arguments: Arguments, state: TrainState, reporter: Rows, has_body: bool
    ) -> None:
        self._state = state
        self._reporter = reporter
        self._world = runtime.world
        self._has_body = has_body
        self._has_hooks = arguments.has_adapter
        self._has_validate = arguments.validate is not None
        # A step that is one CUDA graph must not get more kernels, and a restore point needs a few.
        self._spares_the_gpu = bool(runtime.config.graphs) and runtime.device.type == "cuda"
        self._schedules = [schedule for schedule in self._state.schedules if schedule.scheduler is not None]
        self._last_cost = 0.0
        self._next_time = 0.0
        self._queued = self._reporter.queued()
        self.point: RestorePoint | None = None
        """The way back to a whole state. It is None while there is none, as during an update."""

    def before_validation(self) -> None:
        """Take a restore point, if the validation runs code that may change the state."""
        self._reporter.flush()
        self._set(WholePoint(self._state) if self._has_validate or self._has_hooks else NOTHING_TO_UNDO)

    def before_schedules(self, ends_epoch: bool, was_validated: bool) -> None:
        """Take a restore point that lasts through an adapter's hooks, the schedulers and the loop's body."""
        if self._has_hooks and ends_epoch:
            self._reporter.flush()  # the hooks would, and that changes their state in a way that must not be undone
            self._set(WholePoint(self._state))
        elif self._has_body:
            is_due = not self._spares_the_gpu and time.monotonic() >= self._next_time
            self._set(self._timed_point() if is_due or ends_epoch or was_validated else None)
        elif any(ends_epoch or not schedule.by_epoch for schedule in self._schedules):
            self._set(SchedulesPoint(self._state))
        else:
            self.point = None

    def go_back(self, abandon_step: Callable[[], None]) -> bool:
        """Return whether all ranks now have the same whole state. Every rank must call this, after any failure."""
        if self._world.size > 1 and not self._regroup(abandon_step):
            return False
        is_whole = False
        with suppress(Exception):  # the other ranks need an answer, whatever a load_state_dict does
            is_whole = self.point is not None and self.point.restore()
        if self.point is not NOTHING_TO_UNDO:
            self._reporter.keep_only(self._queued)
        state = self._state
        if isinstance(self.point, SchedulesPoint):
            state.validation_pending = True  # so a resume advances the schedules, and runs the body for this step
        place = state.step, state.validation_pending, state.is_validated
        places = self._world.all_gather(place if is_whole else None)
        return set(places) == {place}

    def _regroup(self, abandon_step: Callable[[], None]) -> bool:
        """Give up the step, and return whether all ranks have met in a new process group."""
        # On a thread, as it waits for the other ranks, and only `regroup` knows when to give them up.
        thread = threading.Thread(target=_quietly, args=(abandon_step,), name="lockstep-abandon", daemon=True)
        thread.start()
        if not self._world.regroup():
            return False
        thread.join(5)
        return True

    def _set(self, point: RestorePoint | None) -> None:
        self.point = point
        self._queued = self._reporter.queued()

    def _timed_point(self) -> RestorePoint:
        """Take a restore point, and put the next one off if this one has taken long."""
        began = time.thread_time()
        point = WholePoint(self._state)
        cost = time.thread_time() - began
        # The lower of two, as a garbage collection may have fallen into one of them.
        self._next_time = time.monotonic() + (min(cost, self._last_cost) - _FREE_SECONDS) / _SHARE_OF_TIME
        self._last_cost = cost
        return point


def _quietly(work: Callable[[], None]) -> None:
    with suppress(Exception):
        work()
