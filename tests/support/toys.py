"""Small jobs with everything that makes exactness hard: dropout, BatchNorm and random augmentation."""

import hashlib
import inspect
import random

import numpy as np
import torch
import torch.nn.functional as F
from null_cuda import stop_before_values
from torch import nn

import lockstep


class Pictures(torch.utils.data.Dataset):
    """Each read takes a random crop, and draws from torch, NumPy and `random`."""

    def __init__(self, length=96, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(3, (length,), generator=generator)
        self.images = torch.randn(length, 1, 8, 8, generator=generator) + self.labels.view(-1, 1, 1, 1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = random.randrange(3), np.random.randint(3)
        return self.images[index, :, top : top + 6, left : left + 6] + 0.1 * torch.randn(1, 6, 6), self.labels[index]


def network():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(64, 3)
    )


def classify(model, batch):
    logits = model(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1], reduction="none"), "accuracy": logits.argmax(1) == batch[1]}


def trainer(run_dir, **options):
    """16 steps an epoch, of 3 micro-batches. Options are Trainer's arguments or Config's fields."""
    arguments = {
        "model": network,
        "step": classify,
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        "train": Pictures(),
        "val": Pictures(23, seed=1),
    }
    for name in inspect.signature(lockstep.Trainer).parameters:
        if name in options:
            arguments[name] = options.pop(name)
    if "phases" in arguments:
        del arguments["step"], arguments["optimizer"]
    length = {} if "epochs" in options else {"steps": 20}
    defaults = {"batch_size": 6, "micro_batch_size": 2, "log_every": 5, "trackers": (), "device": "cpu", **length}
    defaults |= {"sync_batchnorm": False, "scheduler_interval": "epoch"}
    return lockstep.Trainer(lockstep.Config(run_dir=run_dir, **defaults | options), **arguments)


def fit(run_dir, nproc=1, **options):
    return lockstep.launch(lambda: trainer(run_dir, **options).fit(), nproc=nproc)


def fit_until(stop, run_dir, nproc=1, **options):
    def main():
        running = trainer(run_dir, **options)
        for progress in running.steps():
            if progress.step == stop:
                running.stop()

    lockstep.launch(main, nproc=nproc)


def outcome(run_dir):
    """All that must be equal between two runs."""
    stop_before_values()
    run = lockstep.Run(run_dir)
    texts = {name: (run.path / name).read_text() for name in ("losses.csv", "metrics.jsonl")}
    weights = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in run.path.glob("*.safetensors")}
    return (
        {name: run.summary[name] for name in ("status", "step", "weights_sha256", "metrics", "best")} | texts | weights
    )


def contents(folder):
    """Each file's bytes and time of change, to show that a folder was left alone."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)
