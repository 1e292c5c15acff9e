"""A job that hangs says who and where, and ends. One that is merely slow goes on. Nothing is left behind."""

import gc
import inspect
import os
import runpy
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from support import troubled
from support.jobs import alive, summary_of, wait_for
from support.troubled import crash, sleep_for_ever, trainer

import lockstep
from lockstep.cluster import world
from lockstep.cluster.health import stacks
from lockstep.cluster.health.diagnosis import Pace, Report, find_hang
from lockstep.cluster.health.watchdog import Watchdog

SLEEPING_LINE = f"{troubled.__file__}:{inspect.getsourcelines(sleep_for_ever)[1] + 1} in sleep_for_ever"


def fit(nproc, *arguments, **settings):
    return lambda: lockstep.launch(lambda: trainer(*arguments, **settings).fit(), nproc)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("nproc", "rank", "at", "strategy"),
    [
        (3, 1, 3, "exact"),
        (3, 0, 3, "exact"),
        (2, 0, 1, "exact"),
        (1, 0, 3, "exact"),
        (3, 2, 3, "ddp"),
        (3, 1, 3, "fsdp"),
    ],
)
def test_a_rank_that_sleeps_for_ever_is_named_with_its_line(start, tmp_path, nproc, rank, at, strategy):
    job = start(fit(nproc, sleep_for_ever, rank=rank, at=at, hang_timeout=3, strategy=strategy))
    assert job.wait() == 1
    assert job.output.count("is behind") == 1
    assert f"Rank {rank} on {os.uname().nodename} is behind, after step {at - 1}, at {SLEEPING_LINE}" in job.output
    assert "# the line to name" in job.output and "Traceback" not in job.output
    if at > 1:
        error = summary_of(tmp_path / "run")["error"]
        assert error["rank"] == rank and SLEEPING_LINE in error["message"]
    if at > 1 and strategy == "exact":
        assert (tmp_path / f"run/checkpoints/step-{at - 1:08}").exists()


def test_a_rank_that_waits_in_ddp_s_backward_pass_is_not_blamed_for_another_s_loader(start, monkeypatch):
    def read(samples, index):
        if index == 6 and torch.utils.data.get_worker_info():  # the second step's second rank
            sleep_for_ever()
        return torch.zeros(4)

    monkeypatch.setattr(troubled.Samples, "__getitem__", read)
    job = start(fit(2, strategy="ddp", workers=1, hang_timeout=3, shuffle=False, batch_size=4, micro_batch_size=2))
    assert job.wait() == 1 and "Rank 1 on" in job.output and "waiting for a loader worker" in job.output
    assert "trainer.stop()" not in job.output


def test_a_hang_after_a_break_from_a_held_loop_says_so(start):
    def main():
        loop = trainer(hang_timeout=2).steps()
        next(loop)
        sleep_for_ever()

    job = start(lambda: lockstep.launch(main, 2))
    assert job.wait() == 1 and SLEEPING_LINE in job.output and "Use trainer.stop()" in job.output


@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_rank_is_named_and_ended(start, tmp_path, rank):
    job = start(fit(3, freeze, rank=rank, hang_timeout=3))
    assert job.wait() == 1
    assert job.output.count("no sign of life") == 1 and f"error: Rank {rank} on " in job.output
    assert summary_of(tmp_path / "run")["error"]["rank"] == rank
    # The survivor's fork for the step's fingerprint freezes too, if that rank has taken the leader's place.
    assert job.output.count("Step 2 is saved") == 1 and (tmp_path / "run/checkpoints/step-00000002").exists()


def test_a_long_save_evaluation_or_compile_is_not_a_hang(start):
    def slow_compiler(graph, inputs):
        time.sleep(3)
        return graph

    def main():
        ranks = world.current()
        with Watchdog(ranks.monitor, 2, print) as watchdog:
            with watchdog.patient("saving"):
                ranks.on_leader(lambda: time.sleep(3))
            for _ in range(15 * ranks.rank):  # the leader has no share of this evaluation, and waits
                time.sleep(0.2)
                watchdog.beat(0, 0.0)
            ranks.barrier()
            if ranks.rank == 1:
                torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))
            ranks.barrier()

    job = start(lambda: lockstep.launch(main, 2))
    assert (job.wait(), job.output) == (0, "")


def test_saving_does_not_excuse_waiting_for_a_rank_that_hangs(start):
    def main():
        ranks = world.current()
        with Watchdog(ranks.monitor, 2, print) as watchdog:
            if ranks.rank == 1:
                sleep_for_ever()
            with watchdog.patient("saving"):
                ranks.barrier()

    job = start(lambda: lockstep.launch(main, 2))
    assert job.wait() == 1 and SLEEPING_LINE in job.output


def test_even_a_save_has_a_bound(start):
    def main():
        with Watchdog(world.current().monitor, 0.2, print) as watchdog, watchdog.patient("saving"):
            sleep_for_ever()

    job = start(main)
    assert job.wait() == 1 and SLEEPING_LINE in job.output


@pytest.mark.parametrize("is_working", [True, False])
def test_a_slow_body_on_the_leader_goes_on_while_it_works_and_is_saved_if_it_hangs(start, tmp_path, is_working):
    def main():
        running = trainer(hang_timeout=2)
        for progress in running.steps():
            end = time.monotonic() + 4
            while progress.step == 5 and running.is_leader and time.monotonic() < end:
                torch.rand(100, 100).sum() if is_working else sleep_for_ever()

    job = start(lambda: lockstep.launch(main, 2))
    status = job.wait()
    saved = lockstep.Run(tmp_path / "run").checkpoints()[-1].name
    assert (status, saved) == ((0, "step-00000012") if is_working else (1, "step-00000005")), job.output
    assert (SLEEPING_LINE in job.output) != is_working


def test_a_job_that_is_suspended_as_a_whole_goes_on_afterwards(start, tmp_path):
    def wait_for_go():
        Path("ready").touch()
        wait_for(Path("go").exists, "the test")

    job = start(fit(3, wait_for_go, hang_timeout=4))
    job.wait_until((tmp_path / "ready").exists, "step 3")
    os.killpg(job.pid, signal.SIGSTOP)
    time.sleep(6)
    os.killpg(job.pid, signal.SIGCONT)
    time.sleep(1)  # the watch gets a look before the step goes on
    (tmp_path / "go").touch()
    assert job.wait() == 0, job.output


@pytest.mark.parametrize("strategy", ["exact", "ddp", "fsdp"])
def test_a_steadily_slow_rank_is_named_once(start, strategy):
    job = start(fit(3, lambda: time.sleep(0.1), rank=2, always=True, steps=60, strategy=strategy))
    assert job.wait() == 0
    assert job.output.count(f"Rank 2 on {os.uname().nodename} is steadily slow") == 1


def test_a_rank_with_more_micro_batches_or_one_bad_moment_is_not_slow():
    pace, lines = Pace(), []
    for second in range(40):
        hiccup = 20 * (second >= 10)
        work = [(20 * second, 2.0 * second), (10 * second, 1.0 * second + hiccup), (10 * second, 1.0 * second), (0, 0)]
        reports = [Report(rank, "a", step=10 * second, beats=n, busy=busy) for rank, (n, busy) in enumerate(work)]
        lines += pace.update(reports)
    assert lines == []


def test_with_the_store_gone_the_leader_is_named_and_not_everyone():
    reports = [Report(rank, f"node{rank}", watched=True, idle=0, silent=61) for rank in range(4)]
    reports[2] = Report(2, "node2", watched=True, waiting=True, idle=61)
    assert find_hang(reports, reader=2, timeout=60, unanswered=61).frozen == [0]
    assert find_hang(reports, reader=2, timeout=600, unanswered=61) is None


def test_looking_at_a_running_thread_survives_garbage_collection(start):
    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            time.sleep(0)  # lets the other thread run, as a tensor's finalizer does

    def descend(depth):
        return descend(depth - 1) if depth else [Cycle(), time.sleep(0)]

    def main():
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # so that a thread that wakes gets its turn at once
        gc.freeze()
        gc.set_threshold(20)
        watched = threading.get_ident()
        end = time.monotonic() + 90  # on a crowded machine, the two threads take their turns very slowly
        rounds = (number for number in range(1000) if time.monotonic() < end)
        with ThreadPoolExecutor(1) as pool:
            looks = pool.submit(lambda: [(Cycle(), stacks.look(watched).place)[1] for _ in rounds])
            while not looks.done():
                descend(30)
        assert any(place.endswith(" in descend") for place in looks.result())

    job = start(main)
    assert job.wait() == 0, job.output


def test_a_hang_in_a_loader_worker_or_a_file_with_an_accent_is_placed(start, tmp_path, monkeypatch):
    (tmp_path / "données.py").write_text("import time\ndef read(*_):\n    time.sleep(1e6)\n")
    read = runpy.run_path(str(tmp_path / "données.py"))["read"]
    job = start(fit(1, read, rank=0, hang_timeout=2))
    assert job.wait() == 1 and "données.py:3 in read:\n    time.sleep(1e6)" in job.output

    original = troubled.Samples.__getitem__
    stuck = lambda self, index: read() if torch.utils.data.get_worker_info() else original(self, index)  # noqa: E731
    monkeypatch.setattr(troubled.Samples, "__getitem__", stuck)
    job = start(fit(2, workers=1, hang_timeout=3, run_dir="other"))
    assert job.wait() == 1 and "waiting for a loader worker" in job.output


def with_loader_workers(start, tmp_path):
    def crawl():
        Path("ready").touch()
        if Path("crash").exists():
            crash()
        time.sleep(0.05)

    job = start(fit(2, crawl, always=True, workers=2, steps=1_000_000))
    job.wait_until((tmp_path / "ready").exists, "step 3")
    assert len(job.family()) >= 1 + 2 + 4
    return job


def test_ctrl_c_saves_and_leaves_no_process(start, tmp_path):
    job = with_loader_workers(start, tmp_path)
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait() == 130 and "Traceback" not in job.output
    assert summary_of(tmp_path / "run")["status"] == "stopped"


def test_no_process_outlives_a_killed_launcher(start, tmp_path):
    job = with_loader_workers(start, tmp_path)
    family = job.family()
    psutil.Process(job.pid).kill()
    assert job.wait() == -signal.SIGKILL and not alive(family)


def test_a_crash_leaves_no_process_and_its_traceback_comes_once_and_last(start, tmp_path):
    job = with_loader_workers(start, tmp_path)
    (tmp_path / "crash").touch()
    assert job.wait() == 1
    assert job.output.count("Traceback") == 1 and job.output.endswith("ArithmeticError: rank one's own fault\n")
    summary = summary_of(tmp_path / "run")
    assert (summary["status"], summary["error"]["rank"]) == ("failed", 1)
    assert "in crash" in summary["error"]["traceback"]


def test_usr1_to_one_rank_in_backward_and_then_to_all_saves_once_each_and_resumes_exactly(start, tmp_path):
    def saved():
        return [path.name for path in lockstep.Run(tmp_path / "run").checkpoints()]

    for at, send in [(3, lambda: os.kill(os.getpid(), signal.SIGUSR1)), (7, lambda: os.killpg(0, signal.SIGUSR1))]:
        job = start(fit(3, send, at=at, in_backward=True, workers=2))
        assert job.wait() == 128 + signal.SIGUSR1, job.output
        assert summary_of(tmp_path / "run")["step"] == at
    assert saved() == ["step-00000003", "step-00000007"]
    assert start(fit(2)).wait() == start(fit(1, run_dir="unbroken")).wait() == 0
    assert summary_of(tmp_path / "run")["weights_sha256"] == summary_of(tmp_path / "unbroken")["weights_sha256"]


def test_a_rank_inside_one_of_the_world_s_collectives_counts_as_waiting():
    assert any(part in world.__file__ for part in stacks._COLLECTIVES)
