"""LightningModules as people write them, and the two ways to train one. As a script: RUN_DIR."""

import copy
import logging
import sys
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from support import plain
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

import lockstep

X = torch.randn(71, 5, generator=torch.Generator().manual_seed(1))
Y = (X[:, 0] + X[:, 1] * X[:, 2] > 0).long()
TRAIN, VAL = TensorDataset(X[:48], Y[:48]), TensorDataset(X[48:], Y[48:])


class Plain(pl.LightningModule):
    def __init__(self, lr=0.1, noisy=False):
        super().__init__()
        self.save_hyperparameters()
        extra = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if noisy else []
        self.net = nn.Sequential(nn.Linear(5, 8), *extra, nn.Tanh(), nn.Linear(8, 2))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)


class Busy(Plain):
    """It uses nearly all that a module can, and the weights depend on each part."""

    def __init__(self, lr=0.1, noisy=False):
        super().__init__(lr, noisy)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.train_auroc, self.train_f1 = torchmetrics.AUROC("binary"), torchmetrics.F1Score("binary")
        self.val_scores = torchmetrics.MetricCollection(
            {"f1": torchmetrics.F1Score("binary"), "recall": torchmetrics.Recall("binary")}, prefix="val_"
        )
        self.pearson = torchmetrics.PearsonCorrCoef()
        self.register_buffer("best", torch.tensor(9.0))
        self.margins, self.outputs, self.weight, self.history = [], [], 1.0, []

    def on_train_start(self):
        self.teacher[0].weight.mul_(0.5)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch != 1)
        self.weight *= 0.9

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x.to(self.device))
        ramp = self.global_step / self.trainer.estimated_stepping_batches + 0.1 * batch_idx + self.current_epoch
        loss = self.weight * F.cross_entropy(logits, y) + ramp * F.mse_loss(logits, self.teacher(x))
        self.train_auroc.update(chances := logits.softmax(1)[:, 1], y)
        self.train_f1(chances, y)
        self.log("train_auroc", self.train_auroc, on_step=False, on_epoch=True)
        self.log_dict({"train_f1": self.train_f1, "train_loss": loss}, on_epoch=True)
        self.log("positives", y.sum().float(), on_step=False, on_epoch=True, reduce_fx="sum")
        self.margins.append(logits.diff())
        return {"loss": loss, "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher[-1].weight.lerp_(self.net[-1].weight.detach(), 0.1 * outputs["loss"].item())

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        chances = self.net(batch[0]).softmax(1)[:, 1]
        self.val_scores.update(chances, batch[1])
        self.pearson(chances, batch[1].float())
        self.log_dict(self.val_scores)
        self.log("val_pearson", self.pearson)
        self.log("last_batch", batch_idx, reduce_fx=torch.max)
        self.outputs.append({"chances": chances})

    def on_validation_epoch_end(self):
        chances = self.all_gather(torch.cat([own["chances"] for own in self.outputs]))
        self.outputs.clear()
        self.best = self.best.minimum(self.trainer.callback_metrics["val_loss"])
        if self.trainer.is_global_zero:
            self.log("in_order", (chances * torch.arange(len(chances)).to(chances)).mean(), rank_zero_only=True)

    def on_train_epoch_end(self):
        margin = torch.cat(self.margins).abs().median()
        self.margins = []
        self.log("margin", margin)
        self.weight += 0.1 * margin.item() + self.trainer.callback_metrics["train_auroc"].item() + self.best.item()
        self.history.append([self.current_epoch, self.global_step])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = schedulers.ReduceLROnPlateau(optimizer, "max", factor=0.7, patience=0, threshold=10)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step", "frequency": 3},
            schedulers.LinearLR(optimizer, 1.0, 0.5, self.trainer.max_epochs),
            {"scheduler": plateau, "monitor": "val_pearson"},
        ]


class Data(pl.LightningDataModule):
    def __init__(self, folder):
        super().__init__()
        self.file = folder / "data.pt"

    def prepare_data(self):
        with self.file.open("xb") as file:  # fails if a second rank calls it too
            torch.save((X, Y), file)

    def setup(self, stage):
        self.train, self.val = random_split(TensorDataset(*torch.load(self.file)), [48, 23])

    def train_dataloader(self):
        return DataLoader(self.train, 12, collate_fn=lambda rows: [2 * torch.stack([x for x, _ in rows]), labels(rows)])

    def val_dataloader(self):
        return [DataLoader(self.val, 5), DataLoader(self.val, 4, sampler=[3, 1, 4, 1, 5, 9, 2, 6, 5], drop_last=True)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + (0.5 if self.trainer.training else dataloader_idx), batch[1]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[number] for number in range(len(self.rows)))


def variant(base=Plain, **members):
    return type(base.__name__, (base,), members)


def labels(rows):
    return torch.stack([y for _, y in rows])


def loaders():
    return {"train": DataLoader(TRAIN, 12), "val": DataLoader(VAL, 5)}


def ours(make, run_dir, data=None, **settings):
    """4 steps an epoch, each of 3 micro-batches, in dataset order."""
    length = {} if "steps" in settings else {"epochs": 3}
    defaults = {"batch_size": 12, "micro_batch_size": 4, "shuffle": False, "trackers": (), "device": "cpu", **length}
    defaults["sync_batchnorm"] = False
    config = lockstep.Config(run_dir=run_dir, **defaults | settings)
    return lockstep.from_lightning(make, config, **loaders() if data is None else data)


def theirs(make, data=None, package=pl, **settings):
    """Lightning's own Trainer, on the whole batch."""
    logging.getLogger(package.__name__).setLevel(logging.ERROR)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    data = loaders() if data is None else data
    with warnings.catch_warnings(action="ignore"):
        trainer = package.Trainer(accelerator="cpu", num_sanity_val_steps=0, **{"max_epochs": 3} | quiet | settings)
        torch.manual_seed(0)
        trainer.fit(make(), data.get("train"), data.get("val"), data.get("datamodule"))
    return trainer


def last_values(run_dir):
    return {name: value for row in lockstep.Run(run_dir).metrics() for name, value in row.items()}


def assert_as_lightning(run_dir, trainer, leave_out=("train_loss", "train_f1")):
    """A training row has the mean of its steps, and Lightning the last step's value."""
    plain.assert_close(run_dir, trainer.lightning_module)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items() if not name.endswith("_step")}
    expected, found = {name: logged[name] for name in logged.keys() - leave_out}, last_values(run_dir)
    assert {name: found.get(name) for name in expected} == pytest.approx(expected, abs=1e-5), (found, expected)


def with_everything(run_dir, **settings):
    options = {"shuffle": True, "ema": 0.9, "clip_grad_norm": 1.0, "checkpoint_every": 3, "log_every": 2} | settings
    return ours(lambda: Busy(noisy=True), run_dir, {"train": TRAIN, "val": VAL}, **options)


if __name__ == "__main__":
    with_everything(sys.argv[1]).fit()
