"""Training an unchanged LightningModule, of `lightning.pytorch` or of `pytorch_lightning`."""

from collections.abc import Callable
from typing import Any

from lockstep.config import Config
from lockstep.trainer import Trainer


def from_lightning(
    make_module: Callable[[], Any], config: Config, train: Any = None, val: Any = None, *, datamodule: Any = None
) -> Trainer:
    """Return a Trainer for a LightningModule. Call this on every rank. What it cannot honour, it refuses by name.

    Example:
        from_lightning(lambda: Classifier(lr=0.01), Config(run_dir="runs/a", epochs=5), datamodule=Digits()).fit()

    Args:
        make_module: Builds the module. It is called after seeding.
        train: A dataset or a DataLoader. Unset, the data module's or the module's own.
        val: The same, or a list or a dict of them.
        datamodule: A LightningDataModule, in place of both.
    """
    from lockstep.adapters.lightning.build import build_trainer  # it needs torchmetrics, which Lightning brings

    return build_trainer(make_module, config, train, val, datamodule)
