"""Nothing is lost and nothing hangs, and an error names the sample, the step and a fix that works."""

import contextlib
import fcntl
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from support import plain, toys
from support.jobs import Job, alive, require, wait_for

import lockstep
from lockstep.data import loader
from lockstep.errors import RunError
from lockstep.run import locks


def steps_of(run_dir):
    return [int(path.name[5:]) for path in lockstep.Run(run_dir).checkpoints()]


def test_a_job_whose_folder_is_moved_stops_and_leaves_the_next_one_alone(tmp_path):
    old = toys.trainer(tmp_path / "run", checkpoint_every=4, keep_checkpoints=1)
    with pytest.raises(RunError, match="has been moved or removed"):
        for progress in old.steps():
            if progress.step == 3:
                (tmp_path / "run").rename(tmp_path / "moved")
                toys.fit(tmp_path / "run", seed=1, steps=2, checkpoint_every=1)
                before = toys.contents(tmp_path / "run")
    assert toys.contents(tmp_path / "run") == before


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 50)])
def test_a_run_resumes_without_its_run_json(tmp_path, capsys, harm):
    toys.fit(tmp_path / "a")
    toys.fit(tmp_path / "b", steps=7)
    harm(tmp_path / "b/run.json")
    toys.fit(tmp_path / "b")
    assert re.search("Warning: run.json .* written anew", capsys.readouterr().out)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


@pytest.mark.parametrize("name", ["losses.csv", "metrics.jsonl"])
def test_a_log_that_has_been_cut_short_is_said(tmp_path, capsys, name):
    toys.fit(tmp_path, steps=12)
    os.truncate(tmp_path / name, 60)
    toys.fit(tmp_path)
    assert capsys.readouterr().out.count(f"Warning: {name} has been cut short") == 1
    assert max(lockstep.Run(tmp_path).losses()) == lockstep.Run(tmp_path).metrics()[-1]["step"] == 20


class Broken(torch.utils.data.Dataset):
    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if self.fault and index == 29:  # the third step's second micro-batch
            raise self.fault
        return plain.X[index], plain.Y[index]


def fussy(samples):
    assert not any(torch.equal(x, plain.X[29]) for x, _ in samples)
    return torch.utils.data.default_collate(samples)


@pytest.mark.parametrize(
    ("nproc", "options", "status", "named"),
    [
        (1, {"train": Broken(OSError("cut file"))}, 1, "reading sample 29"),
        (3, {"train": Broken(OSError("cut file")), "workers": 1}, 1, "reading sample 29"),
        (2, {"train": Broken(lockstep.InputError("Bad.")), "strategy": "ddp"}, 2, "reading sample 29"),
        (1, {"train": Broken(SystemExit())}, 2, "has called sys.exit().\nThis happened while reading sample 29"),
        (2, {"train": Broken(SystemExit("No file")), "workers": 1}, 2, "has called sys.exit('No file')"),
        (3, {"train": Broken(), "collate": fussy}, 1, "collating the samples 28, 29, 30, 31"),
    ],
)
def test_a_sample_that_cannot_be_read_is_named_and_the_step_before_is_saved(
    tmp_path, capfd, nproc, options, status, named
):
    job = plain.job(steps=4, **options)
    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path, nproc, **job)
    printed = capfd.readouterr().err
    assert (ended.value.code, steps_of(tmp_path), printed.count(named)) == (status, [2], 1)
    assert re.search(r"for step 3\. Step 2 is saved.*skip_steps=\(3,\)", printed)
    assert toys.fit(tmp_path, skip_steps=(3,), **job)["status"] == "finished"


def test_so_is_one_in_a_validation(tmp_path):
    with pytest.raises(OSError, match=r"(?s)reading sample 29.*validation after step 4\. Step 4 is saved"):
        toys.trainer(tmp_path / "b", **plain.job(val=Broken(OSError()))).fit()
    assert steps_of(tmp_path / "b") == [4]
    for name in "ab":
        toys.fit(tmp_path / name, **plain.job(val=Broken()))
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


def test_a_step_that_calls_exit_keeps_its_status_and_the_steps_before(tmp_path, capsys):
    def step(model, batch, step_number):
        return sys.exit(0) if step_number == 3 else toys.classify(model, batch)

    with pytest.raises(SystemExit, match="0"):
        toys.trainer(tmp_path, step=step).fit()
    assert "sys.exit() was called after step 3, so the run ends unfinished" in capsys.readouterr().out
    assert (lockstep.Run(tmp_path).summary["status"], steps_of(tmp_path)) == ("failed", [3])


def test_a_gradient_that_is_nan_names_its_own_step_and_micro_batch(tmp_path, capfd):
    def step(model, batch):
        output = model(batch[0])[:, 0]
        return {"loss": (output - batch[1]) ** 2 + (output * (batch[1] != plain.Y[29])).abs().sqrt()}

    with pytest.raises(SystemExit):
        toys.fit(tmp_path, 2, **plain.job(step=step, checkpoint_every=1))
    assert re.search("gradient is not finite at step 3,.* samples 28, 29, 30, 31\\.", capfd.readouterr().err)
    assert steps_of(tmp_path) == [1, 2]


def test_an_optimizer_that_cleans_its_gradients_goes_on(tmp_path, capsys):
    def cleaning(model):
        def clean(*arguments):
            model.w.grad.nan_to_num_(0)

        (optimizer := toys.plain_sgd(model)).register_step_pre_hook(clean)
        return optimizer

    job = {"model": toys.Scalar, "optimizer": cleaning, "step": lambda m, b: {"loss": (m.w * 0).sqrt()}}
    assert toys.fit(tmp_path, **plain.job(**job))["status"] == "finished"
    assert capsys.readouterr().out.count("Warning: a gradient was not finite") == 1


def test_a_spike_that_makes_adam_s_state_infinite_is_said(tmp_path, capsys):
    job = {"model": toys.Scalar, "optimizer": lambda model: torch.optim.Adam(model.parameters())}
    toys.fit(tmp_path, **plain.job(**job, step=lambda model, batch: {"loss": model.w * 1e25}))
    assert "Warning: the optimizer's w/exp_avg_sq is not finite" in capsys.readouterr().out


def test_absurd_numbers_get_the_cause_and_the_fix(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)without overflow.*learning rate.* far too large"):
        toys.trainer(tmp_path, optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e60)).fit()
    with pytest.raises(lockstep.InputError, match=r"threads is 1000.*at most 4096"):
        lockstep.Config(threads=10**30)


def sleep_for_ever(*arguments):
    time.sleep(10_000)


@pytest.mark.parametrize(
    "options",
    [{"train": type("Stuck", (Broken,), {"__getitem__": sleep_for_ever})(), "workers": 1}, {"model": sleep_for_ever}],
    ids=["dataset", "model"],
)
def test_a_hang_in_the_set_up_is_named(tmp_path, options):
    job = Job(lambda: toys.fit(tmp_path / "run", 2, hang_timeout=2, **options), tmp_path / "log")
    assert job.wait() == 1 and "in sleep_for_ever" in job.output


def test_a_set_up_that_takes_long_but_works_is_no_hang(tmp_path):
    def model():
        end = time.monotonic() + 3
        while time.monotonic() < end:
            torch.rand(100, 100).sum()
        return toys.network()

    job = Job(lambda: toys.fit(tmp_path / "run", hang_timeout=1.5, model=model, steps=1) and 0, tmp_path / "log")
    assert job.wait() == 0, job.output


def test_too_few_file_descriptors_are_named(tmp_path):
    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        toys.fit(tmp_path / "run", 2)

    job = Job(main, tmp_path / "log")
    assert job.wait() == 2 and "ulimit -n" in job.output and "Traceback" not in job.output


@pytest.mark.parametrize("collate", [None, torch.stack])
def test_too_little_shared_memory_is_named(tmp_path, collate):
    require("mount", root=True)

    def main():
        import ctypes

        assert ctypes.CDLL(None).unshare(0x20000) == 0  # mounts of its own
        subprocess.run("mount --make-rprivate / && mount -t tmpfs -o size=1m tmpfs /dev/shm", shell=True, check=True)
        job = {"model": toys.Scalar, "step": lambda model, x: {"loss": model.w * x.mean(1)}, "val": None}
        toys.fit(tmp_path / "run", train=[torch.ones(2**18)] * 12, workers=1, collate=collate, **job)

    job = Job(main, tmp_path / "log")
    assert job.wait() == 1 and "Enlarge /dev/shm" in job.output


def test_a_worker_whose_job_is_killed_before_it_has_started_ends_too(tmp_path):
    def main():
        def wait_to_be_an_orphan():
            (tmp_path / "worker").write_text(str(os.getpid()))
            while os.getppid() == job:
                time.sleep(0.01)

        job = os.getpid()
        os.register_at_fork(after_in_parent=lambda: os.kill(job, signal.SIGKILL), after_in_child=wait_to_be_an_orphan)
        loader.start_workers(Broken(), iter([0]), 1, False, sleep_for_ever)

    assert Job(main, tmp_path / "log").wait() == -signal.SIGKILL
    worker = wait_for(lambda: (tmp_path / "worker").exists() and (tmp_path / "worker").read_text(), "the worker")
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(worker))
        wait_for(lambda: not alive([process]), "the worker's end", seconds=30)


def test_a_child_of_the_script_that_outlives_a_killed_job_does_not_keep_its_folder(tmp_path):
    def main():
        for _ in toys.trainer(tmp_path / "run", **plain.job()).steps():
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            wait_for((tmp_path / "done").exists, "the test", seconds=60)
            os._exit(0)

    job = Job(main, tmp_path / "log")
    wait_for(lambda: job.status is not None, "the kill")
    try:
        assert toys.trainer(tmp_path / "run", **plain.job()).fit()["status"] == "finished"
    finally:
        (tmp_path / "done").touch()


def test_a_lock_is_waited_for_only_while_its_holder_shows_life(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 1.0)
    with (tmp_path / "lock").open("w") as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        with locks.FileLock(tmp_path / "lock") as lock:
            assert not lock.held
    threading.Timer(1.5, locks.FileLock(tmp_path / "lock").__exit__).start()
    with locks.FileLock(tmp_path / "lock") as lock:
        assert lock.held
