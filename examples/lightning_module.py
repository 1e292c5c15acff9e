"""Trains an unchanged LightningModule and its data module. Needs `pip install lightning`.

    python lightning_module.py --nproc 2

Only `train` knows of Lockstep. With `lightning.Trainer(max_epochs=10).fit(Classifier(), Digits())` in its place,
this is a plain Lightning script.
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import F1Score

import lockstep


class Classifier(lightning.LightningModule):
    def __init__(self, width=64, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))
        self.val_f1 = F1Score("multiclass", num_classes=10, average="macro")

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.layers(batch[0])
        self.val_f1.update(logits, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_f1": self.val_f1})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Digits(lightning.LightningDataModule):
    def setup(self, stage):
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        self.train_set, self.val_set = random_split(TensorDataset(images.float() / 16, labels), [1440, 357])

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=48, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=100)


def train(args):
    config = lockstep.Config(run_dir=args.run_dir, epochs=args.epochs, micro_batch_size=16, best_metric="val_f1")
    return lockstep.from_lightning(Classifier, config, datamodule=Digits()).fit()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run-dir", default="runs/lightning")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()
