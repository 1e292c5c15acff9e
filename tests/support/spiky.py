"""A user's script whose data has one mislabelled sample. Its arguments are Config's fields, as JSON."""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import lockstep

MISLABELLED = 37


class Points(torch.utils.data.Dataset):
    """Two clusters, with file names where torchvision's ImageFolder has them."""

    def __init__(self):
        self.labels = torch.arange(96) % 2
        self.x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0)) / 2 + 2 * self.labels[:, None] - 1
        self.labels[MISLABELLED] = 1 - self.labels[MISLABELLED]
        self.samples = [(f"points/{index}\x1b[2J.npy", int(label)) for index, label in enumerate(self.labels)]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(4), self.labels[index]


def step(model, batch):
    points, labels = batch
    return {"loss": F.cross_entropy(model(points), labels, reduction="none")}


def train(nproc=1, lr=0.2, **settings):
    defaults = {"epochs": 4, "batch_size": 12, "micro_batch_size": 4, "keep_every": 8, "trackers": (), "device": "cpu"}

    def main():
        lockstep.Trainer(
            lockstep.Config(**defaults | settings),
            model=lambda: nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2)),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr),
            step=step,
            train=Points(),
        ).fit()

    lockstep.launch(main, nproc=nproc)


def command(**arguments):
    return [sys.executable, __file__, json.dumps(arguments, default=str)]


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
    Path("after-training.txt").write_text("the script went on")
