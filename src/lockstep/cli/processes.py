"""Decides how many processes a command starts when `--nproc` is not given."""

import math
from pathlib import Path

from lockstep.cluster.processes import allowed_cores
from lockstep.config import Config


def default_nproc(config: Config, gpus: int, cores: int) -> int:
    """The GPUs, else the cores divided by the threads, up to the number of micro-batches."""
    micro_batches = config.batch_size // (config.micro_batch_size or config.batch_size)
    places = gpus if gpus and config.device != "cpu" else cores // config.threads
    return max(1, min(places, micro_batches))


def gpu_count(config: Config) -> int:
    if config.device == "cpu":
        return 0
    import torch

    # This asks NVML. torch.cuda.is_available() would start CUDA, which a forked rank could then not use.
    return torch.cuda.device_count()


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may run on, within a container's quota."""
    cores = allowed_cores()
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))
