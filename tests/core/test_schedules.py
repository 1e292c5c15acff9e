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


def build(run_dir, scheduler, **settings):
    """16 steps an epoch."""
    return lockstep.Trainer(
        lockstep.Config(run_dir=run_dir, batch_size=3, trackers=(), **settings),
        **{"model": plain.network, "step": plain.step, "optimizer": plain.sgd, "train": plain.DATA},
        scheduler=scheduler,
        validate=lambda trainer: {"loss": 1 / trainer.step, "accuracy": trainer.step / 100},
    )


@pytest.mark.parametrize(
    ("scheduler", "options", "expected"),
    [
        (lambda o: schedulers.StepLR(o, 3), {"steps": 100}, "length is given in steps"),
        (warm_up, {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.LambdaLR(o, lambda at: 1 - at / 48), {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.CosineAnnealingLR(o, 48), {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.OneCycleLR(o, 0.1, 48), {"epochs": 3}, "seems to count steps"),
        (lambda o: schedulers.LinearLR(o, 0.01, total_iters=25), {"epochs": 3}, "seems to count steps"),
        (transformers("get_linear_schedule_with_warmup", 0, 48), {"epochs": 3}, "seems to count steps"),
        (timm("CosineLRScheduler", t_initial=48, t_in_epochs=False), {"epochs": 3}, "seems to count steps"),
    ],
)
def test_an_unset_interval_is_asked_for_where_it_may_be_steps(tmp_path, scheduler, options, expected):
    with pytest.raises(lockstep.InputError, match=expected):
        build(tmp_path, scheduler, **options)
    for answer in ("step", "epoch"):
        assert build(tmp_path, scheduler, scheduler_interval=answer, **options).config.scheduler_interval == answer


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
def test_a_schedule_by_epochs_is_not_questioned(tmp_path, scheduler, epochs):
    assert build(tmp_path, scheduler, epochs=epochs).config.scheduler_interval == "epoch"


def test_a_plateau_is_not_questioned(tmp_path):
    assert build(tmp_path, schedulers.ReduceLROnPlateau, steps=100).config.scheduler_interval == "epoch"


def taking(parameter, given):
    step = eval(f"lambda self, {parameter}: given.append({parameter})", {"given": given})
    return lambda optimizer: type("Mine", (), {"step": step, "state_dict": lambda self: {}, "load_state_dict": None})()


@pytest.mark.parametrize(
    ("parameter", "expected"), [("epoch", [1, 2]), ("val_loss", [1 / 16, 1 / 32]), ("accuracy", [0.16, 0.32])]
)
def test_a_scheduler_is_given_what_its_parameter_names(tmp_path, parameter, expected):
    given = []
    build(tmp_path, taking(parameter, given), epochs=2, best_metric="accuracy").fit()
    assert given == expected


@pytest.mark.parametrize("parameter", ["metric", "progress"])
def test_a_scheduler_s_parameter_that_could_be_either_is_refused(tmp_path, parameter):
    with pytest.raises(lockstep.InputError, match="cannot tell what to give it"):
        build(tmp_path, taking(parameter, []), epochs=2, best_metric="accuracy")
