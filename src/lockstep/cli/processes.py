"""Decides how many processes a command starts when `--nproc` is not given, and tells of GPUs that stay idle."""

import math
from pathlib import Path

from lockstep.cluster.processes import allowed_cores
from lockstep.config import Config


def default_nproc(config: Config, gpus: int, cores: int) -> int:
    """Return the number of processes to start.

    That is one for each GPU, or else the cores divided by the threads, but no more than there are micro-batches.
    """
    micro_batches = config.batch_size // (config.micro_batch_size or config.batch_size)
    places = gpus if gpus and config.device != "cpu" else cores // config.threads
    return max(1, min(places, micro_batches))


def idle_gpus(config: Config, gpus: int, nproc: int | None, nodes: int = 1) -> str | None:
    """Return a warning if the job leaves GPUs idle.

    `gpus` and `nproc` are for one node, and None is one for each GPU.
    """
    total = gpus * nodes
    batch = config.batch_size
    micro = config.micro_batch_size or config.batch_size
    if total and config.device == "cpu":
        return "This job leaves its GPUs idle. Leave out --device cpu, or ask for no GPUs."
    used = min(total, (nproc or gpus) * nodes, batch // micro)
    if used == total:
        return None
    sentences = [f"This job leaves {total - used} of its {total} GPUs idle."]
    if batch // micro < total:
        count = f"{batch // micro} micro-batches" if batch > micro else "one micro-batch"
        fixes = " or with ".join(_flags_for_micro_batches(total, batch, micro))
        sentences.append(f"A step has only {count}. To use every GPU, start a new run with {fixes}.")
    if nproc is not None and nproc < gpus:
        sentences.append(f"Each GPU needs a process: use --nproc {gpus}, or the launcher's option for that.")
    return " ".join(sentences)


def _flags_for_micro_batches(count: int, batch: int, micro: int) -> list[str]:
    """Return ways to have `count` micro-batches: smaller ones in about the same batch, or a larger batch."""
    larger_batch = f"--batch-size {micro * count} --micro-batch-size {micro}"
    smaller = batch // count
    if smaller == 0:
        return [larger_batch]
    rounded = "" if smaller * count == batch else f"--batch-size {smaller * count} "
    return [f"{rounded}--micro-batch-size {smaller}", larger_batch]


def gpu_count(config: Config) -> int:
    if config.device == "cpu":
        return 0
    import torch

    # This asks NVML. torch.cuda.is_available() would start CUDA, which a forked rank could then not use.
    return torch.cuda.device_count()


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Return the cores that this process may run on, within a container's quota."""
    cores = allowed_cores()
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))
