"""The ranks of a job, and the few things that they say to each other outside a step."""

import atexit
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from lockstep.cluster import devices, environment, failures, rendezvous
from lockstep.cluster.environment import Placement
from lockstep.cluster.health.heartbeats import Heartbeats
from lockstep.cluster.health.monitor import Monitor
from lockstep.errors import ExplainedError, OtherRankFailedError

T = TypeVar("T")
_current: "World | None" = None
_BETWEEN_LOOKS = timedelta(seconds=0.2)


@dataclass(frozen=True)
class Link:
    """A rank's device, and the group that carries its tensors."""

    device: torch.device
    group: dist.ProcessGroup | None
    backend: str
    notes: list[str]
    unusable_gpu: str | None
    """A message, if the ranks are on the CPU only because torch cannot use a GPU that is there."""


class World:
    """All ranks must call each method, in the same order.

    A rank that waits in one of them raises OtherRankFailedError once another has called `regroup`.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.rank, self.size, self.is_leader = placement.rank, placement.size, placement.rank == 0
        self.launcher, self.restarted = placement.launcher, placement.restarted
        self.host = socket.gethostname()
        self.hosts = [self.host]
        self.control: dist.ProcessGroup | None = None
        self.monitor = Monitor(placement)
        self.waits = self.monitor.waits
        self._links: dict[tuple[str, str], Link] = {}
        self.local_rank, self.local_size = 0, 1

    def join(self) -> None:
        """Meet the other ranks. A default group that the user's script has made already is left as it is."""
        given = dist.distributed_c10d._get_default_store() if dist.is_initialized() else None
        meeting = rendezvous.meet(self.placement, given)
        self.hosts = meeting.hosts
        local_rank, local_size = self.placement.local_rank, self.placement.local_size
        self.local_rank = self.hosts[: self.rank].count(self.host) if local_rank is None else local_rank
        self.local_size = local_size or self.hosts.count(self.host)
        if meeting.interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
        if self.local_size == self.size:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self.monitor.connect(Heartbeats(meeting, self.rank))
        if given is None:
            hook = sys.excepthook  # torch wraps it, to put the rank before every line of a traceback
            dist.init_process_group(
                "gloo", store=meeting.store, rank=self.rank, world_size=self.size, timeout=rendezvous.PATIENCE
            )
            sys.excepthook = hook
        self.control = self._new_group("gloo")

    def all_gather(self, value: T) -> list[T]:
        """Each rank's value, in rank order."""
        values = [value] * self.size
        if self.control is not None:
            self.barrier()  # the next wait could not be broken off
            dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """The source rank's value."""
        box = [value]
        if self.control is not None:
            self.barrier()  # the next wait could not be broken off
            dist.broadcast_object_list(box, src=source, group=self.control)
        return box[0]

    def highest(self, flags: bytes) -> bytes:
        """The highest of each byte over all ranks. This runs on the host, so it never waits for a GPU."""
        if self.control is None:
            return flags
        merged = bytearray(flags)
        tensor = torch.frombuffer(merged, dtype=torch.uint8)
        self._wait_for(dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control, async_op=True))
        return bytes(merged)

    def barrier(self) -> None:
        self.highest(b"\0")

    def regroup(self) -> bool:
        """After a failure on any rank, call all ranks together, wherever they wait. Returns whether all have come."""
        assert self.monitor.heartbeats is not None
        if not self.monitor.heartbeats.call_together(self.monitor.note_progress):
            return False
        self.control = self._new_group("gloo")  # the old one is stuck in the collectives that were broken off
        return True

    def _wait_for(self, work: Any) -> None:
        while not work.is_completed():
            if self.monitor.heartbeats is not None and self.monitor.heartbeats.is_called:
                raise OtherRankFailedError
            with suppress(RuntimeError):  # a timeout leaves the collective running, and the last wait raises any error
                work.wait(_BETWEEN_LOOKS)
        work.wait()

    def on_leader(self, call: Callable[[], T]) -> T:
        """Run `call` on the leader. Every rank gets its result, or raises its InputError or RunError."""
        if not self.is_leader:
            result, kind, message = self.broadcast(None)
            if kind is not None:
                raise kind(message)
            return result
        try:
            result = call()
        except ExplainedError as error:
            self.broadcast((None, type(error), str(error)))
            raise
        self.broadcast((result, None, ""))
        return result

    def connect(self, device: str, backend: str) -> Link:
        """Take a device, and make the group for its tensors. The arguments are those of `Config`."""
        if (device, backend) not in self._links:
            self._links[device, backend] = self._link(device, backend)
        link = self._links[device, backend]
        if link.device.type == "cuda":
            torch.cuda.set_device(link.device)
        return link

    def _link(self, kind: str, wanted: str) -> Link:
        device, uuid, fault = torch.device("cpu"), None, None
        available = kind != "cpu" and torch.cuda.device_count() > 0
        try:
            if available:
                torch.cuda.init()
        except RuntimeError as error:
            available, fault = False, str(error).partition(". ")[0]
        if available:
            index = devices.gpu_index(self.local_rank, torch.cuda.device_count())
            device = torch.device("cuda", index if self.size > 1 else torch.cuda.current_device())
            torch.cuda.set_device(device)
            uuid = str(torch.cuda.get_device_properties(device).uuid)
        # NCCL takes ranks with different NCCL_HOSTID for ranks on different hosts.
        seats = self.all_gather(devices.Seat(os.environ.get("NCCL_HOSTID", self.host), uuid, fault))
        backend, notes = devices.choose_backend(seats, kind, wanted, dist.is_nccl_available())
        return Link(
            device, self._new_group(backend) if self.size > 1 else None, backend, notes, devices.unusable(seats)
        )

    def _new_group(self, backend: str) -> dist.ProcessGroup:
        return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=rendezvous.PATIENCE))

    def leave(self, status: int) -> None:
        """Tell the other ranks that this one is done. After a clean end, shut NCCL down as it asks."""
        failures.post(f"left-{self.rank}", str(status).encode())
        everyone_left = self.monitor.leave(status)
        if everyone_left and status == 0 and dist.is_initialized():
            for link in self._links.values():
                if link.backend == "nccl":
                    # It blocks while a CUDA graph that holds a collective lives.
                    rendezvous.within(10, lambda: dist.destroy_process_group(link.group))  # noqa: B023


def current() -> World:
    """This process's world. The first call joins the other ranks, if a launcher started any."""
    global _current
    if _current is None:
        placement = environment.here()
        if placement.size > 1:
            return enter(placement)
        _current = World(placement)
    return _current


def enter(placement: Placement) -> World:
    """Become a rank of a job, for the rest of this process's life."""
    global _current
    world = _current = World(placement)
    os.environ[environment.OWNER] = str(os.getpid())
    failures.follow_launcher(placement)
    if placement.size > 1:
        failures.on_uncaught(world.monitor.fail)
        atexit.register(_at_exit, world, os.getpid())
        world.join()
    return world


def _at_exit(world: World, pid: int) -> None:
    if os.getpid() != pid:
        return
    world.leave(0)
    if world.monitor.status:
        # The interpreter's own shutdown would wait for collectives that a dead peer never finishes.
        failures.exit_now(world.monitor.status)
    if dist.is_initialized():
        rendezvous.within(10, dist.destroy_process_group)
