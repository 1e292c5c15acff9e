"""Several optimizers, phases, closures and batch_loss: against plain loops, and with equal bits after a kill."""

import sys

import pytest
import torch
from support import plain, toys
from support.cli import lockstep_here, succeeded
from support.step_kinds import (
    KINDS,
    Gan,
    Sam,
    Towers,
    contrast,
    critic_step,
    embed,
    generator_step,
    halving,
    lbfgs,
    muon_and_adamw,
    phases,
    with_everything,
)
from torch import nn

import lockstep
from lockstep import InputError, Phase


def test_several_optimizers_share_one_loss_and_one_clipping(tmp_path):
    model = plain.seeded()
    optimizers, norms = muon_and_adamw(model), []
    schedules = list(map(halving, optimizers))
    for number, batch in enumerate(plain.batches(8), 1):
        plain.backward(model, batch)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        for part in optimizers + (schedules if number % 4 == 0 else []):
            part.step()
    job = plain.job(optimizer=muon_and_adamw, scheduler=halving, clip_grad_norm=0.5, log_every=1)
    trainer = toys.trainer(tmp_path, **job)
    trainer.fit()
    plain.assert_close(tmp_path, model)
    rows = lockstep.Run(tmp_path).metrics()
    assert [(row["lr"], row["lr/1"]) for row in rows[3:5]] == [(0.1, 0.01), (0.05, 0.005)]
    assert [row["grad_norm"] for row in rows] == pytest.approx(norms, rel=1e-4)
    assert [type(optimizer).__name__ for optimizer in trainer.optimizer] == ["Muon", "AdamW"]


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (2, "ddp")])
def test_phases_run_in_order_and_change_only_their_own_parameters(tmp_path, nproc, strategy):
    model, losses = plain.seeded(Gan), []
    critic, generator = (phase.optimizer(model) for phase in phases().values())
    schedule = halving(generator)
    for number, batch in enumerate(plain.batches(8), 1):
        losses.append(plain.backward(model, batch, critic_step).item())
        nn.utils.clip_grad_norm_(model.critic.parameters(), 0.3)
        critic.step()
        if number % 2 == 0:
            plain.backward(model, batch, generator_step)
            nn.utils.clip_grad_norm_(model.generator.parameters(), 0.3)
            generator.step()
            schedule.step()
    options = {"val": plain.DATA, "clip_grad_norm": 0.3, "scheduler_interval": "step", "strategy": strategy}
    summary = toys.fit(tmp_path, nproc, **plain.job(model=Gan, phases=phases(), **options))
    plain.assert_close(tmp_path, model)
    run = lockstep.Run(tmp_path)
    assert list(run.losses().values()) == pytest.approx(losses, abs=1e-5)
    row = next(row for row in run.metrics() if row["split"] == "train")
    assert (row["critic/lr"], row["generator/lr"]) == (0.01, 0.025) and row["generator/loss"] > 0
    expected = generator_step(model, (plain.X, plain.Y))["loss"].mean().item()
    assert summary["metrics"]["val"]["generator/loss"] == pytest.approx(expected, abs=1e-5)
    assert summary["best"]["metric"] == "critic/loss"


def test_phases_get_the_same_batch_and_their_own_draws(tmp_path):
    seen = {"a": [], "b": []}

    def phase(name):
        def step(model, batch):
            seen[name].append((batch[0].tolist(), torch.rand(()).item()))
            return plain.step(model, (batch[0].mul_(2), batch[1]))

        return Phase(step, plain.sgd)

    data = lockstep.Tensors(plain.X, plain.Y, transform=lambda x, y: (x + torch.randn_like(x), y))
    for train in (data, [data[number] for number in range(48)]):
        trainer = toys.trainer(
            tmp_path, **plain.job(phases={name: phase(name) for name in seen}, train=train, fresh=True)
        )
        trainer.fit()
    for (ours, our_draw), (theirs, their_draw) in zip(*seen.values(), strict=True):
        assert ours == theirs and our_draw != their_draw
    assert list(trainer.optimizer) == ["a", "b"]


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (2, "ddp")])
@pytest.mark.parametrize("make", [lambda model: Sam(model.parameters()), lbfgs], ids=["SAM", "L-BFGS"])
def test_a_closure_runs_the_whole_batch_again(tmp_path, make, nproc, strategy):
    optimizer = make(model := plain.seeded())
    for batch in plain.batches(3):
        plain.backward(model, batch)
        optimizer.step(lambda batch=batch: plain.backward(model, batch))
    toys.fit(tmp_path, nproc, **plain.job(optimizer=make, steps=3, strategy=strategy))
    plain.assert_close(tmp_path, model)


def test_an_optimizer_that_only_accepts_a_closure_is_not_given_one(tmp_path):
    from timm.optim import Lion

    calls = []
    step = lambda model, batch: calls.append(1) or plain.step(model, batch)  # noqa: E731
    toys.fit(tmp_path, **plain.job(optimizer=lambda model: Lion(model.parameters()), step=step))
    assert len(calls) == 8 * 3


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (4, "exact"), (2, "ddp")])
def test_batch_loss_gives_the_gradient_of_the_whole_batch(tmp_path, capfd, nproc, strategy):
    model, losses = plain.seeded(Towers), []
    optimizer = plain.sgd(model)
    for batch in plain.batches(8):
        losses.append(plain.backward(model, batch, lambda *both: contrast(model, embed(*both))).item())
        optimizer.step()
    val = lockstep.Tensors(plain.X[:29], plain.Y[:29])
    job = plain.job(model=Towers, step=embed, batch_loss=contrast, val=val, strategy=strategy)
    scores = toys.fit(tmp_path, nproc, **job)["metrics"]["val"]
    plain.assert_close(tmp_path, model)
    assert list(lockstep.Run(tmp_path).losses().values()) == pytest.approx(losses, abs=1e-5)
    parts = zip(plain.X[:29].split(12), plain.Y[:29].split(12), strict=True)
    expected = sum(contrast(model.eval(), embed(model, part))["loss"].item() * len(part[1]) for part in parts) / 29
    assert (scores["loss"], scores["count"]) == (pytest.approx(expected, abs=1e-5), 29)
    assert nproc > 3 or "Warning" not in capfd.readouterr().out


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_equal_bits_on_three_ranks_after_a_kill(tmp_path, kind):
    job = with_everything(kind)
    toys.fit(tmp_path / "a", **job)
    plain.killed_after(6, lambda: toys.trainer(tmp_path / "b", **job), nproc=3)
    toys.fit(tmp_path / "b", 2, **job)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert [launch["outside_promise"] for launch in lockstep.Run(tmp_path / "b").launches()] == [[], []]


@pytest.mark.parametrize("kind", ["Muon", "phases", "SAM", "batch_loss"])
@pytest.mark.usefixtures("forked_replays")
def test_each_kind_is_verified(tmp_path, capfd, kind):
    toys.fit(tmp_path, 3, **with_everything(kind))
    succeeded(lockstep_here(capfd, "verify", tmp_path, "--", sys.executable, "-m", "support.step_kinds", kind, "other"))


NOT_SHARDED = {"Muon": "Muon", "phases": "phases", "SAM": "Sam", "L-BFGS": "LBFGS", "batch_loss": "batch_loss"}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_exact_result_under_another_strategy_or_is_refused(tmp_path, capfd, kind, strategy):
    job = with_everything(kind, precision="fp32", steps=3, batch_size=16)
    if kind == "L-BFGS":
        job["clip_grad_norm"] = None  # it diverges on clipped gradients, which magnifies any rounding
    if strategy == "fsdp" and kind in NOT_SHARDED:
        with pytest.raises(InputError, match=f"{NOT_SHARDED[kind]}.*--strategy exact"):
            toys.trainer(tmp_path, **job, strategy=strategy)
        return
    ours, exact = toys.fit(tmp_path / "a", 3, **job, strategy=strategy), toys.fit(tmp_path / "b", **job)
    tolerance = 2e-3 if kind == "Muon" else 1e-5  # it rounds its gradient to bf16
    assert ours["metrics"]["val"] == pytest.approx(exact["metrics"]["val"], abs=tolerance)
    for which in ("last", "ema"):
        weights = (lockstep.Run(tmp_path / name).weights(which) for name in "ab")
        torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["Muon", "phases", "SAM", "batch_loss"])
def test_each_kind_in_half_precision_follows_its_fp32_run_or_is_refused(tmp_path, kind, precision):
    job = with_everything(kind, precision=precision, steps=30, checkpoint_every=100)
    if (kind, precision) == ("SAM", "fp16"):
        with pytest.raises(InputError, match=r"Sam needs a closure.*bf16"):
            toys.trainer(tmp_path, **job).fit()
        return
    half, full = toys.fit(tmp_path / "a", **job), toys.fit(tmp_path / "b", **job | {"precision": "fp32"})
    assert half["weights_sha256"] != full["weights_sha256"]
    assert half["best"]["value"] == pytest.approx(full["best"]["value"], rel=0.15)


def with_rows(change):
    return {"model": Towers, "batch_loss": contrast, "step": lambda *both: change(embed(*both))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": phases(), "step": plain.step}, "Both phases and step"),
        ({"phases": dict(reversed(phases().items()))}, "must run on every step"),
        ({"phases": {"a": plain.step}}, "lockstep.Phase"),
        ({"phases": phases(), "batch_loss": contrast}, "batch_loss does not work with phases"),
        ({"phases": phases(), "model": Gan, "strategy": "fsdp"}, "phases does not work with fsdp"),
        (
            {"phases": {"a": Phase(plain.step, lambda model: [plain.sgd(model), plain.sgd(model[2])])}},
            "2.weight is in two",
        ),
        ({"optimizer": lambda model: [lbfgs(model[0]), plain.sgd(model[2])]}, "only optimizer"),
        ({"optimizer": lambda model: {"a": plain.sgd(model)}}, "use phases="),
        (with_rows(lambda rows: rows | {"scale": torch.ones(())}), r"output\['scale'\] has the shape \(\) for 4"),
        (with_rows(lambda rows: rows | {"text": rows["text"].repeat(2, 1)}), r"\(8, 4\) for 4 examples"),
        (with_rows(lambda rows: rows | {"wide": torch.ones(4, torch.randint(1, 99, ()))}), r"\['wide'\] differs"),
        (with_rows(lambda rows: rows) | {"batch_loss": lambda model, rows: rows["text"].sum()}, "batch_loss returned"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        job = plain.job(**options)
        arguments = {name: job.pop(name) for name in list(job) if name not in lockstep.Config.__annotations__}
        lockstep.Trainer(lockstep.Config(run_dir=tmp_path / "run", device="cpu", **job), **arguments).fit()
    assert not list(tmp_path.iterdir())
