"""A small convolutional network on scikit-learn's 8 x 8 digits, which need no download."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lockstep
from lockstep.recipes.vision.checks import require, require_memory

if TYPE_CHECKING:
    import torch


@dataclass
class Digits(lockstep.Recipe):
    """A small convolutional network on scikit-learn's 8 x 8 digits. Needs no download, and takes seconds."""

    lr: float = 3e-3
    """Adam's first learning rate. It falls by a tenth each epoch."""
    width: int = 32
    """Channels in the first convolution."""

    defaults = {
        "epochs": 15,
        "batch_size": 64,
        "micro_batch_size": 16,
        "best_metric": "accuracy",
        "sync_batchnorm": False,
        "scheduler_interval": "epoch",
        "drop_last": True,
    }

    def __post_init__(self) -> None:
        if self.data is not None:
            raise lockstep.InputError("digits comes with scikit-learn and reads no folder. Leave --data out.")
        require(self, "above 0", "lr", "width")
        require_memory(2 * 18 * self.width**2, f"--width {self.width}")  # the second convolution and its gradient

    def build(self, config: lockstep.Config) -> "lockstep.Trainer":
        import torch

        train, val = load()
        return lockstep.Trainer(
            config,
            recipe=self,
            model=self.network,
            optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=self.lr, fused=True),
            # This schedule does not depend on the run's length, so more --epochs extend a run.
            scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            step=step,
            train=train,
            val=val,
            info={"classes": list("0123456789"), "preprocessing": {"shape": [1, 8, 8], "divide_by": 16}},
        )

    def evaluate(self, run: lockstep.Run) -> dict[str, float]:
        """Score the run's best weights on the validation digits."""
        trainer = lockstep.Trainer(run.config, model=lambda: self.export(run)[0], step=step)
        values = trainer.evaluate(load()[1])
        trainer.print(f"accuracy {values['accuracy']:.4f}  loss {values['loss']:.5g}  on {values['count']} digits")
        return values

    def export(self, run: lockstep.Run) -> tuple["torch.nn.Module", tuple["torch.Tensor", ...]]:
        model = self.network()
        model.load_state_dict(run.weights())
        return model.eval(), (load()[1].tensors[0][:2],)

    def network(self) -> "torch.nn.Module":
        from torch import nn

        def block(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

        width = self.width
        features = [*block(1, width), nn.MaxPool2d(2), *block(width, 2 * width)]
        return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.25), nn.Linear(2 * width * 16, 10))


def step(model: "torch.nn.Module", batch: Any) -> dict[str, "torch.Tensor"]:
    from torch.nn.functional import cross_entropy

    images, labels = batch
    logits = model(images)
    return {"loss": cross_entropy(logits, labels, reduction="none"), "accuracy": logits.argmax(1) == labels}


def load() -> tuple["lockstep.Tensors", "lockstep.Tensors"]:
    """Return 1,437 training digits, which get fresh noise each time, and every fifth digit (360) for validation."""
    import numpy as np
    import torch

    # Importing scikit-learn takes longer than an epoch, so its file is read directly where it is found.
    package = importlib.util.find_spec("sklearn")
    file = Path(package.origin if package and package.origin else "").parent / "datasets/data/digits.csv.gz"
    if file.is_file():
        table = np.loadtxt(file, delimiter=",")
    else:
        from sklearn.datasets import load_digits

        table = np.column_stack(load_digits(return_X_y=True))
    images = torch.tensor(table[:, :64]).float().view(-1, 1, 8, 8) / 16
    labels = torch.tensor(table[:, 64]).long()
    held = torch.arange(len(labels)) % 5 == 0
    train = lockstep.Tensors(images[~held], labels[~held], transform=lambda x, y: (x + 0.1 * torch.randn_like(x), y))
    return train, lockstep.Tensors(images[held], labels[held])
