"""One set of ranks on this machine: start them, signal them, and tell how they ended."""

import contextlib
import math
import multiprocessing.connection
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.multiprocessing

from lockstep.cluster import forking, processes, rendezvous, signals
from lockstep.cluster.failures import Failure
from lockstep.cluster.health.heartbeats import SAVING
from lockstep.cluster.health.monitor import GRACE
from lockstep.cluster.launch import replies, start_method, worker


@dataclass(frozen=True)
class GroupResult:
    """How the ranks have ended. `result` is what the leader's function has returned."""

    status: int
    failure: Failure | None = None
    result: Any = None
    error: BaseException | None = None
    """What to raise in place of printing the failure, under `reraise`."""


class LocalGroup:
    """The processes of some `ranks` of a job of `size`. They report how they end in files, in a private folder."""

    def __init__(self, ranks: Sequence[int], size: int, reraise: bool = False) -> None:
        self.ranks = ranks
        self.size = size
        self._reraise = reraise
        self._replies: dict[int, replies.Receiver] = {}
        self._running: dict[int, BaseProcess] = {}
        self._unreported: Failure | None = None  # the first rank that died or froze without a word
        self._deadline = math.inf  # for the others to end, once a rank has failed
        self._last_active = math.inf
        self._signs_of_saving = (0, 0)
        self._last_saving = -math.inf
        self._store: Any = None
        self._mailbox = Path(tempfile.mkdtemp(prefix="lockstep-"))

    def start(
        self, main: Callable[[], Any], method: str, env: Mapping[str, str], listener: socket.socket | None
    ) -> None:
        """Start the ranks. Given a socket, also run their store, which then outlasts any of them."""
        context: Any = torch.multiprocessing.get_context(method)
        common_env = {**env, "WORLD_SIZE": str(self.size), "LOCAL_WORLD_SIZE": str(len(self.ranks))}
        held = signals.take_held()
        classes = replies.existing_classes() if method == "fork" else {}
        # A signal must wait until the child has replaced the handlers that it inherits.
        earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        try:
            for local_rank, rank in enumerate(self.ranks):
                rank_env = common_env | {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "LOCKSTEP_LAUNCHER": "spawn"}
                self._replies[rank] = replies.Receiver(classes, wants_errors=self._reraise)
                reply = self._replies[rank].sender
                arguments = (start_method.Portable(main), self._mailbox, reply, os.getpid(), rank_env, held)
                process = context.Process(target=worker.run, args=arguments, name=f"rank {rank}")
                with forking.garbage_frozen():
                    process.start()
                self._running[rank] = process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        if listener is not None:
            self._store = rendezvous.serve(listener)  # its thread must start after the forks

    def send(self, number: int) -> None:
        """Send a signal to every rank that is still running."""
        for pid in [process.pid for process in self._running.values() if process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait until the ranks have ended, or have had their time to after a failure. Return whether they have."""
        end = time.monotonic() + seconds
        while not self._is_over():
            if time.monotonic() >= end:
                return False
            # Loader workers inherit a rank's sentinel and may hold it open, so look at intervals too.
            sentinels = [process.sentinel for process in self._running.values()]
            connections = [reply.connection for reply in self._replies.values()]
            multiprocessing.connection.wait([*sentinels, *connections], timeout=0.1)
            for reply in self._replies.values():
                reply.receive()
        return True

    def is_saving(self) -> bool:
        """Return whether a rank has outlived another, and is on its way to a save. Its watchdog limits the time."""
        sign = self._mailbox / SAVING
        signs = (sign.stat().st_mtime_ns if sign.exists() else 0, self._store.add(SAVING, 0) if self._store else 0)
        if signs != self._signs_of_saving:
            self._signs_of_saving = signs
            self._last_saving = time.monotonic()
        return time.monotonic() - self._last_saving < GRACE

    def result(self, caught: signal.Signals | None) -> GroupResult:
        """End what is left, record any failure in the run folder, and return the outcome.

        `caught` is the stop signal that the launcher has received, if any.
        """
        self._kill()
        failure = self._first_failure()
        if caught and failure and (failure is self._unreported or failure.secondary):
            return GroupResult(128 + caught)  # stopped as asked, at a moment with nothing to save
        if failure is not None:
            failure.record(os.fsdecode(self._read("run_dir")) or None)
            if not self._reraise or caught:  # a signal is meant to end the script, not just this launch
                return GroupResult(failure.status, failure)
            error = self._replies[failure.rank].error() if failure.rank in self._replies else None
            return GroupResult(failure.status, failure, error=replies.to_raise(error, failure))
        for rank, status in zip(self.ranks, self._read_numbers("left"), strict=True):
            if status:
                return GroupResult(status, error=self._replies[rank].error() if self._reraise else None)
        held = max(self._read_numbers("held"))
        if held:
            signals.pass_on(signal.Signals(held))
        return GroupResult(0, result=self._replies[0].value() if 0 in self._replies else None)

    def close(self) -> None:
        """Kill the ranks, end their store, and remove the mailbox."""
        self._kill()
        self._store = None
        for reply in self._replies.values():
            reply.close()
        shutil.rmtree(self._mailbox, ignore_errors=True)

    def _is_over(self) -> bool:
        now = time.monotonic()
        for rank, process in list(self._running.items()):
            code = process.exitcode
            if code is not None:
                del self._running[rank]
                self._last_active = now
                self._note_exit(rank, code)
        if self._deadline < math.inf:
            failure = self._first_failure()
            frozen = set(failure.frozen if failure else ())
            # A new leader must not begin while a rank on another node saves in the place of this node's.
            awaits_other_nodes = 0 in self.ranks and len(self.ranks) < self.size and self._unreported is not None
            if self._running.keys() <= frozen and not awaits_other_nodes:
                return True
            return not self.is_saving() and now > self._deadline
        if self._running and len(self._running) < len(self.ranks):
            # No rank is left that would notice a frozen one.
            if not all(processes.is_stopped(process.pid or 0) for process in self._running.values()):
                self._last_active = now
            elif now - self._last_active > GRACE:
                rank = min(self._running)
                host = socket.gethostname()
                self._unreported = Failure(rank, host, f"Rank {rank} on {host} is frozen, and the others have ended.")
                return True
        return not self._running

    def _note_exit(self, rank: int, code: int) -> None:
        reported = (self._mailbox / f"failure-{rank}").exists()
        if not reported and (code == 0 or (self._mailbox / f"left-{rank}").exists()):
            return  # the others may still have work of their own
        self._deadline = min(self._deadline, time.monotonic() + GRACE)
        if not reported and self._unreported is None:
            self._unreported = _sudden_death(rank, code)

    def _first_failure(self) -> Failure | None:
        """Return the earliest failure, leaving aside lost connections if their cause is known."""
        reported = [Failure.loads(path.read_bytes()) for path in self._mailbox.glob("failure-*")]
        first = min(reported, key=lambda failure: (failure.secondary, failure.time), default=None)
        if first is None or (first.secondary and self._unreported):
            return self._unreported
        return first

    def _read(self, name: str) -> bytes:
        path = self._mailbox / name
        return path.read_bytes() if path.exists() else b""

    def _read_numbers(self, kind: str) -> list[int]:
        """Return the number that each rank has posted under this name, or 0 for a rank that has not."""
        return [int(self._read(f"{kind}-{rank}") or 0) for rank in self.ranks]

    def _kill(self) -> None:
        self.send(signal.SIGKILL)
        while self._running:
            _, process = self._running.popitem()
            process.join(30)  # a process stuck in a driver never goes


def _sudden_death(rank: int, code: int) -> Failure:
    """Describe a rank that has ended without a word. A negative exit code is the signal that killed it."""
    host = socket.gethostname()
    if code >= 0:
        return Failure(rank, host, f"Rank {rank} on {host} exited abruptly, with status {code}.", status=code)
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    message = f"Rank {rank} on {host} was killed by {name}."
    if name == "SIGKILL":
        message += " If nobody killed it, the system ran out of memory: lower --nproc or --workers."
    return Failure(rank, host, message, status=128 - code)
