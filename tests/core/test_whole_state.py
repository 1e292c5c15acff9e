"""A resume, and every weights file, holds all the state. What cannot be kept is refused."""

import os
import shutil
import signal

import pytest
import torch
from support import plain, toys
from torch import nn, optim

import lockstep


def assert_resumes_exactly(tmp_path, **options):
    job = plain.job(checkpoint_every=2, steps=12, val=plain.DATA) | options
    toys.fit(tmp_path / "a", **job)
    plain.killed_after(6, lambda: toys.trainer(tmp_path / "b", **job))
    toys.fit(tmp_path / "b", 3, **job)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


class Halving:
    def __init__(self, optimizer):
        self.groups, self.first, self.calls = optimizer.param_groups, optimizer.param_groups[0], 0

    def step(self):
        self.calls += 1
        self.groups[0]["lr"], self.first["momentum"] = 0.1 / 2**self.calls, 0.5 / self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_a_scheduler_that_keeps_the_groups_still_sets_the_rate(tmp_path):
    assert_resumes_exactly(tmp_path, scheduler=Halving, steps=16, log_every=4)
    assert [row["lr"] for row in lockstep.Run(tmp_path / "b").metrics() if "lr" in row] == [0.1, 0.05, 0.025, 0.0125]


class Both(optim.Optimizer):
    """It has no state_dict of its own, and keeps its state everywhere but in `state`."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.0})
        self.masters = [parameter.detach().clone() for parameter in model[2].parameters()]
        self.parts = {"body": optim.Adam(model[0].parameters(), 0.01), "head": optim.SGD(self.masters, 0.1, 0.9)}
        self.head, self.count = list(model[2].parameters()), 0
        self.slow = {parameter: parameter.detach().clone() for parameter in model[0].parameters()}

    @torch.no_grad()
    def step(self):
        for master, parameter in zip(self.masters, self.head, strict=True):
            master.grad = parameter.grad
        for part in self.parts.values():
            part.step()
        torch._foreach_copy_(self.head, self.masters)
        self.count += 1
        for parameter, slow in self.slow.items() if self.count % 3 == 0 else ():
            parameter.copy_(slow.lerp_(parameter, 0.5))


def from_timm(name):
    from timm.optim import create_optimizer_v2

    return lambda model: create_optimizer_v2(model, name, lr=0.01)


def adafactor(model):
    from transformers import Adafactor

    return Adafactor(model.parameters())


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda m: Both(m),
        adafactor,
        "lookahead_adamw",
        "madgrad",
        "kron",
        lambda m: optim.Adam(m.parameters(), torch.tensor(0.01)),
    ],
    ids=["wrapper", "transformers' Adafactor", "Lookahead", "MADGRAD", "Kron", "a tensor for the rate"],
)
def test_all_of_an_optimizer_s_state_is_restored(tmp_path, optimizer, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)  # Kron would compile its parts
    assert_resumes_exactly(tmp_path, optimizer=from_timm(optimizer) if isinstance(optimizer, str) else optimizer)


def test_a_schedule_free_optimizer_validates_and_publishes_its_own_weights(tmp_path):
    from schedulefree import AdamWScheduleFree

    def make(model):
        return AdamWScheduleFree(model.parameters(), lr=0.1)

    (optimizer := make(model := plain.seeded())).train()
    for batch in plain.batches(12):
        plain.backward(model, batch)
        optimizer.step()
    optimizer.eval()
    assert_resumes_exactly(tmp_path, optimizer=make)
    trainer = toys.trainer(tmp_path / "c", **plain.job(optimizer=make, steps=12, val=plain.DATA, eval_every=1))
    summary = trainer.fit()
    assert summary["weights_sha256"] == lockstep.Run(tmp_path / "a").summary["weights_sha256"]
    assert summary["metrics"]["val"]["loss"] == pytest.approx(
        plain.backward(model, (plain.X, plain.Y)).item(), abs=1e-5
    )
    plain.assert_close(tmp_path / "a", model)
    plain.assert_close(tmp_path / "a", trainer.model)


def test_the_average_of_a_killed_run_is_the_newest_checkpoint_s(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1))
        model[1].weight = model[0].weight
        return model

    job = plain.job(model=tied, ema=0.5, checkpoint_every=10, optimizer=lambda model: optim.Adam(model.parameters()))
    toys.fit(tmp_path / "a", **job | {"steps": 20})
    toys.fit_until(5, tmp_path / "b", **job)
    plain.killed_after(25, lambda: toys.trainer(tmp_path / "b", **job | {"steps": 30}))
    torch.testing.assert_close(*(lockstep.Run(tmp_path / name).weights() for name in "ab"), atol=0, rtol=0)


class Labelled(nn.Linear):
    def __init__(self):
        super().__init__(5, 1)
        self.seen = {"steps": 0, "table": torch.zeros(2)}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_extra_state_is_in_the_last_best_and_averaged_weights(tmp_path):
    def val_step(model, batch, step_number):
        return {"loss": (step_number - 4.0).abs(), "seen": model.seen["steps"]}

    trainer = toys.trainer(tmp_path / "a", **plain.job(model=Labelled, val=plain.DATA, val_step=val_step, ema=0.5))
    for progress in trainer.steps():
        trainer.model.seen = {"steps": progress.step, "table": torch.full((2,), progress.step)}
    for which, steps in (("last", 8), ("ema", 8), ("best", 3)):
        (model := Labelled()).load_state_dict(lockstep.Run(tmp_path / "a").weights(which))
        assert (model.seen["steps"], model.seen["table"].tolist()) == (steps, [steps] * 2)
    assert [trainer.evaluate(weights=which)["seen"] for which in ("best", "last")] == [3, 8]
    assert toys.trainer(tmp_path / "b", **plain.job(model=Labelled, init_from=tmp_path / "a")).model.seen["steps"] == 8


def run_with(body, folder, **options):
    trainer = toys.trainer(folder, **options)
    for progress in trainer.steps():
        body(trainer, progress)


def test_the_body_s_draws_are_the_same_after_a_signal_in_a_validation(tmp_path):
    def body(trainer, progress):
        trainer.model[5].bias.data += 0.01 * torch.randn(3)

    def step(model, batch):
        if not model.training:
            os.kill(os.getpid(), signal.SIGTERM)
        return toys.classify(model, batch)

    run_with(body, tmp_path / "a")
    with pytest.raises(SystemExit):
        run_with(body, tmp_path / "b", step=step)
    run_with(body, tmp_path / "b")
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


def test_what_the_body_sets_on_a_module_is_restored(tmp_path):
    def body(trainer, progress):
        if progress.step % 5 == 0:
            trainer.model[4].p, trainer.model[1].momentum = progress.step / 40, None

    run_with(body, tmp_path / "a")
    run_with(body, tmp_path / "b", steps=7)
    run_with(body, tmp_path / "b")
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


def test_state_that_differs_between_ranks_is_refused(tmp_path, capfd):
    def body(trainer, progress):
        teacher.bias.data += trainer.rank

    teacher = nn.Linear(1, 1)
    with pytest.raises(SystemExit, match="2"):
        lockstep.launch(lambda: run_with(body, tmp_path, state={"teacher": teacher}, steps=3), nproc=2)
    assert "state['teacher'] differs between the ranks" in capfd.readouterr().err


SCRIPT = """
def penalty(model):
    return {}
def step(model, batch):  # {}
    return {{"loss": (model(batch[0])[:, 0] - batch[1]) ** 2 + penalty(model)}}
"""


def test_an_edited_step_is_refused_but_not_an_edit_elsewhere(tmp_path, capsys):
    def fit(*blanks):
        exec(compile(SCRIPT.format(*blanks), str(tmp_path / "train.py"), "exec"), script := {})
        toys.trainer(tmp_path / "run", **plain.job(step=script["step"])).fit()
        return capsys.readouterr().out

    assert "Warning" not in fit(0, "a comment") + fit(0, "another comment\n\n")
    with pytest.raises(lockstep.InputError, match="another loss or gradient"):
        fit(1, "")


def adapted():
    model = nn.Sequential(nn.Linear(5, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 1))
    model[:2].requires_grad_(False)
    return model


def test_frozen_weights_are_stored_once(tmp_path):
    from safetensors.torch import load_file

    job = plain.job(
        model=adapted, val=plain.DATA, checkpoint_every=2, optimizer=lambda m: optim.Adam(m[2].parameters())
    )
    assert_resumes_exactly(tmp_path, **job)
    size = sum(path.stat().st_size for path in tmp_path.glob("b/checkpoints/**/*"))
    assert 4.0e6 < size < 4.2e6 and len(lockstep.Run(tmp_path / "b").checkpoints()) == 3
    for name in ("model", "best"):
        adapted().load_state_dict(load_file(tmp_path / f"b/{name}.safetensors"))

    shutil.copytree(tmp_path / "a", tmp_path / "c")
    for path in (*tmp_path.glob("c/checkpoints/frozen-*"), *tmp_path.glob("c/*.safetensors")):
        path.unlink()
    assert len({toys.fit(tmp_path / name, **job | {"steps": 10})["weights_sha256"] for name in "ac"}) == 1


def test_a_wrapper_with_one_state_dict_in_it_starts_a_run(tmp_path):
    torch.save({"MODEL_STATE": (model := plain.network()).state_dict(), "EPOCHS_RUN": 3}, tmp_path / "one.pt")
    trainer = toys.trainer(tmp_path / "a", **plain.job(init_from=tmp_path / "one.pt"))
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    torch.save({"student": model.state_dict(), "teacher": model.state_dict()}, tmp_path / "two.pt")
    with pytest.raises(lockstep.InputError, match=r"several state dicts: \['student'\], \['teacher'\]"):
        toys.trainer(tmp_path / "b", **plain.job(init_from=tmp_path / "two.pt"))
