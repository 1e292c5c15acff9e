"""Jobs across two hosts, each with its own name, network and disk."""

import os
import signal
import sys

import pytest
from support.jobs import (
    DIGITS,
    HELD_DIGITS,
    SLOW_DIGITS,
    TORCHRUN,
    await_idle_reports,
    bits_of,
    command_line,
    held_pid,
    kill,
    rows_of,
    summary_of,
)
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from lockstep import InputError, Run, launch
from lockstep.cluster.launch.elastic import parse_endpoint, parse_nodes


def torchrun(host, folder, node, nproc, *words):
    static = ["--nnodes=2", f"--node-rank={node}", "--master-addr=alpha", "--master-port=29500"]
    return host.command(*TORCHRUN, *static, f"--nproc-per-node={nproc}", "-m", "lockstep", *words, folder=folder)


def by_hand(start, hosts, folder, *words):
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts[0].name, "MASTER_PORT": 29500}
    commands = [host.function(command_line(*words), folder) for host in hosts]
    return [start(command, shared | {"RANK": rank}) for rank, command in enumerate(commands)]


def test_torchrun_across_two_hosts_gives_the_bits_of_one_process(start, tmp_path, hosts, unbroken):
    jobs = [start(torchrun(host, tmp_path, node, 2 - node, *DIGITS)) for node, host in enumerate(hosts)]
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert bits_of(tmp_path / "run") == unbroken
    [row] = rows_of(tmp_path / "run/launches.jsonl")
    assert (row["world_size"], row["hosts"]) == (3, ["alpha", "beta"])


def test_a_run_resumes_with_no_shared_file_system_and_fsdp_says_it_needs_one(start, hosts, unbroken):
    alpha, beta = hosts
    run = alpha.from_outside(alpha.disk) / "run"
    for words in (["--epochs", 1, "--shard-optimizer"], ["--epochs", 2, "--shard-optimizer"], []):
        jobs = by_hand(start, hosts, alpha.disk, *DIGITS, *words)
        assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert "Resuming run at step 44" in jobs[0].output and bits_of(run) == unbroken

    jobs = by_hand(start, hosts[::-1], alpha.disk, *DIGITS)
    assert [job.wait() for job in jobs] == [2, 2]
    assert "saved up to step 88 on alpha, but rank 0 is now on beta" in jobs[0].output + jobs[1].output

    jobs = by_hand(start, hosts, alpha.disk, *DIGITS, "--epochs", 5, "--strategy", "ddp")
    assert [job.wait() for job in jobs] == [0, 0] and summary_of(run)["step"] == 110

    jobs = by_hand(start, hosts, alpha.disk, *DIGITS, "--epochs", 6, "--strategy", "fsdp")
    assert [job.wait() for job in jobs] == [2, 2] and "fsdp" in jobs[0].output + jobs[1].output
    assert summary_of(run)["step"] == 110 and not list(beta.from_outside(beta.disk).iterdir())


def test_doctor_sees_two_hosts_and_a_folder_that_they_do_not_share(start, hosts):
    leader, other = by_hand(start, hosts, hosts[0].disk, "doctor", "--device", "cpu")
    assert (leader.wait(), other.wait()) == (0, 0) and "launcher" not in other.output
    rows = [line.split() for line in leader.output.splitlines() if line[:1].isdigit()]
    assert [(row[1], row[-2] == "not") for row in rows] == [("alpha", False), ("beta", True)]
    assert "not shared with beta" in leader.output and "fix: exact and ddp work" in leader.output


def test_a_node_leaves_and_comes_back_and_the_bits_stay(start, tmp_path, hosts, unbroken):
    alpha, beta = hosts
    words = [*HELD_DIGITS, "--nproc", 1, "--nnodes", "1:2", "--rdzv-endpoint", "alpha:29400", "--fresh"]

    def node(host):
        return start(host.function(command_line(*words), tmp_path))

    def runs_on(size):
        note = tmp_path / f"rank-0-of-{size}"
        note.unlink(missing_ok=True)
        first.wait_until(note.exists, f"it ran on {size} ranks")

    first, second = node(alpha), node(beta)
    runs_on(2)
    kill(second.family())
    runs_on(1)
    second = node(beta)
    runs_on(2)
    second.wait_until(lambda: held_pid(tmp_path, 1, 2), "it had rejoined")
    os.kill(second.pid, signal.SIGTERM)
    assert second.wait() == 143
    runs_on(1)
    second = node(beta)
    runs_on(2)
    (tmp_path / "go").touch()
    assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    assert bits_of(tmp_path / "run") == unbroken and "Traceback" not in first.output + second.output
    assert [row["world_size"] for row in rows_of(tmp_path / "run/launches.jsonl")][-5:] == [2, 1, 2, 1, 2]


def test_a_node_does_not_inspect_its_stack_between_reading_and_writing_the_shared_state(monkeypatch):
    callers = set()
    note = lambda: callers.add(type(sys._getframe(1).f_locals["self"]))  # noqa: E731
    monkeypatch.setattr(dynamic_rendezvous, "get_method_name", note)
    assert launch(lambda: 7, 1, max_restarts=1) == 7
    assert callers == {dynamic_rendezvous.DynamicRendezvousHandler}  # which logs before and after a meeting


def test_a_cut_cable_ends_both_hosts_with_a_reason(start, tmp_path, hosts):
    leader, other = by_hand(start, hosts, tmp_path, *SLOW_DIGITS)
    leader.wait_until(lambda: held_pid(tmp_path, 1, 2), "step 20")
    await_idle_reports()
    hosts[1].run("ip", "link", "set", "cable", "down")
    assert (leader.wait(), other.wait()) == (1, 1)
    assert "Rank 1 on beta has given no sign of life" in leader.output
    assert "Rank 0 on alpha has given no sign of life" in other.output
    saved = Run(tmp_path / "run")
    assert f"Step {max(saved.losses())} is saved" in leader.output + other.output
    assert saved.checkpoints()[-1].name == f"step-{max(saved.losses()):08}"


def test_a_frozen_rank_that_no_other_can_reach_ends_too(start, tmp_path, hosts):
    leader, other = by_hand(start, hosts, tmp_path, *SLOW_DIGITS)
    leader.wait_until(lambda: held_pid(tmp_path, 1, 2), "step 20")
    await_idle_reports()
    os.kill(other.pid, signal.SIGSTOP)
    assert (leader.wait(), other.wait()) == (1, 1)
    assert "Rank 1 on beta has given no sign of life" in leader.output and "Traceback" not in other.output


def test_node_counts_and_endpoints_are_read_as_torchrun_reads_them():
    assert [parse_nodes(text) for text in ("2", "1:4")] == [(2, 2), (1, 4)]
    endpoints = [parse_endpoint(text, 2) for text in ("a.b:5", "node1", "[::1]:7")]
    assert endpoints == [("a.b", 5), ("node1", 29400), ("::1", 7)]
    for text in ("0", "3:2", "two", "1:"):
        with pytest.raises(InputError, match="--nnodes"):
            parse_nodes(text)
    for text in (None, "a:0", "a:b", "http://a:1"):
        with pytest.raises(InputError, match="--rdzv-endpoint"):
            parse_endpoint(text, 2)
