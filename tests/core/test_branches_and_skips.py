"""Changing a run: branches, kept checkpoints and skipped steps."""

import json
import math
import os
import re
import shlex
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plain, toys
from torch import nn
from torch.optim import lr_scheduler as schedulers

import lockstep
from lockstep import InputError, Phase
from lockstep.data.order import Order
from lockstep.errors import RunError
from lockstep.job.advice import Advice

PARENT = {"ema": 0.9, "keep_every": 6, "keep_checkpoints": 1, "scheduler": lambda o: schedulers.StepLR(o, 1, 0.5)}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    toys.fit(folder := tmp_path_factory.mktemp("runs") / "a", **PARENT, checkpoint_every=5)
    return folder


def steps_of(run_dir):
    return [int(path.name[5:]) for path in lockstep.Run(run_dir).checkpoints()]


@pytest.mark.parametrize(("eval_every", "validations"), [(2, 3), (None, 2)])
def test_a_new_plateau_schedule_sees_the_scheduled_validations_of_all_ancestors(
    tmp_path, capsys, eval_every, validations
):
    def train(name, steps, lr=1.0, **settings):
        settings |= {"batch_size": 1, "scheduler_interval": "step", "eval_every": eval_every, "trackers": ()}
        trainer = lockstep.Trainer(
            lockstep.Config(run_dir=tmp_path / name, steps=steps, **settings),
            model=toys.Scalar,
            step=lambda model, batch: {"loss": model.w * batch[0]},
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr),
            scheduler=lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
            train=lockstep.Tensors(torch.ones(3)),
            validate=lambda trainer: {"loss": 1.0},  # each but the first halves the rate
        )
        rate = trainer.optimizer.param_groups[0]["lr"]
        trainer.fit()
        return rate

    train("a", 1), train("a", 4), train("b", 7, branch_from=f"{tmp_path}/a")  # each ends with a validation
    assert train("c", 8, lr=8.0, branch_from=f"{tmp_path}/b") == 8 * 0.5 ** (validations - 1)
    assert "Warning" not in capsys.readouterr().out
    shutil.rmtree(tmp_path / "a")
    train("d", 8, lr=8.0, branch_from=f"{tmp_path}/b")
    assert "has not seen the validations up to step 4" in capsys.readouterr().out


def test_keep_every_writes_checkpoints_that_are_never_pruned(parent, tmp_path):
    assert steps_of(parent) == [6, 12, 18, 20]
    toys.fit(shutil.copytree(parent, tmp_path / "a"), **PARENT | {"keep_every": None, "steps": 25})
    assert steps_of(tmp_path / "a") == [6, 12, 18, 25]
    at_12 = toys.fit(tmp_path / "b", **PARENT, steps=12) and lockstep.Run(tmp_path / "b")
    for which in ("last", "ema"):
        torch.testing.assert_close(lockstep.Run(parent).weights(which, step=12), at_12.weights(which), atol=0, rtol=0)


def test_an_unchanged_branch_has_its_parent_s_bits_and_then_needs_no_parent(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "a")
    before, options = toys.contents(copy), PARENT | {"branch_from": f"{copy}@6"}
    toys.fit_until(9, tmp_path / "b", 3, **options)
    assert toys.contents(copy) == before
    shutil.rmtree(copy)
    toys.fit(tmp_path / "b", 2, **options)
    ours, theirs = toys.outcome(tmp_path / "b"), toys.outcome(parent)
    assert theirs.pop("metrics.jsonl").endswith(ours.pop("metrics.jsonl"))
    assert theirs.pop("losses.csv").splitlines()[7:] == ours.pop("losses.csv").splitlines()[1:]
    assert ours == theirs
    branch = json.loads((tmp_path / "b/run.json").read_text())["branch"]
    assert branch == {"parent": str(copy), "parent_id": lockstep.Run(parent).id, "step": 6, "changes": []}


def test_a_branch_takes_the_new_rate_schedule_clipping_and_batch_size_at_that_step(tmp_path, capsys):
    toys.fit(tmp_path / "a", **plain.job(steps=6, scheduler=lambda optimizer: schedulers.StepLR(optimizer, 9)))
    optimizer = plain.sgd(model := plain.seeded())
    for batch in plain.batches(6):
        plain.backward(model, batch)
        optimizer.step()
    # The second epoch has 24 samples left. The new schedule halves the rate 0.04 after each epoch.
    for start, rate in ((24, 0.02), (32, 0.02), (40, 0.02), *((start, 0.01) for start in range(0, 48, 8))):
        optimizer.param_groups[0]["lr"] = rate
        plain.backward(model, (plain.X[start : start + 8], plain.Y[start : start + 8]))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    job = plain.job(
        branch_from=tmp_path / "a", epochs=3, batch_size=8, clip_grad_norm=0.1,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.04, momentum=0.5),
        scheduler=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5),
    )  # fmt: skip
    toys.fit_until(8, tmp_path / "b", **job)
    assert toys.fit(tmp_path / "b", 2, **job)["step"] == 15
    plain.assert_close(tmp_path / "b", model)
    said = capsys.readouterr().out
    assert re.search("Changed: batch_size was 12 and is now 8;.*lr was 0.1 and is now 0.04", said)
    assert said.count("0.1 and is now 0.04") == 1 and "base_lrs" not in said
    assert re.search(r"Training \S+ from step \d+ of 15", said)


def test_a_branch_records_new_skips_and_edited_code(tmp_path):
    def step(model, batch):
        return plain.step(model, batch)

    toys.fit(tmp_path / "a", **plain.job(step=step, keep_every=4, skip_steps=(2, 5)))

    def step(model, batch):
        return {"loss": plain.step(model, batch)["loss"].sqrt()}

    toys.fit(tmp_path / "b", **plain.job(step=step, branch_from=f"{tmp_path}/a@4", skip_steps=(6,)))
    skips, code = json.loads((tmp_path / "b/run.json").read_text())["branch"]["changes"]
    assert skips == "skip_steps was [5] and is now [6]" and "another loss or gradient" in code


@given(st.integers(8, 60), st.integers(1, 8), st.integers(1, 8), st.integers(0, 40), st.booleans())
def test_a_branch_with_another_batch_size_reads_on_from_the_same_sample(length, before, after, step, drop_last):
    old = Order(length, before, before, drop_last=drop_last)
    new = Order(length, after, after, drop_last=drop_last, origin=(place := old.place(step)))
    end = new.steps_until(place.epoch + 1)
    read = [index for number in range(step, end) for index in new.batch(number).micro_batches[0].indices]
    rest = list(old.batch(step).micro_batches[0].order[place.start :])
    assert read == (rest[: len(rest) // after * after] if drop_last else rest)
    assert (new.batch(end).epoch, new.batch(end).micro_batches[0].start) == (place.epoch + 2, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda a: {"branch_from": f"{a}@7"}, "no checkpoint of step 7.*6, 12, 18, 20"),
        (lambda a: {"branch_from": f"{a}-typo"}, "does not exist"),
        (lambda a: {"branch_from": a, "model": lambda: nn.Linear(3, 3)}, "parent's model"),
        (lambda a: {"branch_from": a, "optimizer": toys.plain_sgd}, "AdamW with groups.* and is now SGD"),
        (lambda a: {"branch_from": a, "run_dir": a, "fresh": True}, "parent's folder"),
        (lambda a: {"branch_from": a, "steps": 19}, "would start at step 20"),
        (lambda a: {"branch_from": f"{a}@6", "skip_steps": [6]}, "already done"),
        (lambda a: {"run_dir": a, "skip_steps": [13]}, r"already done.*@12"),
        (lambda a: {"skip_steps": [21]}, "ends at step 20"),
    ],
)
def test_bad_input_touches_no_folder(parent, tmp_path, options, message):
    before = toys.contents(parent)
    with pytest.raises(InputError, match=message):
        toys.trainer(**PARENT | {"run_dir": tmp_path / "b"} | options(parent)).fit()
    assert toys.contents(parent) == before and not list(tmp_path.iterdir())


def test_the_command_s_advice_is_a_command(parent, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/bin/lockstep", "train", "digits", "--run_dir=x y", "--fresh", "--lr", "1"])
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    advice = Advice(lockstep.Config(run_dir=parent, skip_steps=[3], fresh=True))
    branch = shlex.split(advice.branch(before=18))
    assert branch[:-1] == ["lockstep", "train", "digits", "--lr", "1", "--branch-from", f"{parent}@12", "--run-dir"]
    assert advice.skipping(21) == "lockstep train digits '--run_dir=x y' --lr 1 --skip-steps 3 21"


def test_a_skipped_step_equals_a_plain_loop_that_leaves_its_batch_out(tmp_path):
    def network():
        return nn.Sequential(plain.network(), nn.BatchNorm1d(1))

    model = plain.seeded(network)
    schedule = schedulers.ExponentialLR(optimizer := plain.sgd(model), 0.9)
    for number, batch in enumerate(plain.batches(8), 1):
        if number not in (3, 7):
            plain.backward(model, batch)
            optimizer.step()
        schedule.step()
    job = plain.job(model=network, scheduler=lambda o: schedulers.ExponentialLR(o, 0.9), scheduler_interval="step")
    toys.fit_until(5, tmp_path, **job | {"micro_batch_size": 12, "skip_steps": (3,)})
    summary = toys.fit(tmp_path, **job | {"micro_batch_size": 12, "skip_steps": (3, 7)})
    plain.assert_close(tmp_path, model)
    assert summary["skipped_steps"] == [
        step for step, loss in lockstep.Run(tmp_path).losses().items() if math.isnan(loss)
    ]
    assert summary["skipped_steps"] == [3, 7]


def spoiling(at, how):
    def step(model, batch, step_number):
        loss = toys.classify(model, batch)["loss"]
        if model.training:
            bad = sum(step_number + 1 == number for number in at)
            loss = loss + (torch.where(bad > 0, math.nan, 0.0) if how == "loss" else (loss * 0 + 1 - bad).sqrt() - 1)
        return {"loss": loss}

    return step


def two_phases(step):
    return {
        "head": Phase(toys.classify, lambda model: torch.optim.Adam(model[5].parameters())),
        "body": Phase(step, lambda model: torch.optim.Adam(model[:5].parameters())),
    }


@pytest.mark.parametrize(
    ("how", "nproc", "options"),
    [("loss", 3, {}), ("gradient", 1, {}), ("loss", 1, {"precision": "fp16"}), ("gradient", 2, {"phases": two_phases})],
)
def test_skipping_what_is_not_finite_equals_listing_it(tmp_path, how, nproc, options):
    step = spoiling([1, 4, 5], how)
    job = {"phases": two_phases(step)} if "phases" in options else {"step": step, **options}
    toys.fit(tmp_path / "a", skip_steps=(1, 4, 5), ema=0.9, steps=8, **job)
    toys.fit(tmp_path / "b", nproc, on_nonfinite="skip", ema=0.9, steps=8, **job)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


@pytest.mark.parametrize(
    ("at", "steps", "message"), [(range(5, 99), 90, "20 steps from step 5"), (range(9), 3, "3 steps")]
)
def test_a_run_that_does_nothing_but_skip_stops(tmp_path, at, steps, message):
    with pytest.raises(RunError, match=f"All {message}.* nothing but skip"):
        toys.trainer(tmp_path, step=spoiling(at, "loss"), on_nonfinite="skip", steps=steps).fit()


def test_listed_steps_do_not_count_as_doing_nothing_but_skip(tmp_path):
    job = {"step": spoiling([2, 30], "loss"), "on_nonfinite": "skip", "skip_steps": range(3, 30), "steps": 31}
    assert toys.fit(tmp_path, **job)["skipped_steps"] == list(range(2, 31))


def test_an_fp16_run_whose_gradient_is_never_finite_again_stops(tmp_path):
    def step(model, batch, step_number):
        loss = plain.step(model, batch)["loss"]
        return {"loss": loss + (loss * 0 + (step_number < 30)).sqrt()}

    job = plain.job(step=step, precision="fp16", steps=200, keep_every=10)
    with pytest.raises(RunError, match=r"(?s)from step 31 on.*nothing but skip.*--step 31.*@30"):
        toys.trainer(tmp_path, **job).fit()


class LookingAhead(torch.optim.SGD):
    """As SAM does, it steps by the gradient at other weights: here, at their negative."""

    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        weight.data.neg_()
        closure()
        weight.data.neg_()
        super().step()


def test_on_nonfinite_covers_a_closures_pass(tmp_path):
    def step(model, batch, step_number):
        return {"loss": -model.w * batch[0] * (math.nan if step_number == 1 and model.w < 0 else 1)}

    job = {"model": toys.Scalar, "step": step, "train": lockstep.Tensors(torch.ones(6)), "steps": 3, "ema": 0.5}
    job |= {"val": None, "optimizer": lambda model: LookingAhead(model.parameters(), 1, momentum=0.5)}
    assert toys.fit(tmp_path / "skip", 3, **job, on_nonfinite="skip")["skipped_steps"] == [2]
    weights = [lockstep.Run(tmp_path / "skip").weights(which)["w"].item() for which in ("last", "ema")]
    toys.fit(tmp_path / "listed", **job, skip_steps=(2,))
    assert weights == [1 + 1.5, lockstep.Run(tmp_path / "listed").weights("ema")["w"].item()]
    with pytest.raises(RunError, match="at step 2"):
        toys.trainer(tmp_path / "stop", **job).fit()
