"""Getting all ranks' tensors to the leader's disk, in the background and with little memory."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.checkpoint.writer import HostCopy, Key, Staging, Tensors, Writer
from lockstep.errors import RunError
from lockstep.job.runtime import Runtime
from lockstep.parallel import sharing
from lockstep.run import files
from lockstep.run.store import RunStore
from lockstep.run.tensors.checkpoints import Payload
from lockstep.run.tensors.pieces import Sources
from lockstep.run.tensors.shards import SHARD, Shards

# With SHARD, these are the kinds of tensor. Each kind goes into a file of its own.
WEIGHTS = "weights"
STATE = "state"

# How long the leader waits for another rank's part: once that rank has written it, and when that rank may have died.
_SECONDS_UNTIL_VISIBLE = 120.0
_SECONDS_AFTER_FAILURE = 5.0

Commit = Callable[[Payload], None]


class Saver:
    """Hands a save to a writing thread on each rank that has a part of it. Every rank calls every method."""

    def __init__(self, runtime: Runtime, store: RunStore, is_sharded: bool) -> None:
        self._runtime = runtime
        self._world = runtime.world
        self._store = store
        self._is_sharded = is_sharded
        self._writer: Writer | None = None
        self._staging: Staging | None = None
        self._borrower: HostCopy | None = None  # a save that still reads tensors where they are
        self._deadline = math.inf  # for the other ranks' parts
        self._ranks_without_folder: list[int] | None = None  # known after the first sharded save
        self._abandoned: Shards | None = None  # of a save that has failed on the leader

    @property
    def failed(self) -> bool:
        return self._writer is not None and self._writer.failed

    @property
    def is_busy(self) -> bool:
        return self._writer is not None and self._writer.is_busy

    def prepare(self, weights: Tensors) -> None:
        """Set aside, in the background, the memory that saving these weights will need."""
        if weights:
            writer, staging = self._start(weights)
            writer.submit("staging", partial(HostCopy, {}, staging), lambda _: staging.reserve(weights))

    def save(
        self, target: Path, tensors: Tensors, commit: Commit, from_all_ranks: bool, lendable: Collection[Key] = ()
    ) -> None:
        """Start a save. Once all tensors are at hand, the leader's thread calls `commit` with them.

        Args:
            target: The checkpoint or the file that this is for.
            tensors: This rank's part. They may change once this returns.
            from_all_ranks: Whether other ranks than the leader have a part.
            lendable: The tensors that will not change before `reclaim`, so that they need not be copied.
        """
        if self._is_sharded:
            self.wait()  # or the leader could get stuck behind a save that a failed rank will never complete
        self._deadline = math.inf
        if from_all_ranks:
            shards = self._world.on_leader(lambda: self._store.open_shards(self._world.size, target))
            relayed_ranks = self._relay_to_leader(shards, tensors)
            if self._world.rank in relayed_ranks:
                return
            job = partial(self._write_part, shards, commit)
        elif self._world.is_leader:
            job = partial(self._write_alone, commit)
        else:
            return

        writer, staging = self._start(tensors)
        # What may be lent comes last, as the other tensors need the staging memory more.
        ordered = {key: tensors[key] for key in sorted(tensors, key=lambda key: key in lendable)}
        host_copy = writer.submit(target.name, partial(HostCopy, ordered, staging), job)
        if not host_copy.borrowed.issubset(lendable):
            host_copy.is_read.wait()
        elif host_copy.borrowed:
            self._borrower = host_copy

    def reclaim(self) -> None:
        """Wait until the tensors that have been lent are read."""
        if self._borrower is not None:
            with self.pausing():
                self._borrower.is_read.wait()
            self._borrower = None

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Count the block's time as a checkpoint's, and keep the watchdog from taking it for a hang."""
        self._runtime.clock.lap("other")
        with self._runtime.watchdog.patient("saving"):
            yield
        self._runtime.clock.lap("checkpoint")

    def wait(self) -> None:
        """Wait until all is on disk. If a write has failed, every rank raises its error."""
        if self._is_sharded:
            # The leader's thread waits for the other ranks' parts, so it must hear of their errors first.
            error = None if self._world.is_leader else self._error_of_writer()
            errors = [message for message in self._world.all_gather(error) if message]
            if errors:
                self._deadline = time.monotonic()
                raise RunError(errors[0])
            self._deadline = time.monotonic() + _SECONDS_UNTIL_VISIBLE
        self._world.on_leader(self._wait_for_writer)

    def close(self) -> None:
        """Let a write that is under way finish, and free the staging memory. This needs no other rank."""
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
        if self._writer is not None:
            self._writer.close()
        if self._abandoned is not None:
            self._abandoned.remove()
        self._writer = None
        self._staging = None
        self._borrower = None
        self._abandoned = None

    def _start(self, tensors: Tensors) -> tuple[Writer, Staging]:
        """Return the writer and the staging memory, which the first save of a loop makes."""
        if self._writer is None or self._staging is None:
            weight_bytes = sum(tensor.nbytes for (kind, _), tensor in tensors.items() if kind == WEIGHTS)
            self._writer = Writer(self._store.check_owned, self._runtime.device)
            self._staging = Staging(self._runtime.device, weight_bytes)
        return self._writer, self._staging

    def _wait_for_writer(self) -> None:
        if self._writer is not None:
            self._writer.wait()

    def _error_of_writer(self) -> str | None:
        try:
            self._wait_for_writer()
        except RunError as error:
            return str(error)
        return None

    def _relay_to_leader(self, shards: Shards, tensors: Tensors) -> list[int]:
        """Have the ranks that cannot see the folder send their parts to the leader, in the foreground. Return them."""
        if self._ranks_without_folder is None:
            sees_folder = self._world.all_gather(files.appears(shards.folder))
            self._ranks_without_folder = [rank for rank, sees in enumerate(sees_folder) if not sees]
        for rank in self._ranks_without_folder:
            for kind, of_kind in _by_kind(tensors).items():
                sharing.relay(self._world, rank, of_kind, partial(_write_one_kind, shards, rank, kind))
            if self._world.is_leader:
                shards.announce(rank)
        return self._ranks_without_folder

    def _write_alone(self, commit: Commit, host_copy: HostCopy) -> None:
        by_kind = _by_kind(host_copy.tensors)
        commit(Payload(by_kind[WEIGHTS], by_kind[STATE], {}, host_copy.release))

    def _write_part(self, shards: Shards, commit: Commit, host_copy: HostCopy) -> None:
        """Write this rank's files. The leader then waits for the others', and commits."""
        try:
            shards.write(self._world.rank, _by_kind(host_copy.tensors))
            host_copy.release()
            shards.announce(self._world.rank)
            if self._world.is_leader:
                shard_files = shards.collect(gives_up=lambda: time.monotonic() > self._deadline)
                commit(Payload(shards.joined(WEIGHTS), shards.joined(STATE), shard_files, host_copy.release))
                shards.remove()
        except Exception as error:
            if self._world.is_leader:
                self._abandoned = shards  # not removed yet, or a rank that is late would wait for it to appear
            elif isinstance(error, RunError) and not shards.folder.exists():
                return  # the leader has failed, and knows the cause
            raise


def _write_one_kind(shards: Shards, rank: int, kind: str, tensors: Sources) -> None:
    shards.write(rank, {kind: tensors})


def _by_kind(tensors: Mapping[Key, Any]) -> dict[str, dict[str, Any]]:
    by_kind: dict[str, dict[str, Any]] = {WEIGHTS: {}, STATE: {}, SHARD: {}}
    for (kind, name), tensor in tensors.items():
        by_kind[kind][name] = tensor
    return by_kind
