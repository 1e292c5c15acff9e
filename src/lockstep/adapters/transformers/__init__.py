"""Training what an unchanged transformers `Trainer`, or a trainer of TRL, would train."""

from collections.abc import Callable
from typing import Any

from lockstep.trainer import Trainer


def from_transformers(make_trainer: Callable[[], Any], *, devices: int = 1, **config_fields: Any) -> Trainer:
    """Return a Trainer for a transformers trainer. Call this on every rank. What it cannot honour, it refuses by name.

    Example:
        from_transformers(lambda: SFTTrainer(model, SFTConfig("runs/sft"), train_dataset=data), devices=4).fit()

    Args:
        make_trainer: Builds the trainer and its `TrainingArguments`, which give the settings.
        devices: The number of devices that the per-device batch was chosen for. The result is the one that the trainer
            has on so many, whatever the number of processes.
        config_fields: Fields of `Config`, which take the place of what the `TrainingArguments` say.
    """
    from lockstep.adapters.transformers.build import build_trainer  # it imports transformers

    return build_trainer(make_trainer, devices, config_fields)
