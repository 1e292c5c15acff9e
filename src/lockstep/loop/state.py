"""Exactly what a checkpoint holds. The place in the data and all random streams follow from `step`."""

from dataclasses import astuple, dataclass, field
from typing import Any

import torch
from torch import nn

from lockstep.compute import models
from lockstep.compute.best import Best
from lockstep.compute.metrics import Sums
from lockstep.compute.schedule import Schedule
from lockstep.compute.update import Update
from lockstep.loop.clock import Clock


@dataclass
class TrainState:
    model: nn.Module
    update: Update  # the optimizer, the moving average and the loss scale
    schedule: Schedule
    user: dict[str, Any]  # the Trainer's `state`
    clock: Clock
    step: int = 0
    loss: torch.Tensor = field(default_factory=lambda: torch.zeros(2))  # the last step's total and count
    validation_pending: bool = False  # the step is done, but not yet what follows it
    validation: tuple[int, dict[str, float]] | None = None  # the last one, with its step
    best: Best = field(default_factory=Best)  # of the scheduled validations: an extension repeats no closing one
    window: Sums = field(default_factory=dict)  # the step's values since the last training row
    last_logged: tuple[int, int, float] | None = None  # the step, epoch and rate at the end of that window

    def state_dict(self) -> dict[str, Any]:
        """All but the model's weights."""
        return self.update.state_dict() | {
            "scheduler": self.schedule.state_dict(),
            "logbook": {"window": self.window, "last": self.last_logged},
            "modes": models.modes(self.model),
            "user": {name: holder.state_dict() for name, holder in self.user.items()},
            "unfinished": self.validation_pending,
            "best": astuple(self.best),
            "validation": self.validation,
            "loss": self.loss.tolist(),
            "seconds": dict(self.clock.seconds),
        }

    def load_state_dict(self, saved: dict[str, Any], step: int) -> None:
        if "modes" in saved:
            models.set_modes(self.model, saved["modes"])
        self.schedule.load_state_dict(saved["scheduler"])
        self.update.load_state_dict(saved)
        for name, holder in self.user.items():
            holder.load_state_dict(saved["user"][name])
        self.step, self.validation_pending = step, saved["unfinished"]
        self.window, self.last_logged = saved["logbook"]["window"], saved["logbook"]["last"]
        self.best, self.validation = Best(*saved["best"]), saved["validation"]
        self.loss = torch.tensor(saved["loss"], dtype=torch.float64)
        self.clock.resume(saved["seconds"])
