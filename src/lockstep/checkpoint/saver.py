"""Getting all ranks' tensors to the leader's disk, in the background and with little memory."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lockstep.checkpoint.writer import Key, Snapshot, Staging, Writer
from lockstep.errors import RunError
from lockstep.job.runtime import Runtime
from lockstep.parallel import sharing
from lockstep.run import files
from lockstep.run.store import RunStore
from lockstep.run.tensors.pieces import Sources
from lockstep.run.tensors.shards import SHARD, Shards

WEIGHTS, STATE = "weights", "state"  # with SHARD, the kinds of tensor
# Seconds that the leader waits for another rank's part: once that rank has written it, and when it may have died.
_UNTIL_VISIBLE, _AFTER_FAILURE = 120.0, 5.0


class Saved(NamedTuple):
    """What the leader's thread gets."""

    weights: Sources
    state: Sources
    shards: dict[Path, Any]  # with their entries for the manifest
    release: Callable[[], None]  # to be called once the tensors have been read


class Saver:
    """Every rank calls every method."""

    def __init__(self, runtime: Runtime, folder: RunStore, is_sharded: bool) -> None:
        self._runtime, self._world, self._folder, self._is_sharded = runtime, runtime.world, folder, is_sharded
        self._writer: Writer | None = None
        self._staging: Staging | None = None
        self._lent: Snapshot | None = None
        self._deadline = math.inf  # for the other ranks' parts
        self._blind: list[int] | None = None  # the ranks that cannot see the run folder
        self._abandoned: Shards | None = None  # of a save that has failed on the leader

    @property
    def failed(self) -> bool:
        return self._writer is not None and self._writer.failed

    @property
    def is_busy(self) -> bool:
        return self._writer is not None and self._writer.is_busy

    def prepare(self, weights: Mapping[Key, torch.Tensor]) -> None:
        """Set aside, in the background, the memory that saving these will need."""
        if weights:
            writer, staging = self._start(weights)
            writer.submit("staging", partial(Snapshot, {}, staging), lambda nothing: staging.reserve(weights))

    def save(
        self, target: Path, own: Mapping[Key, torch.Tensor], commit: Callable[[Saved], None], from_all: bool,
        lendable: Collection[Key] = (),
    ) -> None:  # fmt: skip
        """`own` is this rank's part. It may change once this returns, but what is `lendable` only after `reclaim`."""
        if self._is_sharded:
            self.wait()  # or the leader could get stuck behind a save that a failed rank will never complete
        self._deadline, job = math.inf, partial(self._write_alone, commit)
        if from_all:
            shards = self._world.on_leader(partial(self._open, target))
            job = partial(self._write_part, shards, commit)
            if self._world.rank in self._relay_for_the_blind(shards, own):
                return
        elif not self._world.is_leader:
            return
        writer, staging = self._start(own)
        # What may be lent comes last, as the others need the staging more.
        ordered = {key: own[key] for key in sorted(own, key=lendable.__contains__)}
        snapshot = writer.submit(target.name, partial(Snapshot, ordered, staging), job)
        if not all(key in lendable for key in snapshot.borrowed):
            snapshot.is_read.wait()
        elif snapshot.borrowed:
            self._lent = snapshot

    def reclaim(self) -> None:
        """Wait until what has been lent is read."""
        if self._lent is not None:
            with self.pausing():
                self._lent.is_read.wait()
            self._lent = None

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Around whatever holds the loop up for a save."""
        self._runtime.clock.lap("other")
        with self._runtime.watchdog.patient("saving"):
            yield
        self._runtime.clock.lap("checkpoint")

    def wait(self) -> None:
        """Until all is on disk. If a write failed, every rank raises its error."""
        if self._is_sharded:
            faults = self._world.all_gather(None if self._world.is_leader else self._fault())
            self._deadline = time.monotonic() + (0 if any(faults) else _UNTIL_VISIBLE)
            for fault in filter(None, faults):
                raise RunError(fault)
        self._world.on_leader(lambda: self._writer.wait() if self._writer else None)

    def close(self) -> None:
        """Let a write that is under way finish, and free the staging. This needs no other rank."""
        self._deadline = min(self._deadline, time.monotonic() + _AFTER_FAILURE)
        if self._writer is not None:
            self._writer.close()
        if self._abandoned is not None:
            self._abandoned.remove()
        self._writer = self._staging = self._lent = self._abandoned = None

    def _start(self, own: Mapping[Key, torch.Tensor]) -> tuple[Writer, Staging]:
        if self._writer is None or self._staging is None:
            device, size = self._runtime.device, sum(own[key].nbytes for key in own if key[0] == WEIGHTS)
            self._writer, self._staging = Writer(self._folder.check_owned, device), Staging(device, size)
        return self._writer, self._staging

    def _fault(self) -> str | None:
        try:
            if self._writer is not None:
                self._writer.wait()
        except RunError as error:
            return str(error)
        return None

    def _open(self, target: Path) -> Shards:
        self._folder.check_owned()
        return Shards(self._folder.path, self._world.size, target)

    def _relay_for_the_blind(self, shards: Shards, own: Mapping[Key, torch.Tensor]) -> list[int]:
        """A rank on a node with a disk of its own sends its part to the leader, in the foreground. Returns those."""
        if self._blind is None:
            seen = self._world.all_gather(files.appears(shards.folder))
            self._blind = [rank for rank, sees in enumerate(seen) if not sees]
        for rank in self._blind:
            for kind, tensors in _by_kind(own).items():
                sharing.relay(self._world, rank, tensors, partial(_write_kind, shards, rank, kind))
            if self._world.is_leader:
                shards.announce(rank)
        return self._blind

    def _write_alone(self, commit: Callable[[Saved], None], snapshot: Snapshot) -> None:
        by_kind = _by_kind(snapshot.tensors)
        commit(Saved(by_kind[WEIGHTS], by_kind[STATE], {}, snapshot.release))

    def _write_part(self, shards: Shards, commit: Callable[[Saved], None], snapshot: Snapshot) -> None:
        try:
            shards.write(self._world.rank, _by_kind(snapshot.tensors))
            snapshot.release()
            shards.announce(self._world.rank)
            if self._world.is_leader:
                kept = shards.collect(lambda: time.monotonic() > self._deadline)
                commit(Saved(shards.joined(WEIGHTS), shards.joined(STATE), kept, snapshot.release))
                shards.remove()
        except Exception as error:
            if self._world.is_leader:
                self._abandoned = shards  # not removed yet, or a rank that is late would wait for it to appear
            elif isinstance(error, RunError) and not shards.folder.exists():
                return  # the leader has failed, and knows the cause
            raise


def _write_kind(shards: Shards, rank: int, kind: str, tensors: Sources) -> None:
    shards.write(rank, {kind: tensors})


def _by_kind(tensors: Mapping[Key, Any]) -> dict[str, Sources]:
    return {
        kind: {name: tensor for (own, name), tensor in tensors.items() if own == kind}
        for kind in (WEIGHTS, STATE, SHARD)
    }
