"""A recipe of one's own. Its fields become flags, and its methods become commands:

lockstep train own_recipe.py:Spirals --arms 4 --width 128
lockstep eval runs/Spirals --recipe own_recipe.py:Spirals
lockstep predict runs/Spirals 0.21 -0.45 --recipe own_recipe.py:Spirals
lockstep export runs/Spirals --out spirals.onnx --recipe own_recipe.py:Spirals
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import lockstep


def spirals(count, arms, seed):
    generator = torch.Generator().manual_seed(seed)
    arm = torch.arange(count) % arms
    radius = 0.1 + 0.9 * torch.rand(count, generator=generator)
    angle = 2 * math.pi * arm / arms + 4 * radius + 0.1 * torch.randn(count, generator=generator)
    return lockstep.Tensors(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


def step(model, batch):
    points, arm = batch
    logits = model(points)
    return {"loss": F.cross_entropy(logits, arm, reduction="none"), "accuracy": logits.argmax(1) == arm}


@dataclass
class Spirals(lockstep.Recipe):
    """Tell which arm of a spiral a point lies on."""

    arms: int = 3
    """The number of arms, and so of classes."""
    width: int = 64
    """Units in each hidden layer."""
    lr: float = 0.01

    defaults = {"epochs": 10, "batch_size": 96, "micro_batch_size": 32}

    def build(self, config):
        return lockstep.Trainer(
            config,
            recipe=self,
            model=self.model,
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=self.lr),
            step=step,
            train=spirals(1920, self.arms, seed=0),
            val=spirals(300, self.arms, seed=1),
            info={"classes": [f"arm {number}" for number in range(self.arms)]},
        )

    def model(self):
        width = self.width
        return nn.Sequential(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, self.arms)
        )

    def export(self, run):
        model = self.model()
        model.load_state_dict(run.weights())
        return model.eval(), (torch.zeros(1, 2),)

    def predict(self, run, x: float, y: float, /):
        """Name the arm that the point (X, Y) lies on."""
        trainer = lockstep.Trainer(run.config, model=lambda: self.export(run)[0], step=step)
        point = lockstep.Tensors(torch.tensor([[x, y]]))
        arm = trainer.predict(point, lambda model, batch: model(batch[0]).argmax(1))
        trainer.print(run.info["classes"][arm.item()])
