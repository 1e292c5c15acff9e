"""Break a run in object storage again and again, and check that it ends as an unbroken run on a disk does.

    python tests/storage_soak.py --faults 50 --seed 0

It starts a SeaweedFS of its own on loopback. Each launch has another number of processes than the last, and takes
its turn at the layouts. After each fault the store must hold a whole checkpoint, and none older than before.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

from support import seaweed, tiny_run
from support.jobs import Job

import lockstep
from lockstep.run import manifest

SETTINGS = {"ema": 0.9, "keep_every": 100}
LAYOUTS = [{}, {"shard_optimizer": True}, {"strategy": "fsdp"}]
FOR_EVER = 10**6


class Launch(Job):
    """A job on a machine whose disk is a folder."""

    def __init__(self, url, disk, log, port, nproc, patience=None, **settings):
        self.disk = disk
        self._step_file = log.with_suffix(".step")

        def body(trainer, progress):
            if trainer.is_leader:
                self._step_file.write_text(str(progress.step))
            if patience:  # not from the start, when a busy machine may need longer for a request
                os.environ["LOCKSTEP_STORE_TIMEOUT"] = patience
            time.sleep(0.1)

        def main():
            tiny_run.train(url, body=body, **SETTINGS, **settings)

        environment = seaweed.environment(port) | {"LOCKSTEP_CACHE": disk}
        super().__init__(lambda: lockstep.launch(main, nproc, reraise=False), log, environment)

    @property
    def step(self):
        with contextlib.suppress(OSError, ValueError):
            return int(self._step_file.read_text())
        return 0


class Soak:
    def __init__(self, folder, server, link, url, seed):
        self.folder, self.server, self.link, self.url = folder, server, link, url
        self.random = random.Random(seed)
        self.layouts = self.in_turns(LAYOUTS)
        self.jobs, self.nproc, self.stored = [], 0, 0
        self.job = None  # the one that is training

    def in_turns(self, items):
        """Round after round, each in a new order."""
        return itertools.chain.from_iterable(self.random.sample(items, len(items)) for _ in itertools.count())

    def launch(self, disk=None, steps=FOR_EVER, **more):
        """Start the same job, by default on a new machine."""
        self.nproc = self.random.choice([nproc for nproc in (1, 2, 3) if nproc != self.nproc])
        number = len(self.jobs)
        disk = disk or self.folder / f"disk-{number}"
        log = self.folder / f"{number}.log"
        settings = {"steps": steps} | next(self.layouts) | more
        self.jobs.append(Launch(self.url, disk, log, self.link.port, self.nproc, **settings))
        return self.jobs[-1]

    def training(self):
        """Return a job that has uploaded a checkpoint of its own."""
        if self.job is None:
            self.job = self.launch()
            self.await_upload(self.job)
        return self.job

    def await_upload(self, job):
        step = job.wait_until(lambda: job.step, "a step")

        def has_arrived():
            time.sleep(0.5)
            with contextlib.suppress(lockstep.InputError):
                return lockstep.Run(self.url).saved_steps()[-1:] >= [step]

        job.wait_until(has_arrived, f"step {step} was in the store")

    def lose_machine(self):
        if self.job is not None:
            self.job.stop()
            shutil.rmtree(self.job.disk, ignore_errors=True)
            self.job = None

    def check_store(self):
        run = lockstep.Run(self.url)
        step = run.saved_steps()[-1]
        assert step >= self.stored, f"the store had step {self.stored}, and now has {step}"
        assert manifest.damage(run.checkpoint(step)) is None
        assert list(run.losses())[:step] == list(range(1, step + 1))
        self.stored = step


def kill_and_wipe(soak):
    job = soak.training()
    sent = soak.link.sent
    if soak.random.random() < 0.5:
        job.wait_until(lambda: soak.link.sent > sent, "an upload had begun")
    else:
        time.sleep(soak.random.uniform(0, 2))
    soak.lose_machine()


def resize(soak):
    job = soak.training()
    time.sleep(soak.random.uniform(0, 1))
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM, job.output
    soak.lose_machine()
    assert lockstep.Run(soak.url).saved_steps()[-1] >= job.step, job.output


def server_stopped(soak):
    job = soak.training()
    warnings = job.output.count("cannot upload")
    soak.server.stop()
    job.wait_until(lambda: job.output.count("cannot upload") > warnings, "a warning")
    step = job.wait_until(lambda: job.step, "a step")
    job.wait_until(lambda: job.step > step + 5, "more steps")
    soak.server.start()
    soak.await_upload(job)
    job.wait_until(lambda: job.output.count("works again") > warnings, "the warning was taken back")


def server_slowed(soak):
    job = soak.training()
    soak.link.rate = soak.random.uniform(20_000, 60_000)
    soak.await_upload(job)
    soak.link.rate = None


def upload_cut(soak):
    job = soak.training()
    soak.link.cuts = soak.random.randint(1, 6)
    job.wait_until(lambda: soak.link.cuts <= 0, "the uploads were cut")
    soak.await_upload(job)


def second_job(soak):
    pair = [soak.training(), soak.launch()]
    while all(job.status is None for job in pair):
        time.sleep(0.1)
    loser, soak.job = sorted(pair, key=lambda job: job.status is None)
    assert loser.wait() == 2 and "Another job has written" in loser.output, loser.output
    soak.await_upload(soak.job)


def last_upload_fails(soak):
    soak.lose_machine()
    job = soak.launch(patience="1s")
    soak.await_upload(job)
    soak.link.go_down()
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait() == 1 and f"saved on this machine, in {job.disk}" in job.output, job.output
    soak.link.come_back()
    soak.job = soak.launch(job.disk)
    soak.await_upload(soak.job)
    assert int(soak.job.output.partition(" at step ")[2].split()[0]) >= job.step, soak.job.output


FAULTS = [kill_and_wipe, resize, server_stopped, server_slowed, upload_cut, second_job, last_upload_fails]


def soak(folder, server, url, faults, seed):
    """Return how often each fault was used, and the run's steps. The environment must lead to the server."""
    counts = collections.Counter()
    with contextlib.closing(seaweed.Link(server.port)) as link:
        state = Soak(folder, server, link, url, seed)
        try:
            for fault in itertools.islice(state.in_turns(FAULTS), faults):
                fault(state)
                state.check_store()
                counts[fault.__name__] += 1
                print(f"{counts.total()}: {fault.__name__}, and the store has step {state.stored}", flush=True)
            state.lose_machine()
            state.check_store()
            steps = state.stored + 7
            last = state.launch(steps=steps)
            assert last.wait() == 0, last.output
        finally:
            for job in state.jobs:
                job.stop()

    tiny_run.train(folder / "unbroken", steps=steps, **SETTINGS)
    broken, unbroken = lockstep.Run(url), lockstep.Run(folder / "unbroken")
    assert broken.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    for name in ("losses.csv", "metrics.jsonl", "model.safetensors", "ema.safetensors", "best.safetensors"):
        assert broken.fetch(name).read_bytes() == unbroken.fetch(name).read_bytes(), name
    return counts, steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not seaweed.program():
        parser.error("SeaweedFS is not installed. CONTRIBUTING.md says how to get it.")
    folder = Path(tempfile.mkdtemp(prefix="lockstep-soak-"))
    print(f"The logs are in {folder}, which is removed if all goes well.", flush=True)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with seaweed.server(folder / "server") as server:
        os.environ.update(seaweed.environment(server.port))
        counts, steps = soak(folder, server, f"s3://{seaweed.BUCKET}/soak", options.faults, options.seed)
    shutil.rmtree(folder)
    print(f"After {dict(counts)}, all {steps} steps and the weights are those of an unbroken run.")


if __name__ == "__main__":
    main()
