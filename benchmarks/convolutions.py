"""A user's own convolutional network on one CPU core, with Lockstep's default settings, against two loops."""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import Figure, interleave, speed
from benchmarks.overheads import training

BATCH_SIZE = 32


def compare(name: str, repeats: int, side: int = 128, steps: int = 4) -> list[Figure]:
    """Time so many steps on pictures with this `side`. They are contiguous, as a DataLoader gives them."""
    data = TensorDataset(torch.randn(4 * BATCH_SIZE, 3, side, side), torch.randint(100, (4 * BATCH_SIZE,)))
    make_model = partial(torchvision.models.get_model, name, num_classes=100)

    def sgd(model: nn.Module, fused: bool | None = None) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=fused)

    def loop(tuned: bool) -> Iterator[None]:
        layout = torch.channels_last if tuned else torch.contiguous_format
        model = make_model().to(memory_format=layout)
        optimizer = sgd(model, fused=tuned or None)
        for x, y in itertools.chain.from_iterable(itertools.repeat(DataLoader(data, BATCH_SIZE, shuffle=True))):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(memory_format=layout)), y).backward()
            optimizer.step()
            yield

    job = {
        "model": make_model,
        "optimizer": sgd,
        "step": lambda model, batch: {"loss": F.cross_entropy(model(batch[0]), batch[1])},
        "train": data,
    }
    sides = {
        "lockstep": partial(training, job, batch_size=BATCH_SIZE),
        "plain": partial(loop, tuned=False),
        "tuned": partial(loop, tuned=True),
    }
    seconds = interleave(sides, repeats, steps, 1)
    detail = ", ".join(f"{who} {statistics.median(times):.3g} s" for who, times in seconds.items())
    ours = seconds["lockstep"]
    name = f"{name} on {side} pixels"
    return [
        speed(f"{name}: speed against a plain loop", ours, seconds["plain"], most_time=1 / 1.3, detail=detail),
        speed(f"{name}: against one with channels-last and a fused optimizer", ours, seconds["tuned"], most_time=1),
    ]


def resnet(repeats: int) -> list[Figure]:
    return compare("resnet18", repeats) + compare("resnet18", repeats, side=32, steps=10)


PARTS = {"resnet": resnet, "mobilenet": partial(compare, "mobilenet_v2")}
