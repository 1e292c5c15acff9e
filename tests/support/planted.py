"""A script in which one cause of a difference can be planted: `python planted.py RUN_DIR CAUSE [SETTINGS]`.

A line that `lockstep why` should name ends in a comment, by which the tests find its number.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
from lockstep.cluster import world

CHANGED_SAMPLE = 29
FAULTY_STEP = 3


class Pictures(torch.utils.data.Dataset):
    def __init__(self, cause):
        self.cause = cause
        self.images = torch.from_numpy(np.random.default_rng(0).random((48, 16, 6, 6), np.float32))
        self.labels = torch.arange(48) % 3
        if cause == "label":
            self.labels[CHANGED_SAMPLE] = 0

    def __len__(self):
        return 48

    def __getitem__(self, index):  # reader
        noise = np.random.default_rng().random() if self.cause == "unseeded reader" else torch.rand(16, 6, 6)
        return self.images[index] + (0.2 if self.cause == "augmentation" else 0.1) * noise, self.labels[index]


class Damp(torch.autograd.Function):
    factor = 0.5

    @staticmethod
    def forward(context, x):
        return x.clone()  # custom forward

    @staticmethod
    def backward(context, gradient):
        return gradient * Damp.factor  # custom backward


class Head(nn.Module):
    def __init__(self, cause):
        super().__init__()
        self.norm = nn.LayerNorm(128, eps=1e-6 if cause == "epsilon" else 1e-5)
        self.out = nn.Linear(128, 3)

    def forward(self, x):
        x = self.norm(x)  # norm
        return self.out(Damp.apply(x))


class Network(nn.Module):
    def __init__(self, cause):
        super().__init__()
        self.cause = cause
        self.generator = torch.Generator()
        self.conv = nn.Conv2d(16, 8, 3)
        self.batchnorm = nn.BatchNorm2d(8, momentum=0.2 if cause == "momentum" else 0.1)
        self.dropout = nn.Dropout(0.1)
        self.head = Head(cause)

    def forward(self, x, is_faulty=False):
        x = self.conv(x)  # conv
        if is_faulty:
            x.detach().numpy().view(np.int32)[0, 0, 0, 0] ^= 1 << 20
        x = x * 2  # after the fault
        x = self.dropout(self.batchnorm(x))
        x = F.gelu(x) if self.cause == "activation" else F.relu(x)  # activation
        if self.cause == "generator":
            self.generator.seed()
            x = x + torch.randn(x.shape, generator=self.generator)  # generator
        if self.cause == "numpy":
            x = x + torch.from_numpy(np.random.default_rng().random(x.shape, np.float32))  # numpy
        return self.head(x.flatten(1))


def train(run_dir, cause="none", nproc=1, **settings):
    Damp.factor = 0.6 if cause == "backward" else 0.5
    torch.backends.mkldnn.enabled = cause != "kernel"

    def flip(gradient):
        gradient = gradient.clone()
        gradient.view(torch.int32)[0, 0] ^= 1 << 12  # flip
        return gradient

    def step(model, batch, step_number):
        strikes = world.current().rank == 1 and step_number + 1 >= FAULTY_STEP
        logits = model(batch[0], strikes and cause == "memory")
        if strikes and cause == "flip" and logits.requires_grad:
            logits.register_hook(flip)
        values = {"top": logits.max(1).values} if cause == "backward" else {}  # it comes first, and is harmless
        return values | {"loss": F.cross_entropy(logits, batch[1], reduction="none")}

    def augment(images, labels):
        return images + torch.rand_like(images) * (0.2 if cause == "transform" else 0.1), labels  # transform

    def main():
        data = Pictures(cause)
        defaults = {"steps": 6, "batch_size": 12, "micro_batch_size": 4, "keep_every": 2, "sync_batchnorm": False}
        in_memory = settings.pop("in_memory", False)
        lockstep.Trainer(
            lockstep.Config(run_dir=run_dir, trackers=(), device="cpu", **defaults | settings),
            model=lambda: Network(cause),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.8 if cause == "optimizer" else 0.9),
            step=step,
            train=lockstep.Tensors(data.images, data.labels, transform=augment) if in_memory else data,
        ).fit()

    lockstep.launch(main, nproc=nproc)


def line(comment):
    """Return `planted.py:N:` for the line that ends in this comment."""
    lines = Path(__file__).read_text().splitlines()
    return f"planted.py:{next(number for number, text in enumerate(lines, 1) if text.endswith(f'  # {comment}'))}:"


def run_script(arguments):
    run_dir, cause, *settings = arguments
    train(run_dir, os.environ.get("PLANTED", cause), **json.loads(settings[0]) if settings else {})


if __name__ == "__main__":
    run_script(sys.argv[1:])
    Path("after-training.txt").write_text("the script went on")
