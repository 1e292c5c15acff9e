"""Making a forked reader look like a lone process, so that a stream gives it everything and follows its seed."""

import os
import random
import sys
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
import torch.distributed as dist

from lockstep import compat
from lockstep.data.objects import reachable
from lockstep.data.seeds import reseed

_PLACES = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORKER", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "NUM_WORKERS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_groups: list[Any] = []


def become_alone(dataset: Any) -> None:
    """Streams split themselves by the process group, the launcher's variables and the loader's worker."""
    compat.forget_loader_worker()
    os.environ |= {name: str(int(name in _SIZES)) for name in (*_PLACES, *_SIZES) if name in os.environ}
    _groups.append(dist.GroupMember.WORLD)  # its destructor would wait for threads that a fork does not have
    dist.GroupMember.WORLD = None
    # A stream may keep its epoch in shared memory. One rank's reader would then set it for another's.
    for thing in reachable(dataset, through_libraries=False):
        if isinstance(thing, torch.Tensor) and thing.numel() == 1 and not thing.is_cuda and thing.is_shared():
            thing.data = thing.data.clone()
        elif isinstance(thing, Synchronized):
            vars(thing)["_obj"] = type(thing.get_obj())(thing.value)


def seed_stream(seed: int) -> None:
    """Its own generators stay as they are: `shuffle(seed=42)` must give what it gives anywhere."""
    reseed(seed)
    draws = random.Random(seed)

    def draw(*arguments: object) -> int:
        return draws.getrandbits(30)

    # Without a seed, WebDataset's shuffle and its resampling make one from these.
    for name in ("webdataset.filters", "webdataset.shardlists"):
        if module := sys.modules.get(name):
            vars(module)["os"] = _Overlay(os, getpid=draw, urandom=draw)
            vars(module)["time"] = _Overlay(sys.modules["time"], time=draw, time_ns=draw)


class _Overlay:
    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(vars(module) | replaced)
