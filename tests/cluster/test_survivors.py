"""When a rank is lost, one that survives saves the last whole step."""

import os
import signal
import time

import kills
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import step_kinds, toys
from support.jobs import rows_of, summary_of
from support.ranks import on_ranks

import lockstep
from lockstep.checkpoint.takeover import deputies
from lockstep.cluster import world
from lockstep.cluster.health.monitor import GRACE
from lockstep.errors import RunError
from lockstep.job import stopping
from lockstep.parallel.exact.engine import FixedSum
from lockstep.reporting.log_copy import joined
from lockstep.run import locks
from lockstep.run.store import LogEnd, RunStore

NEVER = "10h"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def launch_number():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def rank():
    return int(os.environ["RANK"])


def before(owner, name, action):
    """In this rank's process, call `action` with the arguments of a method, before the method itself."""
    method = getattr(owner, name)
    setattr(owner, name, lambda self, *values, **named: action(*values) or method(self, *values, **named))


def die_in_pass(step, number=1):
    """End this rank as it begins that gradient pass of that step. Both count from 1."""
    passes = []

    def count(batch):
        passes.append(batch.step + 1)
        if passes.count(step) == number:
            die()

    before(FixedSum, "begin", count)


def first_steps(run_dir):
    return [row["step"] for row in rows_of(run_dir / "launches.jsonl")]


def restarted(start, make_trainer, faults):
    """Train on three ranks. Each launch but the last sets up one of the faults, on every rank."""

    def main():
        if launch_number() < len(faults):
            faults[launch_number()]()
        make_trainer().fit()

    job = start(lambda: lockstep.launch(main, 3, max_restarts=len(faults)) and 0)
    assert job.wait() == 0, job.output
    return job.output


def on(victims, fault, *arguments, **options):
    return lambda: fault(*arguments, **options) if rank() in victims else None


def test_kills_at_random_moments_repeat_two_steps_at_most_and_leave_the_same_bits_and_rows(tmp_path):
    assert max(kills.run_kills(tmp_path, kills=3, seed=1)) <= 2


def test_the_survivors_write_what_the_leader_had_not_written_yet(start, tmp_path):
    options = {"steps": 24, "eval_every": 4, "ema": 0.9, "checkpoint_every": NEVER}

    def with_the_best_weights_unwritten():
        before(RunStore, "write_weights", lambda *arguments: time.sleep(1000))
        die_in_pass(7)

    def with_a_checkpoint_half_written():
        before(RunStore, "commit", lambda *arguments: die())

    def best_weights_now(name):
        (tmp_path / name).write_bytes((tmp_path / "run/checkpoints/step-00000006/best.safetensors").read_bytes())

    faults = [
        on({0}, with_the_best_weights_unwritten),
        lambda: (on({0}, best_weights_now, "best at 6")(), on({0, 1}, die_in_pass, 8)()),
        on({0}, with_a_checkpoint_half_written),  # the last one
    ]
    output = restarted(start, lambda: toys.trainer("run", **options), faults)
    assert first_steps(tmp_path / "run") == [0, 6, 7, 24]
    assert output.count("is saved, so no finished step is lost") == 3 and "not be" not in output, output
    assert not list((tmp_path / "run/checkpoints").glob(".tmp*"))

    toys.fit(tmp_path / "unbroken", **options)
    assert kills.outcome(tmp_path / "run") == kills.outcome(tmp_path / "unbroken")
    toys.fit(tmp_path / "short", **options | {"steps": 4})
    assert (tmp_path / "best at 6").read_bytes() == (tmp_path / "short/best.safetensors").read_bytes()


@pytest.mark.parametrize(("kind", "victim"), [("phases", 0), ("L-BFGS", 2)])
def test_a_step_that_has_made_an_update_already_is_finished_alone(start, tmp_path, kind, victim):
    options = step_kinds.with_everything(kind, checkpoint_every=NEVER)
    restarted(start, lambda: toys.trainer("run", **options), [on({victim}, die_in_pass, 6, number=2)])
    assert first_steps(tmp_path / "run") == [0, 6]
    toys.fit(tmp_path / "unbroken", **options)
    assert kills.outcome(tmp_path / "run") == kills.outcome(tmp_path / "unbroken")


def test_a_lightning_module_keeps_its_metrics_and_its_hooks_run_once(start, tmp_path):
    modules = pytest.importorskip("support.lightning_modules")

    def die_in_hook():
        before(modules.Busy, "on_train_batch_end", lambda outputs, batch, batch_idx: die() if batch_idx == 2 else None)

    faults = [on({0}, die_in_hook), on({1}, die_in_pass, 7)]
    restarted(start, lambda: modules.with_everything("run", checkpoint_every=NEVER), faults)
    assert first_steps(tmp_path / "run") == [0, 3, 6]
    modules.with_everything(tmp_path / "unbroken", checkpoint_every=NEVER).fit()
    assert kills.outcome(tmp_path / "run") == kills.outcome(tmp_path / "unbroken")


def test_a_log_s_first_row_is_not_written_twice_if_the_leader_dies_just_after_writing_it(start, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_REPORT_SECONDS", 0)
    options = {"steps": 4, "log_every": 2, "val": None}
    restarted(start, lambda: toys.trainer("run", **options), [on({0}, die_in_pass, 3)])
    assert first_steps(tmp_path / "run") == [0, 2]
    assert [row["step"] for row in lockstep.Run(tmp_path / "run").metrics()] == [2, 4]


def test_the_launcher_waits_for_a_save_that_takes_longer_than_its_grace(start, tmp_path):
    def main():
        on({0}, die_in_pass, 5)()
        before(RunStore, "commit", lambda *arguments: time.sleep(GRACE + 2))
        toys.trainer("run").fit()

    job = start(lambda: lockstep.launch(main, 2))
    assert job.wait() == 137 and "Step 4 is saved" in job.output, job.output
    assert [path.name for path in lockstep.Run(tmp_path / "run").checkpoints()] == ["step-00000004"]
    assert "Rank 0 on" in summary_of(tmp_path / "run")["reason"]


@pytest.mark.parametrize("obstacle", ["no locks", "shard_optimizer"])
def test_no_rank_saves_if_it_has_only_a_part_or_cannot_tell_that_the_leader_has_gone(start, tmp_path, obstacle):
    def main():
        if obstacle == "no locks":
            locks.fcntl.flock = lambda *arguments: None  # as where each node has locks of its own
        on({0}, die_in_pass, 5)()
        toys.trainer("run", shard_optimizer=obstacle == "shard_optimizer").fit()

    job = start(lambda: lockstep.launch(main, 2))
    assert job.wait() == 137 and "Traceback" not in job.output
    assert not lockstep.Run(tmp_path / "run").checkpoints()


def test_a_late_survivor_leaves_the_folder_of_a_later_launch_alone(tmp_path):
    toys.fit(tmp_path, steps=1)
    store = RunStore(tmp_path, restarted=False, say=print)
    its_launch = store.last_launch()
    toys.fit(tmp_path, steps=2)
    before_it = toys.contents(tmp_path)
    with pytest.raises(RunError, match="another launch has begun"):
        store.take_over(its_launch)
    assert toys.contents(tmp_path) == before_it and not locks.is_locked(tmp_path)


def test_parcels_of_changing_sizes_reach_every_rank_with_the_flags():
    sizes = [(0, 0, 0), (1, 0, 300), (9000, 5, 0), (0, 0, 0), (70, 70_000, 70), (1, 1, 1)]

    def parcel(size, sender):
        return bytes([sender]) * size + b"\0" if size else None

    def exchange_all():
        ranks = world.current()
        return [ranks.exchange(bytes([ranks.rank, 7]), parcel(row[ranks.rank], ranks.rank)) for row in sizes]

    expected = [(bytes([2, 7]), [parcel(size, sender) for sender, size in enumerate(row)]) for row in sizes]
    assert on_ranks(exchange_all, 3) == [expected] * 3


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=9), min_size=1, max_size=6), st.integers(1, 30), st.integers(0, 60), st.binary())
def test_a_copy_completes_a_log_that_is_short_or_has_gone_on_or_else_leaves_it(
    tmp_path_factory, writes, most_bytes, arrived, later
):
    whole = b""
    end = None
    for written in writes:
        end = joined(end, LogEnd(len(whole), bytearray(written)), most_bytes)
        whole += written
    assert len(end.content) == min(most_bytes, len(whole))

    folder = tmp_path_factory.mktemp("log")
    on_disk = whole[:arrived] + (later if arrived >= end.start else b"")
    (folder / "losses.csv").write_bytes(on_disk)
    store = RunStore(folder, restarted=False, say=print)
    if arrived < len(whole) - most_bytes:
        with pytest.raises(RunError, match="lacks more rows"):
            store.replace_log_ends({"losses.csv": end})
        assert (folder / "losses.csv").read_bytes() == on_disk
    else:
        store.replace_log_ends({"losses.csv": end})
        assert (folder / "losses.csv").read_bytes() == whole


def test_the_best_weights_are_copied_by_a_rank_on_another_node_too():
    assert [deputies(list(hosts)) for hosts in ("aaa", "abb", "aaabbc")] == [{1}, {1}, {1, 3}]


@pytest.mark.parametrize("is_slow", [True, False])
def test_with_nccl_a_step_is_saved_only_if_the_gpu_has_no_update_queued_on_a_missing_sum(null_gpu, tmp_path, is_slow):
    def main():
        stopping._REPORT_SECONDS = 0 if is_slow else 1000
        on({0}, die_in_pass, 5)()
        data = lockstep.Tensors(torch.randn(96, 1, 6, 6), torch.randint(3, (96,)))
        toys.trainer(tmp_path, device="cuda", train=data, val=None).fit()

    def launch():
        with pytest.raises(SystemExit, match="137"):
            lockstep.launch(main, 3)

    null_gpu.call(launch, gpus=3)
    assert [path.name for path in lockstep.Run(tmp_path).checkpoints()] == ["step-00000004"] * is_slow
