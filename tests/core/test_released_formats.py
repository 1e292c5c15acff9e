"""Run folders that earlier releases wrote must open and resume. Never write the stored ones again: add another."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import pinned_jobs, plain, toys
from torch import nn

import lockstep
from lockstep.run import manifest
from lockstep.run.manifest import FORMAT
from lockstep.run.reader import read_header

STORED = Path(__file__).with_name("released_formats")


def trainer(run_dir, steps, **settings):
    """The stored runs are 3 steps of this. Every gradient is -1, and every number is exact in binary."""
    data = lockstep.Tensors(torch.ones(4))
    settings |= {"batch_size": 2, "ema": 0.5, "log_every": 2, "trackers": (), "device": "cpu"}
    return lockstep.Trainer(
        lockstep.Config(run_dir=run_dir, steps=steps, **settings),
        model=toys.Scalar,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        step=lambda model, batch: {"loss": -model.w * batch[0]},
        train=data,
        val=data,
        info={"classes": ["a", "b"]},
    )


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_opens_and_resumes(tmp_path, version):
    # The momentum is 1, 1.5, 1.75, 1.875 and 1.9375, and the rate 1, 1, 0.5, 0.5 and 0.25.
    run = lockstep.Run(shutil.copytree(STORED / str(version), tmp_path / "run"))
    assert (run.config.batch_size, run.info, run.summary["step"]) == (2, {"classes": ["a", "b"]}, 3)
    assert [run.weights(which)["w"].item() for which in ("last", "ema", "best")] == [3.375, 2.4375, 2.4375]
    assert run.losses() == {1: 0, 2: -1, 3: -2.5}

    trainer(run.path, steps=5).fit()
    assert [run.weights(which)["w"].item() for which in ("last", "ema")] == [4.796875, 4.0859375]
    rows = [(row["step"], row["loss"]) for row in run.metrics() if row["split"] == "train"]
    assert rows == [(2, -0.5), (4, -2.9375), (5, -4.3125)]


@pytest.fixture(scope="module")
def new_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("new") / "run"
    toys.trainer(run_dir, steps=2).fit()
    return lockstep.Run(run_dir)


def entries_of(run):
    """The names in each of a run's records, as the rest of Lockstep reads them."""
    header = read_header(run.path)
    launch = run.launches()[0]
    saved = manifest.read(run.checkpoints()[-1])
    records = {"run.json": header, "launch": launch, "manifest": saved, "identity": saved["identity"]}
    records["state"] = saved["state"]
    records |= {f"config of {name}": records[name]["config"] for name in ("run.json", "launch", "manifest")}
    records |= {f"conventions of {name}": records[name]["conventions"] for name in ("launch", "manifest")}
    return {name: set(record) for name, record in records.items()}


@pytest.mark.parametrize("stored", ["1", "1-fsdp", "2", "2-habits", "3"])
def test_a_stored_run_is_read_with_just_the_entries_of_a_new_one(new_run, stored):
    assert entries_of(lockstep.Run(STORED / stored)) == entries_of(new_run)


def test_the_docs_name_every_entry_that_a_new_run_writes(new_run):
    page = (Path(__file__).parents[2] / "docs/run-folder.md").read_text()
    documented = set(re.findall(r"`(\w+)`", page))
    entries = entries_of(new_run)
    written = set(new_run.summary).union(*(entries[name] for name in entries if not name.startswith("config")))
    assert written - documented == set()
    assert f"Format version {FORMAT}." in page


def test_a_run_folder_is_read_without_importing_torch():
    modules = "lockstep.job.advice, lockstep.optim.best, lockstep.run.upgrade"
    code = f"import sys, lockstep, {modules}; lockstep.Run(sys.argv[1]).launches(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, STORED / "1"], check=True)


def test_a_run_that_the_first_release_sharded_on_two_ranks_resumes_on_three(tmp_path):
    """The stored run is 3 steps of this."""
    x = torch.arange(12.0).view(6, 2) / 8
    job = {"model": lambda: nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), "train": lockstep.Tensors(x)}
    job["optimizer"] = lambda model: torch.optim.AdamW(model.parameters(), 0.1)
    job["step"] = lambda model, batch: {"loss": model(batch[0])[:, 0] ** 2}
    run = lockstep.Run(shutil.copytree(STORED / "1-fsdp", tmp_path / "run"))
    toys.fit(run.path, 3, strategy="fsdp", steps=6, ema=0.5, clip_grad_norm=0.1, val=None, **job)

    model = plain.seeded(job["model"])
    optimizer = job["optimizer"](model)
    for _ in range(6):
        plain.backward(model, [x], job["step"])
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    plain.assert_close(run.path, model)
    launches = [(launch["step"], bool(launch["outside_promise"])) for launch in run.launches()]
    began_on = ("2.14.1+cu130", "AVX512")
    is_elsewhere = (torch.__version__, torch.backends.cpu.get_cpu_capability()) != began_on
    assert launches == [(0, True), (3, is_elsewhere)]


# What the release of format 2 gives for each script when nothing interrupts it.
UNBROKEN_BITS = {
    "habits": ("564286f9c4ae", "b08794a5eba4", "bb28dc57675f"),
    "phases": ("c2e90e8c2e5b", "6ba9846a2570", "66ab689fe9c1"),
    "batch_loss": ("96024bf63e25", "a245b598b51b", "e77543cf640e"),
    "closure": ("956b08742350", "5706be6270fa", "51aa4b6d8349"),
    "sync_batchnorm": ("5995f3e03ce2", "5c725459e21c", "1baa5cb73a56"),
}


@pytest.mark.parametrize(("name", "nproc"), [("habits", 1), *((name, 3) for name in UNBROKEN_BITS)])
def test_a_run_that_format_2_stopped_goes_on_as_it_began(tmp_path, name, nproc):
    """Each stored run got a SIGTERM in step 5 of 9. A new run of some of these scripts would differ, or be refused."""
    run = lockstep.Run(shutil.copytree(STORED / f"2-{name}", tmp_path / "run"))
    assert (run.summary["status"], list(run.losses())) == ("stopped", [1, 2, 3, 4, 5])

    lockstep.launch(lambda: pinned_jobs.trainer(run.path, **pinned_jobs.STORED_RUNS[name]()).fit(), nproc)
    assert [launch["step"] for launch in run.launches()] == [0, 5]
    assert pinned_jobs.bits(run.path) == UNBROKEN_BITS[name]


def test_a_run_of_format_2_still_goes_on_as_it_began_once_this_release_has_saved_it(tmp_path):
    run_dir = shutil.copytree(STORED / "2-habits", tmp_path / "run")
    first = pinned_jobs.trainer(run_dir, **pinned_jobs.STORED_RUNS["habits"]())
    for _ in first.steps():
        first.stop()  # step 6 ends an epoch, so stopping adds no validation

    pinned_jobs.trainer(run_dir, **pinned_jobs.STORED_RUNS["habits"]()).fit()
    assert [launch["step"] for launch in lockstep.Run(run_dir).launches()] == [0, 5, 6]
    assert pinned_jobs.bits(run_dir) == UNBROKEN_BITS["habits"]


def test_a_run_of_format_1_keeps_the_folder_that_its_paths_may_move_with():
    checkpoint = lockstep.Run(STORED / "1-fsdp").checkpoints()[-1]
    recorded = json.loads((checkpoint / "manifest.json").read_text())["cwd"]
    assert recorded and manifest.read(checkpoint)["cwd"] == recorded
