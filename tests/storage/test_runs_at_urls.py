"""Runs in a real S3 server. What is expected of each comes from the same job on a disk."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import storage_soak
import torch
from safetensors.torch import load_file
from support import seaweed, tiny_run
from support.cli import assert_refused, lockstep_here, python, succeeded
from support.jobs import Job, wait_for
from support.two_hosts import two_hosts
from torch import nn

import lockstep
from lockstep.run.remote import commits
from lockstep.run.remote.bucket import Bucket

FILES = ("losses.csv", "metrics.jsonl", "model.safetensors", "best.safetensors")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local") / "run"
    tiny_run.train(folder)
    return lockstep.Run(folder)


@pytest.fixture(scope="module")
def objects(server):
    return seaweed.client(server.port)


def assert_same(url, local):
    run = lockstep.Run(url)
    assert run.summary["status"] == "finished"
    for name in FILES:
        assert run.fetch(name).read_bytes() == (local.path / name).read_bytes(), name


def newest_commit(objects, url):
    return json.loads(objects.cat_file(max(objects.ls(f"{url}/commits"))))


def test_a_run_goes_on_from_an_empty_disk_on_three_ranks_and_is_pruned(objects, unbroken, new_machine, capfd):
    url = "s3://bucket/moved"
    new_machine()
    tiny_run.train(url, epochs=1)
    new_machine()
    tiny_run.train(url, nproc=3)
    assert f"Resuming {url} at step 8" in capfd.readouterr().out
    assert_same(url, unbroken)
    assert lockstep.Run(url).saved_steps() == unbroken.saved_steps()

    commits = [json.loads(objects.cat_file(name)) for name in objects.ls(f"{url}/commits")]
    in_use = {blob[1] for commit in commits for blobs in commit["files"].values() for blob in blobs}
    assert len(commits) == 2
    assert {re.search("[0-9a-f]{64}", name)[0] for name in objects.ls(f"{url}/objects")} == in_use

    # The script's scores come after the end, on yet another machine.
    new_machine()
    trainer = tiny_run.train(url)
    trainer.log(trainer.evaluate(weights="best"), split="test")
    assert lockstep.Run(url).summary["metrics"]["test"]["loss"] == unbroken.summary["best"]["value"]


@pytest.mark.usefixtures("forked_replays")
def test_every_command_takes_a_url(server, new_machine, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    url = "s3://bucket/all/digits"
    train = ["train", "digits", "--steps", 6, "--width", 4, "--checkpoint-every", 3, "--trackers", "none", "--nproc", 1]

    def output(*words):
        new_machine()
        result = succeeded(lockstep_here(capfd, *words))
        assert "lockstep-copy" not in result.out and not re.search("s3:/[^/]", result.out)
        return result.out

    assert f"are in {url}." in output(*train, "--run-dir", url)
    output(*train, "--run-dir", "local")
    assert "agree bit for bit" in output("diff", url, "local")
    assert "agree" in output("why", url, "local")
    assert output("eval", url) == output("eval", "local")
    [row] = json.loads(output("ls", "s3://bucket/all", "--json"))
    assert (row["run"], row["state"], row["step"]) == (url, "finished", 6)
    assert json.loads(output("ls", "s3://bucket/all", "--mean-over", "seed", "--json"))[0]["runs"] == [url]
    assert output("report", url) == "Wrote report.html\n"
    output("export", url)
    exported, local = load_file("digits.safetensors"), lockstep.Run("local").weights()
    assert exported.keys() == local.keys() and all(torch.equal(exported[key], local[key]) for key in local)
    assert f"{url} is verified" in output("verify", url)
    assert f"--config {url}/config.yaml" in output("replay", url, "--step", 5, "--top", 1, "--time-limit", "0.1s")
    output("train", "--config", f"{url}/config.yaml", "--run-dir", "again", "--nproc", 1)
    assert lockstep.Run("again").losses() == lockstep.Run("local").losses()
    assert f"store {url}: every host can write" in output("doctor", "--run-dir", url, "--device", "cpu")
    assert not Path("s3:").exists()


def test_runs_start_from_a_url_and_fresh_moves_the_old_run_aside(objects, unbroken, new_machine, tmp_path, capfd):
    url = "s3://bucket/parent"
    new_machine()
    tiny_run.train(url)
    new_machine()
    tiny_run.train("s3://bucket/branch", branch_from=f"{url}@20")
    assert lockstep.Run("s3://bucket/branch").summary["weights_sha256"] == unbroken.summary["weights_sha256"]

    objects.pipe_file("bucket/files/first.safetensors", (unbroken.path / "model.safetensors").read_bytes())
    sources = [unbroken.path, url, f"{url}/checkpoints/step-00000024", "s3://bucket/files/first.safetensors"]
    for number, source in enumerate(sources):
        tiny_run.train(tmp_path / str(number), init_from=source, steps=1)
    assert len({lockstep.Run(tmp_path / str(number)).losses()[1] for number in range(4)}) == 1

    with pytest.raises(lockstep.InputError, match=f"branch_from='{url}@24', run_dir='{url}-2'"):
        tiny_run.train(url, lr=0.5)
    tiny_run.train(url, lr=0.5, steps=2, fresh=True)
    assert list(lockstep.Run(url).losses()) == [1, 2]
    assert_same(f"{url}.old-1", unbroken)
    assert "all 24 steps" in lockstep_here(capfd, "diff", "s3://bucket/branch", unbroken.path).out


def test_a_damaged_checkpoint_is_refused_and_a_resume_takes_the_one_before(objects, unbroken, new_machine, capfd):
    url = "s3://bucket/damaged"
    new_machine()
    tiny_run.train(url, epochs=2)
    [(number, sha256, size)] = newest_commit(objects, url)["files"]["checkpoints/step-00000016/state.safetensors"]
    objects.pipe_file(f"{url}/objects/{number}-{sha256}.0", bytes(size))
    objects.pipe_file(f"{url}/commits/{9999:010}.json", b'{"number": 99')  # as if it were half written
    with pytest.raises(lockstep.InputError, match=f"{url}/checkpoints/step-00000016 is damaged"):
        lockstep.Run(url).weights(step=16)
    new_machine()
    tiny_run.train(url)
    assert "Going back to step-00000015" in capfd.readouterr().out
    assert_same(url, unbroken)


def test_frozen_weights_and_old_logs_are_sent_once(link, new_machine):
    url = "s3://bucket/frozen"
    frozen_bytes = 4 * 4 * 2**18

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(2**18, 4), requires_grad=False)
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            return self.head(x + self.table[0])

    def train(steps):
        new_machine()
        trainer = lockstep.Trainer(
            lockstep.Config(run_dir=url, steps=steps, **tiny_run.DEFAULTS | {"checkpoint_every": 1}),
            model=Model,
            optimizer=lambda model: torch.optim.SGD(model.head.parameters(), lr=0.1),
            step=tiny_run.step,
            train=tiny_run.Points(24),
            val=tiny_run.Points(4),
        )
        for progress in trainer.steps():
            if progress.step == 1:
                trainer.print("a long line " * 100_000)
        return trainer.model.state_dict()

    train(3)
    first = link.sent
    assert frozen_bytes + 1_200_000 < first < 1.25 * frozen_bytes + 1_200_000
    weights = train(5)
    assert link.sent - first < 1_000_000
    stored = lockstep.Run(url).weights("last")
    assert all(torch.equal(stored[key], value) for key, value in weights.items())


def test_training_ends_without_the_store_and_the_same_command_sends_it(link, unbroken, new_machine, monkeypatch, capfd):
    url = "s3://bucket/late"
    disk = new_machine()

    def lose_the_store(trainer, progress):
        link.go_down()
        monkeypatch.setenv("LOCKSTEP_STORE_TIMEOUT", "1s")

    with pytest.raises(RuntimeError, match=f"saved on this machine, in {disk}.*same command"):
        tiny_run.train(url, body=lose_the_store)
    assert "Finished" not in capfd.readouterr().out
    link.come_back()
    monkeypatch.delenv("LOCKSTEP_STORE_TIMEOUT")
    tiny_run.train(url, body=lambda *_: pytest.fail("a step was repeated"))
    assert_same(url, unbroken)


def test_no_file_has_the_credentials_and_a_failure_is_uploaded(objects, server, new_machine, monkeypatch):
    url = "s3://bucket/secrets"
    disk = new_machine()

    def leak(trainer, progress):
        if progress.step == 2:
            raise ValueError(f"cannot sign in as {seaweed.KEY_ID} with {seaweed.SECRET}")

    with pytest.raises(ValueError, match="cannot sign in"):
        tiny_run.train(url, body=leak)
    run = lockstep.Run(url)
    assert run.summary["status"] == "failed" and run.saved_steps() == [2]
    written = [path.read_bytes() for path in disk.rglob("*") if path.is_file()] + [*objects.cat(url, True).values()]
    assert len(written) > 20
    for secret in (seaweed.KEY_ID, seaweed.SECRET, f"127.0.0.1:{server.port}"):
        assert not any(secret.encode() in content for content in written)

    # Any commit would stop a job that is training there.
    before = newest_commit(objects, url)
    monkeypatch.setattr(tiny_run, "step", lambda model, batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny_run.train(url)
    assert newest_commit(objects, url) == before


def test_a_store_that_cannot_be_used_is_refused_before_training(objects, new_machine, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    disk = new_machine()

    def refused(url, *words):
        result = lockstep_here(capfd, "train", "digits", "--run-dir", url, "--nproc", 1)
        assert_refused(result, *words)
        assert seaweed.SECRET not in result.err

    refused("s3://missing/run", "no bucket named missing")
    assert not objects.exists("missing")
    refused(f"s3://{seaweed.KEY_ID}:{seaweed.SECRET}@bucket/run", "credentials", "AWS_ACCESS_KEY_ID")
    refused("nonsense://bucket/run", "protocol")
    assert_refused(lockstep_here(capfd, "eval", "s3://bucket/nothing"), "no run at s3://bucket/nothing")
    without_s3fs = "import sys; sys.modules['s3fs'] = None; from lockstep.cli.main import main; sys.exit(main())"
    assert_refused(python("-c", without_s3fs, "ls", "s3://bucket", cwd=tmp_path), ".[s3]")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    refused("s3://bucket/run", "signature", "Check the credentials")
    doctor = lockstep_here(capfd, "doctor", "--run-dir", "s3://bucket/run", "--device", "cpu")
    assert doctor.status == 1 and "signature" in doctor.out
    assert not list(disk.iterdir()) and not os.listdir(tmp_path)


def test_two_hosts_with_no_shared_folder_shard_the_weights_and_swap_places(link, unbroken, tmp_path):
    url = "s3://bucket/hosts"

    def train(hosts, **settings):
        def main():
            tiny_run.train(url, **settings)

        shared = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts[0].name, "MASTER_PORT": 29500, "LOCKSTEP_CACHE": hosts[0].disk}
        jobs = [
            Job(host.function(main, host.disk), tmp_path / f"{host.name}.log", shared | {"RANK": rank})
            for rank, host in enumerate(hosts)
        ]
        try:
            wait_for(lambda: all(job.status is not None for job in jobs), "both hosts")
            assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
        finally:
            for job in jobs:
                job.stop()
        return jobs[0].output

    with two_hosts(tmp_path) as hosts:
        for host in hosts:
            link.extend_to(host)
        train(hosts, epochs=1, shard_optimizer=True)
        assert "at step 8" in train(hosts[::-1], epochs=2, strategy="fsdp")
        assert "at step 16" in train(hosts, strategy="fsdp")
    assert_same(url, unbroken)


def test_after_one_fault_of_each_kind_the_run_is_that_of_an_unbroken_job_on_a_disk(server, tmp_path):
    counts, _ = storage_soak.soak(tmp_path, server, "s3://bucket/soak", len(storage_soak.FAULTS), seed=1)
    assert list(counts.values()) == [1] * 7


def test_a_rank_on_another_node_saves_and_uploads_when_the_leaders_node_is_lost(link, unbroken, new_machine, tmp_path):
    url = "s3://bucket/survivor"

    def die_on_the_leader(trainer, progress):
        if trainer.is_leader and progress.step == 19:
            wait_for(lambda: commits.newest(Bucket(url)), "the first commit")
            os.kill(os.getpid(), signal.SIGKILL)

    def main():
        tiny_run.train(url, body=die_on_the_leader, checkpoint_every="10h")

    with two_hosts(tmp_path) as hosts:
        shared = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts[0].name, "MASTER_PORT": 29500, "LOCKSTEP_CACHE": hosts[0].disk}
        jobs = []
        for rank, host in enumerate(hosts):
            link.extend_to(host)
            jobs.append(Job(host.function(main, host.disk), tmp_path / f"{host.name}.log", shared | {"RANK": rank}))
        try:
            assert [job.wait() for job in jobs] == [-signal.SIGKILL, 1], jobs[0].output + jobs[1].output
        finally:
            for job in jobs:
                job.stop()
    assert "Step 19 is saved" in jobs[1].output and lockstep.Run(url).saved_steps() == [19], jobs[1].output
    new_machine()
    tiny_run.train(url)
    assert [launch["step"] for launch in lockstep.Run(url).launches()] == [0, 19]
    assert_same(url, unbroken)
