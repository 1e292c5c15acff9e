"""Reading a run folder. This module imports torch only to load weights."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lockstep.config import Config
from lockstep.errors import InputError, suggest
from lockstep.run import files, manifest, summary, upgrade
from lockstep.text import listed

WEIGHT_FILES = {"best": "best.safetensors", "ema": "ema.safetensors", "last": "model.safetensors"}
_HEADER_FIELDS = {"id": str, "recipe": str | None, "config": dict, "settings": dict, "info": dict}
_ROW_FIELDS: dict[str, dict[str, Any]] = {
    "metrics.jsonl": {"step": int, "split": str},
    "timing.jsonl": {"step": int},
    "launches.jsonl": {"step": int, "world_size": int, "time": float | int},
}


def _having(value: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(value.get(key, ...), kind) for key, kind in fields.items()):
        raise ValueError
    return value


def read_header(path: Path) -> dict[str, Any]:
    """The content of run.json."""
    try:
        header = json.loads((path / "run.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the folder of a run, such as runs/digits.") from None
        inside = sorted(str(found.parent) for found in path.glob("*/run.json"))
        hint = (
            suggest(str(path), inside[:10]) if inside else "Give the folder that training wrote, such as runs/digits."
        )
        if manifest.checkpoints(path):
            hint = "Its checkpoints are there, so its training command will write that file again."
        raise InputError(f"{path} is not a Lockstep run: it has no run.json. {hint}") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path / 'run.json'} cannot be read: {error}. Resume the run, which writes it again."
        ) from None
    if not isinstance(header, dict) or "format" not in header:
        raise InputError(f"{path} is not a Lockstep run: its run.json is another program's. Give another folder.")
    manifest.check_format(header["format"], path)
    with suppress(ValueError):
        if re.fullmatch("[0-9a-f]+", _having(header, _HEADER_FIELDS)["id"]):  # trackers put it in paths and queries
            return upgrade.header(header)
    raise InputError(f"{path / 'run.json'} is not complete. Restore it from a copy.")


def shown_info(run: "Run") -> dict[str, Any]:
    """Return a run's `info` without the keys that begin with an underscore, which are not for people to read."""
    return {key: value for key, value in run.info.items() if not key.startswith("_")}


def last_logged_step(path: Path) -> int | None:
    """The last step in losses.csv, without reading all of it."""
    with suppress(OSError, ValueError, IndexError), open(path / "losses.csv", "rb") as losses:
        losses.seek(max(0, losses.seek(0, os.SEEK_END) - 200))
        return int(losses.read().split(b"\n")[-2].split(b",")[0])
    return None


def read_weights(path: Path) -> dict[str, Any]:
    """Return the last weights of a run folder, or those of a checkpoint, a safetensors file or a torch state dict."""
    from lockstep.run.tensors import integrity, torch_files

    if (path / "run.json").exists():
        return Run(path).weights("last")
    if path.is_dir():
        path = path / "model.safetensors"
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a safetensors file, a torch state dict or a run folder.")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the length of a JSON header, and then that header
    return integrity.read_checked(path) if is_safetensors else torch_files.read(path)


class Run:
    """A run folder, finished or in progress. Reading never changes it.

    Example:
        run = Run("runs/digits")
        model.load_state_dict(run.weights("best"))

    Attributes:
        path: The folder.
        id: A random name that the run keeps through restarts and moves.
        config: The settings of the last launch.
        recipe: The recipe's name, or None for a script's run.
        settings: The recipe's own fields.
        info: What the trainer was given as `info`, such as class names.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        header = read_header(self.path)
        known = {field.name for field in dataclasses.fields(Config)}
        self.id: str = header["id"]
        self.recipe: str | None = header["recipe"]
        self.settings: dict[str, Any] = header["settings"]
        self.info: dict[str, Any] = header["info"]
        values = {name: value for name, value in header["config"].items() if name in known}
        self.config = dataclasses.replace(Config(**values), run_dir=self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any] | None:
        """summary.json, or None while a launch runs and after one was killed."""
        return summary.read(self.path)

    def metrics(self) -> list[dict[str, Any]]:
        return self._rows("metrics.jsonl")

    def timing(self) -> list[dict[str, Any]]:
        return self._rows("timing.jsonl")

    def launches(self) -> list[dict[str, Any]]:
        return [upgrade.launch(row, self.recipe) for row in self._rows("launches.jsonl")]

    def losses(self) -> dict[int, float]:
        """Every step's loss, in full precision."""
        path = self.path / "losses.csv"
        rows = [line.split(",") for line in files.complete_lines(path)[1:] if line.strip()]
        try:
            return {int(step): float(loss) for step, loss in rows}
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from None

    def checkpoints(self) -> list[Path]:
        """The checkpoints' folders, oldest first."""
        return manifest.checkpoints(self.path)

    def weights(
        self, which: Literal["best", "ema", "last"] | None = None, *, step: int | None = None
    ) -> dict[str, Any]:
        """A state dict on the CPU. Unset, `which` is the first of best, ema and last that the run has.

        With `step`, they are from that step's checkpoint, and unset, the first of ema and last.
        Weights that do not match their hash are refused.
        """
        from lockstep.run.tensors import checkpoints, integrity

        if which is not None and which not in WEIGHT_FILES:
            raise InputError(f"There are no {which!r} weights. {suggest(which, WEIGHT_FILES)}")
        for name in [which] if which else list(WEIGHT_FILES)[step is not None :]:
            checkpoint = self._checkpoint(step, needed=name != "best")
            path = (checkpoint or self.path) / WEIGHT_FILES[name]
            try:
                if checkpoint is not None and name == "ema":
                    content = manifest.read(checkpoint)
                    if content["state"]["average"]:
                        entries = integrity.read_checked(checkpoint / WEIGHT_FILES["last"])
                        return entries | checkpoints.Stored(checkpoint, content).averaged()
                elif path.is_file() or (checkpoint is not None and name == "last"):
                    return integrity.read_checked(path)
            except (InputError, OSError):
                if checkpoint is None or checkpoint.exists():
                    raise
                return self.weights(which, step=step)  # a run in progress has pruned it meanwhile
        why = {"best": "it has had no validation", "ema": "it has written no checkpoint yet, or ran without ema"}
        cause = why.get(which or "", "it has written no checkpoint yet")
        raise InputError(f"{self.path} has no {which + ' ' if which else ''}weights: {cause}.")

    def _checkpoint(self, step: int | None, needed: bool) -> Path | None:
        """The one to read weights from. The top-level files are from the last clean end, so one may be newer."""
        kept = [manifest.step_of(path) for path in self.checkpoints()]
        if step is None:
            is_current = not needed or (self.summary or {}).get("status") not in (None, "failed")
            if is_current or not kept:
                return None
            step = kept[-1]
        if step not in kept:
            raise InputError(
                f"{self.path} has no checkpoint of step {step}. It has those of the steps: "
                f"{listed(kept, 40) or 'none'}. With keep_every, a run keeps more of them."
            )
        folder = manifest.folder_for(self.path, step)
        fault = manifest.damage(folder)
        if fault and folder.exists():
            raise InputError(
                f"{folder} is damaged: {fault}. Choose another of the steps {listed(kept, 40)}, or resume the run, "
                "which goes back to a whole checkpoint."
            )
        return folder

    def _rows(self, name: str) -> list[dict[str, Any]]:
        rows = []
        for number, line in enumerate(files.complete_lines(self.path / name), 1):
            try:
                if line.strip():
                    rows.append(_having(json.loads(line), _ROW_FIELDS[name]))
            except ValueError:
                raise InputError(f"Line {number} of {self.path / name} is damaged. Repair or remove it.") from None
        return rows
