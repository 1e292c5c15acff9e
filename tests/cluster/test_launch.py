"""launch() on one machine: results, exit statuses, and what it prints when a rank fails."""

import gc
import importlib
import ipaddress
import multiprocessing
import os
import signal
import sys
import time
import weakref
from functools import partial

import psutil
import pytest
import torch
from null_cuda import stop_before_values
from support.jobs import wait_for
from support.troubled import trainer

import lockstep
from lockstep.cluster import forking, network, rendezvous, signals, world
from lockstep.errors import RunError


def status_of(main, nproc, **options):
    with pytest.raises(SystemExit) as stop:
        lockstep.launch(main, nproc, **options)
    return stop.value.code


def on_rank_one(action):
    def main():
        ranks = world.current()
        ranks.barrier()
        if ranks.rank == 1:
            return action()
        return ranks.barrier()

    return main


def throw(error):
    raise error


def test_ranks_of_a_closure_talk_and_the_leaders_result_comes_back():
    offset = torch.tensor(10)

    def main():
        ranks = world.current()
        link = ranks.connect("cpu", "auto")
        total = offset + ranks.rank
        torch.distributed.all_reduce(total, group=link.group)
        places = ranks.all_gather((ranks.rank, ranks.local_rank, ranks.local_size, ranks.launcher))
        return total, places, ranks.broadcast(ranks.rank, source=2), ranks.all_gather(ranks.on_leader(os.getpid))

    total, places, third, pids = lockstep.launch(main, 3)
    assert total == 33 and third == 2
    assert places == [(rank, rank, 3, "spawn") for rank in range(3)]
    assert len(set(pids)) == 1 and os.getpid() not in pids


def test_launch_can_be_repeated_and_leaves_its_caller_as_it_was():
    def state():
        return dict(os.environ), [signal.getsignal(n) for n in signals.STOP_SIGNALS], signal.pthread_sigmask(0, [])

    def main():
        torch.set_num_threads(2)  # a pool of OpenMP threads does not survive a fork
        return world.current().size, torch.ones(1_000_000).exp().log().sum().round().item()

    importlib.import_module("torch._dynamo")  # torch itself sets a variable on this import
    threads, before, children = torch.get_num_threads(), state(), psutil.Process().children()
    results = [lockstep.launch(main, nproc) for nproc in (None, 2, 1, 3)] + [lockstep.launch(main, 2, max_restarts=1)]
    torch.set_num_threads(threads)
    assert results == [(size, 1_000_000) for size in (1, 2, 1, 3, 2)]
    assert state() == before
    assert set(psutil.Process().children()) <= set(children)


def test_a_process_that_was_forked_from_one_with_threads_can_launch(start):
    def add_up():
        torch.set_num_threads(2)
        return torch.ones(1_000_000).exp().log().sum().round().item()

    def launch():
        assert lockstep.launch(add_up, 2) == 1_000_000

    def script():
        add_up()
        worker = multiprocessing.get_context("fork").Process(target=launch)  # as a sweep's worker is
        worker.start()
        worker.join()
        return worker.exitcode

    job = start(script)
    assert job.wait() == 0, job.output


def test_ranks_do_not_collect_the_garbage_of_an_earlier_launch():
    # The destructor of a store joins a thread that a forked rank does not have, and aborts.
    gc.disable()
    try:
        cycle = [rendezvous.serve(network.listen(0, local=True))]
        cycle.append(cycle)
        del cycle
        assert lockstep.launch(lambda: gc.collect() >= 0, 2)
    finally:
        gc.enable()
        gc.collect()


def test_a_rank_that_forks_keeps_no_garbage_and_does_not_count_its_frozen_objects():
    def main():
        gc.disable()
        gc.get_freeze_count = lambda: pytest.fail("this walks all of them")
        batch = torch.ones(1)
        batch.cycle, reference = batch, weakref.ref(batch)
        del batch
        assert forking.run_in_child(lambda beat: "done", lambda: None, None, may_block=False) == "done"
        gc.collect()
        return reference() is None

    assert lockstep.launch(main, 2)
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_local_job_listens_on_loopback_only(max_restarts):
    def main():
        world.current().connect("cpu", "auto")
        both = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
        return [connection.laddr.ip for connection in both if connection.status == psutil.CONN_LISTEN]

    addresses = lockstep.launch(main, 2, max_restarts=max_restarts)
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_closures_also_work_where_ranks_cannot_be_forked(start, tmp_path):
    script = """
import lockstep
from lockstep.cluster import world
offset = 5
print(lockstep.launch(lambda: world.current().all_gather(world.current().rank + offset), nproc=2))
"""
    job = start([sys.executable, "-c", script], {"LOCKSTEP_START_METHOD": "spawn"})
    assert (job.wait(), job.output) == (0, "[5, 6]\n")


def test_the_real_traceback_is_shown_once_and_last(capfd):
    assert status_of(on_rank_one(lambda: throw(KeyError("lost " + "key"))), 3) == 1
    errors = capfd.readouterr().err
    assert errors.startswith("Rank 1 on ") and errors.endswith("KeyError: 'lost key'\n")
    assert errors.count("Traceback") == 1 and "gloo" not in errors


@pytest.mark.parametrize(("kind", "status"), [(lockstep.InputError, 2), (RunError, 1)])
@pytest.mark.parametrize("nproc", [1, 3])
def test_an_error_that_says_it_all_is_shown_once_with_no_traceback(capfd, kind, status, nproc):
    assert status_of(lambda: world.current().on_leader(lambda: throw(kind("Do this."))), nproc) == status
    assert capfd.readouterr().err == "error: Do this.\n"


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 137, "was killed by SIGKILL"),
        (lambda: os._exit(5), 5, "exited abruptly, with status 5"),
        (lambda: sys.exit(7), 7, "exited with status 7 while other ranks still needed it"),
        (lambda: None, 1, "returned from its main function while other ranks still needed it"),
    ],
)
def test_a_rank_that_goes_early_is_named_and_hangs_nobody(capfd, action, status, message):
    assert status_of(on_rank_one(action), 3) == status
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("error: Rank 1 on ") and message in line


def test_a_leader_finishes_its_own_work_after_the_others_have_exited(capfd, tmp_path):
    def main():
        ranks = world.current()
        other = psutil.Process(ranks.all_gather(os.getpid())[1])
        if ranks.is_leader:
            wait_for(lambda: not other.is_running(), "rank 1 to exit")
            time.sleep(6)  # longer than a rank is given after a failure
            (tmp_path / "file").write_text("whole")
        sys.exit(3)

    assert status_of(main, 2) == 3
    assert (tmp_path / "file").read_text() == "whole" and capfd.readouterr().err == ""


def test_a_failure_ends_a_rank_that_is_busy_with_something_else(capfd):
    def main():
        return throw(ValueError("early")) if world.current().rank else time.sleep(10_000)

    assert status_of(main, 2) == 1
    assert capfd.readouterr().err.endswith("ValueError: early\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_the_launcher_passes_a_signal_to_every_rank(start, tmp_path, number):
    def main():
        with signals.catching() as caught:
            world.current().barrier()
            (tmp_path / "ready").touch()
            wait_for(lambda: caught.signal, "the signal")
            return world.current().all_gather(int(caught.signal))

    job = start(lambda: print(lockstep.launch(main, 2)))
    job.wait_until(lambda: (tmp_path / "ready").exists(), "the ranks were ready")
    os.kill(job.pid, number)
    assert (job.wait(), job.output) == (0, f"[{number:d}, {number:d}]\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_outside_training_ends_the_job_quietly(start, tmp_path, number):
    def main():
        world.current().barrier()
        (tmp_path / "ready").touch()
        time.sleep(10_000)

    job = start(lambda: lockstep.launch(main, 2))
    job.wait_until(lambda: (tmp_path / "ready").exists(), "the ranks were ready")
    os.killpg(job.pid, number)
    assert (job.wait(), job.output) == (128 + number, "")


def test_pressing_ctrl_c_again_and_again_ends_ranks_that_do_not_stop(start, tmp_path):
    def main():
        with signals.catching():
            world.current().barrier()
            (tmp_path / "ready").touch()
            time.sleep(10_000)

    job = start(lambda: lockstep.launch(main, 2))
    job.wait_until(lambda: (tmp_path / "ready").exists(), "the ranks were ready")
    while job.status is None:
        os.killpg(job.pid, signal.SIGINT)
        time.sleep(0.6)
    assert job.wait() == 130


def test_slurms_warning_waits_for_the_next_run(start):
    def main():
        os.kill(os.getpid(), signal.SIGUSR1)
        with signals.catching() as caught:
            return caught.signal

    assert start(lambda: lockstep.launch(main), {"SLURM_JOB_ID": 1}).wait() == signal.SIGUSR1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((print, 0), "nproc is 0"), ((print, "2"), "nproc is '2'"), ((None, 2), "Pass main, not main()")],
)
def test_bad_arguments_are_named(capfd, arguments, message):
    assert status_of(*arguments) == 2
    assert message in capfd.readouterr().err


def test_restarts_end_after_their_number_and_are_not_spent_on_bad_input(capfd, tmp_path):
    def failing(error):
        def main():
            with (tmp_path / type(error).__name__).open("a") as tries:
                tries.write(f"{world.current().restarted:d}" * world.current().is_leader)
            on_rank_one(lambda: throw(error))()

        return main

    assert status_of(failing(KeyError("again")), 2, max_restarts=2) == 1
    assert status_of(failing(lockstep.InputError("Do this.")), 2, max_restarts=2) == 2
    assert [(tmp_path / name).read_text() for name in ("KeyError", "InputError")] == ["011", "0"]
    assert capfd.readouterr().err.endswith("KeyError: 'again'\nerror: Do this.\n")


def test_no_restart_is_spent_at_the_end_of_a_slurm_job(tmp_path):
    def main():
        (tmp_path / str(os.getpid())).touch()
        sys.exit(128 + signal.SIGUSR1)

    assert status_of(main, 1, max_restarts=2) == 138 and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("killed_at", [1, 5])
def test_fresh_is_done_once_whenever_the_restart_comes(tmp_path, killed_at):
    def die_once():
        if not world.current().restarted:
            os.kill(os.getpid(), signal.SIGKILL)

    def fit(action, seed):
        settings = {"run_dir": tmp_path / "run", "checkpoint_every": 2, "fresh": True, "seed": seed}
        lockstep.launch(lambda: trainer(action, at=killed_at, **settings).fit(), 2, max_restarts=1)

    fit(None, seed=0)
    fit(die_once, seed=1)
    assert {path.name: lockstep.Run(path).config.seed for path in tmp_path.iterdir()} == {"run.old-1": 0, "run": 1}


@pytest.mark.gpu
def test_ranks_share_a_gpu_over_gloo_and_use_nccl_as_separate_hosts():
    def main(pretend):
        ranks = world.current()
        if pretend:
            os.environ.update(NCCL_HOSTID=f"host{ranks.rank}", NCCL_IB_DISABLE="1")
        link = ranks.connect("cuda", "auto")
        total = torch.ones((), device=link.device)
        torch.distributed.all_reduce(total, group=link.group)
        return link.backend, total.item()

    nproc = torch.cuda.device_count() + 1
    backends, totals = zip(*(lockstep.launch(partial(main, pretend), nproc) for pretend in (False, True)), strict=True)
    assert backends == ("gloo", "nccl")
    stop_before_values()
    assert totals == (nproc, nproc)
