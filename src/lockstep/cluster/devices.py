"""Which device each rank takes, and what carries tensors between them. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.errors import InputError
from lockstep.text import counted


@dataclass(frozen=True)
class RankDevice:
    """What one rank would compute on."""

    host: str
    gpu: str | None
    """The GPU's UUID, as its index differs between ranks that see different GPUs."""
    fault: str | None = None
    """Why torch cannot use a GPU that the host has."""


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
