"""The ranks of a job: the device that each takes, and the few things that they say to each other outside a step."""

import atexit
import itertools
import operator
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from lockstep.cluster import environment, failures, rendezvous
from lockstep.cluster.environment import Placement
from lockstep.cluster.health.heartbeats import Heartbeats
from lockstep.cluster.health.monitor import Monitor
from lockstep.errors import ExplainedError, InputError, OtherRankFailedError
from lockstep.text import counted

T = TypeVar("T")
_current: "World | None" = None
_BETWEEN_LOOKS = timedelta(seconds=0.2)
_UNUSED_TAG = 2**31 - 1
_KEPT_ROOM_BITS = 12  # the room for a rank's parcel shrinks again only above 4 KiB


@dataclass
class Link:
    """A rank's device, and the group that carries its tensors."""

    device: torch.device
    group: dist.ProcessGroup | None
    """None on one process, and inside `World.alone`."""
    backend: str
    notes: list[str]
    """Lines to tell the user."""
    unusable_gpu: str | None
    """A message, if the ranks are on the CPU only because torch cannot use a GPU that is there."""


@dataclass(frozen=True)
class RankDevice:
    """What one rank would compute on."""

    host: str
    gpu: str | None
    """The GPU's UUID, as its index differs between ranks that see different GPUs."""
    fault: str | None = None
    """Why torch cannot use a GPU that the host has."""


class World:
    """This process's view of the job's ranks. All ranks must call each method, in the same order.

    A rank that waits in one of them raises OtherRankFailedError once another has called `regroup`.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.rank = placement.rank
        self.size = placement.size
        self.is_leader = placement.rank == 0
        self.local_rank = 0
        self.local_size = 1
        self.launcher = placement.launcher
        self.restarted = placement.restarted
        self.host = socket.gethostname()
        self.hosts = [self.host]
        """Each rank's host."""
        self.control: dist.ProcessGroup | None = None
        """The gloo group for all that is no gradient, such as the vote. None on one process."""
        self.monitor = Monitor(placement, self._disconnect)
        self.waits = self.monitor.waits
        self._groups: list[tuple[str, dist.ProcessGroup]] = []  # all that have been made, each with its backend
        self._room_bits = bytes(self.size)  # for each rank's parcel in `exchange`, the bits that its length may have
        self._links: dict[tuple[str, str], Link] = {}

    def join(self) -> None:
        """Meet the other ranks. A default group that the user's script has made already is left as it is."""
        scripts_store = dist.distributed_c10d._get_default_store() if dist.is_initialized() else None
        meeting = rendezvous.meet(self.placement, scripts_store)
        self.hosts = meeting.hosts
        if self.placement.local_rank is None:
            self.local_rank = self.hosts[: self.rank].count(self.host)
        else:
            self.local_rank = self.placement.local_rank
        self.local_size = self.placement.local_size or self.hosts.count(self.host)
        if meeting.interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
        if self.local_size == self.size:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self.monitor.connect(Heartbeats(meeting, self.rank))
        if scripts_store is None:
            hook = sys.excepthook  # torch wraps it, to put the rank before every line of a traceback
            dist.init_process_group(
                "gloo", store=meeting.store, rank=self.rank, world_size=self.size, timeout=rendezvous.PATIENCE
            )
            sys.excepthook = hook
            self._groups.append(("gloo", cast(dist.ProcessGroup, dist.group.WORLD)))
        self.control = self._new_group("gloo")

    def all_gather(self, value: T) -> list[T]:
        """Return each rank's value, in rank order."""
        values = [value] * self.size
        if self.control is not None:
            self.barrier()  # unlike the next call, this one can be broken off by `regroup`
            dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Return the source rank's value."""
        box = [value]
        if self.control is not None:
            self.barrier()  # unlike the next call, this one can be broken off by `regroup`
            dist.broadcast_object_list(box, src=source, group=self.control)
        return box[0]

    def highest(self, flags: bytes) -> bytes:
        """Return the highest of each byte over all ranks. This runs on the host, so it never waits for a GPU."""
        if self.control is None:
            return flags
        merged = bytearray(flags)
        tensor = torch.frombuffer(merged, dtype=torch.uint8)
        self._wait_for(dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control, async_op=True))
        return bytes(merged)

    def exchange(self, flags: bytes, parcel: Any) -> tuple[bytes, list[Any]]:
        """Return the `highest` flags, and each rank's parcel, which may be None.

        Each rank fills its own part of one message. So this takes one collective, or two if a parcel has grown.
        """
        content = b"" if parcel is None else pickle.dumps(parcel)
        header = len(flags) + self.size
        while True:
            rooms = (2**bits - 1 for bits in self._room_bits)
            starts = list(itertools.accumulate(rooms, initial=header))
            message = bytearray(starts[-1])
            message[: len(flags)] = flags
            message[len(flags) + self.rank] = len(content).bit_length()
            if len(content).bit_length() <= self._room_bits[self.rank]:
                message[starts[self.rank] : starts[self.rank] + len(content)] = content
            merged = self.highest(bytes(message))

            needed_bits = merged[len(flags) : header]
            have_all_fitted = all(map(operator.le, needed_bits, self._room_bits))
            kept_bits = (min(bits, _KEPT_ROOM_BITS) for bits in self._room_bits)
            self._room_bits = bytes(map(max, needed_bits, kept_bits))
            if have_all_fitted:
                places = zip(needed_bits, itertools.pairwise(starts), strict=True)
                parcels = [pickle.loads(merged[start:stop]) if bits else None for bits, (start, stop) in places]
                return merged[: len(flags)], parcels

    def barrier(self) -> None:
        self.highest(b"\0")

    def regroup(self) -> bool:
        """After a failure on any rank, call all ranks together, wherever they wait. Return whether all have come."""
        assert self.monitor.heartbeats is not None
        if not self.monitor.heartbeats.meet(self.monitor.note_progress):
            return False
        self.control = self._new_group("gloo")  # the old one is stuck in the collectives that were broken off
        self._room_bits = bytes(self.size)
        return True

    def start_over(self) -> bool:
        """Like `regroup`, for a script that goes on to another run. That run gets new groups for its tensors too."""
        self._links.clear()
        return self.regroup()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Be the leader of a job of one rank, for the length of the block. This is for a rank that has lost others."""
        placed = self.rank, self.size, self.is_leader, self.hosts, self.control, self._room_bits
        groups = [(link, link.group) for link in self._links.values()]
        self.rank = 0
        self.size = 1
        self.is_leader = True
        self.hosts = [self.host]
        self.control = None
        self._room_bits = bytes(1)
        for link, _ in groups:
            link.group = None
        try:
            yield
        finally:
            # A script that catches the error must not train on as if it had been started alone.
            self.rank, self.size, self.is_leader, self.hosts, self.control, self._room_bits = placed
            for link, group in groups:
                link.group = group

    def _disconnect(self) -> None:
        """Make every collective raise, including one that is under way. Any thread may call this."""
        # gloo comes first: an aborted NCCL sum is garbage, and no vote may pass after it.
        for group in (group for backend, group in self._groups if backend == "gloo"):
            # gloo has no abort, but closes all of a group's connections once a receive has timed out.
            for peer in set(range(self.size)) - {self.rank}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        for group in (group for backend, group in self._groups if backend == "nccl"):
            with suppress(RuntimeError):
                group.abort()

    def _wait_for(self, work: Any) -> None:
        """Wait for a collective, unless another rank calls `regroup` meanwhile."""
        while not work.is_completed():
            if self.monitor.heartbeats is not None and self.monitor.heartbeats.is_meeting_called:
                raise OtherRankFailedError
            with suppress(RuntimeError):  # a timeout leaves the collective running, and the last wait raises any error
                work.wait(_BETWEEN_LOOKS)
        work.wait()

    def on_leader(self, call: Callable[[], T]) -> T:
        """Run `call` on the leader. Every rank gets its result, or raises its InputError or RunError."""
        if not self.is_leader:
            result, error_type, message = self.broadcast(None)
            if error_type is not None:
                raise error_type(message)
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

    def _link(self, wanted_device: str, wanted_backend: str) -> Link:
        device = torch.device("cpu")
        uuid = None
        fault = None
        if wanted_device != "cpu" and torch.cuda.device_count() > 0:
            fault = _start_cuda()
            if fault is None:
                index = gpu_index(self.local_rank, torch.cuda.device_count())
                device = torch.device("cuda", index if self.size > 1 else torch.cuda.current_device())
                torch.cuda.set_device(device)
                uuid = str(torch.cuda.get_device_properties(device).uuid)
        # NCCL takes ranks with different NCCL_HOSTID for ranks on different hosts.
        host = os.environ.get("NCCL_HOSTID", self.host)
        all_devices = self.all_gather(RankDevice(host, uuid, fault))
        backend, notes = choose_backend(all_devices, wanted_device, wanted_backend, dist.is_nccl_available())
        group = self._new_group(backend) if self.size > 1 else None
        return Link(device, group, backend, notes, describe_unusable_gpu(all_devices))

    def _new_group(self, backend: str) -> dist.ProcessGroup:
        group = cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=rendezvous.PATIENCE))
        self._groups.append((backend, group))
        return group

    def leave(self, status: int) -> None:
        """Tell the other ranks that this one is done. After a clean end, shut NCCL down as it asks."""
        failures.post(f"left-{self.rank}", str(status).encode())
        everyone_left = self.monitor.leave(status)
        if everyone_left and status == 0 and dist.is_initialized():
            for link in self._links.values():
                if link.backend == "nccl":
                    # It blocks while a CUDA graph that holds a collective lives.
                    rendezvous.within(10, partial(dist.destroy_process_group, link.group))


def describe_unusable_gpu(devices: Sequence[RankDevice]) -> str | None:
    """Return a message for the user if any rank's host has a GPU that torch cannot use."""
    for device in devices:
        if device.fault:
            return (
                f"{device.host} has a GPU that torch cannot use: {device.fault}. Update the driver (torch's CUDA 13 "
                "builds need 580 or later), or install a torch that was built for it. To go on without the GPU, use "
                'device="cpu" (--device cpu).'
            )
    return None


def gpu_index(local_rank: int, visible: int) -> int:
    """Return the GPU for a rank. Slurm may show each task only one, which is then number 0 whatever the local rank."""
    return local_rank % visible


def choose_backend(devices: Sequence[RankDevice], device: str, backend: str, has_nccl: bool) -> tuple[str, list[str]]:
    """Return the backend for these ranks, and lines to tell the user. `device` and `backend` are those of `Config`."""
    ranks_on_cpu = [rank for rank, found in enumerate(devices) if found.gpu is None]
    if ranks_on_cpu and (device == "cuda" or len(ranks_on_cpu) < len(devices)):
        rank = ranks_on_cpu[0]
        who = f"Rank {rank} on {devices[rank].host}" if len(devices) > 1 else "This process"
        why = "device is cuda" if device == "cuda" else "other ranks do"
        raise InputError(
            describe_unusable_gpu(devices)
            or f"{who} sees no GPU, but {why}. Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    on_gpus = not ranks_on_cpu
    gpus = len(set(devices))
    share_gpus = on_gpus and gpus < len(devices)
    sharing = f"{len(devices)} processes share {counted(gpus, 'GPU')}"
    if backend == "nccl":
        if not on_gpus:
            raise InputError("The nccl backend needs GPUs, and this run is on the CPU. Use --backend gloo.")
        if share_gpus:
            raise InputError(f"{sharing}, and NCCL needs one for each. Use --backend gloo, or fewer processes.")
        if not has_nccl:
            raise InputError("This build of torch has no NCCL. Use --backend gloo.")
    if share_gpus:
        return "gloo", [f"{sharing}, so gradients go over gloo. One process for each GPU is faster."]
    if on_gpus and has_nccl and backend != "gloo":
        return "nccl", []
    return "gloo", []


def _start_cuda() -> str | None:
    """Initialise CUDA. Return why that has failed, or None if it has worked."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition(". ")[0]
    return None


def current() -> World:
    """Return this process's world. The first call joins the other ranks, if a launcher started any."""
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
    world = World(placement)
    _current = world
    os.environ[environment.OWNER] = str(os.getpid())
    failures.follow_launcher(placement)
    if placement.size > 1:
        failures.on_uncaught(world.monitor.fail)
        atexit.register(_at_exit, world, os.getpid())
        world.join()
    return world


def _at_exit(world: World, pid: int) -> None:
    if os.getpid() != pid:  # a forked child
        return
    world.leave(0)
    if world.monitor.status:
        # The interpreter's own shutdown would wait for collectives that a dead peer never finishes.
        failures.exit_now(world.monitor.status)
    if dist.is_initialized():
        rendezvous.within(10, dist.destroy_process_group)
