"""fsdp, with its fixed sum, beside stock FSDP2. On two CPU ranks."""

import statistics
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lockstep
from benchmarks.measuring import Figure, Stopwatch, alternate, speed
from benchmarks.overheads import step_seconds

_RANKS = 2
_MICRO_BATCH = 2
_TOKENS = 64


def against_stock_fsdp(repeats: int, width: int = 512, steps: int = 6) -> list[Figure]:
    """Compare the step time with stock FSDP's.

    The micro-batch is small, so that communication and the update are much of the step.
    """
    data = torch.randn(256, _TOKENS, width)
    job = {
        "model": lambda: nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(6))
        ),
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), 1e-4),
        "step": lambda model, batch: {"loss": (model(batch[0]) - batch[0]).square().mean()},
        "train": lockstep.Tensors(data),
    }

    def stock(rounds: int) -> float:
        model = job["model"]()
        mesh = init_device_mesh("cpu", (_RANKS,))
        watch = Stopwatch(2, steps)
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh)
        optimizer = job["optimizer"](model)
        for batch in data.split(rounds * _MICRO_BATCH)[: watch.total]:
            optimizer.zero_grad()
            for x in batch.split(_MICRO_BATCH):
                (job["step"](model, [x])["loss"] / rounds).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            watch.tick(float)
        return watch.result()["step"]

    def ours(rounds: int) -> float:
        sizes = {"batch_size": _RANKS * rounds * _MICRO_BATCH, "micro_batch_size": _MICRO_BATCH}
        return step_seconds(job, Stopwatch(2, steps), strategy="fsdp", clip_grad_norm=1.0, **sizes)

    figures = []
    millions = sum(parameter.numel() for parameter in job["model"]().parameters()) / 1e6
    for rounds in (1, 4):
        sides = {"lockstep": ours, "stock FSDP2": stock}
        results = alternate(
            {n: partial(lockstep.launch, partial(f, rounds), _RANKS) for n, f in sides.items()}, repeats
        )
        detail = ", ".join(f"{side} {statistics.median(values):.3f} s" for side, values in results.items())
        name = f"fsdp, {millions:.0f} M parameters, {_RANKS * rounds} micro-batches: speed against stock FSDP2"
        figures.append(speed(name, *results.values(), most_time=1.1, detail=detail))
    return figures


PARTS = {"fsdp": against_stock_fsdp}
