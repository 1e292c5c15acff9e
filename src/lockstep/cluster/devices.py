"""Which device each rank takes, and what carries tensors between them. This module does not import torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.errors import InputError
from lockstep.text import counted


@dataclass(frozen=True)
class Seat:
    """What one rank would compute on."""

    host: str
    gpu: str | None
    """The GPU's UUID, as its index differs between ranks that see different GPUs."""
    fault: str | None = None
    """Why torch cannot use a GPU that the host has."""


def unusable(seats: Sequence[Seat]) -> str | None:
    for seat in seats:
        if seat.fault:
            return (
                f"{seat.host} has a GPU that torch cannot use: {seat.fault}. Update the driver (torch's CUDA 13 builds "
                "need 580 or later), or install a torch that was built for it. To go on without the GPU, use "
                'device="cpu" (--device cpu).'
            )
    return None


def gpu_index(local_rank: int, visible: int) -> int:
    """Slurm may show each task only its own GPU, which is then number 0 whatever the local rank."""
    return local_rank % visible


def choose_backend(seats: Sequence[Seat], device: str, backend: str, has_nccl: bool) -> tuple[str, list[str]]:
    """The backend for these ranks, and lines to tell the user."""
    without = [rank for rank, seat in enumerate(seats) if seat.gpu is None]
    if without and (device == "cuda" or len(without) < len(seats)):
        who = f"Rank {without[0]} on {seats[without[0]].host}" if len(seats) > 1 else "This process"
        why = "device is cuda" if device == "cuda" else "other ranks do"
        raise InputError(
            unusable(seats)
            or f"{who} sees no GPU, but {why}. Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    gpus = len(Counter(seats))
    shared = not without and gpus < len(seats)
    sharing = f"{len(seats)} processes share {counted(gpus, 'GPU')}"
    if backend == "nccl":
        if without:
            raise InputError("The nccl backend needs GPUs, and this run is on the CPU. Use --backend gloo.")
        if shared:
            raise InputError(f"{sharing}, and NCCL needs one for each. Use --backend gloo, or fewer processes.")
        if not has_nccl:
            raise InputError("This build of torch has no NCCL. Use --backend gloo.")
    if shared:
        return "gloo", [f"{sharing}, so gradients go over gloo. One process for each GPU is faster."]
    return "nccl" if not without and has_nccl and backend != "gloo" else "gloo", []
