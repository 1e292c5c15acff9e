"""`lockstep ls` on real runs in every state, on older formats and on damaged folders."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from support.cli import REPOSITORY, assert_refused, contents, lockstep_here, python, succeeded
from support.tiny_run import train

from lockstep import Run
from lockstep.tools.listing.state import without_summary


def stop_at_9(trainer, progress):
    if progress.step == 9:
        trainer.stop()


def fail_at_12(trainer, progress):
    if progress.step == 12:
        raise KeyError("a\x1b[2Jb")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    runs = tmp_path_factory.mktemp("ls")
    train(runs / "finished")
    train(runs / "sweep/stopped", body=stop_at_9, lr=0.5)
    with pytest.raises(KeyError):
        train(runs / "sweep/failed", body=fail_at_12, seed=7)
    train(runs / "sweep/deep/killed", 2, kill_at=18)
    (runs / "sweep/deep/killed/summary.json").unlink()  # as if the launcher had been killed too
    return runs


@pytest.fixture
def ls(original, tmp_path, monkeypatch, capfd):
    shutil.copytree(original, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)

    def listing(*folder):
        rows = json.loads(succeeded(lockstep_here(capfd, "ls", *folder, "--json")).out)
        return {Path(row["run"]).name: row for row in rows}

    return listing


def best_of(run_dir):
    step, loss = min(
        ((row["step"], row["loss"]) for row in Run(run_dir).metrics() if row["split"] == "val"), key=lambda own: own[1]
    )
    return {"step": step, "metric": "loss", "value": loss}


def test_each_run_has_its_state_step_best_score_and_the_settings_that_differ(ls):
    before, rows = contents("."), ls()
    assert list(rows) == ["finished", "stopped", "failed", "killed"] == [row["state"] for row in rows.values()]
    assert [row["step"] for row in rows.values()] == [24, 9, 12, max(Run(rows["killed"]["run"]).losses())]
    assert all(row["best"] == best_of(row["run"]) and row["id"] == Run(row["run"]).id for row in rows.values())
    assert [row["settings"] for row in rows.values()] == [
        {"lr": lr, "seed": seed} for lr, seed in ((0.01, 0), (0.5, 0), (0.01, 7), (0.01, 0))
    ]
    assert contents(".") == before


def test_the_table_has_a_line_a_run_and_text_cannot_steer_the_terminal(ls, capfd):
    for path in Path("runs/finished").iterdir():
        os.utime(path, (time.time() - 3.5 * 86400,) * 2)
    Path("runs/sweep/failed").rename("runs/sweep/fai\nled\x1b[2J")
    out = succeeded(lockstep_here(capfd, "ls")).out
    heading, first, _, failed, _, total = (" ".join(line.split()) for line in out.splitlines())
    assert heading == "run state step best age settings that differ note"
    assert first == f"runs/finished finished 24 loss {best_of('runs/finished')['value']:.5g} 3d lr=0.01 seed=0"
    assert failed.startswith(r"runs/sweep/fai\nled\x1b[2J failed 12 ") and "\x1b" not in out
    assert total == "4 runs: 1 finished, 1 stopped, 1 failed, 1 killed"


def test_a_resumed_run_is_running_and_a_branch_has_its_parent_s_best_score(ls):
    seen = {}

    def look(trainer, progress):
        seen[progress.step] = ls(trainer.config.run_dir)

    train("runs/sweep/stopped", body=look, lr=0.5)
    assert {rows["stopped"]["state"] for rows in seen.values()} == {"running"}
    assert seen[21]["stopped"]["step"] == 20  # the last save has written the losses

    train("runs/branch", body=look, branch_from="runs/finished", epochs=4)
    assert (seen[25]["branch"]["step"], seen[25]["branch"]["best"]) == (24, best_of("runs/finished"))


@pytest.mark.parametrize("summary", [True, False])
def test_every_released_format_is_listed_without_torch(tmp_path, summary):
    shutil.copytree(REPOSITORY / "tests/core/released_formats", tmp_path / "runs")
    for path in () if summary else tmp_path.glob("runs/*/summary.json"):
        path.unlink()
    result = succeeded(python("-X", "importtime", "-m", "lockstep", "ls", "--json", cwd=tmp_path))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "lockstep.tools.listing" in imported and not imported & {"torch", "numpy"}
    rows = {Path(row["run"]).name: row for row in json.loads(result.out)}
    assert rows.keys() == {path.name for path in tmp_path.glob("runs/*")}
    assert [(rows[name]["step"], rows[name]["best"]["value"]) for name in "12"] == [(3, -2.4375)] * 2
    assert rows["1"]["settings"] == rows["2"]["settings"]  # one that an older release lacked has its default


def test_damage_shows_in_one_run_s_state_and_other_folders_are_left_out(ls):
    Path("runs/finished/summary.json").write_text("{")
    Path("runs/sweep/stopped/run.json").unlink()
    Path("runs/sweep/failed/run.json").write_text('{"format": 99}')
    Path("runs/other").mkdir()
    Path("runs/other/run.json").write_text("[]")
    Path("runs/sweep/circle").symlink_to("..")
    Path("runs/latest").symlink_to("sweep/deep/killed")
    assert {name: (row["state"], row["note"]) for name, row in ls().items()} == {
        "finished": ("damaged", "summary.json cannot be read"),
        "stopped": ("damaged", "run.json is missing"),
        "failed": ("unreadable", "format 99 needs a newer Lockstep"),
        "killed": ("killed", ""),
    }
    assert ls("runs/other") == {}


def test_a_folder_that_is_none_is_refused(ls, capfd):
    assert_refused(lockstep_here(capfd, "ls", "nowhere"), "nowhere does not exist")
    assert_refused(lockstep_here(capfd, "ls", "runs/finished/run.json"), "is a file")


@pytest.mark.parametrize(
    ("locked", "host", "silent", "expected"),
    [
        (True, "there", 9999, ("running", True)),
        (False, "here", 0, ("killed", True)),
        (False, "there", 599, ("running", False)),
        (False, "there", 601, ("killed", False)),
        (None, "here", 1, ("running", False)),
    ],
)
def test_a_free_lock_proves_a_run_dead_only_on_its_own_host(locked, host, silent, expected):
    state = without_summary(locked, host, "here", silent, hang_timeout=600)
    assert (state.name, state.certain) == expected
