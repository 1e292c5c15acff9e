"""Jobs on a real two-node Slurm."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from support.jobs import (
    DIGITS,
    HELD_DIGITS,
    LOCKSTEP,
    SLOW_DIGITS,
    TORCHRUN,
    await_idle_reports,
    bits_of,
    command_line,
    free_ports,
    held_pid,
    rows_of,
    summary_of,
)
from support.slurm import wait_for

LOOK = shlex.join([*LOCKSTEP, "doctor", "--dry-run"])
TRAIN = shlex.join([*LOCKSTEP, *DIGITS])


def output(folder, job):
    path = folder / f"slurm-{job}.out"
    return path.read_text() if path.exists() else ""


def places(text):
    """What each process of `lockstep doctor --dry-run` read."""
    fields = r"host: (\S+)\nlauncher: (\S+)\nrank: (\d+)\nsize: (\d+)\nlocal rank: (\d+)\nlocal size: (\d+)"
    found = [
        (launcher, int(rank), int(size), host, int(a), int(b))
        for host, launcher, rank, size, a, b in re.findall(fields, text)
    ]
    return sorted(found)


def launches(folder):
    return [(row["launcher"], row["world_size"], row["hosts"]) for row in rows_of(folder / "run/launches.jsonl")]


@pytest.fixture
def submit(start, slurm):
    def submit(*words):
        job = start(command_line("submit", *words), slurm.env)
        assert job.wait() == 0, job.output
        return re.search(r"Submitted batch job (\d+)", job.output)[1]

    return submit


@pytest.fixture
def held_job(slurm, submit, tmp_path):
    """Submit HELD_DIGITS on two nodes, and wait until it crawls."""

    def held_job(*flags, train=HELD_DIGITS):
        job = submit("--nodes", 2, *flags, "--", *train)
        wait_for(lambda: held_pid(tmp_path, 1, 2), lambda: f"step 20:\n{output(tmp_path, job)}")
        return job

    return held_job


def finish_after_requeue(slurm, folder, job):
    wait_for((folder / "run/summary.json").exists, lambda: f"the save:\n{output(folder, job)}")
    assert slurm.wait(job, "PENDING")["JobState"] == "PENDING", output(folder, job)
    stopped = summary_of(folder / "run")
    (folder / "go").touch()
    # Slurm would wait two minutes. It needs some of that: a node refuses a job whose last turn it is still ending.
    wait_for(lambda: not slurm.job_processes(), "the first turn's processes to end")
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+3seconds", "TimeLimit=60")
    fields = slurm.wait(job)
    assert (fields["JobState"], fields["Restarts"]) == ("COMPLETED", "1"), output(folder, job)
    assert stopped["status"] == "stopped" and f"Resuming run at step {stopped['step']} " in output(folder, job)
    return stopped


def test_a_preempted_job_saves_requeues_once_and_ends_with_the_same_bits(slurm, held_job, tmp_path, unbroken):
    job = held_job(train=[*HELD_DIGITS, "--fresh"])
    slurm.run("scancel", "--signal=USR1", job)
    assert finish_after_requeue(slurm, tmp_path, job)["reason"] == "SIGUSR1"
    assert bits_of(tmp_path / "run") == unbroken
    assert launches(tmp_path) == [("slurm", 2, ["node1", "node2"])] * 2


@pytest.mark.parametrize("command", ["scancel --signal=TERM", "scontrol requeue"])
def test_term_saves_and_the_job_is_requeued_once_whoever_does_it(slurm, held_job, tmp_path, command):
    job = held_job()
    slurm.run(*command.split(), job)
    fields = slurm.wait(job, "PENDING")
    assert (fields["JobState"], fields["Restarts"]) == ("PENDING", "1"), output(tmp_path, job)
    assert summary_of(tmp_path / "run")["reason"] == "SIGTERM" and "warning" not in output(tmp_path, job)


def test_a_job_with_no_warning_signal_leaves_before_its_time_is_up(slurm, tmp_path, unbroken):
    shorten = '[ "$SLURM_RESTART_COUNT" ] || scontrol update JobId=$SLURM_JOB_ID EndTime=now+10seconds'
    train = shlex.join([*LOCKSTEP, *HELD_DIGITS, "--nproc=2"])
    job = slurm.sbatch(tmp_path, "--time=60 --partition=lenient --open-mode=append", f"{shorten}\n{train}")
    assert "time is nearly up" in finish_after_requeue(slurm, tmp_path, job)["reason"]
    assert bits_of(tmp_path / "run") == unbroken


def test_a_job_that_meets_its_time_limit_saves_and_is_requeued(slurm, held_job, tmp_path):
    job = held_job("--time", "1h", "--signal=URG")  # a warning that nothing hears
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+2seconds")
    wait_for(lambda: slurm.show(job)["JobState"] == "PENDING", lambda: f"{slurm.show(job)}\n{output(tmp_path, job)}")
    assert "DUE TO TIME LIMIT" in output(tmp_path, job) and slurm.show(job)["Restarts"] == "1"
    assert summary_of(tmp_path / "run")["reason"] == "SIGTERM"


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, held_job, tmp_path):
    job = held_job()
    slurm.run("scancel", job)
    wait_for(lambda: not slurm.job_processes(), "the job's processes to end")
    fields = slurm.wait(job, "PENDING")
    assert (fields["JobState"], fields["Restarts"]) == ("CANCELLED", "0")
    assert summary_of(tmp_path / "run")["reason"] == "SIGTERM", output(tmp_path, job)


def test_a_frozen_leader_is_named_and_the_job_fails(slurm, held_job, tmp_path):
    job = held_job(train=SLOW_DIGITS)
    await_idle_reports()
    os.kill(wait_for(lambda: held_pid(tmp_path, 0, 2), "the leader"), signal.SIGSTOP)
    assert slurm.wait(job)["JobState"] == "FAILED"
    assert output(tmp_path, job).count("Rank 0 on node1 has given no sign of life") == 1
    assert not slurm.job_processes()


def test_srun_starts_four_ranks_with_the_bits_of_one(slurm, tmp_path, unbroken):
    job = slurm.sbatch(tmp_path, "-N2 --ntasks-per-node=2", f"srun -n4 -m cyclic {TRAIN}")
    assert slurm.wait(job)["JobState"] == "COMPLETED", output(tmp_path, job)
    assert bits_of(tmp_path / "run") == unbroken and launches(tmp_path) == [("slurm", 4, ["node1", "node2"])]


def test_srun_torchrun_starts_four_ranks_with_the_bits_of_one(slurm, tmp_path, unbroken):
    meet = ["--rdzv-backend=c10d", f"--rdzv-endpoint=node1:{free_ports()[0]}"]
    torchrun = shlex.join([*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", *meet, "-m", "lockstep", *DIGITS])
    job = slurm.sbatch(tmp_path, "-N2 --ntasks-per-node=1", f"srun {torchrun}")
    assert slurm.wait(job)["JobState"] == "COMPLETED", output(tmp_path, job)
    assert bits_of(tmp_path / "run") == unbroken
    ((launcher, size, hosts),) = launches(tmp_path)
    assert (launcher, size, sorted(hosts)) == ("torchrun", 4, ["node1", "node2"])  # either may get rank 0 from c10d


def test_a_batch_script_with_no_srun_starts_its_own_ranks_or_says_add_srun(slurm, tmp_path, unbroken):
    job = slurm.sbatch(tmp_path, "-N2 -n4", TRAIN)
    assert slurm.wait(job)["ExitCode"] == "2:0" and "add srun" in output(tmp_path, job)
    job = slurm.sbatch(tmp_path, "-N1 -n4", TRAIN)
    assert slurm.wait(job)["JobState"] == "COMPLETED", output(tmp_path, job)
    assert bits_of(tmp_path / "run") == unbroken and launches(tmp_path) == [("spawn", 4, ["node1"])]


def test_inside_salloc_only_srun_makes_ranks(slurm):
    def look(allocation, command):
        return places(slurm.run("salloc", *allocation.split(), "sh", "-c", command))

    assert look("-N2 -n2", f"srun -n2 {LOOK}") == [("slurm", 0, 2, "node1", 0, 1), ("slurm", 1, 2, "node2", 0, 1)]
    assert look("-N2 -n4", LOOK) == [("none", 0, 1, os.uname().nodename, 0, 1)]
    assert [place[:3] for place in look("-N2 -n4", f"srun -N1 -n1 sh -c {shlex.quote(LOOK)}")] == [("slurm", 0, 1)]


def test_a_shell_from_srun_pty_is_alone_and_an_srun_typed_into_it_is_not(slurm, start):
    typed = f'[ "$SLURM_PROCID" != 0 ] || {{ {LOOK} >alone; srun --overlap -n2 {LOOK} >together; }}'
    on_a_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    job = start([*on_a_terminal, "srun", "-N1", "-n2", "--pty", "sh", "-c", typed], slurm.env)
    assert job.wait() == 0
    assert [place[:3] for place in places((job.log.parent / "alone").read_text())] == [("none", 0, 1)]
    together = places((job.log.parent / "together").read_text())
    assert [place[:3] for place in together] == [("slurm", 0, 2), ("slurm", 1, 2)]


def test_a_batch_script_does_not_take_up_the_step_from_which_it_was_submitted(slurm, tmp_path):
    submit = shlex.join(["sbatch", "--parsable", "-N1", "-n1", f"--chdir={tmp_path}", f"--wrap={LOOK}"])
    job = slurm.run("srun", "-N1", "-n2", "sh", "-c", f'[ "$SLURM_PROCID" != 0 ] || {submit}')
    assert slurm.wait(job)["JobState"] == "COMPLETED"
    assert [place[:3] for place in places(output(tmp_path, job))] == [("none", 0, 1)]


def test_a_second_program_in_a_step_waits_for_its_own_leader(slurm, tmp_path):
    (tmp_path / "meet.py").write_text(
        "import os, sys, time, lockstep\n"
        "from lockstep.cluster import world\n"
        "open(sys.argv[1] + os.environ['SLURM_PROCID'], 'w')\n"
        "lockstep.launch(lambda: print(world.current().all_gather(sys.argv[1])))\n"
        "while sys.argv[1] == 'a' and world.current().is_leader and not os.path.exists('b1'): time.sleep(0.1)\n"
        "time.sleep(2 * (sys.argv[1] == 'a' and world.current().is_leader))\n"
    )
    both = f"{sys.executable} meet.py a && {sys.executable} meet.py b"
    job = slurm.sbatch(tmp_path, "-N2 -n2", shlex.join(["srun", "--kill-on-bad-exit=1", "sh", "-c", both]))
    assert slurm.wait(job)["JobState"] == "COMPLETED" and output(tmp_path, job).count("['b', 'b']") == 2


def test_a_replay_that_verify_ends_early_does_not_requeue_the_job(slurm, tmp_path):
    script = (
        "import os, signal; from support.troubled import trainer;"
        "trainer(lambda: os.kill(os.getpid(), signal.SIGTERM), rank=0).fit()"
    )
    replay = json.dumps({"run_dir": str(tmp_path / "scratch"), "save_at": [12]})
    variables = [f"LOCKSTEP_REPLAY={replay}", f"PYTHONPATH={Path(__file__).parents[1]}"]
    job = slurm.sbatch(tmp_path, "-N1", shlex.join(["env", *variables, sys.executable, "-c", script]))
    assert slurm.wait(job, "FAILED")["Restarts"] == "0" and summary_of(tmp_path / "scratch")["reason"] == "SIGTERM"


def test_uneven_and_cyclic_layouts_get_their_true_local_ranks(slurm):
    assert places(slurm.run("srun", "-N2", "-n3", "-m", "cyclic", *shlex.split(LOOK))) == [
        ("slurm", 0, 3, "node1", 0, 2),
        ("slurm", 1, 3, "node2", 0, 1),
        ("slurm", 2, 3, "node1", 1, 2),
    ]


def test_each_task_gets_its_own_gpu_however_slurm_shows_them(slurm):
    pick = (
        "import os; from lockstep.cluster import environment, world;"
        "seen = os.environ['CUDA_VISIBLE_DEVICES'].split(',');"
        "print(seen[world.gpu_index(environment.here().local_rank, len(seen))])"
    )
    for request in ("--gpus-per-task=1", "--gpus-per-node=2"):
        assert sorted(slurm.run("srun", "-N1", "-n2", request, sys.executable, "-c", pick).split()) == ["0", "1"]


def test_array_tasks_meet_on_their_own_ports_and_requeue_only_themselves(slurm, tmp_path):
    script = """
import os, pathlib, signal, time
from lockstep.cluster import environment, slurm
task = os.environ["SLURM_ARRAY_TASK_ID"]
if os.environ["SLURM_PROCID"] == "0":
    pathlib.Path(f"port-{task}").write_text(str(environment.here().ports[0]))
    while task == "1" and not os.path.exists("port-0"):
        time.sleep(0.1)
    if task == "1":
        slurm.requeue(signal.SIGUSR1)
time.sleep(1000)
"""
    job = slurm.sbatch(tmp_path, "--array=0-1 -N2 -n2", shlex.join(["srun", sys.executable, "-c", script]))
    wait_for((tmp_path / "port-1").exists, "the last task")
    assert slurm.wait(f"{job}_1", "PENDING")["Restarts"] == "1"
    assert (slurm.show(f"{job}_0")["JobState"], slurm.show(f"{job}_0")["Restarts"]) == ("RUNNING", "0")
    assert (tmp_path / "port-0").read_text() != (tmp_path / "port-1").read_text()


def test_submit_hands_awkward_text_to_slurm_and_to_the_script_unchanged(slurm, submit, tmp_path):
    text = 'it\'s a "b" $(touch x) `touch x` #1 \\n é; touch x'
    (tmp_path / "my script.py").write_text("import json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    job = submit("--name", text, f"--comment={text}", "--time", "90m", "--", "my script.py", text, "")
    fields = slurm.wait(job)
    assert (fields["JobState"], fields["TimeLimit"]) == ("COMPLETED", "01:30:00")
    assert json.loads(output(tmp_path, job)) == [text, ""] and not (tmp_path / "x").exists()
    assert slurm.run("squeue", "--noheader", "--states=all", f"--job={job}", "--format=%j|%k") == f"{text}|{text}"


def test_submit_asks_for_a_gpu_s_share_of_the_node_s_cpus(slurm, submit):
    job = slurm.wait(submit("--gpus", 2, "--", "true"))
    assert (job["JobState"], job["NumCPUs"]) == ("COMPLETED", "4")


def test_submit_falls_back_to_the_site_s_defaults_if_slurm_refuses_more(slurm, start):
    # sinfo then leaves out the default partition, so submit cannot tell that its nodes have no memory to ask for.
    submitting = start(command_line("submit", "--gpus", 1, "--", "true"), slurm.env | {"SINFO_PARTITION": "lenient"})
    assert submitting.wait() == 0 and "the site's defaults" in submitting.output
    assert slurm.wait(re.search(r"batch job (\d+)", submitting.output)[1])["JobState"] == "COMPLETED"


def test_submit_makes_the_folder_for_the_output(slurm, submit, tmp_path):
    job = submit("--output", "logs/%j.out", "--", "echo", "hello")
    assert slurm.wait(job)["JobState"] == "COMPLETED" and (tmp_path / f"logs/{job}.out").read_text() == "hello\n"


def test_a_job_that_slurm_refuses_is_bad_input(slurm, start):
    job = start(command_line("submit", "--partition", "nowhere", "--", "doctor"), slurm.env)
    assert job.wait() == 2 and "nvalid partition" in job.output
