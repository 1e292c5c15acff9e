"""`lockstep doctor`. test_slurm.py and test_two_hosts.py run it on clusters."""

import sys
from dataclasses import replace

import pytest
import torch
from support.jobs import command_line

from lockstep.tools.doctor.findings import Facts, Timing, examine

GOOD = Facts(0, "a", "cuda:0", "H100", 1, False, [0, 1], {"torch": "2.14.1"}, 0.0, 2**33, True, "", 2**40)
FAST = Timing("nccl", 1e-5, 1e-3, 2**24, right=True)


def test_it_lists_every_rank_times_an_all_reduce_and_leaves_no_file(start, tmp_path):
    (tmp_path / "runs").mkdir()
    job = start(command_line("doctor", "--nproc", 2, "--run-dir", "runs/new", "--device", "cpu"))
    assert job.wait() == 0, job.output
    rows = [line.split() for line in job.output.splitlines() if line[:1].isdigit()]
    assert [(row[0], row[2], row[-2], row[-1]) for row in rows] == [(n, "cpu", torch.__version__, "seen") for n in "01"]
    assert "all-reduce over gloo" in job.output and "all ranks see it" in job.output
    assert not list((tmp_path / "runs").iterdir())


def test_a_folder_that_cannot_be_written_is_a_fault(start, tmp_path):
    (tmp_path / "file").touch()
    job = start(command_line("doctor", "--run-dir", "file/run", "--nproc", 1))
    assert job.wait() == 1
    assert "fault: Rank 0 cannot write in" in job.output and "fix: Choose another --run-dir" in job.output


def test_a_dry_run_reads_the_environment_and_opens_no_socket(start):
    env = {"RANK": 3, "WORLD_SIZE": 8, "MASTER_ADDR": "localhost", "MASTER_PORT": 1234}
    script = (
        "import socket, sys; socket.socket = None; from lockstep.cli.main import main;"
        "sys.exit(main(['--local-rank=1', 'doctor', '--dry-run']) or 'torch' in sys.modules)"
    )
    job = start([sys.executable, "-c", script], env)
    assert job.wait() == 0, job.output
    assert {"launcher: torchrun", "rank: 3", "size: 8", "address: localhost:1234"} <= set(job.output.splitlines())


def test_a_sound_cluster_has_no_findings():
    assert examine([GOOD, replace(GOOD, rank=1, host="b")], FAST) == []


@pytest.mark.parametrize(
    ("change", "timing", "level", "words"),
    [
        ({"versions": {"torch": "2.11.0"}}, FAST, "fault", "2.14.1 on rank 0 (a), 2.11.0 on rank 1 (b)"),
        ({"kind": "A100"}, FAST, "fault", "A100 on rank 1"),
        ({}, replace(FAST, right=False), "fault", "wrong sum"),
        ({}, replace(FAST, large_seconds=2), "warning", "NCCL_SOCKET_IFNAME"),
        ({"gpus": 8}, FAST, "warning", "b has 8 GPUs, but its ranks use 1"),
        ({"shared_memory": 2**26}, FAST, "warning", "--shm-size"),
        ({"clock": 100.0}, FAST, "warning", "100 s off"),
        ({"device": "cpu", "unusable_gpu": True}, FAST, "warning", "torch cannot use"),
    ],
)
def test_each_fault_comes_with_its_fix(change, timing, level, words):
    [found] = examine([GOOD, replace(GOOD, rank=1, host="b", **change)], timing)
    assert found.level == level and found.fix and words in f"{found.problem} {found.fix}"
