"""A model of a job's efficiency on many GPUs."""

from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import Workload

_USUAL_MICRO_BATCH = {"nice": 1024, "cifar10": 64, "classify": 16}


def efficiency(flops: float, size: float, gpus: int, teraflops: float, gigabits: float) -> float:
    """Return a modelled efficiency, which is not a measurement.

    Each GPU computes one micro-batch, and then sends a ring's bytes over its link, with no overlap.
    """
    compute = flops / (teraflops * 1e12)
    return compute / (compute + 2 * size * (gpus - 1) / gpus * 8 / (gigabits * 1e9))


def modelled(work: Workload) -> dict[str, Any]:
    """Count the job's operations and gradient bytes, and return the model's efficiencies for them."""
    model = work.given.model()
    # The counter knows only the plain attention kernel on a CPU.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work.given.step(model, default_collate([work.per_sample[0], work.per_sample[1]]))
    # Backward is taken as twice forward: the counter's own figure is far too high for grouped convolutions.
    flops = 3 * counter.get_total_flops() / 2 * _USUAL_MICRO_BATCH.get(work.name, 32)
    size = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    cases = {"100 TFLOP/s, 400 Gbit/s": (100, 400, (8, 16, 32, 64))}
    if work.name == "finetune":  # beside the published 0.81, 0.65 and 0.46 on one T4 a node
        cases["4 TFLOP/s, 10 Gbit/s"] = (4, 10, (2, 4, 8))
    return {"GFLOP a micro-batch": round(flops / 1e9), "gradient MB": round(size / 1e6)} | {
        name: {gpus: round(efficiency(flops, size, gpus, teraflops, gigabits), 2) for gpus in counts}
        for name, (teraflops, gigabits, counts) in cases.items()
    }
