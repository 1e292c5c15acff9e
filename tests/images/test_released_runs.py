"""Image runs that earlier releases began go on with their split, layout and optimizer. Never write them again."""

import shutil
from pathlib import Path

import pytest
from support.cli import assert_refused, lockstep_here, succeeded
from support.pictures import picture
from support.tiny_classifier import write_folder

import lockstep

STORED = Path(__file__).with_name("released_runs")
FLAGS = "--model tiny_classifier --image-size 4 --batch-size 8 --micro-batch-size 4 --trackers none --device cpu"
# The stored runs are 2 steps. Both releases give these losses for steps 3 to 6 when nothing interrupts them.
UNBROKEN_LOSSES = {
    "finetune": [0.7153363078832626, 0.7405107654631138, 0.7760082334280014, 0.6751905828714371],
    "classify": [0.7147852033376694, 0.7397477738559246, 0.7735261395573616, 0.6747874729335308],
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("recipe", UNBROKEN_LOSSES)
def test_a_released_run_resumes_under_its_own_command_as_it_began(tmp_path, capfd, version, recipe):
    run = shutil.copytree(STORED / f"{version}-{recipe}", tmp_path / "run")
    write_folder(tmp_path / "data")
    flags = [*FLAGS.split(), *(["--no-pretrained"] if recipe == "finetune" else []), "--nproc", 1]
    command = ("train", recipe, "--data", tmp_path / "data", *flags)
    succeeded(lockstep_here(capfd, *command, "--run-dir", run, "--steps", 6))
    assert list(lockstep.Run(run).losses().values())[2:] == pytest.approx(UNBROKEN_LOSSES[recipe], abs=1e-6)

    # Such a run does not know its pictures, so no other split may score it.
    assert "on 5 images" in succeeded(lockstep_here(capfd, "eval", run)).out
    start = (*command, "--layout", "plain", "--init-from", run, "--run-dir", tmp_path / "next", "--steps", 1)
    assert_refused(lockstep_here(capfd, *start), "--split-by position")
    succeeded(lockstep_here(capfd, *start, "--split-by", "position"))
    picture(tmp_path / "data/cat/new.png")
    assert_refused(lockstep_here(capfd, "eval", run), "The folder has changed")
