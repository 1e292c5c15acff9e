"""No default trains or scores the wrong thing. Where one might, a new run is asked, and either answer is taken."""

import dataclasses

import pytest
import torch
from support import plain, toys
from torch import nn

import lockstep
from lockstep.config import is_set


def trainer(run_dir, model=plain.network, train=plain.DATA, optimizer=plain.sgd, step=plain.step, **settings):
    settings = {"epochs": 1, "batch_size": 12, "trackers": (), "device": "cpu"} | settings
    config = lockstep.Config(run_dir=run_dir / "run", **settings)
    return lockstep.Trainer(config, model=model, step=step, optimizer=optimizer, train=train)


def assert_refused(run_dir, message, **options):
    with pytest.raises(lockstep.InputError, match=message):
        trainer(run_dir, **options).fit()
    assert not list(run_dir.iterdir())


def test_a_field_stays_unset_in_a_copy_and_reads_as_its_default():
    config = dataclasses.replace(lockstep.Config(shuffle=True), sync_batchnorm=False)
    assert (config.drop_last, config.scheduler_interval) == (True, "epoch")
    names = ["shuffle", "sync_batchnorm", "drop_last", "scheduler_interval"]
    assert [is_set(dataclasses.replace(config, seed=1), name) for name in names] == [True, True, False, False]


def normalised():
    return nn.Sequential(nn.BatchNorm1d(5), plain.network())


def test_batchnorm_on_few_examples_is_asked_about(tmp_path):
    assert_refused(tmp_path, "sync_batchnorm=True", model=normalised, micro_batch_size=4)


def frozen_batchnorm():
    model = normalised()
    model[0].eval()
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch_size": 4, "sync_batchnorm": False},
        {"micro_batch_size": 4, "sync_batchnorm": True},
        {"micro_batch_size": 8, "batch_size": 16},
        {"batch_size": 4},
        {"micro_batch_size": 4, "model": frozen_batchnorm},
    ],
    ids=lambda options: " ".join(options),
)
def test_batchnorm_is_not_asked_about_otherwise(tmp_path, options):
    assert trainer(tmp_path, **{"model": normalised} | options).fit()["status"] == "finished"


@pytest.mark.parametrize(
    ("settings", "steps"), [({"shuffle": False}, 3), ({"shuffle": False, "drop_last": True}, 2), ({}, 2)]
)
def test_without_shuffling_the_short_batch_is_kept(tmp_path, settings, steps):
    built = trainer(tmp_path, batch_size=20, **settings)
    assert (built.steps_per_epoch, built.config.drop_last) == (steps, steps == 2)


def test_a_short_batch_that_batchnorm_cannot_take_is_refused_at_the_start(tmp_path):
    options = {"train": lockstep.Tensors(plain.X[:25], plain.Y[:25]), "shuffle": False}
    assert_refused(tmp_path, "drop_last=True", model=normalised, **options)

    def over_positions():
        return nn.Sequential(nn.Unflatten(1, (1, 5)), nn.BatchNorm1d(1), nn.Flatten(), plain.network())

    assert trainer(tmp_path, model=over_positions, **options).fit()["step"] == 3


def with_encoder(encoder):
    return lambda: nn.Sequential(encoder().eval(), plain.network())


def dropping(p=0.1):
    return nn.Sequential(nn.Linear(5, 5), nn.Dropout(p))


@pytest.mark.parametrize("encoder", [dropping, nn.Dropout, lambda: nn.TransformerEncoderLayer(5, 1, 4)])
def test_a_part_that_trains_with_its_dropout_off_is_refused(tmp_path, encoder):
    assert_refused(tmp_path, "module '0' is in eval mode", model=with_encoder(encoder))


@pytest.mark.parametrize(
    "options",
    [
        {"model": with_encoder(lambda: dropping(p=0))},
        {"model": with_encoder(lambda: dropping().requires_grad_(False))},
        {"model": with_encoder(dropping), "optimizer": lambda model: plain.sgd(model[1])},
        {"model": lambda: with_encoder(dropping)().eval()},
    ],
    ids=["no dropout", "frozen", "not in the optimizer", "all in eval mode"],
)
def test_any_other_part_may_be_in_eval_mode(tmp_path, options):
    assert trainer(tmp_path, **options).fit()["status"] == "finished"


@pytest.mark.parametrize("steps", [10, 200])
def test_the_moving_average_forgets_the_first_weights_on_a_run_of_any_length(tmp_path, steps):
    """The weight goes from 0 to 1 in the first step, and stays. A plain average of 0.999 would be at 1% and 18%."""

    def step(model, batch):
        return {"loss": (model.w - batch[0]).square() / 2}

    options = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "train": lockstep.Tensors(torch.ones(12))}
    trainer(tmp_path, step=step, epochs=steps, ema=0.999, **options).fit()
    assert lockstep.Run(tmp_path / "run").weights("ema")["w"].item() == pytest.approx(1, abs=0.002)


def test_the_average_s_warm_up_keeps_its_bits_on_three_ranks_and_across_a_resume(tmp_path):
    toys.fit(tmp_path / "one", ema=0.999)
    toys.fit_until(13, tmp_path / "three", 3, ema=0.999)
    toys.fit(tmp_path / "three", ema=0.999)
    assert toys.outcome(tmp_path / "three") == toys.outcome(tmp_path / "one")


@pytest.mark.parametrize(("rate", "warns"), [(1e-4, True), (1e-2, False)])
def test_bf16_weights_that_are_too_coarse_for_their_updates_get_a_warning(tmp_path, capsys, rate, warns):
    """Near 1, bf16 has steps of 0.008."""
    options = {
        "model": lambda: nn.RMSNorm(5).bfloat16(),
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), rate),
        "step": lambda model, batch: {"loss": model(batch[0].bfloat16()).float()[:, 0]},
    }
    trainer(tmp_path, **options).fit()
    assert ("Warning: weight is bf16" in capsys.readouterr().out) == warns


@pytest.mark.parametrize(("seed", "settings", "warns"), [(7, {}, True), (0, {}, False), (7, {"seed": 0}, False)])
def test_the_script_s_own_seed_gets_a_warning_where_it_decides_nothing(tmp_path, capsys, seed, settings, warns):
    trainer(tmp_path, seed=3)  # an earlier Trainer's seed is not the script's
    torch.manual_seed(seed)
    trainer(tmp_path, **settings).fit()
    assert ("Write Config(seed=7)" in capsys.readouterr().out) == warns
