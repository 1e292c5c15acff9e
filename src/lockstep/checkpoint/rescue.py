"""Getting back to a whole state after a failure, so that the finished steps can be saved.

If all ranks can still meet, they go back and save together. If they cannot, as when one has been killed, each goes back
alone and becomes a job of one rank. The first that has the run folder then makes the very same save.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

import torch

from lockstep.checkpoint.restore_point import NOTHING_TO_UNDO, KeptCopies, RestorePoint, SchedulesPoint, WholePoint
from lockstep.checkpoint.takeover import Takeover
from lockstep.cluster import failures
from lockstep.errors import HangError, LostRankError, OtherRankFailedError, RunError
from lockstep.job.arguments import Arguments
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.optim.update import SKIPPED

# A restore point may take this long in every step. Beyond that, the points are spaced out to this share of the time.
_FREE_SECONDS = 0.002
_SHARE_OF_TIME = 0.05

_NO_COMMON_STATE = "the ranks cannot all go back to a state from before the failure"


class QueuedRows(Protocol):
    """The rows that wait in the `Reporter`. Those of code that is taken back must be taken back too."""

    votes_carry_values: bool

    @property
    def has_all_values(self) -> bool: ...

    def share(self, in_step: bool = False) -> None: ...

    def flush(self) -> None: ...

    def queued(self) -> list[Any]: ...

    def keep_only(self, earlier: list[Any]) -> None: ...


class Rescue:
    """Keeps a restore point from before the user's code that runs next. The loop says which code that is."""

    def __init__(
        self,
        runtime: Runtime,
        arguments: Arguments,
        state: TrainState,
        reporter: QueuedRows,
        takeover: Takeover,
        has_body: bool,
    ) -> None:
        self._runtime = runtime
        self._takeover = takeover
        self._adapter = arguments.adapter
        self._state = state
        self._reporter = reporter
        self._world = runtime.world
        self._has_body = has_body
        self._has_hooks = arguments.has_adapter
        self._has_validate = arguments.validate is not None
        # A step that is one CUDA graph must not get more kernels, and a restore point needs a few.
        self._spares_the_gpu = bool(runtime.config.graphs) and runtime.device.type == "cuda"
        self._schedules = [schedule for schedule in self._state.schedules if schedule.scheduler is not None]
        self._copies = KeptCopies()
        self._last_cost = 0.0
        self._next_time = 0.0
        self._queued = self._reporter.queued()
        self.point: RestorePoint | None = None
        """The way back to a whole state. It is None while there is none, as during an update."""
        self.unused_seed: int | None = None
        """The random generators' last seed, if no code that may draw from them has run since."""
        self.is_at_rest = False
        """Whether the state is whole as it is. That counts only after a rank's loss, as an error may be about it."""
        self._until_loop_ends = ExitStack()
        self._may_go_alone = False
        self._is_alone = False
        self._was_leader = runtime.world.is_leader

    @contextmanager
    def active(self) -> Iterator[None]:
        """Enter this for the length of a loop, and of the save that may follow its failure."""
        with self._until_loop_ends:
            yield

    def after_opening(self) -> None:
        """Prepare to outlive the other ranks, now that there is a folder to save in. Every rank must call this."""
        self.unused_seed = None  # the checks and the trackers have run
        if self._runtime.has_survivors:
            self._until_loop_ends.callback(self._takeover.end)
            self._takeover.begin()
            self._until_loop_ends.enter_context(self._world.monitor.outliving_others())
            self._may_go_alone = True

    def before_waiting_update(self) -> None:
        """With NCCL, wait for the sum now, in a step after which the host would wait anyway.

        The host is ahead of the GPU, and an update that it has queued cannot be called back if the sum never comes.
        """
        if self._may_go_alone and not self._reporter.votes_carry_values:
            torch.cuda.current_stream(self._runtime.device).synchronize()
            self._reporter.share(in_step=True)

    def after_last_checkpoint(self, wait_for_it: Callable[[], None]) -> None:
        """Note that the loop has begun its last save. A rank that has to make that again must make the same."""
        if self._may_go_alone and (self._has_hooks or self._has_validate):
            wait_for_it()  # their code runs next, and may change the state
            self._may_go_alone = False
        self.point = NOTHING_TO_UNDO
        self._takeover.end()

    def before_validation(self) -> None:
        """Take a restore point, if the validation runs code that may change the state."""
        self.stop_if_alone()
        self._flush_at_rest()
        self._set(WholePoint(self._state, self._copies) if self._has_validate or self._has_hooks else NOTHING_TO_UNDO)

    def before_schedules(self, ends_epoch: bool, was_validated: bool) -> None:
        """Take a restore point that lasts through an adapter's hooks, the schedulers and the loop's body."""
        self.stop_if_alone()
        if self._has_hooks and ends_epoch:
            self._flush_at_rest()  # the hooks would, and that changes their state in a way that must not be undone
            self._set(WholePoint(self._state, self._copies))
        elif self._has_body:
            is_due = not self._spares_the_gpu and time.monotonic() >= self._next_time
            follows_update = not self._has_hooks and not was_validated
            self._set(self._timed_point(follows_update) if is_due or ends_epoch or was_validated else None)
        elif any(ends_epoch or not schedule.by_epoch for schedule in self._schedules):
            self._set(SchedulesPoint(self._state))
        else:
            self.point = None

    def go_on_alone(self, error: BaseException) -> bool:
        """Return whether this rank is to finish the step alone, as it has lost a rank after an update in that step."""
        if self.point is not None or self._is_alone or not failures.has_lost_peer(error):
            return False
        return self._reporter.votes_carry_values and self._part_from_others()

    def stop_if_alone(self) -> None:
        """Raise once a step has been finished alone. Nothing else of the loop may run without the other ranks."""
        if self._is_alone:
            self.is_at_rest = True
            raise LostRankError

    def is_worth_saving_after(self, error: BaseException) -> bool:
        """Return whether to try a save. Lockstep's own errors, such as a NaN, say that the state must not be saved."""
        if isinstance(error, HangError | OtherRankFailedError):
            return True
        if isinstance(error, RunError | KeyboardInterrupt):
            return False
        return self._may_go_alone or not failures.has_lost_peer(error)

    def go_back(self, error: BaseException, abandon_step: Callable[[], None]) -> bool:
        """Return whether this rank has a whole state, and is to save it. If it has none, say why.

        Every rank must call this, after any failure.
        """
        is_loss = failures.has_lost_peer(error)
        may_meet = not is_loss and not self._world.monitor.has_lost_ranks
        if may_meet and (self._world.size == 1 or self._regroup(abandon_step)):
            is_whole = self._restore()
            state = self._state
            place = state.step, state.is_step_unfinished, state.is_validated
            places = self._world.all_gather(place if is_whole else None)
            return set(places) == {place} or self._refuse(_NO_COMMON_STATE)
        if not self._is_alone and not self._part_from_others():
            return False if is_loss else self._refuse(_NO_COMMON_STATE)

        if not self._was_leader and not self._takeover.wait_for_turn():
            return False
        # Going back is better, as only the leader may have logged something, or left the loop, since the last vote.
        if not self._restore() and not (is_loss and self.is_at_rest):
            return self._refuse("a rank was lost while this one's state was half changed")
        if not self._reporter.has_all_values:
            return self._refuse("a rank was lost while the GPU had updates queued that need its gradient")
        if not self._was_leader:
            if not self._adapter.has_leaders_state():
                return self._refuse("the callbacks on the lost leader remembered other things than this rank's do")
            self._takeover.catch_up()
        return True

    def _restore(self) -> bool:
        """Go back to the restore point, and return whether that has worked."""
        if self.point is None:
            return False
        try:
            if not self.point.restore():
                return False
        except Exception:  # the other ranks need an answer, whatever a load_state_dict does
            self.is_at_rest = False
            return False
        if self.point is not NOTHING_TO_UNDO:
            self._reporter.keep_only(self._queued)
        if isinstance(self.point, SchedulesPoint):
            self._state.is_step_unfinished = True  # so a resume advances the schedules, and runs the body for this step
        return True

    def _refuse(self, reason: str) -> bool:
        if self._world.placement.rank <= 1:  # all others would say the same
            self._runtime.console.say(f"Step {self._state.step} is not saved, as {reason}.")
        return False

    def _part_from_others(self) -> bool:
        """Become a job of one rank until the loop ends. Return False if this rank's state is not one to save alone."""
        if not self._may_go_alone or not self._world.monitor.give_up_others():
            return False
        self._until_loop_ends.enter_context(self._world.alone())
        self._is_alone = True
        return True

    def _flush_at_rest(self) -> None:
        self.is_at_rest = True
        self._reporter.flush()
        self.is_at_rest = False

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

    def _timed_point(self, follows_update: bool) -> RestorePoint:
        """Take a restore point, and put the next one off if this one has taken long.

        If none of the user's code has run since the update, the point can use that update's seed and checksum.
        """
        state = self._state
        unused_seed = self.unused_seed if follows_update else None
        has_checksums = follows_update and len(state.phases) == 1 and state.stats is not SKIPPED
        checksums = state.phases[0].update.checksums if has_checksums else None
        # Waiting for a busy CPU must not count. But the clock that leaves that out is too slow to read every time.
        now = time.thread_time if self._last_cost > _FREE_SECONDS else time.perf_counter
        began = now()
        point = WholePoint(state, self._copies, unused_seed, checksums)
        cost = now() - began
        # The lower of two, as a garbage collection may have fallen into one of them.
        self._next_time = time.monotonic() + (min(cost, self._last_cost) - _FREE_SECONDS) / _SHARE_OF_TIME
        self._last_cost = cost
        return point


def _quietly(work: Callable[[], None]) -> None:
    with suppress(Exception):
        work()
