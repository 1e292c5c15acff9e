"""A pretrained network on a folder of images, under a time budget. The work is in vision/folder_classifier.py."""

from dataclasses import dataclass
from typing import Literal

import lockstep
from lockstep.recipes.vision.folder_classifier import FolderClassifier, fine_tuning_rate


@dataclass
class Finetune(FolderClassifier):
    """A pretrained network, VGG19 by default, on your folder of images."""

    lr: float | None = None
    """The learning rate. Unset, it is 1e-4 x sqrt(batch_size / 32)."""
    model: str = "vgg19"
    """Any torchvision or timm name, such as resnet50 or resnet18.a1_in1k."""
    pretrained: bool = True
    """Start from the model's published weights."""
    optimizer: Literal["sgd", "adam", "adamw"] = "adamw"
    """Which optimizer. sgd gives the original job, whose rate is too low for most other models."""
    momentum: float = 0.0
    """SGD's momentum."""
    weight_decay: float = 0.0
    """The L2 penalty, or adamw's decay."""

    defaults = {
        "time_limit": "30m",
        "batch_size": 64,
        "micro_batch_size": 32,
        "best_metric": "accuracy",
        "precision": "auto",
        "sync_batchnorm": False,
        "scheduler_interval": "epoch",
        "drop_last": True,
    }

    def learning_rate(self, config: lockstep.Config) -> float:
        return self.lr or fine_tuning_rate(config)
