"""What a micro-batch cannot mean is refused or said, and an ordinary job hears nothing."""

import os
import random
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import plain, toys
from torch import nn

import lockstep


def remarks(run_dir, capfd, nproc=1, **options):
    toys.fit(run_dir, nproc, **plain.job(steps=2, batch_size=24, micro_batch_size=8) | options)
    return [line for line in capfd.readouterr().out.splitlines() if line.startswith(("Warning", "Outside"))]


def gathering(model, batch):
    features = model(batch[0])
    dist.all_gather([torch.empty_like(features) for _ in range(dist.get_world_size())], features)
    return plain.step(model, batch)


def summing(model, batch):
    dist.all_reduce(batch[1].sum())
    return plain.step(model, batch)


@pytest.mark.parametrize(("step", "nproc"), [(gathering, 2), (gathering, 3), (summing, 2)])
def test_a_collective_in_the_step_is_refused(tmp_path, capfd, step, nproc):
    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path / "run", nproc, **plain.job(step=step))
    assert ended.value.code == 2 and "batch_loss" in capfd.readouterr().err and not list(tmp_path.iterdir())


def test_a_sum_over_ranks_with_equal_shares_is_only_said(tmp_path, capfd):
    (line,) = remarks(tmp_path, capfd, 3, step=summing)
    assert line.startswith("Outside the promise of equal bits: the step talks to the other ranks")


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.network, self.write, self.calls, self.hidden = plain.network(), write, 0, None
        self.register_buffer("held", torch.zeros(48, 5))
        self.register_buffer("at", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        return self.network(x + (self.write(self, x) if self.training else 0))


def enqueue(model, x):
    model.held[int(model.at) : int(model.at) + len(x)] = x
    model.at.copy_((model.at + len(x)) % 48)
    return 0


def carry(model, x):
    before, model.hidden = model.hidden, x.mean().detach()
    return 0 if before is None else before


def assigning(name, value):
    return lambda model, x: setattr(model, name, value(model, x)) or 0


OWN = random.Random(0)
HABITS = {
    "a MoCo queue": (enqueue, "Warning: the step writes the buffer held .* batch_loss"),
    "a rolling queue": (assigning("held", lambda m, x: torch.cat([x, m.held])[:48]), "buffer held .* batch_loss"),
    "a running maximum": (assigning("held", lambda m, x: m.held.maximum(x.amax(0))), "buffer held"),
    "a running sum": (assigning("held", lambda m, x: m.held + x.abs().sum(0)), "buffer held"),
    "an RNN's state": (carry, "Outside .* not repeatable, as it carries hidden on"),
    "a generator of its own": (lambda model, x: OWN.random(), "Outside .* not repeatable: .* global generators"),
    "a counter": (assigning("calls", lambda m, x: m.calls + 1), "Warning: the step carries calls on"),
}


@pytest.mark.parametrize("name", HABITS)
def test_state_that_micro_batches_cannot_share_is_said(tmp_path, capfd, name):
    write, expected = HABITS[name]
    (line,) = remarks(tmp_path, capfd, model=lambda: Writing(write))
    assert re.search(expected, line)
    assert bool(lockstep.Run(tmp_path).launches()[0]["outside_promise"]) == line.startswith("Outside")


def test_a_step_that_cannot_run_in_a_fork_is_checked_too(tmp_path, capfd):
    home = os.getpid()

    def write(model, x):
        assert os.getpid() == home
        return OWN.random()

    toys.trainer(tmp_path, **plain.job(model=lambda: Writing(write), steps=1)).fit()
    assert "not repeatable" in capfd.readouterr().out


def test_the_checks_do_not_disturb_a_step_that_has_state(tmp_path):
    optimizer = plain.sgd(model := plain.seeded(lambda: Writing(carry)))
    for batch in plain.batches(8):
        plain.backward(model, batch)
        optimizer.step()
    toys.fit(tmp_path, **plain.job(model=lambda: Writing(carry), micro_batch_size=12))
    plain.assert_close(tmp_path, model)


def adding(name, value):
    return lambda model, batch: plain.step(model, batch) | {name: value(model(batch[0])[:, 0], batch[1])}


def torchmetrics_auroc(scores, y):
    from torchmetrics.classification import BinaryAUROC

    return BinaryAUROC()(scores.sigmoid(), (y > 0).long())


@pytest.mark.filterwarnings("ignore:No .* samples in targets")
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (adding("auroc", torchmetrics_auroc), "validate="),
        (adding("rmse", lambda scores, y: F.mse_loss(scores, y).sqrt()), "'rmse' is not a mean .* validate="),
        (adding("correct", lambda scores, y: (scores * y > -9).sum()), "'correct' is not a mean"),
        (adding("loss", lambda scores, y: F.mse_loss(scores, y, reduction="sum")), "If it is a sum"),
        (adding("loss", lambda s, y: F.cross_entropy(s[:, None] * y, torch.arange(len(y)))), "use batch_loss="),
    ],
    ids=["torchmetrics", "a root", "a count", "a summed loss", "a contrastive loss"],
)
def test_a_value_that_is_no_mean_over_examples_is_said(tmp_path, capfd, step, expected):
    import torchmetrics  # noqa: F401 - as a script would, before it trains

    assert any(re.search(f"^Warning: .*{expected}", line) for line in remarks(tmp_path, capfd, step=step))


def token_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))


def token_step(model, batch):
    ids, mask = batch
    return {"loss": model(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss}


TOKENS = lockstep.Tensors(torch.arange(48 * 9).view(48, 9) % 19, torch.arange(9) < 2 + torch.arange(48)[:, None] % 7)
ORDINARY = {
    "BatchNorm and dropout": {"model": toys.network, "step": toys.classify, "train": toys.Pictures()},
    "scalar means": {
        "step": adding("accuracy", lambda scores, y: (scores * y > 0).float().mean()),
        "precision": "bf16",
    },
    "a moving centre": {"model": lambda: Writing(assigning("held", lambda m, x: 0.9 * m.held + 0.1 * x.mean(0)))},
    "a kept activation": {"model": lambda: Writing(assigning("hidden", lambda m, x: x))},
    "spectral norm": {"model": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 1))},
    "a mean over tokens": {"model": token_model, "step": token_step, "train": TOKENS},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_job_hears_nothing(tmp_path, capfd, name):
    assert remarks(tmp_path, capfd, 2, **ORDINARY[name]) == []


@pytest.mark.parametrize("nproc", [1, 2])
def test_zero_redundancy_optimizer_is_refused(tmp_path, capfd, nproc):
    def make(model):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)

    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path, nproc, optimizer=make)
    assert ended.value.code == 2 and "shard_optimizer=True" in capfd.readouterr().err


SCRIPT = """
import os, sys
if os.environ["RANK"] == "1":
    os.environ["MKL_CBWR"] = "COMPATIBLE"
from support import toys
toys.fit(sys.argv[1], None, steps=4)
"""


def test_a_rank_or_a_resume_with_other_cpu_kernels_is_said_with_the_cause(tmp_path, monkeypatch):
    toys.fit(tmp_path / "run", steps=2)
    (tmp_path / "rank.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "ONEDNN_MAX_CPU_ISA": "AVX"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, tmp_path / "rank.py", tmp_path / "run"], env=environment, check=True)
    resume, rank, *_ = lockstep.Run(tmp_path / "run").launches()[1]["outside_promise"]
    assert resume == "ONEDNN_MAX_CPU_ISA was not set and is now AVX"
    assert rank.startswith("MKL_CBWR is not set on rank 0, but COMPATIBLE on rank 1")
