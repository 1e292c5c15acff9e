"""Reading a run folder. This module imports torch only to load weights."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lockstep import locations
from lockstep.config import Config
from lockstep.errors import InputError, suggest
from lockstep.locations import Location
from lockstep.run import files, layout, manifest, summary, upgrade
from lockstep.run.remote import download
from lockstep.text import listed

WEIGHT_FILES = {"best": layout.BEST, "ema": layout.EMA, "last": layout.MODEL}

# What a record must have, with its type, to count as undamaged.
_HEADER_FIELDS = {"id": str, "recipe": str | None, "config": dict, "settings": dict, "info": dict}
_ROW_FIELDS: dict[str, dict[str, Any]] = {
    layout.METRICS: {"step": int, "split": str},
    layout.TIMING: {"step": int},
    layout.LAUNCHES: {"step": int, "world_size": int, "time": float | int},
}


class Checksums(NamedTuple):
    """A row of step_checksums.csv."""

    gradient: str  # summed over the batch, before it is divided or clipped
    weights: str  # the trained parameters and the buffers, after the update


def read_header(path: Path) -> dict[str, Any]:
    """Return the content of a run folder's run.json, in the current format."""
    file = path / layout.HEADER
    try:
        header = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(_explain_missing_header(path)) from None
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read: {error}. Resume the run, which writes it again.") from None
    if not isinstance(header, dict) or "format" not in header:
        raise InputError(f"{path} is not a Lockstep run: its run.json is another program's. Give another folder.")
    manifest.check_format(header["format"], path)
    # Trackers put the id in paths and queries, so it must be nothing but hexadecimal digits.
    if not _has_fields(header, _HEADER_FIELDS) or not re.fullmatch("[0-9a-f]+", header["id"]):
        raise InputError(f"{file} is not complete. Restore it from a copy.")
    return upgrade.header(header)


def _explain_missing_header(path: Path) -> str:
    if not path.exists():
        return f"{path} does not exist. Give the folder of a run, such as runs/digits."
    runs_inside = sorted(str(file.parent) for file in path.glob(f"*/{layout.HEADER}"))
    if manifest.checkpoints(path):
        hint = "Its checkpoints are there, so its training command will write that file again."
    elif runs_inside:
        hint = suggest(str(path), runs_inside[:10])
    else:
        hint = "Give the folder that training wrote, such as runs/digits."
    return f"{path} is not a Lockstep run: it has no run.json. {hint}"


def _has_fields(record: Any, fields: Mapping[str, Any]) -> bool:
    if not isinstance(record, dict):
        return False
    return all(name in record and isinstance(record[name], kind) for name, kind in fields.items())


def shown_info(run: "Run") -> dict[str, Any]:
    """Return a run's `info` without the keys that begin with an underscore, which are not for people to read."""
    return {key: value for key, value in run.info.items() if not key.startswith("_")}


def last_logged_step(path: Path) -> int | None:
    """Return the last step in losses.csv, without reading all of it."""
    with suppress(OSError, ValueError, IndexError), open(path / layout.LOSSES, "rb") as losses:
        losses.seek(max(0, losses.seek(0, os.SEEK_END) - 200))
        last_whole_line = losses.read().split(b"\n")[-2]
        return int(last_whole_line.split(b",")[0])
    return None


def read_checksums(path: Path) -> dict[int, Checksums]:
    """Return the checksums in a run folder, by step. A step may have none, as when it was skipped or ran under ddp."""
    file = path / layout.CHECKSUMS
    checksums = {}
    for number, line in enumerate(files.complete_lines(file)[1:], 2):
        row = re.fullmatch(r"(\d{1,18}),([0-9a-f]{16}),([0-9a-f]{16})", line.strip())
        if row:
            checksums[int(row[1])] = Checksums(row[2], row[3])
        elif line.strip():
            raise InputError(f"Line {number} of {file} is damaged. Repair or remove it.")
    return checksums


def read_weights(location: Location) -> dict[str, Any]:
    """Return the last weights of a run folder, or those of a checkpoint, a safetensors file or a torch state dict."""
    from lockstep.run.tensors import integrity, torch_files

    if download.has_run(location):
        return Run(location).weights("last")
    path = download.as_file(location)
    if path.is_dir():
        path = path / layout.MODEL
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a safetensors file, a torch state dict or a run folder.")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the length of a JSON header, and then that header
    return integrity.read_checked(path) if is_safetensors else torch_files.read(path)


class Run:
    """A run, finished or in progress. Reading never changes it.

    A run at a URL is read as it was when this object was made. Its weights are downloaded when they are asked for.

    Example:
        run = Run("runs/digits")
        model.load_state_dict(run.weights("best"))

    Attributes:
        location: The folder, or the URL as a string.
        path: The folder. For a URL it is a temporary one, with the run's records and what has been fetched.
        id: A random name that the run keeps through restarts and moves.
        config: The settings of the last launch.
        recipe: The recipe's name, or None for a script's run.
        settings: The recipe's own fields.
        info: What the trainer was given as `info`, such as class names.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.location = locations.parse(path)
        self._copy: download.Copy | None = None
        self.path = self.location if isinstance(self.location, Path) else self._copy_records(self.location)
        header = read_header(self.path)
        known = {field.name for field in dataclasses.fields(Config)}
        self.id: str = header["id"]
        self.recipe: str | None = header["recipe"]
        self.settings: dict[str, Any] = header["settings"]
        self.info: dict[str, Any] = header["info"]
        values = {name: value for name, value in header["config"].items() if name in known}
        self.config = dataclasses.replace(Config(**values), run_dir=self.location)

    def __repr__(self) -> str:
        return f"Run({str(self.location)!r})"

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of summary.json, or None while a launch runs and after one was killed."""
        return summary.read(self.path)

    def metrics(self) -> list[dict[str, Any]]:
        """Return the rows of metrics.jsonl."""
        return self._rows(layout.METRICS)

    def timing(self) -> list[dict[str, Any]]:
        """Return the rows of timing.jsonl."""
        return self._rows(layout.TIMING)

    def launches(self) -> list[dict[str, Any]]:
        """Return the rows of launches.jsonl."""
        return [upgrade.launch(row, self.recipe) for row in self._rows(layout.LAUNCHES)]

    def losses(self) -> dict[int, float]:
        """Return every step's loss, in full precision."""
        path = self.path / layout.LOSSES
        rows = [line.split(",") for line in files.complete_lines(path)[1:] if line.strip()]
        try:
            return {int(step): float(loss) for step, loss in rows}
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from None

    def checkpoints(self) -> list[Path]:
        """Return the checkpoints' folders, oldest first. For a run at a URL, this downloads all of them."""
        self.fetch(layout.CHECKPOINTS)
        return manifest.checkpoints(self.path)

    def saved_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order."""
        return [manifest.step_of(path) for path in manifest.checkpoints(self.path)]

    def fetch(self, name: str | Path = "") -> Path:
        """Return the local path of one of the run's files or folders. For a URL it is downloaded first, if it exists.

        Unset, `name` is the whole run.
        """
        if self._copy is not None:
            self._copy.fetch("/".join(Path(name).parts))
        return self.path / name

    def checkpoint(self, step: int) -> Path:
        """Return the folder of that step's checkpoint, which need not exist. For a URL it is downloaded first."""
        return self.fetch(manifest.folder_for(Path(), step))

    def weights(
        self, which: Literal["best", "ema", "last"] | None = None, *, step: int | None = None
    ) -> dict[str, Any]:
        """Return a state dict on the CPU. Unset, `which` is the first of best, ema and last that the run has.

        With `step`, they are from that step's checkpoint, and unset, the first of ema and last.
        Weights that do not match their hash are refused.
        """
        if which is not None and which not in WEIGHT_FILES:
            raise InputError(f"There are no {which!r} weights. {suggest(which, WEIGHT_FILES)}")
        choices = ["best", "ema", "last"] if step is None else ["ema", "last"]
        for choice in [which] if which else choices:
            checkpoint = None
            try:
                checkpoint = self._checkpoint_to_read(choice, step)
                entries = self._read_weights(choice, checkpoint)
            except download.PrunedError:
                return Run(self.location).weights(which, step=step)
            except (InputError, OSError):
                if checkpoint is None or checkpoint.exists():
                    raise
                return self.weights(which, step=step)  # a run in progress has pruned it meanwhile
            if entries is not None:
                return entries

        cause = "it has had no validation" if which == "best" else "it has written no checkpoint yet"
        if which == "ema":
            cause += ", or ran without ema"
        missing = f"{which} weights" if which else "weights"
        raise InputError(f"{self.location} has no {missing}: {cause}.")

    def _copy_records(self, url: str) -> Path:
        self._copy = download.copy_of(url)
        if self._copy is None:
            raise InputError(download.explain_missing_run(url))
        return self._copy.folder

    def _read_weights(self, which: str, checkpoint: Path | None) -> dict[str, Any] | None:
        """Return those weights from the checkpoint, or else from the top-level file. None if there are none."""
        from lockstep.run.tensors import checkpoints, integrity

        if checkpoint is None or which == "best":
            path = checkpoint / layout.BEST if checkpoint else self.fetch(WEIGHT_FILES[which])
            if which == "last":
                path = integrity.last_weights_file(self.path)
            return integrity.read_checked(path) if path.is_file() else None
        if which == "last":
            return integrity.read_checked(checkpoint / layout.MODEL)
        content = manifest.read(checkpoint)
        if not content["state"]["average"]:
            return None
        return integrity.read_checked(checkpoint / layout.MODEL) | checkpoints.Stored(checkpoint, content).averaged()

    def _checkpoint_to_read(self, which: str, step: int | None) -> Path | None:
        """Return the checkpoint that has those weights, or None if the top-level file is up to date.

        best.safetensors always is. The other two are written only at a clean end, so a checkpoint may be newer.
        """
        steps = self.saved_steps()
        if step is None:
            ended = self.summary
            has_ended_cleanly = ended is not None and ended["status"] != "failed"
            if which == "best" or has_ended_cleanly or not steps:
                return None
            step = steps[-1]
        if step not in steps:
            raise InputError(
                f"{self.location} has no checkpoint of step {step}. It has those of the steps: "
                f"{listed(steps, 40) or 'none'}. With keep_every, a run keeps more of them."
            )
        checkpoint = self.checkpoint(step)
        fault = manifest.damage(checkpoint)
        if fault and checkpoint.exists():
            raise InputError(
                f"{manifest.location_for(self.location, step)} is damaged: {fault}. Choose another of the steps "
                f"{listed(steps, 40)}, or resume the run, which goes back to a whole checkpoint."
            )
        return checkpoint

    def _rows(self, name: str) -> list[dict[str, Any]]:
        rows = []
        for number, line in enumerate(files.complete_lines(self.path / name), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if not _has_fields(row, _ROW_FIELDS[name]):
                raise InputError(f"Line {number} of {self.path / name} is damaged. Repair or remove it.")
            rows.append(row)
        return rows
