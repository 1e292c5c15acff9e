"""`from_lightning` does with a loader and with hooks what Lightning's own Trainer does, or refuses."""

import copy
import random
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from support import plain, released_lightning, toys
from support.cli import lockstep_here
from support.lightning_modules import TRAIN, VAL, Plain, Stream, X, Y, assert_as_lightning, ours, theirs, variant
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

import lockstep
from lockstep import InputError


def with_bare_config(make, run_dir, data, **settings):
    config = lockstep.Config(run_dir=run_dir, device="cpu", trackers=(), **{"epochs": 2} | settings)
    return lockstep.from_lightning(make, config, **data)


class Rows(Dataset):
    def __init__(self):
        self.scale, self.transform, self.labels = 1.0, SimpleNamespace(shift=0.0), Y[:48].clone()

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return X[index] * self.scale + self.transform.shift, self.labels[index]


def repeating_positives(samples):
    return default_collate([sample for sample in samples for _ in range(1 + int(sample[1]))])


def seed_worker(worker):
    random.seed(torch.initial_seed())


def scale_in_worker(worker):
    get_worker_info().dataset.scale = 2.0


BATCHES = [(X[start:stop], Y[start:stop]) for start, stop in ((0, 9), (9, 12), (12, 30))]
UNEVEN = [[5, 3, 1], [0, 2, 4, 6, 8], [7, 9]]
LOADERS = {
    "a short last batch": (DataLoader(TRAIN, 10), DataLoader(VAL, 7)),
    "drop_last": (DataLoader(TRAIN, 10, drop_last=True), DataLoader(VAL, 7, drop_last=True)),
    "a sampler": (DataLoader(TRAIN, 10, sampler=range(40, 5, -1)), None),
    "a batch sampler": (DataLoader(TRAIN, batch_sampler=UNEVEN), None),
    "a collate_fn": [DataLoader(rows, 10, collate_fn=repeating_positives) for rows in (TRAIN, VAL)],
    "whole batches": (DataLoader(BATCHES, None), DataLoader(BATCHES, None)),
    "a stream": (DataLoader(Stream(TRAIN), 10), None),
    "a stream of whole batches": (DataLoader(Stream(BATCHES), None), DataLoader(Stream(BATCHES), None)),
    "workers that are only seeded": (DataLoader(Rows(), 10, num_workers=1, worker_init_fn=seed_worker), None),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_unset_fields_take_the_loaders_values(tmp_path, capsys, kind):
    data = dict(zip(("train", "val"), LOADERS[kind], strict=True))
    summary = with_bare_config(Plain, tmp_path, data).fit()
    assert "Warning" not in capsys.readouterr().out
    trainer = theirs(Plain, data, max_epochs=2)
    assert summary["step"] == trainer.global_step
    assert_as_lightning(tmp_path, trainer)


def test_a_field_that_is_set_wins_over_the_loader(tmp_path):
    def settings(loader, **given):
        config = with_bare_config(Plain, tmp_path, {"train": loader}, **given).config
        assert lockstep.config.is_set(config, "scheduler_interval")
        return config.batch_size, config.shuffle, config.drop_last

    assert settings(DataLoader(TRAIN, 16, shuffle=True), micro_batch_size=4) == (16, True, False)
    assert settings(DataLoader(TRAIN, 16), batch_size=32, shuffle=True, drop_last=True) == (32, True, True)
    assert settings(DataLoader(TRAIN, batch_sampler=UNEVEN), micro_batch_size=4)[0] == 4, "one list a step"


def test_a_run_of_format_2_goes_on_as_it_began(tmp_path):
    """The expected weights are those of the same script's 11 steps under the release that wrote the run."""
    shutil.copytree(Path(__file__).with_name("released_format_2"), tmp_path / "run")
    for steps in (8, 11):
        released_lightning.fit(tmp_path / "run", steps)
    expected = [0.09463604539632797, 0.11364340037107468, 0.097612164914608]
    assert lockstep.Run(tmp_path / "run").weights()["weight"].tolist() == pytest.approx(expected, abs=1e-6)


class Meddling(Plain):
    """Each hook's result depends on when it is called."""

    def rate(self):
        return self.trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[0].bias.data += self.rate()

    def on_validation_epoch_end(self):
        self.log("rate", self.rate())

    def on_train_epoch_end(self):
        self.net[0].weight.data *= 1 - self.rate()
        self.log("ended", float(self.current_epoch))

    def on_train_end(self):
        self.net[-1].bias.data[0] += self.current_epoch

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.95, patience=0, threshold=10)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": plateau, "interval": "step", "monitor": "train_loss_step"},
            schedulers.ExponentialLR(optimizer, 0.5),
        ]


def test_a_run_that_ends_in_mid_epoch_has_lightnings_weights_and_can_be_extended(tmp_path, capfd):
    lockstep.launch(lambda: ours(Meddling, tmp_path / "a", steps=6).fit(), 3)
    assert_as_lightning(tmp_path / "a", theirs(Meddling, max_steps=6), leave_out=("train_loss", "val_loss", "rate"))
    assert lockstep_here(capfd, "verify", tmp_path / "a").status == 3, "no mismatch, but no command to replay"

    for name in "ab":
        ours(Meddling, tmp_path / name, steps=8).fit()
    assert_as_lightning(tmp_path / "a", theirs(Meddling, max_steps=8))
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "b")


def test_should_stop_ends_the_epoch_and_a_break_does_not(tmp_path):
    class Stopping(Meddling):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.should_stop = self.global_step == 5

    trainer = ours(Stopping, tmp_path)
    for progress in trainer.steps():
        if progress.step == 2:
            break
    assert trainer.fit()["step"] == 6
    assert_as_lightning(tmp_path, theirs(Stopping), leave_out=("train_loss", "rate"))
    with pytest.raises(InputError, match="call from_lightning again"):
        trainer.fit()


class Order:
    def __init__(self):
        self.first = 7

    def __len__(self):
        return 48

    def __iter__(self):
        for number in range(48):
            yield (self.first + number) % 48


class Curriculum(pl.LightningDataModule):
    def setup(self, stage):
        self.rows, self.gain = Rows(), 1.0

    def train_dataloader(self):
        return DataLoader(Subset(self.rows, range(48)), 12, sampler=Order())

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * self.gain, batch[1]


class Teaching(Plain):
    """Its hooks keep state in every place that they can reach."""

    def __init__(self):
        super().__init__()
        self.meter, self.generator = SimpleNamespace(total=0.0), np.random.default_rng(0)
        self.teacher, self.shadow = [copy.deepcopy(self.net)], {"bias": torch.zeros(2)}

    def on_train_epoch_start(self):
        loader = self.trainer.train_dataloader
        loader.sampler.first += 5
        loader.dataset.dataset.scale *= 0.9
        self.trainer.datamodule.rows.transform.shift += self.generator.random()
        self.hparams.lr *= 0.5

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.meter.total += self.hparams.lr
        self.trainer.datamodule.gain *= 0.95
        self.shadow["bias"].data += self.net[-1].bias.detach()
        self.teacher[0][-1].bias.data += 0.1 * self.shadow["bias"]
        self.net[-1].bias.data += 0.1 * self.meter.total * self.teacher[0][-1].bias.detach()

    def on_train_epoch_end(self):
        self.trainer.datamodule.rows.labels[self.current_epoch :: 5] = 1


def test_what_hooks_change_in_the_data_and_in_objects_is_followed_and_survives_a_resume(tmp_path, capfd):
    def fit(name, steps):
        return ours(Teaching, tmp_path / name, {"datamodule": Curriculum()}, steps=steps).fit()

    fit("whole", 12)
    for steps, nproc in ((2, 1), (6, 3), (8, 1), (12, 1)):
        lockstep.launch(partial(fit, "resumed", steps), nproc)
    assert toys.outcome(tmp_path / "resumed") == toys.outcome(tmp_path / "whole")
    assert not [line for line in capfd.readouterr().out.splitlines() if "Warning" in line or "Outside" in line]
    assert_as_lightning(tmp_path / "whole", theirs(Teaching, {"datamodule": Curriculum()}))


def test_a_resume_is_refused_once_a_hyperparameter_of_a_hook_has_changed(tmp_path):
    def on_train_epoch_end(self):
        self.net[0].bias.data *= self.hparams["lr"]

    module = variant(on_train_epoch_end=on_train_epoch_end, configure_optimizers=lambda self: plain.sgd(self))
    ours(module, tmp_path, epochs=1).fit()
    with pytest.raises(InputError, match=r"the module's lr was 0\.1 and is now 0\.2"):
        ours(partial(module, lr=0.2), tmp_path)


def test_a_module_that_comes_in_eval_mode_stays_in_it(tmp_path):
    def make():
        module = Plain(noisy=True)
        module.net[2].p = 0.0  # dropout
        return module.eval()

    ours(make, tmp_path, epochs=1, sync_batchnorm=False).fit()
    assert_as_lightning(tmp_path, theirs(make, max_epochs=1))


def in_epoch_hook(action):
    return variant(on_train_epoch_start=lambda self: action(self, self.trainer.train_dataloader))


def setting(name, value):
    return variant(setup=lambda self, stage: setattr(self.trainer, name, value))


def new_loss(self):
    self.loss = lambda x: x


def scale_the_data(self, *arguments):
    self.trainer.train_dataloader.dataset.scale = 2.0


def count_batches(self):
    self.batches = len(self.trainer.train_dataloader)
    return plain.sgd(self)


class Endless(Stream):
    def __len__(self):
        return 12


class Shorter(DataLoader):
    def __len__(self):
        return 2


@pytest.mark.parametrize(
    ("make", "train", "message"),
    [
        (setting("reload_dataloaders_every_n_epochs", 1), None, "sets self.trainer.reload.*on_train_epoch_start"),
        (setting("accumulate_grad_batches", 2), None, "accumulate_grad_batches.*batch_size"),
        (in_epoch_hook(lambda self, _: setattr(self.trainer.strategy, "optimizers", [])), None, "strategy.optimizers"),
        (in_epoch_hook(lambda self, _: self.trainer.optimizers.__setitem__(0, plain.sgd(self))), None, "the optimizer"),
        (in_epoch_hook(lambda self, _: self.net.__setitem__(1, nn.ReLU())), None, "replaces a layer"),
        (in_epoch_hook(lambda _, loader: setattr(loader.batch_sampler, "batch_size", 4)), None, "its batch size"),
        (in_epoch_hook(lambda _, loader: setattr(loader.dataset, "transform", Order())), None, "train.transform to"),
        (variant(on_train_epoch_start=new_loss, forward=lambda self: self.loss), None, "self.loss to a function"),
        (variant(on_train_batch_start=scale_the_data), None, "middle of an epoch"),
        (variant(configure_optimizers=count_batches), DataLoader(TRAIN, 4), "12 batches.*4 steps.*batch_size=12"),
        (variant(train_dataloader=lambda self: BATCHES), (), r"returned a list.*batch_size=None"),
        (Plain, DataLoader(Rows(), 12, num_workers=1, worker_init_fn=scale_in_worker), "worker_init_fn changes"),
        (Plain, Shorter(TRAIN, 12), "its own __len__"),
        (Plain, DataLoader(Endless(TensorDataset(X, Y)), 12), "more than the 12 samples"),
    ],
)
def test_what_would_differ_from_lightning_or_be_lost_in_a_resume_is_refused(tmp_path, make, train, message):
    data = {} if train == () else {"train": DataLoader(Rows(), 12) if train is None else train}
    with pytest.raises(InputError, match=message):
        ours(make, tmp_path / "run", data).fit()


def test_an_object_that_each_validation_makes_anew_and_a_setting_that_changes_nothing_are_allowed(tmp_path):
    class Scoring(Plain):
        def setup(self, stage):
            self.trainer.reload_dataloaders_every_n_epochs = 0

        def on_validation_epoch_start(self):
            self.scorer = Order()

        def on_validation_epoch_end(self):
            self.scorer.result, self.figure = Order(), Order()
            self.log("first", float(self.scorer.result.first))

    for epochs in (1, 2):
        assert ours(Scoring, tmp_path, epochs=epochs).fit()["metrics"]["val"]["first"] == 7


def test_schedulers_of_steps_advance_before_those_of_epochs(tmp_path):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.08)
        decay = {"scheduler": schedulers.ExponentialLR(optimizer, 0.5), "interval": "epoch"}
        warm_up = {"scheduler": schedulers.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2)), "interval": "step"}
        return [optimizer], [decay, warm_up]

    make = variant(configure_optimizers=configure_optimizers)
    ours(make, tmp_path).fit()
    assert_as_lightning(tmp_path, theirs(make))


def test_the_hooks_that_move_a_batch_run_outside_autocast(tmp_path):
    seen = set()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        seen.add((torch.eye(2) @ torch.eye(2)).dtype)
        return batch

    make = variant(on_after_batch_transfer=on_after_batch_transfer)
    theirs(make, precision="bf16-mixed", max_epochs=1)
    expected = seen.copy()
    seen.clear()
    ours(make, tmp_path, precision="bf16", epochs=1).fit()
    assert seen == expected == {torch.float32}
