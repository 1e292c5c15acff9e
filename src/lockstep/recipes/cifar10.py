"""MobileNetV2 on CIFAR-10, with the whole set on the device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lockstep
from lockstep.recipes.vision.checks import require, require_memory
from lockstep.recipes.vision.classifier import Classifier, Split
from lockstep.recipes.vision.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(size=32, crop=1.0, mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.243, 0.261))


@dataclass
class Cifar10(Classifier):
    """MobileNetV2 on CIFAR-10."""

    data: Path | None = None
    """A folder with either official layout, or its archive. Without one, the set is downloaded once."""
    lr: float = 0.1
    """The first learning rate. It falls to 1e-6 along a cosine."""
    alpha: float = 1.0
    """The width multiplier. It scales every layer but the last 1280 channels."""
    momentum: float = 0.9
    """SGD's momentum."""
    weight_decay: float = 4e-5
    """The L2 penalty on every parameter."""
    augment: bool = True
    """Give each sample its own crop and flip."""
    val_fraction: float = 0.1
    """The share of each class held out for validation. 0 trains on all 50,000 images, and tests the last weights."""

    defaults = {
        "epochs": 300,
        "batch_size": 128,
        "micro_batch_size": 64,
        "best_metric": "accuracy",
        "precision": "auto",
        "sync_batchnorm": False,
        "scheduler_interval": "epoch",
        "drop_last": True,
    }

    def build(self, config: lockstep.Config) -> "lockstep.Trainer":
        from torch.optim.lr_scheduler import CosineAnnealingLR

        from lockstep.recipes.vision import schedules, training, transforms

        require(self, "above 0", "lr", "alpha")
        require(self, "0 or more", "weight_decay")
        require(self, "from 0 up to 1", "momentum", "val_fraction")
        require_memory(2 * 1.8e6 * self.alpha**2, f"--alpha {self.alpha:g}")  # the blocks' weights and gradients
        data = lockstep.datasets.cifar10(self.data, val_fraction=self.val_fraction)
        augment = transforms.shift_and_flip if self.augment else None
        classes = data["train"].classes
        length = schedules.length(config, len(data["train"]), Cifar10.defaults["epochs"])
        trainer = lockstep.Trainer(
            config,
            recipe=self,
            model=lambda: self.network(len(classes), PREPROCESSING),
            optimizer=lambda model: training.optimizer(model, "sgd", self.lr, self.momentum, self.weight_decay),
            scheduler=lambda optimizer: CosineAnnealingLR(optimizer, length, eta_min=1e-6),
            step=training.step,
            train=data["train"].tensors(transform=transforms.Prepare(PREPROCESSING, augment)),
            val=self.keep_held_out(data, PREPROCESSING),
            info={"classes": list(classes), "preprocessing": PREPROCESSING.to_dict()},
        )
        if trainer.total_steps is None:
            trainer.print("The rate falls over 300 epochs, whatever the time limit. Set that with --epochs.")
        return trainer

    def network(self, classes: int, preprocessing: Preprocessing) -> Any:
        from lockstep.recipes.vision.mobilenet import mobilenet_v2

        return mobilenet_v2(self.alpha, classes)

    def images(self, run: lockstep.Run, data: Path | None, split: Split | None, **options: Any) -> "tuple[str, Any]":
        splits = lockstep.datasets.cifar10(data or self.data, val_fraction=self.val_fraction)
        name = split or ("val" if "val" in splits else "test")
        if name not in splits:
            raise lockstep.InputError(f"{run.location} trained on all the training images. Give --split test.")
        return name, splits[name]
