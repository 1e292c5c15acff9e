"""The CPUs and memory to ask Slurm for beside a GPU. Pure, and free of torch."""

import re
from dataclasses import dataclass

SINFO_FORMAT = "%P|%c|%m|%G"


@dataclass(frozen=True)
class Share:
    """What one GPU comes with. The defaults are for when Slurm does not describe its nodes."""

    cpus: int | None = None
    memory_mb: int | None = 32 * 1024


def gpus_in(gres: str) -> int:
    """Return the GPUs in a list of generic resources, such as `gpu:a100:4(S:0-1),nvme:1`."""
    return sum(int(count or 1) for count in re.findall(r"(?:^|,)gpu(?::[^:,(]+?)??(?::(\d+))?(?=[,(]|$)", gres))


def share_of_gpu(sinfo: str, gpus: int, partition: str | None) -> Share:
    """Return a GPU's even part of the smallest kind of node that the job could get, so that no node is ruled out.

    Args:
        sinfo: A line in SINFO_FORMAT for each kind of node.
        gpus: What the job needs on a node.
        partition: One name or several, with commas. None is the default partition, which sinfo marks with a star.
    """
    shares = []
    for name, cpus, memory, gres in re.findall(r"^([^|\n]+)\|(\d+)\|(\d+)\|(.*)$", sinfo, re.MULTILINE):
        eligible = name.rstrip("*") in partition.split(",") if partition else name.endswith("*")
        if not eligible:
            continue
        node_gpus = gpus_in(gres.strip())
        if node_gpus >= gpus:
            usable_memory = int(0.9 * int(memory))  # sites keep some for the system
            shares.append((int(cpus) // node_gpus, usable_memory // node_gpus))
    if not shares:
        return Share()
    least_cpus, least_memory = map(min, zip(*shares, strict=True))
    # A node whose memory was never configured claims 1 MB.
    return Share(least_cpus, least_memory if least_memory >= 1024 else None)
