"""fsdp has equal bits on any number of processes, and those of `exact` when nothing is clipped."""

import math
import random

import pytest
import timm.optim
import torch
from support import plain, toys
from support.ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import lockstep
from lockstep.cluster import world
from lockstep.parallel.fsdp import engine as fsdp
from lockstep.parallel.fsdp import reducer as fsdp_reducer
from lockstep.parallel.fsdp import row_update
from lockstep.parallel.fsdp.recasting import recasting
from lockstep.run import manifest
from lockstep.run.tensors import checkpoints


class Gated(nn.Module):
    """It uses its input twice. With a residual around it, that input's gradient is a sum of three."""

    def __init__(self, width=13):
        super().__init__()
        self.gate, self.value, self.drop = nn.Linear(width, width), nn.Linear(width, width), nn.Dropout(0.2)

    def forward(self, x):
        return self.drop(self.gate(x).sigmoid() * self.value(x))


class Net(nn.Module):
    """No size divides by 2, 3 or 4, one parameter has a single row, and one block is called twice."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Flatten(), nn.Linear(36, 13), nn.BatchNorm1d(13))
        self.layers = nn.ModuleList(Gated() for _ in range(2))
        self.heads = nn.ModuleDict({name: nn.Linear(13, 3) for name in ("even", "odd", "never")})
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x, call=lambda layer, x: layer(x)):
        head, x = self.heads["odd" if x.sum() > 50 else "even"], self.stem(x.to(self.gain.dtype))
        for layer in (*self.layers, self.layers[0]):
            x = x + call(layer, x)
        return head(x).float() * self.gain


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """One for each Gated block, and one for the stem's two together."""
    monkeypatch.setattr(fsdp_reducer, "_BUCKET", 300)


def adamw(**options):
    return lambda model: torch.optim.AdamW(model.parameters(), 0.01, **options)


JOB = {"model": Net, "batch_size": 14, "steps": 3, "ema": 0.8, "val": toys.Pictures(9, seed=1)}  # 7 micro-batches
# Each micro-batch chooses its own head, so that the ranks use different parameters.
JOB |= {"per_micro_batch": True, "val_step": lambda model, batch: {"loss": toys.classify(model, batch)["loss"]}}


def outcome(run_dir):
    newest = lockstep.Run(run_dir).checkpoints()[-1]
    state = checkpoints.Stored(newest, manifest.read(newest)).state()
    return toys.outcome(run_dir) | {key: tensor.double().tolist() for key, tensor in state.items()}


def fit_all(folder, jobs, nproc, **shared):
    """In one launch."""
    lockstep.launch(lambda: [toys.trainer(folder / n, **JOB | shared | job).fit() for n, job in jobs.items()], nproc)


def test_the_bits_stay_through_kills_and_resizes_with_dropout_clipping_and_an_average(tmp_path, capfd):
    options = JOB | {"strategy": "fsdp", "clip_grad_norm": 0.3, "steps": 9, "checkpoint_every": 2, "log_every": 1}
    toys.fit(tmp_path / "a", **options)
    for last, nproc in ((3, 3), (5, 1), (7, 4)):
        plain.killed_after(last, lambda: toys.trainer(tmp_path / "b", **options), nproc)
    toys.fit(tmp_path / "b", 2, **options)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    assert all(row["grad_norm"] > 0.3 for row in lockstep.Run(tmp_path / "b").metrics() if row["split"] == "train")
    assert "Outside" not in capfd.readouterr().out


def test_unclipped_it_has_the_bits_of_exact(tmp_path, capfd, monkeypatch):
    def masked():
        model = Net()
        model.layers[0].gate.weight.register_hook(torch.tril)
        model.layers[1].requires_grad_(False)
        model.gain.rate = 0.5
        return model

    def by_attribute(model):
        return timm.optim.Lion([{"params": [p], "lr": getattr(p, "rate", 0.01)} for p in model.parameters()])

    def recomputed(model, batch):
        return toys.classify(lambda x: model(x, lambda *call: checkpoint(*call, use_reentrant=False)), batch)

    def spoilt(model, batch, step_number):
        loss = toys.classify(model, batch)["loss"]
        if not model.training:
            return {"loss": loss}
        kink = (0 * model.gain).sqrt() if step_number == 1 else 0  # only rank 0 has the row that is not finite
        return {"loss": loss + kink if batch[1][0] else lockstep.Weighted(0, 0)}

    with_gaps = [None if n // 2 in (7, 10, 14) else (torch.eye(6)[None] * n / 9, n % 3) for n in range(42)]
    jobs = {
        "fused": {"optimizer": adamw(fused=True), "train": toys.Pictures(18), "drop_last": False},
        "bf16 weights": {
            "model": lambda: Net().bfloat16(),
            "optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1),
        },
        "hooks": {"model": masked, "optimizer": by_attribute, "step": recomputed, "batch_size": 2},
        "skips": {"step": spoilt, "on_nonfinite": "skip", "precision": "bf16"},
        "empty": {
            "train": with_gaps,
            "collate": lambda own: own[0] and default_collate(own),
            "val": None,
            "shuffle": False,
        },
    }
    monkeypatch.setattr(fsdp, "_GATHERED_SHARE", 0)  # so validation gathers block by block, and casts are made again
    fit_all(tmp_path / "exact", jobs, 1)
    fit_all(tmp_path / "fsdp", jobs, 3, strategy="fsdp")
    for name in jobs:
        assert outcome(tmp_path / "fsdp" / name) == outcome(tmp_path / "exact" / name), name
    assert lockstep.Run(tmp_path / "fsdp/skips").summary["skipped_steps"] == [2]
    assert "Outside" not in capfd.readouterr().out


def test_what_would_break_the_bits_is_said_and_still_trains_correctly(tmp_path):
    def reentrant(model, batch):
        return toys.classify(lambda x: model(x, lambda *call: checkpoint(*call, use_reentrant=model.training)), batch)

    def unpooled(model, batch):
        torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
        return toys.classify(model, batch)

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.05)

    jobs = {
        "use_reentrant=False": {"step": reentrant, "optimizer": sgd},
        "Lars": {"optimizer": lambda model: timm.optim.Lars(model.parameters(), 0.1, weight_decay=0.1)},
        "put_": {"step": unpooled, "threads": 2, "optimizer": sgd},
    }
    dropped = {
        "not repeatable": {"step": lambda model, batch: toys.classify(model, (batch[0] + hidden.random(), batch[1]))},
    }
    hidden = random.Random(0)
    fit_all(tmp_path / "fsdp", dropped | jobs, 2, strategy="fsdp", steps=2)
    for name in jobs | dropped:
        assert name in " ".join(lockstep.Run(tmp_path / "fsdp" / name).launches()[0]["outside_promise"])
    fit_all(tmp_path / "exact", jobs, 1, steps=2, threads=1)
    for name in jobs:
        torch.testing.assert_close(
            *(lockstep.Run(tmp_path / side / name).weights("last") for side in ("fsdp", "exact"))
        )


def test_a_model_that_is_too_large_to_gather_predicts_along_any_path(tmp_path, monkeypatch):
    def walk(model, batch):
        """As in generating text, each example decides which blocks are called, and how often."""
        x = model.stem(batch[0])
        for label in batch[1].tolist() * int(batch[1][0]):
            x = model.layers[label % 2](x)
            assert hasattr(model.layers[0].gate.weight, "to_local") == (world.current().size > 1)
        return x

    def main():
        return toys.trainer(tmp_path, model=Net, train=None, strategy="fsdp").predict(toys.Pictures(7), walk)

    monkeypatch.setattr(fsdp, "_GATHERED_SHARE", 0)
    assert torch.equal(lockstep.launch(main, 3), main())


def test_the_norm_is_right_and_the_same_however_the_values_are_cut(monkeypatch):
    generator, here = torch.Generator().manual_seed(0), world.current().connect("cpu", "auto")
    norm = row_update.ByRows({}, here, None, []).norm
    for scale in (1e-20, 1.0, 1e30):
        values = torch.randn(5000, generator=generator) ** 5 * scale
        whole = norm([values])
        assert whole.item() == pytest.approx(math.sqrt(math.fsum(x * x for x in values.tolist())), rel=1e-6)
        with monkeypatch.context() as patch:
            patch.setitem(row_update._CHUNKS, "cpu", 77)
            assert norm(list(values.flip(0).split([0, 1, 1234, 3765]))) == whole
    assert norm([]) == 0 == norm([torch.zeros(3)])
    assert all(not norm([torch.tensor([1.0, bad])]).isfinite() for bad in (math.nan, math.inf))


def test_a_weight_s_cast_is_made_again_and_a_change_in_place_is_still_noticed():
    weight, x = nn.Parameter(torch.ones(2, 3)), torch.ones(1, 3, requires_grad=True)
    with recasting(lambda: [weight]), torch.autocast("cpu"):
        y, spoilt = nn.functional.linear(x, weight), x.exp().add_(1)
    weight.data.fill_(2)
    y.sum().backward()
    assert x.grad.tolist() == [[4, 4, 4]]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        spoilt.sum().backward()


def test_a_gradient_through_a_block_is_refused(tmp_path, capfd):
    def penalty(model, batch):
        x = batch[0].requires_grad_()
        return {"loss": torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()}

    with pytest.raises(SystemExit) as ended:
        on_ranks(lambda: toys.trainer(tmp_path, strategy="fsdp", step=penalty).fit(), 2)
    assert ended.value.code == 2 and "as a gradient penalty does" in capfd.readouterr().err
