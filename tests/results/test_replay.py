"""`lockstep replay`: rebuilding one step, and ranking its micro-batches and samples."""

import json
import math
import os
import re
import shutil
import tarfile

import numpy as np
import pytest
import torch
from support import plain, spiky, step_kinds, toys
from support.cli import assert_refused, lockstep_here, python, succeeded
from support.jobs import fork
from torch import nn
from torch.utils.data import ConcatDataset, Subset

import lockstep
from lockstep import Run
from lockstep.cluster import replay_request
from lockstep.datasets import Mix, Shards, Tokens
from lockstep.job.runtime import Runtime
from lockstep.replay.inspection import Inspector
from lockstep.replay.sample_files import file_of
from lockstep.tools import replay


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    spiky.train(3, run_dir=(folder := tmp_path_factory.mktemp("spiky") / "a"))
    return folder


@pytest.fixture
def spike(original, tmp_path, monkeypatch):
    """The step of the last epoch with the highest loss, in the run `a`."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "a").parent)
    return max(range(25, 33), key=Run("a").losses().get)


def test_replay_puts_the_mislabelled_sample_first_and_stops_in_its_step(spike, tmp_path):
    before, script = toys.contents(tmp_path), spiky.command(run_dir="a", nproc=3)
    arguments = "replay", "a", "--step", spike, "--top", 3, "--pdb", "--", *script
    out = succeeded(python("-m", "lockstep", *arguments, cwd=".", input="next\np len(points) * 111\nquit\n")).out
    assert f"Replaying step {spike} of a from the checkpoint of step 24." in out
    assert f"The loss is {Run('a').losses()[spike]!r}, bit for bit the run's." in out
    first = re.search(r"^sample .*\n(.*)", out, re.MULTILINE)[1].split()
    assert (first[0], first[4], first[5]) == (str(spiky.MISLABELLED), "1", r"points/37\x1b[2J.npy")
    assert re.search(r"^micro-batch .*\n *(\d)", out, re.MULTILINE)[1] == first[1]
    assert re.search(r"(?s)has the samples \[[\d, ]*\b37\b.*spiky.py\(\d+\)step\(\).*444", out)
    assert toys.contents(tmp_path) == before

    fields = eval(re.search(r"without this step: Config\(\.\.\., (.*)\)", out).expand(r"dict(\1)"))
    spiky.train(**fields)
    assert Run("a-2").summary["skipped_steps"] == [spike] and min(Run("a-2").losses()) == 25


@pytest.mark.usefixtures("forked_replays")
def test_a_loss_that_is_not_the_run_s_is_a_mismatch(spike, capfd):
    losses = Run("a").path / "losses.csv"
    losses.write_text(re.sub(r"(?m)^3,.*", "3,0.5", losses.read_text()))
    result = lockstep_here(capfd, "replay", "a", "--step", 5, "--", *spiky.command(run_dir="a"))
    assert result.status == 1 and "from the start" in result.out and "part at step 3" in result.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "--step", 33], ["no step 33", "1 to 32"]),
        (["a", "--step", 0], ["no step 0"]),
        (["a"], ["--step must be given"]),
        (["b", "--step", 1], ["b does not exist"]),
        (["a", "--step", 1, "--top", 0], ["--top"]),
        (["a", "--step", 1], ["never runs code that only a run folder names", "replay a --step 1 -- "]),
        (["a", "--step", 1, "--", "python", "typo.py"], ["typo.py does not exist"]),
        (["a", "--step", 1, "--", "true"], ["ended before a lockstep.Trainer had come to step 1"]),
    ],
)
def test_bad_input_is_refused_and_touches_no_folder(spike, tmp_path, capfd, arguments, words):
    before = toys.contents(tmp_path)
    assert_refused(lockstep_here(capfd, "replay", *arguments), *words)
    assert toys.contents(tmp_path) == before


def test_a_replay_starts_from_the_nearest_whole_checkpoint_of_the_run_that_trained_the_step(spike):
    spiky.train(run_dir="b", branch_from="a@16")

    def start(step):
        planned = replay.plan(Run("b"), step)
        return planned.run.path.name, planned.start

    assert [start(step) for step in (8, 9, 16, 17, 24, 25)] == [
        *(("a", 0), ("a", 8), ("a", 8)),
        *(("b", 16), ("b", 16), ("b", 24)),
    ]
    (Run("b").checkpoints()[1] / "model.safetensors").write_bytes(b"")
    assert start(25) == ("b", 16)
    shutil.rmtree("a")
    with pytest.raises(lockstep.InputError, match="replay a step after 16"):
        start(9)


def inspected(folder, step, job, top=12, seconds=60):
    """What the script's end of a replay finds in each phase. A fork saves the seconds of a new interpreter."""
    file, found = folder / "found.json", []
    request = {
        "run_dir": str(folder / "scratch"),
        "save_at": [step],
        "inspection": [step, top, seconds, False, str(file)],
    }

    def script():
        os.environ[replay_request.VARIABLE] = json.dumps(request)
        toys.fit(folder / "unused", 3, **job)

    process = fork(script)
    while process.exitcode is None:
        process.join(0.01)
        if file.exists():
            found.append(json.loads(file.read_text()))
            file.unlink()
    assert process.exitcode == 0
    return found


def mean_step(model, batch):
    return {"loss": plain.step(model, batch)["loss"].mean()}


def weighted_step(model, batch):
    return {"loss": lockstep.Weighted(3 * plain.step(model, batch)["loss"], torch.full_like(batch[1], 3))}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(plain.X, plain.Y, strict=True)


def reversing(samples):
    return torch.utils.data.default_collate(samples[::-1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step": mean_step},
        {"step": weighted_step, "strategy": "ddp"},
        {"train": torch.utils.data.TensorDataset(plain.X, plain.Y), "collate": reversing},
        {"step": plain.step, "batch_loss": lambda model, outputs: outputs},
        {"train": Stream(), "step": mean_step, "shuffle": True},
        {
            "batch_sampler": [list(range(at, at + 4)) for at in range(0, 48, 4)],
            "shuffle": True,
            "shard_optimizer": True,
        },
    ],
    ids=["a loss for each row", "a mean", "Weighted under ddp", "collate", "batch_loss", "a stream", "a sampler"],
)
def test_losses_and_gradient_norms_are_those_of_a_plain_loop(tmp_path, options):
    optimizer = plain.sgd(model := plain.seeded())
    for batch in plain.batches(2):
        plain.backward(model, batch)
        optimizer.step()

    def expected(start, stop):
        loss = plain.backward(model, (plain.X[start:stop], plain.Y[start:stop])).item()
        return pytest.approx((loss, nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()), rel=1e-3)

    (found,) = inspected(tmp_path, 3, plain.job(**options))
    micros = {own["number"]: (own["loss"], own["norm"]) for own in found["micro_batches"]}
    assert micros == {number: expected(24 + 4 * number, 28 + 4 * number) for number in range(3)}
    samples = {own["index"]: (own["loss"], own["norm"]) for own in found["samples"]}
    assert samples == {index: expected(index, index + 1) for index in range(24, 36)}
    assert list(samples.values()) == sorted(samples.values(), reverse=True)


@pytest.mark.parametrize(
    "job",
    [
        step_kinds.with_everything("phases"),
        step_kinds.with_everything("batch_loss"),
        {"sync_batchnorm": True, "precision": "bf16", "steps": 3},
    ],
    ids=["phases", "batch_loss", "sync_batchnorm"],
)
def test_each_kind_of_step_is_rebuilt_with_the_run_s_bits(tmp_path, job):
    toys.fit(tmp_path / "a", **job)
    found, run = inspected(tmp_path, 3, job), Run(tmp_path / "a")
    assert found[0]["loss"] == run.losses()[3]
    assert [own["phase"] for own in found] == list(job.get("phases", [""]))
    assert all(len(own["samples"]) == run.config.batch_size for own in found)


@pytest.mark.parametrize("in_loss", [True, False])
def test_the_sample_that_is_not_finite_comes_first_even_if_batchnorm_spreads_it(tmp_path, in_loss):
    x, y = plain.X.clone(), plain.Y.clone()
    x[17, 0], y[17] = math.nan if in_loss else 1.0, 0.0

    def step(model, batch):  # the gradient of a square root at 0 is infinite
        return {"loss": (model(batch[0])[:, 0] * batch[1]).square().sqrt()}

    def network():
        return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    (found,) = inspected(tmp_path, 2, plain.job(model=network, step=step, train=lockstep.Tensors(x, y)))
    assert [own["index"] for own in found["samples"] if not math.isfinite(own["norm"])] == [17]
    assert found["samples"][0]["index"] == 17


def test_a_spike_that_overflows_under_fp16_s_loss_scale_still_has_its_gradient_norm(tmp_path):
    y = plain.Y.clone()
    y[7] = 100
    plain.backward(model := plain.seeded(), (plain.X[7:8], y[7:8]))
    norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()
    (found,) = inspected(tmp_path, 1, plain.job(train=lockstep.Tensors(plain.X, y), precision="fp16"))
    assert (found["samples"][0]["index"], found["samples"][0]["norm"]) == (7, pytest.approx(norm, rel=0.01))


@pytest.mark.parametrize("kind", ["phases", "batch_loss"])
def test_a_step_is_examined_on_a_gpu_after_steps_that_were_graphs(null_gpu, tmp_path, kind):
    job = plain.job(**step_kinds.KINDS[kind] | {"device": "cuda", "precision": "bf16"})
    found = null_gpu.call(lambda: inspected(tmp_path, 6, job)).value
    assert sorted(own["number"] for own in found[0]["micro_batches"]) == [0, 1, 2]


def test_with_no_time_only_the_likeliest_samples_get_a_gradient(tmp_path):
    (found,) = inspected(tmp_path, 1, plain.job(), top=2, seconds=0)
    assert [own["norm"] is not None for own in found["samples"]] == [True] * 2 + [False] * 10


def test_the_samples_of_a_mix_of_token_files_and_shards_are_named(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(17, dtype=np.uint16))
    with tarfile.open(tmp_path / "b.tar", "w") as shard:
        for key in "pq":
            shard.addfile(tarfile.TarInfo(f"{key}.txt"))
    shards = Shards(tmp_path / "b.tar", transform=lambda sample: torch.full((5,), ord(sample["__key__"])))
    mix = Mix([(Tokens(tmp_path / "a.npy", 4), 2), (shards, 1)])
    job = plain.job(train=mix, batch_size=6, micro_batch_size=2, step=lambda m, rows: {"loss": m(rows.float())[:, 0]})
    (found,) = inspected(tmp_path, 1, job)
    names = [f"a.npy: from token {first}" for first in (0, 4, 8, 12)] + ["b.tar: p", "b.tar: q"]
    assert {own["index"]: own["file"] for own in found["samples"]} == {
        index: f"{tmp_path}/{name}" for index, name in enumerate(names)
    }


def test_a_sample_s_file_is_found_through_subsets_and_concatenations():
    both = ConcatDataset([plain.DATA, Subset(spiky.Points(), [5, 9])])
    assert [file_of(both, index) for index in (47, 49)] == [None, "points/9\x1b[2J.npy"]


def test_a_command_that_shards_the_model_is_refused_with_the_fix(tmp_path):
    def examine():
        runtime = Runtime(lockstep.Config(run_dir=tmp_path, steps=1, strategy="fsdp", device="cpu"))
        with pytest.raises(lockstep.InputError, match=r"shards it over 2\. Give it without its launcher"):
            Inspector(replay_request.Inspection(step=1, top=1, seconds=1, pdb=False), runtime, None, None)

    lockstep.launch(examine, nproc=2)
