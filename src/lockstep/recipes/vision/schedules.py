"""Learning-rate schedules, fitted to the run's length."""

import math
from typing import Any

from torch.optim import Optimizer, lr_scheduler

import lockstep


def length(config: lockstep.Config, examples: int, default_epochs: int = 0) -> int:
    """Return how often the scheduler advances in the whole run.

    `default_epochs` is for a run with only a time limit.
    """
    batches = max(1, examples // config.batch_size if config.drop_last else math.ceil(examples / config.batch_size))
    steps = config.steps or (config.epochs or default_epochs) * batches
    return steps if config.scheduler_interval == "step" else math.ceil(steps / batches)


def create(name: str, optimizer: Optimizer, total: int) -> Any:
    if name == "plateau":
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    if not total:
        raise lockstep.InputError(
            f"--schedule {name} needs the run's length. Add --epochs or --steps, or use --schedule plateau."
        )
    if name == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, total)
    if name == "step":
        return lr_scheduler.StepLR(optimizer, math.ceil(total / 3))
    peaks = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=total, cycle_momentum=False)
