"""Reads each tracker back with its own library, as {name: [(step, value), ...]}."""

import json
import struct
from pathlib import Path

import numpy as np


def keep_local(monkeypatch, folder):
    """No tracker reaches the network, or a home folder."""
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONFIG_DIR": str(folder / "wandb-home"),
        "WANDB_CACHE_DIR": str(folder / "wandb-home"),
        "WANDB_DATA_DIR": str(folder / "wandb-home"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(folder)  # MLflow puts artifacts in ./mlruns


def from_metrics_file(run_dir, convert=float):
    series = {}
    for line in Path(run_dir, "metrics.jsonl").read_text().splitlines():
        row = json.loads(line)
        step, split = row.pop("step"), row.pop("split")
        for name, value in row.items():
            if isinstance(value, int | float):
                series.setdefault(f"{split}/{name}", []).append((step, convert(value)))
    return series


def as_float32(value):
    return float(np.float32(value))


def without_timing(series):
    return {name: points for name, points in series.items() if not name.startswith("timing/")}


def tensorboard_events(run_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # With purging off, a repeated step would show.
    keep_all = {"scalars": 0, "images": 0}
    return EventAccumulator(str(Path(run_dir, "tensorboard")), keep_all, purge_orphaned_data=False).Reload()


def from_tensorboard(run_dir):
    events = tensorboard_events(run_dir)
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def mlflow_run():
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("lockstep").experiment_id])
    return client, run


def from_mlflow():
    client, run = mlflow_run()
    return {
        key: sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))
        for key in run.data.metrics
    }


def wandb_records(run_dir):
    """The records of the one offline run. Its file is a LevelDB log with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(run_dir).glob("wandb/offline-run-*/*.wandb")
    content, at, pieces, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(content):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def from_wandb(run_dir):
    series = {}
    for record in wandb_records(run_dir):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        axis = next((name for name in row if name.endswith("/step")), None)
        for name in [name for name in row if name != axis and not name.startswith("_")]:
            series.setdefault(name, []).append((row[axis], row[name]))
    return series
