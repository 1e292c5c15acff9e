"""What a micro-batch cannot mean is refused, and an ordinary job hears nothing."""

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
SEEN = []


def count_calls(model, x):
    model.calls += 1
    return 1 if model.calls > 1000 else 0


def renormalise(model, x):
    return F.embedding((x[:, 0].abs() * 4).long() % 8, model.network[0].weight, max_norm=100.0)


def initialise(model, x):
    if not model.calls:
        model.network[2].bias.data.copy_(x.mean())
        model.calls = 1
    return 0


HABITS = {
    "a MoCo queue": (enqueue, "writes the buffer (held|at) "),
    "a rolling queue": (assigning("held", lambda m, x: torch.cat([x, m.held])[:48]), "writes the buffer held"),
    "a running maximum": (assigning("held", lambda m, x: m.held.maximum(x.amax(0))), "writes the buffer held"),
    "a running sum": (assigning("held", lambda m, x: m.held + x.abs().sum(0)), "writes the buffer held"),
    "an RNN's state": (carry, "carries hidden on"),
    "a counter that matters later": (count_calls, "carries calls on"),
    "a global": (lambda model, x: SEEN.append(0) or len(SEEN), "depends on its earlier calls"),
    "a limit on a norm": (renormalise, "changes the parameter network.0.weight"),
    "weights from the first batch": (initialise, "changes the parameter network.2.bias"),
}


@pytest.mark.parametrize("name", HABITS)
def test_state_that_micro_batches_cannot_share_is_refused(tmp_path, name):
    write, expected = HABITS[name]
    with pytest.raises(lockstep.InputError, match=expected):
        toys.trainer(tmp_path / "run", **plain.job(model=lambda: Writing(write))).fit()
    assert not list(tmp_path.iterdir())


def test_per_micro_batch_accepts_a_buffer_but_nothing_that_breaks_equal_bits(tmp_path):
    for nproc in (1, 3):
        toys.fit(tmp_path / str(nproc), nproc, **plain.job(per_micro_batch=True, model=lambda: Writing(enqueue)))
    assert toys.outcome(tmp_path / "1") == toys.outcome(tmp_path / "3")
    with pytest.raises(lockstep.InputError, match="carries hidden"):
        toys.trainer(tmp_path / "rnn", **plain.job(per_micro_batch=True, model=lambda: Writing(carry))).fit()


def test_under_ddp_a_step_with_state_goes_on(tmp_path, capfd):
    (line,) = remarks(tmp_path, capfd, 2, model=lambda: Writing(carry), strategy="ddp")
    assert "the ddp strategy sums in its own order" in line


def test_a_generator_of_the_step_s_own_only_leaves_the_promise(tmp_path, capfd):
    (line,) = remarks(tmp_path, capfd, model=lambda: Writing(lambda model, x: OWN.random()))
    assert re.search("Outside .* not repeatable: .* global generators", line)
    assert lockstep.Run(tmp_path).launches()[0]["outside_promise"]


def test_a_kept_activation_is_not_blamed_for_a_step_that_draws_by_chance(tmp_path, capfd):
    write = assigning("hidden", lambda model, x: x.add_(random.SystemRandom().random()))
    (line,) = remarks(tmp_path, capfd, model=lambda: Writing(write))
    assert "not repeatable" in line


def test_a_step_that_cannot_run_in_a_fork_is_checked_too(tmp_path, capfd):
    home = os.getpid()

    def write(model, x):
        assert os.getpid() == home
        return OWN.random()

    toys.trainer(tmp_path, **plain.job(model=lambda: Writing(write), steps=1)).fit()
    assert "not repeatable" in capfd.readouterr().out


@pytest.mark.parametrize("can_fork", [True, False])
def test_with_one_micro_batch_on_one_process_a_step_with_state_is_exact_across_a_resume(tmp_path, can_fork):
    home = os.getpid()

    def write(model, x):
        assert can_fork or os.getpid() == home
        model.network[2].bias.data.mul_(0.9)
        return carry(model, x)

    optimizer = plain.sgd(model := plain.seeded(lambda: Writing(write)))
    for batch in plain.batches(8):
        plain.backward(model, batch)
        optimizer.step()
    for steps in (3, 8):
        toys.trainer(tmp_path, **plain.job(model=lambda: Writing(write), micro_batch_size=12, steps=steps)).fit()
    plain.assert_close(tmp_path, model)


def adding(name, value):
    return lambda model, batch: plain.step(model, batch) | {name: value(model(batch[0])[:, 0], batch[1])}


def mask_weights(model, x):
    model.network[0].weight.data *= torch.ones(8, 5).tril()
    return 0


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
    "a count of calls": {"model": lambda: Writing(assigning("calls", lambda m, x: m.calls + 1))},
    "masked weights": {"model": lambda: Writing(mask_weights)},
    "spectral norm": {"model": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 1))},
    "a mean over tokens": {"model": token_model, "step": token_step, "train": TOKENS},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_job_hears_nothing(tmp_path, capfd, name):
    assert remarks(tmp_path, capfd, 2, **ORDINARY[name]) == []


class MomentumOnOneRank(torch.optim.Optimizer):
    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if number % 2 == dist.get_rank():
                parameter.data -= self.state[parameter].setdefault("momentum", parameter.grad.clone())
            dist.broadcast(parameter.data, number % 2)


def test_optimizer_state_that_differs_by_rank_is_refused(tmp_path, capfd):
    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path / "run", 2, **plain.job(optimizer=lambda model: MomentumOnOneRank(model.parameters(), {})))
    assert ended.value.code == 2 and "shard_optimizer=True" in capfd.readouterr().err and not list(tmp_path.iterdir())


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
