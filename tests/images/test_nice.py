"""The settings that `nice` takes by default, and those that its earlier runs keep."""

import shutil
from pathlib import Path

import pytest
from support.cli import lockstep_here, succeeded
from support.pictures import mnist_files

import lockstep
from lockstep.cli.train import resolve

STORED = Path(__file__).parents[1] / "core/released_formats"
SMALL = ("--width", 1, "--depth", 1, "--sample-every", 0, "--trackers", "none", "--device", "cpu", "--nproc", 1)


@pytest.mark.parametrize(("version", "flags"), [(1, ()), (2, ("--micro-batch-size", 1024))])
def test_a_run_of_an_earlier_release_ends_as_it_did_there(version, flags, tmp_path, capfd):
    """The stored runs are the first two steps of this command. The losses are those of that release's whole run."""
    mnist_files(tmp_path / "mnist", train=2500)
    folder = shutil.copytree(STORED / f"{version}-nice", tmp_path / "run")
    command = ("train", "nice", "--data", tmp_path / "mnist", *SMALL, "--epochs", 4, *flags, "--run-dir", folder)
    succeeded(lockstep_here(capfd, *command))
    run = lockstep.Run(folder)
    assert list(run.losses().values()) == pytest.approx([1099.3256, 1098.4909, 1097.6597, 1096.8336], abs=1e-3)
    assert (
        "-1096.00 nats"
        in succeeded(lockstep_here(capfd, "eval", folder, "--data", tmp_path / "mnist", "--nproc", 1)).out
    )


def test_rmsprop_brings_the_settings_of_the_original_script():
    job = resolve(["nice", "--optimizer", "rmsprop"])
    assert (job.recipe.lr, job.recipe.weight_decay, job.recipe.lr_decay, job.recipe.init) == (
        1e-3,
        1e-5,
        0.995,
        "uniform",
    )
    config = job.config
    assert (config.epochs, config.batch_size, config.micro_batch_size, config.scheduler_interval) == (
        1500,
        2048,
        1024,
        "epoch",
    )


def test_the_default_rate_warms_up_and_then_falls_in_a_line(tmp_path, capfd):
    mnist_files(tmp_path / "mnist")
    flags = ("--steps", 40, "--batch-size", 2, "--log-every", 1, "--lr", 0.004, "--run-dir", tmp_path / "run")
    succeeded(lockstep_here(capfd, "train", "nice", "--data", tmp_path / "mnist", *SMALL, *flags))
    rates = [row["lr"] for row in lockstep.Run(tmp_path / "run").metrics() if row["split"] == "train"]
    assert rates == pytest.approx([0.002, *(0.0001 * left for left in range(39, 0, -1))])
