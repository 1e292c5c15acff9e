"""Restart ranks after a failure, and let nodes come and go, with torch elastic's agent and rendezvous."""

import contextlib
import os
import re
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError, RendezvousHandler
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from lockstep.cluster import network, rendezvous, signals
from lockstep.cluster.environment import AGENT, LOOPBACK
from lockstep.cluster.failures import Failure
from lockstep.cluster.health.watchdog import to_stderr
from lockstep.cluster.launch import start_method
from lockstep.cluster.launch.local_group import GroupResult, LocalGroup
from lockstep.cluster.launch.spawn import conclude
from lockstep.errors import InputError, RunError

_DEFAULT_PORT = 29400  # torchrun's
_SECONDS_TO_SAVE = 30
_FREE_RESTARTS = 5  # after another node has left; these do not count towards max_restarts
_QUIET_SECONDS = 30


def launch_elastic(
    main: Callable[[], Any],
    nproc: int,
    *,
    max_restarts: int = 0,
    nnodes: str = "1",
    rdzv_endpoint: str | None = None,
    run_id: str = "lockstep",
    reraise: bool = False,
) -> Any:
    """Run `main` on `nproc` processes of this node. Each node of the job makes the same call.

    Returns the leader's result on the leader's node. Without `reraise`, a failure ends in SystemExit.
    """
    try:
        least, most = parse_nodes(nnodes)
        host, port = parse_endpoint(rdzv_endpoint, most)
        method = start_method.prepare()
        # With a shared store, a node that comes back waits for ever for an address that is not published again.
        with _environment_variable("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1"):
            handler = _handler(host, port, least, most, run_id)
            spec = WorkerSpec(
                "rank", nproc, handler, entrypoint="lockstep", max_restarts=max_restarts, monitor_interval=0.1
            )
            agent = _Agent(spec, main, method, flexible=least < most, reraise=reraise)
            outcome = agent.supervise()
    except (InputError, RunError) as error:
        failure = Failure.of(error, 0)
        return conclude(GroupResult(failure.status, failure, error=error if reraise else None), 1)
    return conclude(outcome, agent.size)


def parse_nodes(nnodes: str) -> tuple[int, int]:
    """Return the least and the most nodes in `2` or `1:4`."""
    found = re.fullmatch(r"(\d+)(?::(\d+))?", str(nnodes).strip())
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise InputError(f"--nnodes is {nnodes!r}. Give a number of nodes such as 2, or a range such as 1:4.")
    return int(found[1]), int(found[2] or found[1])


def parse_endpoint(endpoint: str | None, most: int) -> tuple[str, int]:
    """Return the host and port at which nodes meet. One node alone takes any free port on loopback."""
    if endpoint is None:
        if most > 1:
            raise InputError("Several nodes need a place to meet. Add --rdzv-endpoint HOST:PORT, naming one of them.")
        return LOOPBACK, 0
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d+))?", endpoint.strip())
    if not found or not 0 < int(found[3] or _DEFAULT_PORT) < 65536:
        raise InputError(f"--rdzv-endpoint is {endpoint!r}. Give HOST:PORT, such as node1:{_DEFAULT_PORT}.")
    return found[1] or found[2], int(found[3] or _DEFAULT_PORT)


class _Agent(SimpleElasticAgent):
    """torch's agent decides when to meet and to restart. The ranks are a LocalGroup, as in any local launch."""

    def __init__(
        self, spec: WorkerSpec, main: Callable[[], Any], method: str, *, flexible: bool, reraise: bool
    ) -> None:
        super().__init__(spec, exit_barrier_timeout=_SECONDS_TO_SAVE)
        self.size = spec.local_world_size
        self._main = main
        self._method = method
        self._reraise = reraise
        self._flexible = flexible  # whether the job may go on with fewer nodes
        self._caught = signals.Caught()
        self._group: LocalGroup | None = None
        self._outcome = GroupResult(0)
        self._generation = 0
        self._free_restarts = _FREE_RESTARTS
        self._name = secrets.token_hex(8)

    def supervise(self) -> GroupResult:
        """Run the agent until the job ends, and return how its last ranks have ended."""
        handler = self.get_worker_group().spec.rdzv_handler
        try:
            with signals.handling(self._forward_signal):
                self.run()
            if not self._outcome.status:
                handler.shutdown()  # a node that is waiting to join must not start the run again
        except RendezvousClosedError:
            to_stderr("The other nodes have finished the run.")
            return GroupResult(0)
        except (RendezvousError, dist.DistError) as error:
            raise RunError(
                f"The nodes could not meet ({type(error).__name__}). The node at --rdzv-endpoint must stay up, "
                "and at least --nnodes must be there. Run the same command again to resume."
            ) from None
        finally:
            handler._stop_heartbeats()  # type: ignore[attr-defined]
        return self._outcome

    def _forward_signal(self, number: int) -> None:
        self._caught.note(number)
        if self._group is None:
            raise SystemExit(128 + number)  # between two sets of ranks there is nothing to save
        self._group.send(signal.SIGKILL if self._caught.insistent else number)

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        note = (
            f"{socket.gethostname()} has waited {_QUIET_SECONDS} s for its place among the nodes. "
            "Each needs the same --nnodes and --rdzv-endpoint, and a run folder of the same name."
        )
        timer = threading.Timer(_QUIET_SECONDS, to_stderr, [note])
        timer.start()
        try:
            super()._rendezvous(worker_group)
        finally:
            timer.cancel()
            timer.join()

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        ranks = [worker.global_rank for worker in worker_group.workers]
        size = worker_group.workers[0].world_size
        if size != self.size:
            self.size = size
            self._free_restarts = _FREE_RESTARTS
        alone = worker_group.group_world_size == 1
        listener = network.listen(0, local=alone) if worker_group.group_rank == 0 else None
        assert worker_group.store is not None and worker_group.master_addr is not None
        if listener is not None:
            worker_group.store.set("lockstep port", str(listener.getsockname()[1]))
        env = {
            "MASTER_ADDR": LOOPBACK if alone else worker_group.master_addr.split()[-1],
            "MASTER_PORT": worker_group.store.get("lockstep port").decode(),
            "TORCHELASTIC_RESTART_COUNT": str(self._generation),
            AGENT: self._name,
        }
        self._generation += 1
        self._group = LocalGroup(ranks, size, self._reraise)
        self._group.start(self._main, self._method, env, listener)
        if self._caught.signal:
            self._group.send(self._caught.signal)
        return dict(enumerate(ranks))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        assert self._group is not None
        # After a signal the other nodes may go at any moment, so the agent must not ask after them.
        if not self._group.wait(float("inf") if self._caught.signal else 0.1):
            return RunResult(WorkerState.HEALTHY)
        outcome = self._group.result(self._caught.signal)
        self._outcome = outcome
        if not outcome.status:
            return RunResult(WorkerState.SUCCEEDED)
        # With USR1's status, the ranks have seen Slurm's warning or the end of the job's time.
        ranks_chose_to_end = outcome.failure is None and (
            outcome.status < 128 or outcome.status == 128 + signal.SIGUSR1
        )
        is_bad_input = outcome.status == 2
        if self._caught.signal or is_bad_input or ranks_chose_to_end:
            self._remaining_restarts = 0  # asked to stop, or bound to end the same way again
        elif self._flexible and self._free_restarts and self._lost_a_node(outcome, self._group):
            self._free_restarts -= 1
            self._remaining_restarts += 1
            to_stderr(
                "Another node has left or failed. Going on from the last checkpoint with the nodes that are there."
            )
        elif self._remaining_restarts:
            if outcome.failure is not None:
                outcome.failure.show(self.size)
            left = self._remaining_restarts - 1
            to_stderr(
                f"Restarting from the last checkpoint. {left} of {worker_group.spec.max_restarts} restarts are left."
            )
        return RunResult(WorkerState.FAILED)

    def _lost_a_node(self, outcome: GroupResult, group: LocalGroup) -> bool:
        return len(group.ranks) < group.size and (outcome.failure is None or outcome.failure.rank not in group.ranks)

    def _stop_workers(self, worker_group: WorkerGroup, *unused: Any, **also_unused: Any) -> None:
        if self._group is not None and not self._group.wait(0):
            to_stderr("A node is joining, or starting again. Going on with it from the newest checkpoint.")
        self._shutdown()

    def _shutdown(self, *unused: Any, **also_unused: Any) -> None:
        group = self._group
        if group is None:
            return
        # Under Slurm, ranks take TERM for a preemption and requeue the job.
        group.send(signal.SIGINT if "SLURM_JOB_ID" in os.environ else signal.SIGTERM)
        while not group.wait(_SECONDS_TO_SAVE) and group.is_saving():
            to_stderr("Waiting for a rank that is still saving.")
        self._group = None
        group.close()
        if self._caught.signal and self.get_worker_group().state == WorkerState.HEALTHY:
            raise SystemExit(128 + self._caught.signal)

    def _record_worker_events(self, result: RunResult) -> None:
        """Do nothing. torch would look up this host's full name for each rank, for a log that nobody reads."""

    @contextlib.contextmanager
    def record_duration(self, state: str) -> Iterator[None]:
        yield


def _handler(host: str, port: int, least: int, most: int, run_id: str) -> RendezvousHandler:
    """Return torch's rendezvous for this job, on a store that this node serves or connects to."""
    try:
        local_address, _ = network.route_to(host)
    except OSError as error:
        raise InputError(f"Cannot find the host {host!r} of --rdzv-endpoint ({error.strerror}).") from None
    store = _serve(host, port, local=most == 1 or host in (LOOPBACK, "localhost"))
    # torch ranks nodes by this text. The serving node must stay anyway, so let it lead and keep the run folder.
    label = f"1 {local_address}" if store is None else f"0 {host}"
    store = store or _connect(host, port)
    timeout = RendezvousTimeout(join=timedelta(seconds=rendezvous.join_timeout()), last_call=timedelta(seconds=3))
    backend = C10dRendezvousBackend(store, run_id)
    handler = DynamicRendezvousHandler.from_backend(
        run_id, store, backend, least, most, label, timeout, keep_alive_interval=2, keep_alive_max_attempt=4
    )
    # For a log that nobody reads, torch calls inspect.stack() between reading the nodes' shared state and writing it.
    # On a busy node that can outlast another's heartbeat, so that every write is out of date and it never joins.
    handler._op_executor._record = lambda *words, **options: None  # type: ignore[attr-defined]
    return handler


def _serve(host: str, port: int, *, local: bool) -> dist.Store | None:
    """Start the nodes' store, if the endpoint names this host and the port is free."""
    if not network.is_this_host(host):
        return None
    try:
        store = rendezvous.serve(network.listen(port, local=local))
    except OSError:
        return None  # another node of this job runs on the same machine
    store.set_timeout(timedelta(seconds=60))
    return store


def _connect(host: str, port: int) -> dist.Store:
    """Wait until another node serves the store, and connect to it."""
    deadline = time.monotonic() + rendezvous.join_timeout()
    if not network.answers(host, port):
        to_stderr(f"{socket.gethostname()} is waiting for the node at {host}:{port}.")
    while not network.answers(host, port):
        if time.monotonic() > deadline:
            raise RunError(f"Nothing answers at {host}:{port}. Start the same command on that node too.")
        time.sleep(0.5)
    store = rendezvous.within(30, lambda: dist.TCPStore(host, port, timeout=timedelta(seconds=20)))
    if store is None:
        raise InputError(f"Another program holds {host}:{port}. Give --rdzv-endpoint a free port.")
    store.set_timeout(timedelta(seconds=60))
    return store


@contextlib.contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
