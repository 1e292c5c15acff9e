"""BatchNorm over the whole batch, under the default strategy."""

import copy
import random

import numpy as np
import pytest
import torch
from support import plain, toys
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep


class Net(nn.Module):
    """It has a skip connection, a layer that is used twice, and a head that no loss uses."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.raw, self.lift = nn.BatchNorm1d(5, affine=False), nn.Linear(5, 12, bias=False)
        self.norm, self.conv = nn.BatchNorm2d(3, momentum=None), nn.Conv2d(3, 3, 1, bias=False)
        self.last = nn.Sequential(nn.Dropout(dropout), nn.BatchNorm1d(3, track_running_stats=False), nn.ReLU(True))
        self.head, self.unused = nn.Linear(12, 1), nn.Sequential(nn.Linear(12, 2), nn.BatchNorm1d(2))

    def forward(self, x):
        x = self.norm(self.lift(self.raw(x)).view(-1, 3, 2, 2))
        self.skip = x.sigmoid()
        x = self.last((self.norm(self.conv(x.tanh())) * self.skip + x).flatten(2)).flatten(1)
        self.unused(x)
        return self.head(x)


def decaying(model):
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.5, weight_decay=0.1)


def job(**options):
    return plain.job(**{"model": Net, "optimizer": decaying, "sync_batchnorm": True} | options)


def plain_loop(make=Net, step=plain.step, batches=None):
    optimizer = decaying(model := plain.seeded(make))
    for batch in batches or plain.batches(8):
        plain.backward(model, batch, step)
        optimizer.step()
    return model


def fit_each(folder, nproc, jobs):
    """Several runs in one launch."""
    lockstep.launch(lambda: [toys.trainer(folder / name, **options).fit() for name, options in jobs.items()], nproc)


class Distilling(nn.Module):
    """Its teacher trains its BatchNorm without gradients, and the step changes modes as it goes."""

    def __init__(self):
        super().__init__()
        self.student = Net()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        first = self.student(x)
        self.student.eval()
        with torch.no_grad():
            target = self.teacher(x.flip(1))
        self.student.train()
        return first + 0.1 * target


def rows(model, batch):
    return {"out": model(batch[0])[:, 0], "y": batch[1]}


def pairwise(model, outputs):
    errors = outputs["out"] - outputs["y"]
    return {"loss": (errors[:, None] - errors).square().mean()}


def noisy(model, batch):
    scale = 1 + 0.1 * (random.random() + np.random.rand())
    return {"loss": (model(batch[0] * scale)[:, 0] - batch[1] + 0.1 * random.random() + np.random.rand()) ** 2}


def phase(part):
    return lockstep.Phase(step=plain.step, optimizer=lambda model: decaying(getattr(model, part)))


def converted():
    return nn.SyncBatchNorm.convert_sync_batchnorm(Net())


JOBS = {
    "plain": job(),
    "one example each": job(micro_batch_size=1),
    "short last batch": job(batch_size=20, drop_last=False, steps=6),
    "SyncBatchNorm": job(model=converted),
    "teacher": job(model=Distilling),
    "batch_loss": job(step=rows, batch_loss=pairwise),
    "phases": plain.job(model=Net, sync_batchnorm=True, phases={"a": phase("lift"), "b": phase("head")}),
    "random": job(model=lambda: Net(0.2), step=noisy, micro_batch_size=2, clip_grad_norm=1.0, ema=0.9, shuffle=True),
    "bf16": job(precision="bf16", micro_batch_size=6),
    "fp16": job(precision="fp16"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sync_batchnorm")
    for nproc in (1, 2, 3):
        fit_each(folder / str(nproc), nproc, JOBS)
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_equal_bits_on_one_two_and_three_processes(runs, name):
    assert toys.outcome(runs / "1" / name) == toys.outcome(runs / "2" / name) == toys.outcome(runs / "3" / name)
    assert not lockstep.Run(runs / "3" / name).launches()[0]["outside_promise"]


@pytest.mark.parametrize("name", ["plain", "one example each", "SyncBatchNorm"])
def test_it_is_plain_batchnorm_on_the_whole_batch(runs, name):
    plain.assert_close(runs / "3" / name, plain_loop())


def test_uneven_micro_batches_a_teacher_and_a_batch_loss_match_a_plain_loop(runs):
    batches = list(zip(plain.X.split(20), plain.Y.split(20), strict=True)) * 2
    plain.assert_close(runs / "3/short last batch", plain_loop(batches=batches))
    plain.assert_close(runs / "3/teacher", plain_loop(Distilling))
    plain.assert_close(runs / "3/batch_loss", plain_loop(step=lambda model, batch: pairwise(model, rows(model, batch))))


def test_phases_match_a_plain_loop(runs):
    model = plain.seeded(Net)
    optimizers = [decaying(model.lift), decaying(model.head)]
    for batch in plain.batches(8):
        for optimizer in optimizers:
            plain.backward(model, batch)
            optimizer.step()
    plain.assert_close(runs / "3/phases", model)


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_mixed_precision_stays_near_the_full_one(runs, name):
    half, full = (lockstep.Run(runs / "1" / own) for own in (name, "plain"))
    steps = 1 if name == "fp16" else 8  # which skips its first updates, until it has found its loss scale
    assert list(half.losses().values())[:steps] == pytest.approx(list(full.losses().values())[:steps], rel=0.05)


def test_a_kill_and_a_resize_change_no_bit(runs, tmp_path):
    options = JOBS["random"] | {"checkpoint_every": 3}
    plain.killed_after(5, lambda: toys.trainer(tmp_path, **options), nproc=2)
    toys.fit(tmp_path, 4, **options)
    assert toys.outcome(tmp_path) == toys.outcome(runs / "1/random")
    with pytest.raises(lockstep.InputError, match="sync_batchnorm was True and is now False"):
        toys.trainer(tmp_path, **options | {"sync_batchnorm": False})


def test_a_micro_batch_that_counts_nothing_still_shapes_the_statistics(tmp_path):
    def step(model, batch):
        losses = plain.step(model, batch)["loss"]
        counts = not (batch[0][0] == plain.X[4::12]).all(1).any()  # not each step's second micro-batch
        return {"loss": lockstep.Weighted(losses.sum(), 4) if counts else lockstep.Weighted(0, 0)}

    for nproc in (1, 3):
        toys.fit(tmp_path / str(nproc), nproc, **job(step=step, per_micro_batch=True))
    assert toys.outcome(tmp_path / "1") == toys.outcome(tmp_path / "3")
    kept = [*range(4), *range(8, 12)]
    plain.assert_close(tmp_path / "3", plain_loop(step=lambda *given: {"loss": plain.step(*given)["loss"][kept]}))


def parting(model, batch):
    if batch[0][0].equal(plain.X[16]):
        model.unused(batch[0].repeat(1, 3)[:, :12])
    return plain.step(model, batch)


@pytest.mark.parametrize("nproc", [1, 3])
def test_micro_batches_that_meet_different_layers_are_refused(tmp_path, capfd, nproc):
    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path, nproc, **job(step=parting))
    assert ended.value.code == 2 and "one has come to raw and another to unused.1" in capfd.readouterr().err


def hooked():
    model = Net()
    model.seen = seen = {}
    model.lift.register_forward_hook(lambda module, inputs, output: seen.update(lifted=output.detach()))
    return model


def penalised(model, batch):
    x = batch[0].requires_grad_()
    return {"loss": torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum(1)}


def holding():
    model = Net()
    model.held = [model.head.bias]
    return model


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"model": hooked, "step": lambda m, b: {"loss": m(b[0])[:, 0] * m.seen["lifted"][:, 0]}},
            "disturb each other",
        ),
        ({"step": lambda m, b: {"loss": checkpoint(m, b[0], use_reentrant=False)[:, 0]}}, "activation checkpointing"),
        ({"step": penalised}, "gradient penalty"),
        ({"model": holding, "step": lambda m, b: {"loss": m(b[0])[:, 0] * m.held[0]}}, "reaches head.bias"),
        ({"model": converted, "sync_batchnorm": False}, "set sync_batchnorm=True"),
    ],
    ids=["a hook's dict", "checkpointing", "a gradient penalty", "a parameter in a list", "no flag"],
)
def test_what_cannot_take_turns_is_refused_by_name(tmp_path, options, words):
    with pytest.raises(lockstep.InputError, match=words):
        toys.trainer(tmp_path / "run", **job(**options)).fit()
    assert torch.is_grad_enabled() and not (tmp_path / "run").exists()


def test_ddp_takes_syncbatchnorm_layers_and_prints_no_warning(tmp_path, capfd):
    def model():
        return nn.Sequential(nn.Linear(5, 4, bias=False), nn.SyncBatchNorm(4), nn.Tanh(), nn.Linear(4, 1))

    toys.fit(tmp_path, 3, **job(model=model, strategy="ddp"))
    assert not capfd.readouterr().err
    plain.assert_close(tmp_path, plain_loop(model))
