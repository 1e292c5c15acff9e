"""Ranks that something else started: torchrun, mpirun, or a job template that sets RANK by hand."""

import os
import signal
import socket
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from support.jobs import (
    DIGITS,
    HELD_DIGITS,
    LOCKSTEP,
    TORCHRUN,
    bits_of,
    command_line,
    free_ports,
    held_pid,
    rows_of,
    summary_of,
)
from support.troubled import crash, sleep_for_ever, trainer

import lockstep
from lockstep.cluster import environment, rendezvous, world

TESTS = os.pathsep.join([str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]])


def by_hand(start, main, size, present=None, **env):
    """As on Kubernetes: no launcher watches over the ranks, and there is no LOCAL_RANK."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_ports()[0], "LOCAL_WORLD_SIZE": size}
    return [start(lambda: lockstep.launch(main), shared | env | {"RANK": rank}) for rank in present or range(size)]


def test_spawned_ranks_give_the_bits_of_one_process(start, tmp_path, unbroken):
    assert start(command_line(*DIGITS, "--nproc", 3)).wait() == 0
    assert bits_of(tmp_path / "run") == unbroken and summary_of(tmp_path / "run")["world_size"] == 3


def test_mpirun_gives_the_bits_of_one_process(start, tmp_path, unbroken, mpirun):
    job = start([*mpirun, "-n", 3, *LOCKSTEP, *DIGITS])
    assert job.wait() == 0, job.output
    assert bits_of(tmp_path / "run") == unbroken
    assert [(row["launcher"], row["world_size"]) for row in rows_of(tmp_path / "run/launches.jsonl")] == [("mpi", 3)]


def test_a_killed_worker_is_restarted_to_the_same_bits(start, tmp_path, unbroken):
    job = start(command_line(*HELD_DIGITS, "--nproc", 3, "--max-restarts", 1, "--fresh"))
    os.kill(job.wait_until(lambda: held_pid(tmp_path, 1, 3), "step 20"), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert job.wait() == 0, job.output
    assert bits_of(tmp_path / "run") == unbroken
    assert "was killed by SIGKILL" in job.output and "Resuming" in job.output


def test_plain_torchrun_restarts_a_worker_although_its_store_keeps_old_addresses(start, tmp_path, unbroken):
    # The leader comes late, so the other rank finds the dead leader's address first.
    (tmp_path / "late.py").write_text(
        "import os, sys, time\nfrom lockstep.cli.main import main\n"
        "time.sleep(2 * (os.environ['RANK'] == '0'))\nsys.exit(main())\n"
    )
    static = ["--master-addr=127.0.0.1", f"--master-port={free_ports()[0]}"]
    job = start([*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *static, "late.py", *HELD_DIGITS])
    os.kill(job.wait_until(lambda: held_pid(tmp_path, 1, 2), "step 20"), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert job.wait() == 0, job.output
    assert bits_of(tmp_path / "run") == unbroken
    assert [row["launcher"] for row in rows_of(tmp_path / "run/launches.jsonl")] == ["torchrun"] * 2


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_no_rank_outlives_a_killed_launcher(start, tmp_path, request, launcher):
    torchrun = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "lockstep"]
    command = torchrun if launcher == "torchrun" else [*request.getfixturevalue("mpirun"), "-n", 2, *LOCKSTEP]
    job = start([*command, *HELD_DIGITS])
    rank = psutil.Process(job.wait_until(lambda: held_pid(tmp_path, 1, 2), "step 20"))
    assert rank in job.family()
    os.kill(job.pid, signal.SIGKILL)
    assert job.wait() == -signal.SIGKILL
    assert not (tmp_path / "run/model.safetensors").exists()


def test_a_script_with_no_launch_call_shows_its_crash_once_under_torchrun(start, tmp_path):
    (tmp_path / "bare.py").write_text("from support.troubled import *\ntrainer(crash).fit()\n")
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "bare.py"]
    job = start(command, {"PYTHONPATH": TESTS})
    assert job.wait() == 1
    assert job.output.count("rank one's own fault") == 1 and "by peer" not in job.output
    error = summary_of(tmp_path / "run")["error"]
    assert error["rank"] == 1 and "in crash" in error["traceback"]


def test_a_script_may_make_its_own_process_group_and_launch_twice(start, tmp_path):
    script = """
        import torch.distributed as dist, lockstep
        from support.troubled import trainer
        dist.init_process_group("gloo")
        for name in "ab":
            lockstep.launch(lambda: trainer(run_dir=name).fit())
        dist.destroy_process_group()
    """
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_ports()[0], "PYTHONPATH": TESTS}
    shared["GLOO_SOCKET_IFNAME"] = "lo"
    jobs = [start([sys.executable, "-c", textwrap.dedent(script)], shared | {"RANK": rank}) for rank in range(2)]
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert bits_of(tmp_path / "a") == bits_of(tmp_path / "b") and summary_of(tmp_path / "b")["world_size"] == 2


def kill_self():
    time.sleep(1.5)  # long enough for the ranks to have heard from each other
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("action", "rank", "message"),
    [
        (crash, 2, "rank one's own fault"),
        (crash, 0, "rank one's own fault"),
        (sleep_for_ever, 2, "in sleep_for_ever"),
        (kill_self, 2, "Lost contact with rank 2"),
        (kill_self, 0, "Lost contact with rank 0"),
        (freeze, 2, "no sign of life"),
        (freeze, 0, "no sign of life"),
    ],
)
def test_with_no_launcher_to_help_a_failure_is_told_once_kept_and_ends_every_rank(
    start, tmp_path, action, rank, message
):
    jobs = by_hand(start, lambda: trainer(action, rank=rank, hang_timeout=4).fit(), 3)
    assert all(job.wait() for job in jobs)
    output = "".join(job.output for job in jobs)
    assert output.count(message) == 1 and "gloo" not in output, output
    error = summary_of(tmp_path / "run")["error"]
    assert error["rank"] == rank and message in error["message"]


def test_bad_input_is_told_once_and_every_rank_exits_with_two(start, tmp_path):
    jobs = by_hand(start, lambda: trainer(micro_batch_size=None).fit(), 3)
    assert [job.wait() for job in jobs] == [2, 2, 2]
    assert "".join(job.output for job in jobs).count("error:") == 1 and not (tmp_path / "run").exists()


def test_local_ranks_are_worked_out_where_nobody_gives_them(start):
    jobs = by_hand(start, lambda: print(world.current().local_rank), 3)
    assert [(job.wait(), job.output) for job in jobs] == [(0, f"{rank}\n") for rank in range(3)]


@pytest.mark.parametrize(("present", "missing"), [([0], "for ranks 1, 2 at"), ([1], "for rank 0 at")])
def test_a_rank_that_never_comes_is_named(start, present, missing):
    [job] = by_hand(start, print, 3, present, LOCKSTEP_JOIN_TIMEOUT="1s")
    assert job.wait() == 1
    assert missing in job.output and "Traceback" not in job.output


def test_a_rank_whose_launcher_died_while_it_started_does_not_stay(start):
    [job] = by_hand(start, print, 2, [1], TORCHELASTIC_USE_AGENT_STORE="True")
    assert job.wait() == 1 and "has lost its launcher" in job.output


def test_a_given_port_that_is_taken_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        [job] = by_hand(start, print, 2, [0], MASTER_PORT=port)
        assert job.wait() == 2 and f"cannot listen on port {port}" in job.output


def test_another_job_on_the_first_port_is_neither_joined_nor_waited_for(start):
    ports = tuple(free_ports(2))

    def rank_of(job, rank):
        def main():
            placement = environment.Placement("slurm", rank, 2, rank, 2, ports=ports, job=job)
            store = rendezvous.meet(placement).store
            store.set(f"from {rank}", job)
            print(store.get(f"from {1 - rank}").decode())
            if rank == 0:
                store.wait(["done"])
            else:
                store.set("done", "")

        return start(main)

    first_leader = rank_of("a", 0)
    first_leader.wait_until(psutil.Process(first_leader.pid).net_connections, "the first job listened")
    second = [rank_of("b", 1), rank_of("b", 0)]
    assert [(job.wait(), job.output) for job in second] == [(0, "b\n")] * 2
    assert [(job.wait(), job.output) for job in (rank_of("a", 1), first_leader)] == [(0, "a\n")] * 2
