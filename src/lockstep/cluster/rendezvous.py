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
    store: dist.Store
    """Holds no key of an earlier generation of ranks."""
    hosts: list[str]
    interface: str | None
    """What gloo should listen on, where its own choice would be wrong."""
    server: tuple[str, int] | None
    """The store's host and port."""


def join_timeout() -> float:
    """Seconds to wait for ranks that have not come."""
    return to_seconds(os.environ.get("LOCKSTEP_JOIN_TIMEOUT") or "10m", "LOCKSTEP_JOIN_TIMEOUT")


def serve(listener: socket.socket) -> dist.Store:
    """Run a store on a socket that already listens."""
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, timeout=PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def meet(placement: Placement, store: dist.Store | None = None) -> Meeting:
    """Wait for all ranks, at the given store or at the placement's address."""
    clock = _Clock(placement)
    route = _route(placement)
    own = _open(placement) if store is None and placement.rank == 0 and not placement.launcher_serves else None
    store = store or own or _find(placement, clock)
    inner: Any = getattr(store, "_underlying_non_prefix_store", store)
    server = (inner.host, inner.port) if isinstance(inner, dist.TCPStore) else None
    store = dist.PrefixStore("lockstep", store)
    entry = json.dumps([socket.gethostname(), route])
    generation = (
        _greet(store, placement.size, entry, clock)
        if placement.rank == 0
        else _enter(store, placement.rank, entry, clock)
    )
    if own is not None:
        own.delete_key(f"job {placement.job}")  # a later program of the same step must not join this one
    clock.wait(lambda: generation.check(["all"]), lambda: "the other ranks")
    hosts, routes = zip(*json.loads(generation.get("all")), strict=True)
    return Meeting(generation, list(hosts), network.gloo_interface(route, routes), server)


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """The result of a store call, or None if it fails or takes too long. A frozen server never times out."""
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


class _Clock:
    """Bounds the whole meeting, and says what a long wait is for."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.limit = join_timeout()
        self.start = time.monotonic()
        self.next_note = 30.0

    def wait(self, attempt: Callable[[], T | None], what: Callable[[], str]) -> T:
        pause = 0.002
        while not (result := attempt()):
            waited = time.monotonic() - self.start
            if waited > self.limit:
                raise RunError(
                    f"{self._waited(waited, what())} Check that every rank was started and can reach that address, "
                    "or set MASTER_ADDR and MASTER_PORT. LOCKSTEP_JOIN_TIMEOUT allows more time."
                )
            if waited > self.next_note and not self.placement.local_rank:
                print(self._waited(waited, what()), file=sys.stderr, flush=True)
                self.next_note *= 4
            time.sleep(pause)
            pause = min(pause * 1.5, 0.2)
        return result

    def _waited(self, seconds: float, what: str) -> str:
        place = self.placement
        where = f" at {place.address}:{place.ports[0]}" if place.ports else ""
        return f"Rank {place.rank} of {place.size} has waited {seconds:.0f} s for {what}{where}."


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


def _find(placement: Placement, clock: _Clock) -> dist.Store:
    address = _address(placement)

    def connect(port: int) -> dist.Store | None:
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=10))
        store.set_timeout(PATIENCE)
        return store if placement.launcher_serves or store.check([f"job {placement.job}"]) else None

    def attempt() -> dist.Store | None:
        # Another program may hold the first port. It must neither be joined nor be waited for.
        for port in placement.ports:
            if network.answers(address, port) and (store := within(12, lambda: connect(port))):  # noqa: B023
                return store
        if placement.launcher_serves and network.refuses(address, placement.ports[0]):
            raise RunError(f"Rank {placement.rank} has lost its launcher, which was at {address}:{placement.ports[0]}.")
        return None

    return clock.wait(attempt, lambda: "its launcher" if placement.launcher_serves else "rank 0")


# torchrun keeps its store across restarts, with the dead ranks' addresses in it, and its restart count differs
# between nodes. So each rank posts a random word, and the leader answers that word with a prefix never used before.


def _greet(store: dist.Store, size: int, entry: str, clock: _Clock) -> dist.Store:
    prefix = secrets.token_hex(8)
    generation = dist.PrefixStore(prefix, store)
    generation.set("here 0", entry)
    missing = set(range(1, size))

    def attempt() -> bool:
        for rank in sorted(missing):
            if generation.check([f"here {rank}"]):
                missing.remove(rank)
            elif store.check([f"hello {rank}"]):
                store.set(f"answer {store.get(f'hello {rank}').decode()}", prefix)
        return not missing

    clock.wait(attempt, lambda: f"{'ranks' if len(missing) > 1 else 'rank'} {listed(sorted(missing), 16)}")
    entries = generation.multi_get([f"here {rank}" for rank in range(size)])
    generation.set("all", json.dumps([json.loads(entry) for entry in entries]))
    return generation


def _enter(store: dist.Store, rank: int, entry: str, clock: _Clock) -> dist.Store:
    word = secrets.token_hex(8)
    store.set(f"hello {rank}", word)
    clock.wait(lambda: store.check([f"answer {word}"]), lambda: "rank 0")
    generation = dist.PrefixStore(store.get(f"answer {word}").decode(), store)
    generation.set(f"here {rank}", entry)
    return generation
