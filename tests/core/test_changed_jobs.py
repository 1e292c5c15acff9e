"""The same command never passes off an old run as a new one, and a resume keeps all of a model's state."""

import collections

import numpy as np
import pytest
import torch
from support import plain, toys
from torch import nn

import lockstep


def scaled(factor):
    return lambda model, batch: {"loss": factor * plain.step(model, batch)["loss"]}


class Steeper(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


def with_other_gradient(model, batch):
    return {"loss": Steeper.apply(plain.step(model, batch)["loss"])}


def by_rows(temperature):
    return {
        "step": lambda model, batch: model(batch[0]),
        "batch_loss": lambda model, rows: {"loss": (rows / temperature).logsumexp(0)[0]},
    }


def noisy(strength):
    return lockstep.Tensors(plain.X, plain.Y, transform=lambda x, y: (x + strength * torch.randn_like(x), y))


EDITS = {
    "a closed-over value": ({"step": scaled(1)}, {"step": scaled(1.001)}),
    "only the gradient": ({}, {"step": with_other_gradient}),
    "a batch_loss": (by_rows(1), by_rows(2)),
    "an augmentation": ({"train": noisy(0.1)}, {"train": noisy(0.2)}),
    "under ddp": ({"strategy": "ddp"}, {"strategy": "ddp", "step": scaled(2)}),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("steps", [4, 8], ids=["finished", "unfinished"])
def test_a_job_that_now_computes_something_else_is_refused(tmp_path, name, steps):
    before, after = EDITS[name]
    toys.fit(tmp_path, **plain.job(steps=4) | before)
    untouched = toys.contents(tmp_path)
    with pytest.raises(lockstep.InputError, match=r"(?s)cannot resume: .*branch_from=.*fresh=True"):
        toys.trainer(tmp_path, **plain.job(steps=steps) | after).fit()
    assert toys.contents(tmp_path) == untouched


@pytest.mark.parametrize("strategy", ["exact", "fsdp"])
def test_it_is_refused_on_other_ranks_too_and_both_ways_on_work(tmp_path, capfd, strategy):
    toys.fit(tmp_path / "run", 3, **plain.job(steps=4, strategy=strategy))
    changed = plain.job(step=scaled(2), strategy=strategy)
    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path / "run", 2, **changed)
    assert ended.value.code == 2
    assert toys.fit(tmp_path / "branch", **changed, branch_from=f"{tmp_path / 'run'}@4")["step"] == 8
    assert "another loss or gradient" in capfd.readouterr().out
    assert toys.fit(tmp_path / "run", **changed, fresh=True)["step"] == 8


def test_an_edit_that_changes_neither_loss_nor_gradient_changes_nothing(tmp_path, capsys):
    def rewritten(model, batch, step_number):
        x, y = batch
        error = model(x)[:, 0] - y
        return {"loss": error**2, "a new metric": error.abs()}

    toys.fit(tmp_path / "run", **plain.job(steps=4))
    weights = toys.fit(tmp_path / "run", **plain.job(step=rewritten))["weights_sha256"]
    assert weights == toys.fit(tmp_path / "unbroken", **plain.job())["weights_sha256"]
    assert "Warning" not in capsys.readouterr().out


def test_on_other_kernels_only_settings_and_data_are_compared(tmp_path, monkeypatch):
    toys.fit(tmp_path, **plain.job(steps=4))
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    assert toys.fit(tmp_path, **plain.job(step=scaled(1.001)))["step"] == 8


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = plain.network()
        self.temperature = np.float32(2)
        self.columns = [0]
        self.table = {"shift": 0.0}
        self.recent = collections.deque([0.0], maxlen=2)
        self.array = np.zeros(5, np.float32)
        self.scale = torch.ones(())
        self.register_buffer("offset", torch.zeros(()), persistent=False)
        self.register_buffer("late", None)
        self.register_buffer("centre", torch.ones(5), persistent=False)

    def forward(self, x):
        x = x * torch.tensor([column in self.columns for column in range(5)]) / float(self.temperature)
        x = (x + self.table["shift"] + sum(self.recent) + torch.from_numpy(self.array) + self.offset) * self.scale
        centred = x - self.centre + (0 if self.late is None else self.late)
        if self.training:
            self.centre.lerp_(x.mean(0), 0.2)
        return self.network(centred)


def change_everything(run_dir, stop=None):
    trainer = toys.trainer(run_dir, **plain.job(model=Remembering))
    model = trainer.model
    columns, scale = model.columns, model.scale  # a script may hold them from before the resume
    for progress in trainer.steps():
        model.temperature *= np.float32(0.9)
        columns.append(progress.step % 5)
        model.table["shift"] += 0.01
        model.recent.append(progress.step / 100)
        model.array[progress.step % 5] += 0.1
        scale.mul_(0.95)
        model.offset = model.offset + 0.01
        model.late = torch.tensor(progress.step / 50)
        if progress.step == stop:
            break


def test_attributes_of_any_plain_type_and_buffers_that_are_not_persistent_are_kept(tmp_path, capfd):
    change_everything(tmp_path / "unbroken")
    lockstep.launch(lambda: change_everything(tmp_path / "resumed", stop=3), nproc=3)
    change_everything(tmp_path / "resumed")
    assert toys.outcome(tmp_path / "resumed") == toys.outcome(tmp_path / "unbroken")
    assert "Warning" not in capfd.readouterr().out


def test_a_value_of_the_script_that_a_resume_would_lose_is_refused(tmp_path):
    def run(restores, stop=None):
        ramp = {"factor": 1.0}
        trainer = toys.trainer(tmp_path, **plain.job(step=lambda *given: scaled(ramp["factor"])(*given)))
        if restores:
            ramp["factor"] = 1 / (1 + trainer.step)
        for progress in trainer.steps():
            ramp["factor"] = 1 / (1 + progress.step)
            if progress.step == stop:
                break

    run(restores=False, stop=3)
    with pytest.raises(lockstep.InputError, match=r"set it from trainer\.step"):
        run(restores=False)
    run(restores=True)
    assert lockstep.Run(tmp_path).summary["step"] == 8


def test_the_checks_run_no_larger_micro_batch_than_a_small_dataset_gives(tmp_path):
    def step(model, batch):
        with (tmp_path / "sizes").open("a") as sizes:  # the checks run in other processes
            print(len(batch[0]), file=sizes)
        return toys.classify(model, batch)

    options = {"batch_size": 32, "micro_batch_size": 32, "drop_last": False, "steps": 1, "val": None}
    toys.fit(tmp_path / "run", step=step, train=toys.Pictures(3), **options)
    sizes = (tmp_path / "sizes").read_text().split()
    assert len(sizes) > 1 and set(sizes) == {"3"}
