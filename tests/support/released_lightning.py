"""The script of the run in tests/adapters/released_format_2, which has done 4 of its steps. Arguments: RUN_DIR STEPS.

Its result depends on each thing that from_lightning has done otherwise since.
"""

import sys

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import lockstep

X = (torch.arange(300.0) * 7 % 16 / 8 - 1).view(100, 3)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.scale, self.rates = 1.0, []

    def setup(self, stage):
        self.trainer.reload_dataloaders_every_n_epochs = 1

    def training_step(self, batch):
        return self.scale * (batch[0] @ self.weight - 1).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.rates.append(self.optimizers().optimizer.param_groups[0]["lr"])
        self.decay.step()

    def on_train_epoch_end(self):
        self.scale *= 1 - sum(self.rates)
        self.weight.data *= 0.5

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.125)
        self.decay = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.75), "interval": "step"}]


def fit(run_dir, steps):
    config = lockstep.Config(run_dir=run_dir, steps=steps, device="cpu", trackers=())
    return lockstep.from_lightning(Module, config, DataLoader(TensorDataset(X), 10)).fit()


if __name__ == "__main__":
    fit(sys.argv[1], int(sys.argv[2]))
