"""The trackers alone, fed as a trainer feeds them. test_tracked_run.py has them under a real run."""

import json
import math
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.trackers import (
    as_float32,
    from_metrics_file,
    from_mlflow,
    from_tensorboard,
    from_wandb,
    keep_local,
    mlflow_run,
    tensorboard_events,
)

from lockstep import InputError
from lockstep.run import trackers as module
from lockstep.run.locks import FileLock
from lockstep.run.trackers import Trackers, check_installed, mlflow_store
from lockstep.run.trackers.entries import Entry


@pytest.fixture(autouse=True)
def local(monkeypatch, tmp_path):
    keep_local(monkeypatch, tmp_path)


def launch(folder, names, *, keep, rows, lost=0, config=None):
    """Cut metrics.jsonl to `keep` rows, then log `rows`, of which the last `lost` never reach the trackers."""
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True)[:keep] if path.exists() else []
    path.write_text("".join(lines))
    said = []
    trackers = Trackers(names, folder, "id1", json.loads(lines[-1])["step"] if lines else 0, config or {}, said.append)
    for index, row in enumerate(rows):
        with path.open("a") as file:
            print(json.dumps(row), file=file)
        if index < len(rows) - lost:
            trackers.scalars(row["step"], row["split"], row)
    trackers.close()
    return said


def train(*steps):
    return [{"step": step, "split": "train", "loss": 1 / step} for step in steps]


@settings(max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5), st.integers(0, 3), st.integers(0, 40)), max_size=4))
def test_tensorboard_mirrors_the_metrics_after_any_history_of_crashes(launches):
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), 0
        for number, (keep, added, lost, torn) in enumerate(launches):
            keep = min(keep, count)
            count = keep + added
            # Two rows a step, so that a cut can fall within a step.
            rows = [
                {"step": at // 2 + 1, "split": ("train", "val")[at % 2], "loss": at / 3 + at % 2 * number}
                for at in range(keep, count)
            ]
            assert launch(folder, ["tensorboard"], keep=keep, rows=rows, lost=lost) == []
            (file,) = (folder / "tensorboard").iterdir()
            file.write_bytes(file.read_bytes()[: -torn or None])
        launch(folder, ["tensorboard"], keep=count, rows=[])
        assert from_tensorboard(folder) == from_metrics_file(folder, as_float32)


def test_event_records_are_byte_for_byte_those_of_tensorboards_writer(tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.summary.writer.record_writer import RecordWriter

    launch(tmp_path, ["tensorboard"], keep=0, rows=train(1, 2, 3))
    (ours,) = (tmp_path / "tensorboard").iterdir()
    records = list(RawEventFileLoader(str(ours)).Load())
    with open(tmp_path / "theirs", "wb") as file:
        for record in records:
            RecordWriter(file).write(record)
    assert len(records) == 4
    assert ours.read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_running_tensorboard_reads_on_after_a_clean_resume(tmp_path):
    launch(tmp_path, ["tensorboard"], keep=0, rows=train(1, 2))
    events = tensorboard_events(tmp_path)
    launch(tmp_path, ["tensorboard"], keep=2, rows=train(3))
    assert [point.step for point in events.Reload().Scalars("train/loss")] == [1, 2, 3]


def test_only_finite_numbers_become_scalars(tmp_path):
    row = {"step": 1, "split": "val", "nan": math.nan, "null": None, "text": "x", "list": [1], "é b": 2, "flag": True}
    assert launch(tmp_path, ["tensorboard"], keep=0, rows=[row]) == []
    assert from_tensorboard(tmp_path) == {"val/é b": [(1, 2.0)], "val/flag": [(1, 1.0)]}


def test_pictures_that_a_resume_removed_leave_tensorboard_too(tmp_path):
    paths = [tmp_path / "images" / "samples" / f"step-{step:08}.png" for step in (1, 2)]
    paths[0].parent.mkdir(parents=True)
    trackers = Trackers(["tensorboard"], tmp_path, "id1", 0, {}, print)
    for step, path in enumerate(paths, start=1):
        Image.new("RGB", (5, 3), (step, 0, 0)).save(path)
        trackers.image(step, path)
    trackers.close()
    assert [image.step for image in tensorboard_events(tmp_path).Images("samples")] == [1, 2]

    paths[1].unlink()
    Trackers(["tensorboard"], tmp_path, "id1", 1, {}, print).close()
    (image,) = tensorboard_events(tmp_path).Images("samples")
    assert (image.step, image.width, image.height, image.encoded_image_string) == (1, 5, 3, paths[0].read_bytes())


def test_a_failing_tracker_is_said_once_and_the_others_go_on(tmp_path):
    (tmp_path / "mlflow").write_text("in the way")
    said = launch(tmp_path, ["mlflow", "tensorboard"], keep=0, rows=train(*range(1, 2000)))
    assert len(said) == 1
    assert "mlflow tracker is off" in said[0]
    assert "FileExistsError" in said[0]
    assert len(from_tensorboard(tmp_path)["train/loss"]) == 1999


def test_a_tracker_that_hangs_holds_up_neither_logging_nor_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "CLOSE_SECONDS", 0.1)
    (tmp_path / "wandb").mkdir()
    before = set(psutil.Process().children())
    with FileLock(tmp_path / "wandb" / "feeder.lock"):
        said = launch(tmp_path, ["wandb"], keep=0, rows=train(*range(1, 5000)))
    assert len(said) == 1
    assert "did not finish in time" in said[0]
    assert set(psutil.Process().children()) <= before


def test_a_tracker_works_on_a_file_system_without_locks(tmp_path, monkeypatch):
    # The feeder is a new interpreter with this one's import path, so it imports this file as it starts.
    (tmp_path / "sitecustomize.py").write_text(
        "import errno, fcntl\ndef refuse(*_): raise OSError(errno.ENOLCK, 'No locks available')\nfcntl.flock = refuse\n"
    )
    monkeypatch.setattr("lockstep.run.trackers.feeder._import_path", lambda: [str(tmp_path), *sys.path])
    assert launch(tmp_path, ["wandb"], keep=0, rows=train(1, 2)) == []
    assert from_wandb(tmp_path)["train/loss"] == [(1, 1), (2, 0.5)]


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        ("", "lustre"),
        ("sqlite:///sub/a.db", "lustre"),
        ("sqlite:///local disk/a.db", None),
        ("sqlite:////a.db", None),
        ("http://127.0.0.1:5000", None),
    ],
)
def test_sqlite_on_a_network_file_system_is_warned_of(tmp_path, monkeypatch, address, kind):
    mounts = tmp_path / "mounts"
    mounts.write_text(f"a / ext4 rw 0 0\nb {tmp_path} lustre rw 0 0\nc {tmp_path}/local\\040disk xfs rw 0 0\n")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    warning = mlflow_store.warning(mounts)
    assert (f"({kind})" in warning and "MLFLOW_TRACKING_URI" in warning) if kind else warning is None


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    check_installed(["tensorboard"])
    with pytest.raises(InputError, match="pip install mlflow"):
        check_installed(["tensorboard", "mlflow"])


def test_a_folder_named_after_a_tracker_is_not_its_library(monkeypatch, tmp_path):
    (tmp_path / "wandb").mkdir()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "wandb", raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(InputError, match="pip install wandb"):
            check_installed(["wandb"])


def test_mlflow_keeps_its_run_when_steps_repeat_and_replaces_it_when_they_prove_wrong(tmp_path):
    pytest.importorskip("mlflow")
    from lockstep.run.trackers.entries import Start, scalar_entry
    from lockstep.run.trackers.to_mlflow import MLflow

    def resume(history, rows, config):
        lines = [json.dumps(row) + "\n" for row in history]
        (tmp_path / "metrics.jsonl").write_text("".join(lines))
        sink = MLflow(Start.now(tmp_path, "id1", history[-1]["step"] if history else 0, config))
        for row in rows:
            sink.write([scalar_entry(row["step"], row["split"], row, time.time())])
        sink.close()
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in history + rows))
        return mlflow_run()[1]

    first = resume([], train(1, 2, 3), {"epochs": 1})
    # The launch was killed after step 3, with its checkpoint at step 1.
    second = resume(train(1), train(2, 3, 4), {"epochs": 2})
    assert second.info.run_id == first.info.run_id
    assert (second.data.params["epochs"], second.data.tags["now.epochs"]) == ("1", "2")
    assert from_mlflow() == from_metrics_file(tmp_path)

    mlflow_run()[0].set_tag(first.info.run_id, "note", "mine")
    third = resume(train(1, 2), [{"step": 3, "split": "train", "loss": 7.0}], {})  # another value at step 3
    assert from_mlflow() == from_metrics_file(tmp_path)
    assert (third.data.tags["lockstep.replaces"], third.data.tags["note"]) == (first.info.run_id, "mine")

    resume(train(1, 2), train(4), {})  # step 3 is passed with no row
    assert from_mlflow() == from_metrics_file(tmp_path)

    resume(train(1, 2, 4), [{"step": 5, "split": "val", "a@b/../c": 1.0}], {})
    assert from_mlflow()["val/a_b/_/c"] == [(5, 1.0)]

    # Repeating a finished command cuts the closing rows, and logs them again.
    closing = [{"step": 6, "split": split, "loss": 1.0} for split in ("val", "test")]
    finished = resume(train(6), closing, {})
    assert resume(train(6), closing[:1], {}).info.run_id == finished.info.run_id

    assert finished.info.status == "KILLED"  # there is no summary
    for status, reason, shown in [
        ("failed", "", "FAILED"),
        ("stopped", "SIGTERM", "KILLED"),
        ("stopped", "time_limit", "FINISHED"),
    ]:
        (tmp_path / "summary.json").write_text(json.dumps({"status": status, "reason": reason}))
        assert resume(train(6), closing, {}).info.status == shown


def test_a_resumed_wandb_run_gets_only_what_its_summary_lacks():
    pytest.importorskip("wandb")
    from lockstep.run.trackers.to_wandb import unsent

    summary = {"val/step": 20, "val/loss": 0.5}
    sent = [
        unsent(Entry(step, "val", {"val/loss": 1, "val/new": 2}, None, 0), "val/step", summary) for step in (10, 20, 30)
    ]
    assert sent == [[], ["val/new"], ["val/loss", "val/new"]]


def test_close_does_not_wait_for_a_forked_worker_that_holds_the_pipe(tmp_path):
    pytest.importorskip("wandb")
    said = []
    trackers = Trackers(["wandb"], tmp_path, "id1", 0, {}, said.append)
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    worker.start()
    try:
        trackers.close()
    finally:
        worker.kill()
        worker.join()
    assert said == []
    assert len(list(tmp_path.glob("wandb/offline-run-*-id1"))) == 1


def test_a_module_beside_the_script_does_not_hide_the_standard_library_from_a_tracker(tmp_path, monkeypatch):
    (tmp_path / "queue.py").write_text("raise SystemExit(5)")
    monkeypatch.syspath_prepend(tmp_path)
    said = []
    Trackers(["wandb"], tmp_path, "id1", 0, {}, said.append).close()
    assert said == [] and list(tmp_path.glob("wandb/offline-run-*"))
