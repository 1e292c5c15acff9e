"""Bring the ranks together at a torch TCPStore."""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from lockstep.cluster import network
from lockstep.cluster.environment import LOOPBACK, Placement
from lockstep.durations import to_seconds
from lockstep.errors import InputError, RunError
from lockstep.text import listed

T = TypeVar("T")
PATIENCE = timedelta(hours=24)
"""The timeout of stores and groups. It outlasts any download; the watchdog is what finds hangs, and names them."""


@dataclass(frozen=True)
class Meeting:
    """What a rank knows once all have come together."""

    store: dist.Store
    """Holds no key of an earlier generation of ranks."""
    hosts: list[str]
    interface: str | None
    """What gloo should listen on, where its default would be wrong."""
    server: tuple[str, int] | None
    """The store's host and port."""


def join_timeout() -> float:
    """Return the seconds to wait for ranks that have not come."""
    return to_seconds(os.environ.get("LOCKSTEP_JOIN_TIMEOUT") or "10m", "LOCKSTEP_JOIN_TIMEOUT")


def serve(listener: socket.socket) -> dist.Store:
    """Run a store on a socket that already listens."""
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, timeout=PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def meet(placement: Placement, store: dist.Store | None = None) -> Meeting:
    """Wait for all ranks, at the given store or at the placement's address."""
    waiter = _Waiter(placement)
    route = _route(placement)
    served_store = None
    if store is None and placement.serves_store:
        served_store = _open(placement)
        store = served_store
    elif store is None:
        store = _find(placement, waiter)
    unprefixed: Any = getattr(store, "_underlying_non_prefix_store", store)
    server = (unprefixed.host, unprefixed.port) if isinstance(unprefixed, dist.TCPStore) else None

    store = dist.PrefixStore("lockstep", store)
    entry = json.dumps([socket.gethostname(), route])
    if placement.rank == 0:
        generation = _admit_ranks(store, placement.size, entry, waiter)
    else:
        generation = _ask_to_join(store, placement.rank, entry, waiter)
    if served_store is not None:
        served_store.delete_key(f"job {placement.job}")  # a later program of the same step must not join this one
    waiter.wait(lambda: generation.check(["all"]), lambda: "the other ranks")
    hosts, routes = zip(*json.loads(generation.get("all")), strict=True)
    return Meeting(generation, list(hosts), network.gloo_interface(route, routes), server)


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """Return the result of a store call, or None if it fails or takes too long. A frozen server never times out."""
    results: list[T] = []

    def attempt() -> None:
        try:
            results.append(call())
        except RuntimeError:
            return

    thread = threading.Thread(target=attempt, name="lockstep-store", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


class _Waiter:
    """Bounds the time of the whole meeting, and says what a long wait is for."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._limit = join_timeout()
        self._start = time.monotonic()
        self._next_note = 30.0

    def wait(self, attempt: Callable[[], T | None], what: Callable[[], str]) -> T:
        """Call `attempt` until it has a result, and return that. `what` names the thing that is waited for."""
        pause = 0.002
        while True:
            result = attempt()
            if result:
                return result
            waited = time.monotonic() - self._start
            if waited > self._limit:
                raise RunError(
                    f"{self._describe(waited, what())} Check that every rank was started and can reach that address, "
                    "or set MASTER_ADDR and MASTER_PORT. LOCKSTEP_JOIN_TIMEOUT allows more time."
                )
            if waited > self._next_note and not self._placement.local_rank:
                print(self._describe(waited, what()), file=sys.stderr, flush=True)
                self._next_note *= 4
            time.sleep(pause)
            pause = min(pause * 1.5, 0.2)

    def _describe(self, seconds: float, what: str) -> str:
        placement = self._placement
        where = f" at {placement.address}:{placement.ports[0]}" if placement.ports else ""
        return f"Rank {placement.rank} of {placement.size} has waited {seconds:.0f} s for {what}{where}."


def _route(placement: Placement) -> network.Route:
    if placement.size == placement.local_size:
        return LOOPBACK, LOOPBACK
    try:
        return network.route_to(placement.address)
    except OSError as error:
        raise InputError(
            f"{socket.gethostname()} cannot find the leader's host {placement.address!r} ({error.strerror}). "
            "Set MASTER_ADDR to an address of rank 0 that every node can reach."
        ) from None


def _address(placement: Placement) -> str:
    on_one_host = placement.size == placement.local_size and not placement.launcher_serves
    return LOOPBACK if on_one_host else placement.address


def _open(placement: Placement) -> dist.Store:
    """Start the job's store on the first of its ports that is free."""
    for port in placement.ports:
        try:
            listener = network.listen(port, local=_address(placement) == LOOPBACK)
        except OSError as error:
            problem = error
            continue
        store = serve(listener)
        store.set(f"job {placement.job}", "")
        return store
    raise InputError(
        f"Rank 0 cannot listen on port {' or '.join(map(str, placement.ports))} of {socket.gethostname()} "
        f"({os.strerror(problem.errno or 0)}). Set MASTER_PORT to a free port."
    )


def _find(placement: Placement, waiter: _Waiter) -> dist.Store:
    """Wait until the job's store is there, and connect to it."""
    address = _address(placement)

    def connect(port: int) -> dist.Store | None:
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=10))
        store.set_timeout(PATIENCE)
        return store if placement.launcher_serves or store.check([f"job {placement.job}"]) else None

    def attempt() -> dist.Store | None:
        # Another program may hold the first port. It must neither be joined nor be waited for.
        for port in placement.ports:
            store = within(12, partial(connect, port)) if network.answers(address, port) else None
            if store is not None:
                return store
        if placement.launcher_serves and network.refuses(address, placement.ports[0]):
            raise RunError(f"Rank {placement.rank} has lost its launcher, which was at {address}:{placement.ports[0]}.")
        return None

    return waiter.wait(attempt, lambda: "its launcher" if placement.launcher_serves else "rank 0")


# torchrun keeps its store across restarts, with the dead ranks' addresses in it, and its restart count differs
# between nodes. So each rank posts a random word, and the leader answers that word with a prefix never used before.


def _admit_ranks(store: dist.Store, size: int, entry: str, waiter: _Waiter) -> dist.Store:
    """On the leader, start a generation, wait for all ranks to join it, and return its store."""
    prefix = secrets.token_hex(8)
    generation = dist.PrefixStore(prefix, store)
    generation.set("here 0", entry)
    missing = set(range(1, size))

    def attempt() -> bool:
        for rank in sorted(missing):
            if generation.check([f"here {rank}"]):
                missing.remove(rank)
            elif store.check([f"hello {rank}"]):
                word = store.get(f"hello {rank}").decode()
                store.set(f"answer {word}", prefix)
        return not missing

    waiter.wait(attempt, lambda: f"{'ranks' if len(missing) > 1 else 'rank'} {listed(sorted(missing), 16)}")
    entries = generation.multi_get([f"here {rank}" for rank in range(size)])
    generation.set("all", json.dumps([json.loads(entry) for entry in entries]))
    return generation


def _ask_to_join(store: dist.Store, rank: int, entry: str, waiter: _Waiter) -> dist.Store:
    """On any other rank, join the leader's generation, and return its store."""
    word = secrets.token_hex(8)
    store.set(f"hello {rank}", word)
    waiter.wait(lambda: store.check([f"answer {word}"]), lambda: "rank 0")
    generation = dist.PrefixStore(store.get(f"answer {word}").decode(), store)
    generation.set(f"here {rank}", entry)
    return generation
