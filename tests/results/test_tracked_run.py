"""Each tracker's own reader gives back metrics.jsonl, after a kill, a resize, an extension and a late row."""

import pytest
import torch
from support import trackers as read
from support.tiny_run import train

from lockstep import Run

ALL = ("tensorboard", "wandb", "mlflow")
TRACKED = {"trackers": ALL, "params": {"model": {"width": 4}, "seed": 5, "api_key": "correct-horse"}}


def draw(trainer, progress):
    if progress.epoch_end:
        trainer.log_image("samples", torch.full((3, 4, 6), progress.step / 100))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pytest.importorskip("wandb")
    pytest.importorskip("mlflow")
    folder = tmp_path_factory.mktemp("tracked")
    with pytest.MonkeyPatch.context() as patch:
        read.keep_local(patch, folder)
        run = folder / "run"
        train(run, 2, body=draw, kill_at=9, steps=13, **TRACKED)  # back to step 5, before a validation and a picture
        train(run, 3, body=draw, steps=13, **TRACKED)  # ends on a short row and a validation, which an extension cuts
        trainer = train(run, body=draw, steps=17, workers=1, **TRACKED)
        trainer.log({"score": 0.25}, split="test")
        yield Run(run)


def test_the_expected_rows_are_those_of_an_unbroken_run(run):
    series = read.from_metrics_file(run.path)
    assert [step for step, _ in series["train/lr"]] == [3, 6, 9, 12, 15, 17]
    assert [step for step, _ in series["val/loss"]] == [8, 16, 17]
    assert series["test/score"] == [(17, 0.25)]
    assert "tracker is off" not in (run.path / "train.log").read_text()


def test_tensorboard_gives_back_the_metrics_speed_and_pictures(run):
    series = read.from_tensorboard(run.path)
    assert read.without_timing(series) == read.from_metrics_file(run.path, read.as_float32)
    for name in ("samples_per_second", "data_wait", "memory"):
        assert series[f"timing/{name}"] == [(row["step"], read.as_float32(row[name])) for row in run.timing()]
    assert [image.step for image in read.tensorboard_events(run.path).Images("samples")] == [8, 16]


def test_mlflow_has_one_run_with_the_metrics_speed_and_pictures(run):
    series = read.from_mlflow()
    assert read.without_timing(series) == read.from_metrics_file(run.path)
    assert [step for step, _ in series["timing/samples_per_second"]] == [row["step"] for row in run.timing()]
    client, tracked = read.mlflow_run()
    assert (tracked.info.run_name, tracked.info.status, tracked.data.params["batch_size"]) == ("run", "FINISHED", "12")
    pictures = [
        file.path for file in client.list_artifacts(tracked.info.run_id, "images") if file.path.endswith(".png")
    ]
    assert sorted(int(path.split("+")[2]) for path in pictures) == [8, 16]


def test_wandb_has_one_offline_run_with_the_metrics_speed_and_pictures(run):
    series = read.from_wandb(run.path)
    assert [step for step, _ in series.pop("images/samples")] == [8, 16]
    assert read.without_timing(series) == read.from_metrics_file(run.path)
    assert series["timing/memory"] == [(row["step"], row["memory"]) for row in run.timing()]
    assert {record.run.run_id for record in read.wandb_records(run.path) if record.HasField("run")} == {run.id}


def test_mlflow_and_wandb_get_each_param_that_is_no_secret(run):
    in_mlflow = read.mlflow_run()[1].data.params
    in_wandb = {item.key: item.value_json for record in read.wandb_records(run.path) for item in record.config.update}
    for sent in (in_mlflow, in_wandb):
        assert (sent["model.width"], sent["seed"], sent["params.seed"]) == ("4", "0", "5")
        assert "correct-horse" not in str(sent)


def test_trackers_change_no_bit_and_a_failing_one_does_not_stop_training(run, tmp_path, capfd):
    (tmp_path / "tensorboard").write_text("in the way")
    train(tmp_path, steps=17, trackers=["tensorboard"])
    assert Run(tmp_path).summary["weights_sha256"] == run.summary["weights_sha256"]
    assert "".join(capfd.readouterr()).count("The tensorboard tracker is off") == 1
