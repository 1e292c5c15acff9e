"""Schedulers of torch, timm and transformers, and intervals that do not fit them."""

import math

import pytest
import torch
from support import plain, toys
from torch.optim import lr_scheduler as schedulers

import lockstep


def rates(run_dir, **options):
    job = plain.job(log_every=1, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1), **options)
    toys.fit_until(5, run_dir, **job)
    toys.fit(run_dir, **job)
    return [row["lr"] for row in lockstep.Run(run_dir).metrics() if "lr" in row]


def timm(name, **options):
    return lambda optimizer: getattr(__import__("timm.scheduler").scheduler, name)(optimizer, **options)


def transformers(name, *arguments):
    return lambda optimizer: getattr(__import__("transformers"), name)(optimizer, *arguments)


def cosine(count):
    return [0.05 * (1 + math.cos(math.pi * at / count)) for at in range(count)]


@pytest.mark.parametrize(
    ("scheduler", "interval", "expected"),
    [
        (timm("CosineLRScheduler", t_initial=4), "epoch", [rate for rate in cosine(4) for _ in range(4)]),
        (timm("CosineLRScheduler", t_initial=16, t_in_epochs=False), "step", cosine(16)),
        (timm("StepLRScheduler", decay_t=2, decay_rate=0.5), "epoch", [0.1] * 8 + [0.05] * 8),
        (transformers("get_cosine_schedule_with_warmup", 2, 16), "step", [0, 0.05, *cosine(14)]),
        (transformers("get_constant_schedule_with_warmup", 4), "step", [0, 0.025, 0.05, 0.075, *[0.1] * 12]),
    ],
)
def test_other_libraries_schedulers_work_across_a_resume(tmp_path, capsys, scheduler, interval, expected):
    assert rates(tmp_path, scheduler=scheduler, scheduler_interval=interval, steps=16) == pytest.approx(expected)
    assert "Warning" not in capsys.readouterr().out


def test_timm_s_plateau_counts_its_bad_epochs_across_a_resume(tmp_path):
    plateau = timm("PlateauLRScheduler", decay_rate=0.5, patience_t=2, threshold=0.99, mode="min")
    job = {"scheduler": plateau, "val": plain.DATA, "eval_every": 2, "scheduler_interval": "step", "steps": 10}
    assert rates(tmp_path, **job) == [0.1] * 8 + [0.05] * 2


def warm_up(optimizer):
    return schedulers.LambdaLR(optimizer, lambda at: min(1, at / 10))


@pytest.mark.parametrize("length", [{"steps": 3}, {"epochs": 1}])
def test_a_rate_that_would_stay_zero_is_refused(tmp_path, length):
    with pytest.raises(lockstep.InputError, match=r"nothing would train\. Set scheduler_interval to step"):
        toys.trainer(tmp_path, **plain.job(scheduler=warm_up, **length))


def warnings_of(run_dir, capsys, **options):
    next(toys.trainer(run_dir, **options).steps())  # 16 steps an epoch
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize(
    ("scheduler", "options", "expected"),
    [
        (lambda o: schedulers.StepLR(o, 3), {"steps": 10}, "never in this run of 10 steps"),
        (warm_up, {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.LambdaLR(o, lambda at: 1 - at / 48), {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.CosineAnnealingLR(o, 48), {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.OneCycleLR(o, 0.1, 48), {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.LinearLR(o, 0.01, total_iters=25), {"epochs": 3}, "seems to count steps"),
        (transformers("get_linear_schedule_with_warmup", 0, 48), {"epochs": 3}, "counts steps"),
        (timm("CosineLRScheduler", t_initial=48, t_in_epochs=False), {"epochs": 3}, "counts steps"),
        (timm("CosineLRScheduler", t_initial=3), {"epochs": 3, "scheduler_interval": "step"}, "advances every step"),
        (lambda o: schedulers.CosineAnnealingLR(o, 3), {"epochs": 3, "scheduler_interval": "step"}, "every step"),
    ],
)
def test_an_interval_that_does_not_fit_is_said_before_training(tmp_path, capsys, scheduler, options, expected):
    (line,) = warnings_of(tmp_path, capsys, scheduler=scheduler, **options)
    assert expected in line


@pytest.mark.parametrize(
    ("scheduler", "epochs"),
    [
        (lambda o: schedulers.StepLR(o, 30), 1),
        (lambda o: schedulers.CosineAnnealingLR(o, 200), 2),
        (lambda o: schedulers.LambdaLR(o, lambda at: 0.95**at), 2),
        (lambda o: schedulers.LambdaLR(o, lambda at: min((at + 1) / 5, 1 - at / 30)), 30),
        (lambda o: schedulers.OneCycleLR(o, 0.1, 30), 30),
    ],
)
def test_a_schedule_by_epochs_gets_no_warning(tmp_path, capsys, scheduler, epochs):
    assert warnings_of(tmp_path, capsys, scheduler=scheduler, epochs=epochs) == []
