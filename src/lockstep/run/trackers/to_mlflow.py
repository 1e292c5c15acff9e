"""MLflow: one active run, found again by the tag `lockstep.run_id`."""

import json
import os
import re
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from PIL import Image

from lockstep.run.trackers.entries import TIMING, Entry, Start

_ID_TAG = "lockstep.run_id"
_PICTURES_TAG = "lockstep.pictures"  # the last step that was sent, for each picture's name
_METRICS_PER_REQUEST = 1000
_PARAMS_PER_REQUEST = 100


class MLflow:
    """Sends entries to MLflow, which cannot delete a metric.

    So the points that a killed launch has sent beyond its checkpoint are kept while the resumed run repeats them.
    If one proves wrong, a full copy replaces the run, which goes to MLflow's bin.
    """

    def __init__(self, start: Start) -> None:
        self._start = start
        self._client = MlflowClient()
        self._experiment = self._find_experiment()
        self._entries: list[Entry] = []
        found = self._client.search_runs([self._experiment], f"tags.`{_ID_TAG}` = '{start.run_id}'")
        self._adopt(found[0] if found else self._create({}))
        self.write(start.history())
        self._replace_if_stale(start.step)

    def write(self, entries: list[Entry]) -> None:
        self._entries += entries
        new = []
        for entry in entries:
            for name, value in entry.values.items():
                held = self._unmatched.get((_key(name), entry.step))
                if held and entry.group == TIMING:
                    held.pop()  # a step that ran twice has two true timings, and the first stays
                elif held and value in held:
                    held.remove(value)
                elif held:
                    self._replace()
                    return
                else:
                    new.append(Metric(_key(name), value, int(entry.time * 1000), entry.step))
        for at in range(0, len(new), _METRICS_PER_REQUEST):
            self._client.log_batch(self._id, metrics=new[at : at + _METRICS_PER_REQUEST])
        for entry in entries:
            if entry.picture and entry.step > self._pictures.get(entry.group, -1):
                self._send_picture(entry.picture, entry)

    def close(self) -> None:
        self._replace_if_stale(max([self._start.step, *(entry.step for entry in self._entries)]))
        self._client.set_terminated(self._id, self._start.ending())

    def _find_experiment(self) -> str:
        """Return the id of the experiment, which is created if need be."""
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if experiment_id:
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lockstep"
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:
                experiment = self._client.get_experiment_by_name(name)  # another job of a sweep may have been faster
                if experiment is None:
                    raise
        return experiment.experiment_id

    def _create(self, tags: dict[str, str]) -> Any:
        tags = {"mlflow.runName": Path(self._start.run_dir).name} | tags | {_ID_TAG: self._start.run_id}
        return self._client.create_run(self._experiment, tags=tags | {_PICTURES_TAG: "{}"})

    def _adopt(self, run: Any) -> None:
        """Go on in this MLflow run, and note the points that it already has."""
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._pictures: dict[str, int] = json.loads(run.data.tags.get(_PICTURES_TAG, "{}"))
        self._unmatched: dict[tuple[str, int], list[float]] = {}
        for key in run.data.metrics:
            for point in self._client.get_metric_history(self._id, key):
                self._unmatched.setdefault((key, point.step), []).append(point.value)
        self._send_settings(run)

    def _send_settings(self, run: Any) -> None:
        params = []
        for name, value in self._start.config.items():
            key = _key(name)
            text = _text(value)
            if key not in run.data.params:
                params.append(Param(key, text))
            # A parameter cannot change either, so the new value of one that did becomes a tag.
            if run.data.params.get(key, text) != text or f"now.{key}" in run.data.tags:
                self._client.log_batch(self._id, tags=[RunTag(f"now.{key}", text)])
        for at in range(0, len(params), _PARAMS_PER_REQUEST):
            self._client.log_batch(self._id, params=params[at : at + _PARAMS_PER_REQUEST])

    def _replace_if_stale(self, reached: int) -> None:
        """Replace the MLflow run if it has points that training has passed without repeating them."""
        # Those at the step that has been reached may still come again: a run's closing rows, and a test after it.
        left = [(key, step) for (key, step), values in self._unmatched.items() if values]
        if any(step < reached and not key.startswith(f"{TIMING}/") for key, step in left):
            self._replace()

    def _replace(self) -> None:
        """Send all entries to a new MLflow run, and put the old one in the bin."""
        old = self._id
        entries = self._entries
        self._entries = []
        new = self._create(self._client.get_run(old).data.tags | {"lockstep.replaces": old})
        self._client.set_terminated(old, "KILLED")
        self._client.delete_run(old)
        self._adopt(new)
        self.write(entries)

    def _send_picture(self, path: str, entry: Entry) -> None:
        key = re.sub(r"[^\w\-./ ]", "_", entry.group, flags=re.ASCII)
        with Image.open(path) as image:
            self._client.log_image(self._id, image, key=key, step=entry.step, synchronous=True)
        self._pictures[entry.group] = entry.step
        self._client.set_tag(self._id, _PICTURES_TAG, json.dumps(self._pictures))


def _key(name: str) -> str:
    """Return a name that MLflow accepts. It takes few characters, and reads a name as a path."""
    parts = re.sub(r"[^\w\-.: /]", "_", name[:250]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _text(value: Any) -> str:
    return str(value)[:5000]
