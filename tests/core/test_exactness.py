"""The promise: the same bits on any number of processes, and after any stop."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import toys
from support.jobs import fork
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import lockstep

HARD = {
    "epochs": 3,
    "batch_size": 14,
    "drop_last": False,
    "ema": 0.9,
    "clip_grad_norm": 1.0,
    "scheduler": lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    toys.fit(folder := tmp_path_factory.mktemp("alone"), **HARD)
    return toys.outcome(folder)


@pytest.mark.parametrize(("nproc", "workers"), [(1, 2), (2, 0), (2, 2), (3, 0), (3, 2), (4, 0), (4, 2), (8, 0)])
def test_any_number_of_processes_and_workers_gives_the_same_bits(tmp_path, alone, nproc, workers):
    toys.fit(tmp_path, nproc, workers=workers, **HARD)
    assert toys.outcome(tmp_path) == alone


def test_another_seed_gives_other_bits(tmp_path, alone):
    assert toys.fit(tmp_path, seed=1, **HARD)["weights_sha256"] != alone["weights_sha256"]


def test_kill_9_at_random_moments_with_resizes_loses_nothing(tmp_path):
    options = HARD | {"epochs": 12, "log_every": 1, "checkpoint_every": 2, "keep_checkpoints": 1}
    toys.fit(tmp_path / "unbroken", **options)
    run_dir, chance = tmp_path / "killed", random.Random(0)

    def reached():
        return max((int(path.name[5:]) for path in run_dir.glob("checkpoints/step-*")), default=0)

    for nproc in (3, 1, 4, 2, 3, 2):
        target = reached() + chance.randrange(1, 5)
        job = fork(toys.fit, run_dir, nproc, **options | {"workers": chance.choice([0, 2])})
        while reached() < target and job.is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.02))
        os.kill(job.pid, signal.SIGKILL)
        job.join()
        assert job.exitcode == -signal.SIGKILL
    toys.fit(run_dir, 4, **options)
    assert toys.outcome(run_dir) == toys.outcome(tmp_path / "unbroken")
    assert [row["step"] for row in lockstep.Run(run_dir).metrics() if row["split"] == "train"] == list(range(1, 85))


def test_one_cycle_stopped_at_7_16_and_47_runs_exactly_48_steps(tmp_path):
    options = {"steps": 48, "workers": 2, "scheduler_interval": "step"}
    options["scheduler"] = lambda optimizer: schedulers.OneCycleLR(optimizer, 0.05, total_steps=48)
    toys.fit(tmp_path / "a", **options)
    for stop, nproc in ((7, 2), (16, 3), (47, 1)):
        toys.fit_until(stop, tmp_path / "b", nproc, **options)
        assert lockstep.Run(tmp_path / "b").summary["step"] == stop
    toys.fit(tmp_path / "b", 2, **options)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert list(lockstep.Run(tmp_path / "b").losses()) == list(range(1, 49))


def assert_exact(tmp_path, nproc=1, **options):
    """An unbroken process against a run that is stopped in mid-epoch and resumed on `nproc` processes."""
    toys.fit(tmp_path / "a", **options)
    toys.fit_until(7, tmp_path / "b", **options)
    toys.fit(tmp_path / "b", nproc, **options)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


OPTIMIZERS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]


@pytest.mark.parametrize("name", [*OPTIMIZERS, "Muon"])
def test_every_dense_optimizer_resumes_exactly(tmp_path, name):
    def build(model):
        chosen = [p for p in model.parameters() if name != "Muon" or p.dim() == 2]
        return getattr(optim, name)(chosen, lr=0.01, **{"momentum": 0.9} if name in ("SGD", "RMSprop") else {})

    assert_exact(tmp_path, optimizer=build, steps=12)


def test_an_optimizer_with_its_own_state_dict_resumes_exactly(tmp_path):
    from timm.optim import Lookahead

    assert_exact(tmp_path, optimizer=lambda model: Lookahead(optim.Adam(model.parameters()), k=3), steps=12)


def test_a_parameter_group_may_hold_types_and_functions(tmp_path):
    def build(model):
        return optim.Adam([{"params": model.parameters(), "dtype": torch.bfloat16, "rule": lambda x: x}])

    assert_exact(tmp_path, optimizer=build, steps=9)


class WarmUp(schedulers.LRScheduler):
    """Holds another scheduler, as the widely copied ones do."""

    def __init__(self, optimizer):
        self.after, self.shape = schedulers.CosineAnnealingLR(optimizer, 10), lambda step: step / 2
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= 2:
            return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


SCHEDULERS = {
    "nested": WarmUp,
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "multistep": lambda o: schedulers.MultiStepLR(o, [3, 9]),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.001, 0.1, 4, scale_fn=lambda x: 0.9**x),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, 2),
    "polynomial": lambda o: schedulers.PolynomialLR(o, 12, 2),
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.9)]),
    "sequential": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [9]),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.001),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1, threshold=0.5),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes_exactly(tmp_path, name):
    assert_exact(tmp_path, scheduler=SCHEDULERS[name], scheduler_interval="step", steps=12, eval_every=2, log_every=1)
    assert len({row["lr"] for row in lockstep.Run(tmp_path / "a").metrics() if "lr" in row}) > 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_exact_and_is_really_used(tmp_path, precision):
    def step(model, batch):
        assert model(batch[0]).dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        return toys.classify(model, batch)

    assert_exact(tmp_path, 3, precision=precision, step=step)


def test_given_weights_freezing_and_early_stopping_are_exact_across_a_resize(tmp_path):
    torch.save(toys.network().state_dict(), tmp_path / "start.pt")
    options = {"init_from": tmp_path / "start.pt", "steps": 200, "eval_every": 3, "patience": 2}

    def main(folder, stop=None):
        trainer = toys.trainer(folder, **options)
        trainer.model[0].requires_grad_(trainer.step < 4)
        for progress in trainer.steps():
            trainer.model[0].requires_grad_(progress.step < 4)
            if progress.step == stop:
                break

    main(tmp_path / "a")
    lockstep.launch(lambda: main(tmp_path / "b", 7), nproc=2)
    lockstep.launch(lambda: main(tmp_path / "b"), nproc=3)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert lockstep.Run(tmp_path / "b").summary["reason"] == "early stopping"


def test_two_threads_are_exact_across_workers_and_ranks(tmp_path):
    hashes = {toys.fit(tmp_path / str(n), n, threads=2, workers=n - 2, steps=4)["weights_sha256"] for n in (2, 3)}
    assert len(hashes) == 1


def test_a_run_with_one_micro_batch_resumes_on_spare_ranks(tmp_path, capfd):
    assert_exact(tmp_path, 3, micro_batch_size=None)
    assert "2 of the 3 processes are idle" in capfd.readouterr().out


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        tokens = torch.arange(index, index + 2 + index % 5) % 11
        return {"tokens": tokens, "meta": {"name": f"sentence {index}", "weight": 1 + index % 3}}


def pad(samples):
    tokens = nn.utils.rnn.pad_sequence([sample["tokens"] for sample in samples], batch_first=True, padding_value=-1)
    hidden = torch.rand(tokens.shape) < 0.1  # collate functions draw random numbers too
    return {"tokens": tokens, "hidden": hidden, "meta": torch.utils.data.default_collate([s["meta"] for s in samples])}


class Experts(nn.Module):
    """Which expert runs depends on the micro-batch, so ranks use different parameters, of several types."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.head.weight = self.embed.weight
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))
        self.narrow = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
        self.phase = nn.Parameter(torch.ones(8, dtype=torch.complex64))


def next_token(model, batch):
    tokens, expert = batch["tokens"], int(batch["meta"]["name"][0].split()[1]) % 5
    features = model.embed(tokens[:, :-1].clamp(min=0)) * model.narrow * model.phase.abs() * np.random.uniform(0.9, 1.1)
    losses = F.cross_entropy(
        model.head(model.experts[expert](features)).mT, tokens[:, 1:], ignore_index=-1, reduction="none"
    )
    weights = (tokens[:, 1:] >= 0) * ~batch["hidden"][:, 1:] * batch["meta"]["weight"][:, None]
    return {"loss": lockstep.Weighted(losses * weights, weights), f"expert{expert}": 1.0}


def test_nested_batches_variable_lengths_and_routed_parameters_are_exact(tmp_path):
    assert_exact(
        tmp_path,
        3,
        model=Experts,
        step=next_token,
        train=Sentences(),
        val=Sentences(),
        collate=pad,
        workers=1,
        per_micro_batch=True,
    )


def test_held_streamed_and_mapped_tensors_give_the_same_bits(tmp_path):
    source = toys.Pictures()
    np.save(tmp_path / "images.npy", source.images.numpy())
    rows = list(range(95, 10, -1))

    def crop(x, y):
        return x[..., 1:7, 1:7] + torch.randn(len(x), 1, 6, 6), y

    mapped = lockstep.Tensors(np.load(tmp_path / "images.npy", mmap_mode="r"), source.labels, transform=crop)
    streamed = lockstep.Tensors(source.images, source.labels, transform=lambda batch: crop(*batch), on_device=False)
    variants = [
        (lockstep.Tensors(source.images[rows], source.labels[rows], transform=crop), 1),
        (torch.utils.data.Subset(mapped, rows), 1),
        (torch.utils.data.Subset(streamed, rows), 3),
    ]
    hashes = {
        toys.fit(tmp_path / str(n), nproc, train=data)["weights_sha256"] for n, (data, nproc) in enumerate(variants)
    }
    assert len(hashes) == 1


def test_samples_with_another_layout_are_stacked_alike_in_workers(tmp_path):
    def step(model, batch):
        assert batch.is_contiguous()
        return {"loss": model.w * batch.sum((1, 2, 3, 4))}

    clips = [torch.randn(4, 5, 5, 3).permute(3, 0, 1, 2) for _ in range(6)]
    job = {"model": toys.Scalar, "step": step, "train": clips, "val": None, "steps": 2}
    assert len({toys.fit(tmp_path / str(n), workers=n, **job)["weights_sha256"] for n in (0, 1)}) == 1


class Observed(nn.Module):
    """As in quantisation-aware training: a running minimum that starts at infinity, and moves in eval mode too."""

    def __init__(self):
        super().__init__()
        self.network = toys.network()
        self.register_buffer("least", torch.tensor(torch.inf))

    def forward(self, x):
        self.least.copy_(torch.minimum(self.least, x.min()))
        return self.network(x - self.least)


def test_buffers_that_start_at_infinity_or_move_in_evaluation_are_exact(tmp_path):
    job = {"model": Observed, "steps": 6, "per_micro_batch": True}
    job["val_step"] = lambda model, batch: {"loss": toys.classify(model, batch)["loss"]}
    hashes = {toys.fit(tmp_path / str(n), n, eval_every=n, **job)["weights_sha256"] for n in (1, 3)}
    assert len(hashes) == 1
    assert -5 < lockstep.Run(tmp_path / "1").weights("last")["least"] < 0


def test_a_model_that_ignores_the_seed_starts_from_the_leader_s_weights(tmp_path):
    def build():
        torch.manual_seed(lockstep.cluster.world.current().rank)
        return toys.network()

    assert len({toys.fit(tmp_path / str(n), n, model=build, steps=3)["weights_sha256"] for n in (1, 3)}) == 1


def test_a_compiled_step_is_exact_and_keeps_bare_keys(tmp_path):
    job = {"model": lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 1)), "val": None, "compile": True}
    job |= {"step": lambda model, batch: {"loss": model(batch[0]) ** 2}, "train": lockstep.Tensors(torch.randn(24, 2))}
    toys.fit(tmp_path / "a", 2, **job)
    toys.fit_until(7, tmp_path / "b", 3, **job)
    toys.fit(tmp_path / "b", 2, **job)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert set(lockstep.Run(tmp_path / "a").weights()) == {"1.weight", "1.bias"}
