"""Making a forked reader look like the only process, so that a stream gives it every sample and follows its seed."""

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

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORKER", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "NUM_WORKERS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_hidden_groups: list[Any] = []  # kept alive, as a group's destructor would wait for threads that a fork does not have


def hide_other_processes(dataset: Any) -> None:
    """Hide all that a stream may split itself by: the loader's worker, the launcher's variables and the group."""
    compat.forget_loader_worker()
    os.environ |= {name: "0" for name in _RANK_VARIABLES if name in os.environ}
    os.environ |= {name: "1" for name in _SIZE_VARIABLES if name in os.environ}
    _hidden_groups.append(dist.GroupMember.WORLD)
    dist.GroupMember.WORLD = None
    _unshare_counters(dataset)


def _unshare_counters(dataset: Any) -> None:
    """Copy the numbers that a stream keeps in shared memory. One rank's reader would set the epoch for another's."""
    for thing in reachable(dataset, through_libraries=False):
        if isinstance(thing, torch.Tensor) and thing.numel() == 1 and not thing.is_cuda and thing.is_shared():
            thing.data = thing.data.clone()
        elif isinstance(thing, Synchronized):  # a multiprocessing.Value
            ctype = type(thing.get_obj())
            vars(thing)["_obj"] = ctype(thing.value)


def seed_stream(seed: int) -> None:
    """Seed the global generators, and WebDataset's unseeded shuffles.

    The generators that a stream keeps stay as they are, because `shuffle(seed=42)` must give what it gives anywhere.
    """
    reseed(seed)
    generator = random.Random(seed)

    def draw(*arguments: object) -> int:
        return generator.getrandbits(30)

    # Without a seed, WebDataset's shuffle and its resampling make one from the pid and the time.
    for name in ("webdataset.filters", "webdataset.shardlists"):
        module = sys.modules.get(name)
        if module is not None:
            vars(module)["os"] = _ModuleCopy(os, getpid=draw, urandom=draw)
            vars(module)["time"] = _ModuleCopy(sys.modules["time"], time=draw, time_ns=draw)


class _ModuleCopy:
    """Has a module's functions, with some of them replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(vars(module) | replaced)
