"""Measure a job's ranks, links and folder, for `lockstep doctor`."""

import contextlib
import os
import platform
import secrets
import shutil
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

import lockstep
from lockstep.cluster.world import Link, World
from lockstep.run import files
from lockstep.run.remote.bucket import Bucket, StoreError
from lockstep.tools.doctor.findings import Facts, Finding, Timing

_LARGE = 2**22  # floats: 16 MiB, the gradient of a small model


def gather_facts(world: World, device: torch.device, run_dir: Path) -> list[Facts]:
    """Return what each rank is, has and sees. The run folder is neither made nor changed."""
    folder = next(path for path in (run_dir.absolute(), *run_dir.absolute().parents) if os.path.exists(path))
    mark = world.broadcast(f".lockstep-doctor-{secrets.token_hex(8)}")
    try:
        problem = world.broadcast(_try_folder(folder / mark) if world.is_leader else "")
        sees = world.is_leader or (not problem and files.appears(folder / mark, 2.0))
        world.barrier()
    finally:
        if world.is_leader:
            with contextlib.suppress(OSError):
                (folder / mark).unlink()
    facts = Facts(
        rank=world.rank,
        host=world.host,
        device=str(device),
        kind=torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability(),
        gpus=torch.cuda.device_count() if device.type == "cuda" else 0,
        unusable_gpu=os.path.exists("/dev/nvidia0") and not torch.cuda.is_available(),
        cores=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1)),
        versions={
            "lockstep": lockstep.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        },
        clock=time.time(),
        shared_memory=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        sees_folder=sees,
        folder_problem=problem,
        free_disk=shutil.disk_usage(folder).free,
    )
    return world.all_gather(facts)


def try_store(world: World, url: str) -> list[Finding]:
    """Return a fault for each host that could not keep a run at this URL. Any of them may become the leader's."""
    problem = None
    if world.hosts.index(world.host) == world.rank:
        try:
            Bucket(url).check_writable()
        except StoreError as error:
            problem = str(error)
    problems = zip(world.hosts, world.all_gather(problem), strict=True)
    return [Finding("fault", f"on {host}: {problem}", "") for host, problem in problems if problem]


def time_all_reduce(world: World, link: Link) -> Timing:
    """Return the median of a few sums of one number, and of 16 MiB."""
    right = True
    seconds = []
    for count, repeats in ((1, 20), (_LARGE, 5)):
        times = []
        for _ in range(repeats + 1):
            values = torch.full((count,), world.rank + 1.0, device=link.device)
            world.barrier()
            start = time.perf_counter()
            dist.all_reduce(values, group=link.group)
            values[0].item()  # on a GPU, this is what waits for the sum
            times.append(time.perf_counter() - start)
            right &= bool((values == world.size * (world.size + 1) / 2).all())
        seconds.append(statistics.median(times[1:]))
    return Timing(link.backend, seconds[0], seconds[1], 4 * _LARGE, all(world.all_gather(right)))


def _try_folder(path: Path) -> str:
    try:
        with path.open("wb", buffering=0) as file:
            file.write(b"lockstep doctor")
            os.fsync(file.fileno())
    except OSError as error:
        return f"{path.parent}: {error.strerror}"
    return ""
