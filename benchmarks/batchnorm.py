"""BatchNorm over the whole batch: the default strategy's beside ddp's. On two CPU ranks."""

import statistics
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import lockstep
from benchmarks.measuring import Figure, Stopwatch, alternate, speed
from benchmarks.overheads import step_seconds
from lockstep.recipes.vision.mobilenet import mobilenet_v2


def mobilenet_job() -> dict[str, Any]:
    return {
        "model": mobilenet_v2,
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
        "step": lambda model, batch: {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="none")},
        "train": lockstep.Tensors(torch.rand(512, 3, 32, 32), torch.randint(10, (512,))),
    }


def sync_batchnorm(repeats: int) -> list[Figure]:
    job = mobilenet_job()

    def seconds(strategy: str, size: int) -> float:
        settings = {"batch_size": 2 * size, "micro_batch_size": size, "sync_batchnorm": True, "trackers": ()}
        return lockstep.launch(lambda: step_seconds(job, Stopwatch(2, 64 // size), strategy=strategy, **settings), 2)

    figures = []
    for size in (4, 32):
        results = alternate({name: partial(seconds, name, size) for name in ("exact", "ddp")}, repeats)
        detail = ", ".join(f"{side} {statistics.median(values):.3f} s" for side, values in results.items())
        name = f"sync_batchnorm, MobileNetV2, {size} images a rank: speed against ddp's"
        figures.append(speed(name, *results.values(), most_time=1.15, detail=detail))
    return figures


PARTS = {"sync-batchnorm": sync_batchnorm}
