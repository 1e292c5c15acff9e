"""Taking the run folder over from a leader that has been lost, so that another rank can save there.

The folder's lock decides who saves. The leader has it for as long as it lives, and then one rank at a time gets it.
A run at a URL can also be saved from another node. There the store's numbered commits keep two writers apart.
"""

import copy
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from lockstep import compat
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.errors import RunError
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.run import layout, locks
from lockstep.run.store import RunStore

# For the lock. NFS frees that of a lost node after 90 s, but a frozen leader on another node keeps its own.
_WAIT_SECONDS = 120.0
_WAIT_FOR_FROZEN_SECONDS = 5.0
_HEAD_START_SECONDS = 5.0  # of the ranks with the best weights, as one without them can only say so


class _BestWeights(NamedTuple):
    step: int
    entries: dict[str, Any]
    frozen: list[tuple[nn.Parameter, int]]  # those that have not been copied, each with its version


class CopiedLogs(Protocol):
    """The part of the `Reporter` that keeps a copy of the leader's logs on every rank."""

    def begin_copy(self) -> None: ...

    def end_copy(self) -> None: ...

    def write_in_leaders_place(self, store: RunStore) -> None: ...


class Takeover:
    """Keeps, on the other ranks, what only the leader writes: the logs' ends and the best weights."""

    def __init__(
        self, runtime: Runtime, state: TrainState, store: RunStore, checkpointer: Checkpointer, reporter: CopiedLogs
    ) -> None:
        self._runtime = runtime
        self._world = runtime.world
        self._state = state
        self._store = store
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._best_at_start = state.best.step
        self._launch: tuple[int, float] | None = None
        self._leaders_host = runtime.world.hosts[0]
        self._shares_folder = False
        self._uses_url = False
        self._keeps_best = False
        self._best: _BestWeights | None = None

    def begin(self) -> None:
        """Start to keep copies, now that the leader has opened the folder. Every rank must call this."""
        world = self._world
        self._launch = world.on_leader(self._store.last_launch)
        # Where locks are missing or local to each node, getting one would not show that the leader has gone.
        self._shares_folder = not world.is_leader and locks.is_locked(self._store.path) is True
        self._keeps_best = world.rank in deputies(world.hosts)
        is_elsewhere = world.host != self._leaders_host
        self._uses_url = self._store.is_at_url and is_elsewhere and self._keeps_best and not self._shares_folder
        self._reporter.begin_copy()

    def end(self) -> None:
        """Leave the copies as they are now. What a loop writes after its last checkpoint does not belong in that."""
        self._keeps_best = False
        self._reporter.end_copy()

    def keep_best(self, entries: Mapping[str, Any]) -> None:
        """Copy the best weights to the host. The leader writes them in the background, and may not live to finish."""
        if not self._keeps_best:
            return
        self._best = None  # so that there are never two copies
        kept: dict[str, Any] = {}
        frozen = []
        for key, value in entries.items():
            if isinstance(value, nn.Parameter) and not value.requires_grad:
                kept[key] = value
                frozen.append((value, compat.version(value)))
            else:
                kept[key] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        self._best = _BestWeights(self._state.step, kept, frozen)

    def wait_for_turn(self) -> bool:
        """Lock the folder. Return False if another rank has saved this step meanwhile, or this one cannot get it."""
        if not self._shares_folder and not self._uses_url:
            return False
        monitor = self._world.monitor
        assert monitor.heartbeats is not None
        is_leader_frozen = monitor.kill_frozen_leader()
        lacks_best = self._best is None and self._state.best.step != self._best_at_start
        first_try = time.monotonic() + (_HEAD_START_SECONDS if lacks_best else 0)
        deadline = first_try + (_WAIT_FOR_FROZEN_SECONDS if is_leader_frozen else _WAIT_SECONDS)
        while time.monotonic() < deadline:
            if self._shares_folder and self._is_saved():
                return False
            # A rank on the leader's node has the leader's copy of the run, so it goes first.
            may_try = self._shares_folder or monitor.heartbeats.are_silent(self._leaders_host)
            with self._runtime.watchdog.patient("saving"):
                if may_try and time.monotonic() >= first_try and self._store.take_over(self._launch):
                    return not self._is_saved()
            time.sleep(0.05)
        return False

    def catch_up(self) -> None:
        """Write what the leader may have left unwritten. This rank has the folder, and is back at a whole state."""
        best = self._best_to_write()
        self._reporter.write_in_leaders_place(self._store)
        self._checkpointer.take_over()
        if best is not None:
            self._checkpointer.save_weights(layout.BEST, best)

    def _is_saved(self) -> bool:
        return max(self._store.saved_steps(), default=0) >= self._state.step

    def _best_to_write(self) -> dict[str, Any] | None:
        """Return the best weights, or None if the folder has had them since the loop began."""
        step = self._state.best.step
        if step == self._best_at_start and (step is None or (self._store.path / layout.BEST).exists()):
            return None
        best = self._best
        if best is None or best.step != step:
            raise RunError(f"this rank has no copy of the best weights, those of step {step}.")
        if any(weight.requires_grad or compat.version(weight) != version for weight, version in best.frozen):
            raise RunError(f"weights that were frozen at the best step, {step}, have changed since.")
        return best.entries


def deputies(hosts: list[str]) -> set[int]:
    """Return the ranks that copy the best weights: one that outlives the leader, and one that outlives its node."""
    elsewhere = [rank for rank, host in enumerate(hosts) if host != hosts[0]]
    return {1, *elsewhere[:1]}
