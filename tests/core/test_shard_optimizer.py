"""shard_optimizer: each rank holds a part of the optimizer's state, and the bits are those of one process."""

import re

import pytest
import schedulefree
import timm.optim
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import plain, toys
from support.ranks import on_ranks
from torch import nn

import lockstep
from lockstep.parallel.owners import deal
from lockstep.run import manifest
from lockstep.run.tensors import checkpoints

HARD = {"ema": 0.8, "clip_grad_norm": 0.5, "steps": 12, "eval_every": 5}


def saved_state(run_dir):
    newest = lockstep.Run(run_dir).checkpoints()[-1]
    return checkpoints.Stored(newest, manifest.read(newest)).state()


def assert_same(first, second):
    assert toys.outcome(first) == toys.outcome(second)
    torch.testing.assert_close(saved_state(first), saved_state(second), atol=0, rtol=0)


def compare(folder, jobs, nproc=3):
    """Each job on one process, and sharded. Returns, by job, how many parameters have state on each rank."""

    def main():
        held = {}
        for name, options in jobs.items():
            trainer = toys.trainer(folder / name / "sharded", shard_optimizer=True, **options)
            trainer.fit()
            built = trainer.optimizer
            optimizers = built.values() if isinstance(built, dict) else built if isinstance(built, list) else [built]
            held[name] = sum(bool(own.state.get(p)) for own in optimizers for p in trainer.model.parameters())
        return held

    by_rank = on_ranks(main, nproc)
    for name, options in jobs.items():
        toys.fit(folder / name / "whole", **options)
        assert_same(folder / name / "whole", folder / name / "sharded")
    return {name: [held[name] for held in by_rank] for name in jobs}


def muon_and_adamw(model):
    matrices, others = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.01)]


def test_the_bits_stay_through_kills_resizes_and_turning_it_on_and_off(tmp_path):
    options = HARD | {"optimizer": muon_and_adamw, "checkpoint_every": 2, "steps": 14}
    options["scheduler"] = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)
    options["scheduler_interval"] = "step"
    toys.fit(tmp_path / "a", **options)
    for last, nproc, sharded in ((3, 3, True), (6, 2, True), (8, 1, True), (10, 2, False), (11, 4, True)):
        plain.killed_after(last, lambda: toys.trainer(tmp_path / "b", shard_optimizer=sharded, **options), nproc)  # noqa: B023
    toys.fit(tmp_path / "c", 2, branch_from=tmp_path / "b", shard_optimizer=True, **options)
    toys.fit(tmp_path / "b", 3, **options)
    assert_same(tmp_path / "a", tmp_path / "b")
    torch.testing.assert_close(saved_state(tmp_path / "a"), saved_state(tmp_path / "c"), atol=0, rtol=0)


def test_each_rank_holds_and_saves_a_third_of_the_state(tmp_path):
    def main():
        job = plain.job(model=lambda: nn.Sequential(*(nn.Linear(5, 5) for _ in range(6))), steps=2)
        del job["optimizer"]
        trainer = toys.trainer(tmp_path, shard_optimizer=True, **job)
        built = sum(state["exp_avg"].numel() for state in trainer.optimizer.state.values())
        trainer.fit()
        return built, sum(state["exp_avg"].numel() for state in trainer.optimizer.state.values())

    assert on_ranks(main, 3) == [(0, 60)] * 3
    assert on_ranks(main, 3) == [(60, 60)] * 3  # after a resume
    shards = [load_file(path) for path in sorted(tmp_path.glob("checkpoints/*/shard-*"))]
    assert [sum(own.numel() for key, own in shard.items() if key.endswith("exp_avg")) for shard in shards] == [60] * 3


def test_optimizers_that_step_each_parameter_alone_are_sharded(tmp_path, capfd):
    kinds = {
        "fused": lambda p: torch.optim.AdamW(p, fused=True),
        "foreach": lambda p: torch.optim.NAdam(p, foreach=True),
        "adagrad": torch.optim.Adagrad,
        "adafactor": torch.optim.Adafactor,
        "lars": lambda p: timm.optim.Lars(p, 0.1, momentum=0.9, weight_decay=0.1),
        "adan": timm.optim.Adan,
    }
    jobs = {name: HARD | {"steps": 4, "optimizer": lambda m, k=kind: k(m.parameters())} for name, kind in kinds.items()}
    assert compare(tmp_path, jobs) == {name: [1, 1, 3] for name in kinds}
    assert "Warning" not in capfd.readouterr().out


class Odd(torch.optim.Optimizer):
    """SGD, which from some step on adds noise, or divides by the norm of all the gradients."""

    def __init__(self, parameters, noise_from=10**9, norm_from=10**9):
        super().__init__(parameters, {"lr": 0.01, "steps": 0, "noise_from": noise_from, "norm_from": norm_from})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        used = [p for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in used]) if group["steps"] >= group["norm_from"] else 1
        for p in used:
            self.state[p]["seen"] = True
            p -= group["lr"] * (p.grad / norm + (torch.randn_like(p) if group["steps"] >= group["noise_from"] else 0))


def test_any_other_optimizer_stays_whole_and_says_why(tmp_path, capfd):
    def hooked(parameters):
        optimizer = torch.optim.Adam(parameters := list(parameters))
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(parameters, 0.01) and None)
        return optimizer

    kinds = {
        "Lamb": (timm.optim.Lamb, "depends on others"),
        "LBFGS": (lambda p: torch.optim.LBFGS(p, 0.1, max_iter=2), "needs a closure"),
        "Odd": (lambda p: Odd(p, noise_from=2), "draws random numbers"),
        "Adam": (hooked, "has a step hook"),
        "Lookahead": (lambda p: timm.optim.Lookahead(torch.optim.Adam(p), k=2), ""),
        "AdamWScheduleFree": (schedulefree.AdamWScheduleFree, ""),
    }
    jobs = {name: {"steps": 4, "optimizer": lambda m, k=kind: k(m.parameters())} for name, (kind, _) in kinds.items()}
    assert all(len(set(held)) == 1 for held in compare(tmp_path, jobs).values())
    printed = capfd.readouterr().out
    for name, (_, reason) in kinds.items():
        assert re.search(f"shard_optimizer leaves {name} whole on every rank, as .*{reason}", printed)


@pytest.mark.parametrize(
    ("late", "reason"), [("noise_from", "draws random numbers"), ("norm_from", "depends on others")]
)
def test_an_optimizer_that_changes_its_ways_later_is_stopped_before_a_save(tmp_path, capfd, late, reason):
    options = {"optimizer": lambda model: Odd(model.parameters(), **{late: 19}), "steps": 22, "checkpoint_every": 5}
    with pytest.raises(SystemExit):
        toys.fit(tmp_path / "b", 2, shard_optimizer=True, **options)
    assert re.search(f"Odd no longer gives the bits .*{reason}.*--no-shard-optimizer", capfd.readouterr().err)
    assert (
        toys.fit(tmp_path / "b", **options)["weights_sha256"] == toys.fit(tmp_path / "a", **options)["weights_sha256"]
    )


def test_with_phases_fp16_skipped_steps_idle_ranks_and_a_short_batch(tmp_path):
    def spoilt(model, batch, step_number):
        loss = toys.classify(model, batch)["loss"]
        return {"loss": loss * torch.nan if step_number == 2 and model.training else loss}

    phases = {
        "body": lockstep.Phase(step=toys.classify, optimizer=lambda model: torch.optim.Adam(model[:2].parameters())),
        "head": lockstep.Phase(step=spoilt, optimizer=lambda model: torch.optim.RMSprop(model[1:].parameters())),
    }
    mixed = {"optimizer": lambda m: [timm.optim.Lamb(m[:2].parameters()), torch.optim.Adam(m[2:].parameters())]}
    jobs = {
        "phases": {"phases": phases, "on_nonfinite": "skip"},
        "skips": {"step": spoilt, "on_nonfinite": "skip", "skip_steps": (5,), "checkpoint_every": 1},
        "fp16": {"precision": "fp16"},
        "short": {"train": toys.Pictures(20), "drop_last": False},
        "mixed": mixed,
    }
    held = compare(tmp_path, {name: HARD | {"steps": 6} | options for name, options in jobs.items()}, nproc=4)
    assert (sum(held["phases"]), sum(held["fp16"]), sum(held["mixed"])) == (7, 5, 4 * 3 + 2)


def test_parameters_that_a_loop_thaws_and_adds_get_owners(tmp_path):
    def main(name, stop):
        job = plain.job(optimizer=lambda model: torch.optim.Adam(model[2].parameters()))
        job["model"] = lambda: nn.Sequential(nn.Linear(5, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 1))
        trainer = toys.trainer(tmp_path / name, shard_optimizer=True, **job)
        for progress in trainer.steps():
            if progress.step == 2:
                trainer.optimizer.add_param_group({"params": list(trainer.model[0].requires_grad_().parameters())})
            if progress.step == stop:
                break

    main("a", None)
    lockstep.launch(lambda: main("b", 5), 3)
    lockstep.launch(lambda: main("b", None), 2)
    torch.testing.assert_close(saved_state(tmp_path / "a"), saved_state(tmp_path / "b"), atol=0, rtol=0)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1000), max_size=12), max_size=3), st.integers(1, 9))
def test_no_rank_holds_more_than_its_share_and_one_tensor(pools, ranks):
    sizes = [{(pool, at): size for at, size in enumerate(own)} for pool, own in enumerate(pools)]
    owners, flat = deal(sizes, ranks), {item: size for own in sizes for item, size in own.items()}
    assert owners.keys() == flat.keys()
    for rank in range(ranks):
        load = sum(size for item, size in flat.items() if owners[item] == rank)
        assert load <= sum(flat.values()) / ranks + max(flat.values(), default=0)
