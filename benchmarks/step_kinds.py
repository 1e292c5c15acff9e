"""What a loss over the whole batch costs, and what naming a step's only phase does. On a CPU."""

import statistics
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import lockstep
from benchmarks.measuring import Figure, Stopwatch, alternate, interleave, speed
from benchmarks.overheads import step_seconds, tiny_job, training


class Towers(nn.Module):
    """A small CLIP: a convolutional image tower and a transformer text tower."""

    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 32), (32, 64), (64, 128), (128, 128)]
        blocks = [(nn.Conv2d(*pair, 3, 2, 1), nn.BatchNorm2d(pair[1]), nn.ReLU()) for pair in widths]
        self.image = nn.Sequential(*(layer for block in blocks for layer in block))
        layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        self.text = nn.Sequential(nn.Embedding(1000, 128), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def embed(model: Towers, batch: Any) -> dict[str, torch.Tensor]:
    return {"image": F.normalize(model.image(batch[0]).mean((2, 3))), "text": F.normalize(model.text(batch[1]).mean(1))}


def contrast(model: Towers, rows: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits = 10 * rows["image"] @ rows["text"].T
    targets = torch.arange(len(rows["text"]))
    return {"loss": (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2}


def _compare(
    name: str, jobs: dict[str, Any], watch: tuple[int, int], rounds: int, most_time: float | None, **settings: Any
) -> Figure:
    def seconds(job: dict[str, Any]) -> float:
        return step_seconds(job, Stopwatch(*watch), trackers=(), per_micro_batch="batch_loss" not in job, **settings)

    results = alternate({side: partial(seconds, job) for side, job in jobs.items()}, rounds)
    detail = ", ".join(f"{side} {statistics.median(values) * 1e3:.3g} ms" for side, values in results.items())
    return speed(name, *results.values(), most_time=most_time, detail=detail)


def batch_loss(repeats: int) -> list[Figure]:
    job = {
        "model": Towers,
        "optimizer": lambda model: torch.optim.AdamW(model.parameters()),
        "train": lockstep.Tensors(torch.rand(1024, 3, 32, 32), torch.randint(1000, (1024, 16))),
    }
    jobs = {
        "batch_loss": job | {"step": embed, "batch_loss": contrast},
        "without": job | {"step": lambda model, batch: contrast(model, embed(model, batch))},
    }
    name = "batch_loss: speed against a loss on each of {} micro-batches"
    return [
        _compare(
            name.format(count), jobs, (2, 48 // count), 2 * repeats, 1.4, batch_size=32 * count, micro_batch_size=32
        )
        for count in (2, 8)
    ]


def one_phase(repeats: int) -> list[Figure]:
    job = tiny_job()
    phase = lockstep.Phase(job["step"], job["optimizer"])
    jobs = {"one phase": {"model": job["model"], "train": job["train"], "phases": {"only": phase}}, "plain": job}
    results = interleave({side: partial(training, job) for side, job in jobs.items()}, 2 * repeats, 50, 100)
    return [speed("tiny model: speed of one Phase against step=", *results.values())]


PARTS = {"batch-loss": batch_loss, "one-phase": one_phase}
