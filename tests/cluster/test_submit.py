"""The script that `lockstep submit` writes. test_slurm.py runs it."""

import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.cli.main import main
from lockstep.tools import gpu_share, sbatch


@pytest.fixture
def dry_run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))  # so that no sinfo describes some real cluster
    (tmp_path / "mine.py").touch()

    def dry_run(line):
        assert main(["submit", "--dry-run", *shlex.split(line)]) == 0
        dry_run.printed = capsys.readouterr()
        lines = dry_run.printed.out.splitlines()
        return {line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")}, shlex.split(lines[-1])

    return dry_run


def test_a_train_command_becomes_a_requeueing_job(dry_run):
    options, command = dry_run(
        "--nodes 2 --gpus 4 --time 36h --partition a100 --account lab -- train digits --workers 3"
    )
    assert options == {
        *("--job-name=digits", "--nodes=2", "--ntasks-per-node=4", "--gpus-per-node=4", "--cpus-per-task=7"),
        *("--mem=128G", "--time=1-12:00:00", "--partition=a100", "--account=lab"),
        *("--signal=USR1@120", "--requeue", "--open-mode=append"),
    }
    assert command[0] == "srun" and command[2:] == [
        sys.executable,
        "-m",
        "lockstep",
        "train",
        "digits",
        "--workers",
        "3",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "--nodes 2 --time 30 train digits --epochs 3",
        "-N2 -t 30 lockstep train digits --epochs 3",
        "train digits --nodes=2 --epochs 3 --time 30",
    ],
)
def test_the_usual_ways_to_write_it_mean_the_same(dry_run, line):
    assert dry_run(line) == dry_run("--nodes 2 --time 30 -- train digits --epochs 3")


@pytest.mark.parametrize("launcher", ["bin/torchrun", "python -u -m torch.distributed.run"])
def test_torchrun_gets_one_task_a_node_and_not_the_signal_that_would_kill_it(dry_run, launcher):
    options, _ = dry_run(f"--nodes 2 --gpus 4 -- {launcher} --nproc-per-node 4 mine.py")
    assert {"--ntasks-per-node=1", "--gpus-per-node=4", "--cpus-per-task=16", "--requeue"} <= options
    assert not any(option.startswith("--signal") for option in options)


def test_an_sbatch_option_is_not_taken_for_a_slip_and_an_array_may_take_turns(dry_run):
    assert {"--gpus-per-task=1", "--array=0-9%1"} <= dry_run("--gpus-per-task 1 --array 0-9%1 -- train digits")[0]


def test_other_options_go_to_sbatch_and_a_script_keeps_its_own(dry_run):
    options, command = dry_run(
        "--mem 8G -C a100 --gres=gpu:a100:2 --signal=TERM@30 --exclusive mine.py --nodes 9 --help"
    )
    assert {"--mem=8G", "-C a100", "--exclusive", "--nodes=1", "--ntasks-per-node=2", "--job-name=mine"} <= options
    assert [option for option in options if option.startswith("--signal")] == ["--signal=TERM@30"]
    assert command[2:] == [sys.executable, "mine.py", "--nodes", "9", "--help"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpus 2", {"--cpus-per-task=4", "--mem=64G"}),
        ("--gres gpu:a100:2", {"--cpus-per-task=4", "--mem=64G"}),
        ("--gpus 2 --nproc 1", {"--cpus-per-task=8", "--mem=64G"}),
        ("--gpus 2 -c 1 --mem-per-cpu 2G", {"--cpus-per-task=1", "--mem-per-cpu=2G"}),
        ("--gpus 2 --cpus-per-gpu 9 --mem 0", {"--cpus-per-gpu=9", "--mem=0"}),
        ("--nproc 2 --gpus-per-task 1", {"--cpus-per-task=4", "--mem=64G", "--gpu-bind=none"}),
        ("--gpus-per-task 1 --gpu-bind closest", {"--cpus-per-task=4", "--mem=32G", "--gpu-bind=closest"}),
        ("--nproc 2", set()),
    ],
)
def test_gpus_come_with_cpus_and_memory_and_what_the_user_passes_wins(dry_run, flags, expected):
    options, _ = dry_run(f"{flags} -- train digits")
    assert {option for option in options if option.startswith(("--cpus", "--mem", "--gpu-bind"))} == expected


def test_a_gpu_s_share_is_that_of_the_smallest_node_that_the_job_could_get():
    sinfo = (
        "gpu*|64|512000|gpu:a100:4(S:0-1)\ngpu*|24|200000|gpu:v100:2,nvme:1\ngpu*|8|16000|(null)\n"
        "old|16|1|gpu:k80:2(S:0),gpu:p100:6(S:1)\n"
    )
    assert gpu_share.share_of_gpu(sinfo, 2, None) == gpu_share.Share(cpus=12, memory_mb=90_000)
    assert gpu_share.share_of_gpu(sinfo, 4, "gpu") == gpu_share.Share(cpus=16, memory_mb=115_200)
    assert gpu_share.share_of_gpu(sinfo, 8, "gpu,old") == gpu_share.Share(cpus=2, memory_mb=None)


@pytest.mark.parametrize(
    ("line", "idle", "fixes"),
    [
        (
            "--nodes 8 --gpus 8 -- train nice --optimizer adam",
            "62 of its 64",
            ["--micro-batch-size 32", "--batch-size 65536"],
        ),
        ("--gres gpu:3 -- train cifar10", "1 of its 3", ["--batch-size 126 --micro-batch-size 42", "--batch-size 192"]),
        ("--gpus 4 -- train digits --nproc 2", "2 of its 4", ["--nproc 4"]),
        ("--nproc 8 --gpus-per-task 1 -- train digits", "4 of its 8", ["--micro-batch-size 8"]),
    ],
)
def test_idle_gpus_are_mentioned_with_flags_that_use_them(dry_run, line, idle, fixes):
    dry_run(line)
    said = dry_run.printed.err
    assert f"leaves {idle} GPUs idle" in said
    for fix in fixes:
        dry_run(f"{line.removesuffix('--nproc 2')} {fix}")
        assert fix in said and not dry_run.printed.err


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("1:30", 90), ("2:00:00", 7200), ("1-2", 93600), ("1-0:30", 88200), ("1h30m", 5400), ("61s", 120)],
)
def test_time_limits_mean_what_they_mean_to_slurm(text, seconds):
    assert sbatch.time_limit(text)[1] == seconds


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12), min_size=1, max_size=4))
def test_every_word_of_the_command_stays_text(words):
    text = sbatch.script([], words, folder="/", setup=["srun() { shift; printf '%s\\0' \"$@\"; }"])
    printed = subprocess.run(["bash"], input=text.encode(), capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nodes 2", "no command"),
        ("--nodes 0 -- doctor", "--nodes is 0"),
        ("--time soon -- doctor", "--time 'soon'"),
        ("--time 5m --warning 10m -- doctor", "leaves no time"),
        ("--warning 1m -- bin/torchrun mine.py", "would kill torchrun"),
        ("--signal=B:USR1@120 -- doctor", "Leave out the B:"),
        ("--array 0-3 -- train digits", "would train in runs/digits"),
        ("--partiton a -- doctor", "Did you mean --partition"),
        ("--account 'a\nrm x' -- doctor", "line break"),
        ("'--a;b=1' -- doctor", "not the name of an sbatch option"),
        ("-- trian digits", "Did you mean train"),
        ("-- missing.py", "no file missing.py"),
        ("-- train digits --epoch 3", "--epochs"),
        ("-- train digits --nnodes 2", "give submit --nodes"),
        ("--nodes 2 -- train digits --micro-batch-size none", "--micro-batch-size 32"),
        ("--gres=gpu:4 -- train digits --micro-batch-size none", "--micro-batch-size 16"),
        ("-n 8 -- train digits --micro-batch-size none", "--micro-batch-size 8"),
    ],
)
def test_a_mistake_shows_before_the_queue(capsys, monkeypatch, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)  # where `make run` has left runs/digits, these would be resumes
    assert main(["submit", "--dry-run", *shlex.split(line)]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_with_no_slurm_it_points_to_dry_run(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["submit", "doctor"]) == 2
    assert "--dry-run" in capsys.readouterr().err
