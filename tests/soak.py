"""Break one `digits` run again and again, and check that it still ends with the bits of an unbroken one.

    python tests/soak.py --faults 100 --seed 0

After each fault the job must end by itself, leave no process, and keep its newest checkpoint. The full disk is a real
one, a small tmpfs, which needs root. Without root that fault is left out.

Between the faults, steps ahead are added to skip_steps, and the run goes on as a branch from one of its checkpoints.
The unbroken run skips the same steps. Launches take turns at the layouts, so each resumes what another has saved.
"""

import argparse
import collections
import contextlib
import ctypes
import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from support.jobs import Job, alive, command_line, free_ports, rows_of, summary_of, wait_for

from lockstep.run import manifest

RECIPE = ["train", "digits", "--width", 16, "--trackers", "none", "--device", "cpu"]
CONTIGUOUS = ["--no-channels-last"]  # without it, fsdp and exact round convolutions differently, and say so
LAYOUTS = {"replicated": [], "shard_optimizer": ["--shard-optimizer"], "fsdp": ["--strategy", "fsdp"]}
_CLONE_NEWNS = 0x20000


class Soak:
    def __init__(self, folder, disk, seed, layouts):
        self.folder, self.disk, self.run = folder, disk, disk / "run"
        self.random = random.Random(seed)
        self.jobs, self.kept, self.nproc = [], 0, 0
        self.steps = 10**6  # until the last launch, so that the run is never over before a fault
        self.layouts, self.layout = self.in_turns(layouts), layouts[0]
        self.recipe = RECIPE + CONTIGUOUS if "fsdp" in layouts else RECIPE
        self.skipped, self.branches, self.on_nonfinite = set(), 0, "stop"
        self.parent, self.fork, self.inherited = None, 0, []  # the last is the losses up to the fork

    def in_turns(self, items):
        """Round after round, each in a new order."""
        return itertools.chain.from_iterable(self.random.sample(items, len(items)) for _ in itertools.count())

    def skip_ahead(self):
        self.skipped |= {max(self.fork, self.newest()) + self.random.randint(1, 12) for _ in range(2)}
        self.on_nonfinite = self.random.choice(["stop", "skip"])

    def branch(self):
        """Go on in a new folder. The next fault may come before that has a checkpoint of its own."""
        if self.newest():
            self.fork = manifest.step_of(self.random.choice(manifest.checkpoints(self.run)))
            self.inherited += [row for row in losses_of(self.run) if int(row.split(",")[0]) <= self.fork]
            self.parent, self.branches, self.kept = self.run, self.branches + 1, 0
            self.run = self.disk / f"branch-{self.branches}"

    def skip_flags(self):
        return ["--skip-steps", *sorted(self.skipped)] if self.skipped else []

    def start(self, *flags, least=1):
        """Resume, on another number of processes than last time."""
        self.nproc = self.random.choice([nproc for nproc in range(least, 5) if nproc != self.nproc])
        return self.add(*flags)

    def add(self, *flags):
        words = [*self.recipe, "--run-dir", self.run, "--steps", self.steps, "--nproc", self.nproc]
        words += ["--checkpoint-every", 4, "--keep-every", 500, "--on-nonfinite", self.on_nonfinite]
        words += [*self.skip_flags(), *LAYOUTS[self.layout]]
        if self.parent:
            words += ["--branch-from", f"{self.parent}@{self.fork}"]
        self.jobs.append(Job(command_line(*words, *flags), self.folder / f"{len(self.jobs)}.log"))
        return self.jobs[-1]

    def newest(self):
        return max((int(path.name[5:]) for path in manifest.checkpoints(self.run)), default=0)

    def let_train(self, job):
        """Until a new checkpoint is there, and then some."""
        before = self.newest()
        job.wait_until(lambda: self.newest() > before, "a new checkpoint")
        time.sleep(self.random.uniform(0, 0.1))
        job.family()
        self.kept = self.newest()

    def any_moment(self, job):
        """One time in three, during the start-up and the resume."""
        if self.random.random() < 1 / 3:
            time.sleep(self.random.uniform(0, 0.5))
            job.family()
        else:
            self.let_train(job)

    def ranks(self, job):
        def all_started():
            children = psutil.Process(job.pid).children() if self.nproc > 1 else [psutil.Process(job.pid)]
            return len(children) >= self.nproc and sorted(children, key=lambda child: (child.create_time(), child.pid))

        return job.wait_until(all_started, "the ranks had started")

    def stop_in_a_save(self, job):
        """Hold the leader while a checkpoint is half written."""
        self.let_train(job)
        leader = self.ranks(job)[0]
        while True:
            if self.half_written():
                leader.suspend()
                wait_for(lambda: leader.status() == psutil.STATUS_STOPPED, "the leader to stop")
                if self.half_written():
                    return leader
                leader.resume()
            assert job.status is None, f"no save was seen:\n{job.output}"

    def half_written(self):
        return any(name.startswith((".tmp-step-", ".tmp-shards-")) for name in os.listdir(self.run / "checkpoints"))

    def check(self):
        for job in self.jobs:
            job.wait()
            assert "Traceback" not in job.output and "damaged" not in job.output, job.output
            assert "Outside the promise" not in job.output, job.output
        assert self.newest() >= self.kept, f"checkpoint {self.kept} is lost"
        self.jobs, self.kept = [], self.newest()
        if self.parent and self.kept:
            shutil.rmtree(self.parent, ignore_errors=True)  # the branch must not need it any more


def losses_of(run_dir):
    return (run_dir / "losses.csv").read_text().splitlines()[1:]


def kill_worker(soak):
    job = soak.start(least=2)
    soak.any_moment(job)
    soak.random.choice(soak.ranks(job)).kill()
    assert job.wait() == 137, job.output


def kill_worker_and_restart(soak):
    job = soak.start("--max-restarts", 1, least=2)
    soak.let_train(job)
    soak.random.choice(soak.ranks(job)).kill()
    job.wait_until(lambda: "Restarting" in job.output, "the restart")
    soak.let_train(job)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait() == 143, job.output


def kill_launcher(soak):
    job = soak.start()
    soak.any_moment(job)
    os.kill(job.pid, signal.SIGKILL)


def kill_worker_in_a_save(soak):
    """Where all ranks write, the leader may be left waiting for the part of one that has died."""
    job = soak.start()
    leader = soak.stop_in_a_save(job)
    victim = leader if soak.layout == "replicated" else soak.random.choice(soak.ranks(job))
    victim.kill()
    if victim != leader:
        leader.resume()


def kill_launcher_in_a_save(soak):
    job = soak.start(least=2)
    soak.stop_in_a_save(job)
    os.kill(job.pid, signal.SIGKILL)


def terminate(soak):
    job = soak.start()
    soak.let_train(job)
    soak.random.choice([psutil.Process(job.pid), *soak.ranks(job)]).terminate()
    assert job.wait() == 143, job.output
    assert f"Stopped at step {soak.newest()} " in job.output


def freeze(soak):
    job = soak.start("--hang-timeout", 4, least=2)
    soak.let_train(job)
    rank = soak.random.randrange(soak.nproc)
    soak.ranks(job)[rank].suspend()
    assert job.wait() == 1 and f"error: Rank {rank} on " in job.output, job.output


def fill_the_disk(soak):
    job = soak.start()
    soak.let_train(job)
    filler = soak.disk / "filler"
    with filler.open("wb", buffering=0) as file:
        while job.status is None:  # a pruned checkpoint makes room again
            try:
                file.write(bytes(2**16))
            except OSError as error:
                assert error.errno == errno.ENOSPC
                time.sleep(0.005)
    filler.unlink()
    assert job.wait() == 1 and os.strerror(errno.ENOSPC) in job.output, job.output


def resize(soak):
    """A second node joins a job that is running."""
    flags = ["--nnodes", "1:2", "--rdzv-endpoint", f"127.0.0.1:{free_ports()[0]}"]
    soak.nproc = soak.random.choice([1, 2])
    first = soak.add(*flags)
    soak.let_train(first)
    second = soak.add(*flags)
    first.wait_until(lambda: rows_of(soak.run / "launches.jsonl")[-1]["world_size"] == 2 * soak.nproc, "the resize")
    soak.let_train(first)
    second.family()
    for job in (first, second):
        os.kill(job.pid, signal.SIGTERM)


FAULTS = [
    *(kill_worker, kill_worker_and_restart, kill_launcher, kill_worker_in_a_save, kill_launcher_in_a_save),
    *(terminate, freeze, fill_the_disk, resize),
]


@contextlib.contextmanager
def small_disk(path):
    """Mount a tmpfs that only this process and its children see, so that it cannot be left behind."""
    mounted = os.geteuid() == 0 and sys.platform == "linux" and ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    if mounted:
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", path], check=True)
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", path], check=True)


def run(folder, count, seed, layouts):
    (folder / "disk").mkdir()
    soak, made, began = Soak(folder, folder / "disk", seed, layouts), collections.Counter(), time.monotonic()
    with small_disk(soak.disk) as can_fill, contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: [job.stop() for job in soak.jobs])
        kinds = [fault for fault in FAULTS if can_fill or fault is not fill_the_disk]
        faults = (kinds + soak.random.choices(kinds, k=count))[:count]  # each kind at least once
        soak.random.shuffle(faults)
        for number, fault in enumerate(faults, 1):
            if number % 4 == 0:
                soak.branch()
            if number % 3 == 0:
                soak.skip_ahead()
            soak.layout = next(soak.layouts)
            fault(soak)
            soak.check()
            made.update([fault.__name__, soak.layout])
            print(f"{number:3}  {fault.__name__:24} on {soak.nproc}, {soak.layout}: checkpoint {soak.kept}", flush=True)
        soak.steps = max(soak.kept, soak.fork, *soak.skipped) + 30
        last = soak.add()
        assert last.wait() == 0, last.output
        assert not list(soak.run.rglob(".tmp*")), "a killed write has left files behind"
        summary, losses = summary_of(soak.run), soak.inherited + losses_of(soak.run)
    assert not alive(psutil.Process().children(recursive=True))

    words = [*soak.recipe, "--run-dir", folder / "unbroken", "--steps", soak.steps, "--nproc", 1, *soak.skip_flags()]
    assert Job(command_line(*words), folder / "unbroken.log").wait() == 0
    weights = summary["weights_sha256"]
    assert weights == summary_of(folder / "unbroken")["weights_sha256"], "the weights differ from the unbroken run's"
    assert losses == losses_of(folder / "unbroken"), "the losses differ from the unbroken run's"
    assert summary.get("skipped_steps", []) == sorted(soak.skipped)
    for names in (sorted(made.keys() - LAYOUTS), layouts):
        print(", ".join(f"{made[name]} {name}" for name in names))
    print(f"{count} faults in {soak.steps} steps and {time.monotonic() - began:.0f} s.")
    print(f"The run branched {soak.branches} times, and skipped {len(soak.skipped)} steps.")
    print(f"Every loss and the weights ({weights[:16]}) equal the unbroken run's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="lockstep-soak-") as scratch:
        run(Path(scratch), arguments.faults, arguments.seed, arguments.layouts)
