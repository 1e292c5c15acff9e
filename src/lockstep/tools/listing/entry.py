"""One run's line in a listing."""

import json
import math
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep import params
from lockstep.config import Config
from lockstep.durations import to_seconds
from lockstep.errors import InputError
from lockstep.optim.best import Best, direction
from lockstep.run import manifest, summary
from lockstep.run.locks import is_locked
from lockstep.run.reader import read_header
from lockstep.tools.listing.state import State, without_summary

_DEFAULTS = Config().to_dict()
_WRITTEN_OFTEN = ("losses.csv", "train.log", summary.NAME, "run.json")
_DAMAGE = (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, InputError)


@dataclass
class Entry:
    path: Path | str  # or the URL
    updated: float  # the time of the last write
    state: State
    step: int | None = None
    best: dict[str, Any] | None = None  # as in summary.json
    id: str | None = None
    created: str | None = None
    host: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    params: set[str] = field(default_factory=set)  # the names of those settings that come from its params


def read_entry(path: Path, url: str | None = None) -> Entry | None:
    """Read a run's row of the listing, or return None for another program's folder.

    Damage shows in the state, with all else that could be read. With a `url`, the folder is a copy of the run there.
    """
    # This comes before the summary, or a run that ends between the two would have neither.
    locked = None if url else is_locked(path)
    updated = max(_modified(path / name) for name in _WRITTEN_OFTEN) or _modified(path)
    entry = Entry(url or path, updated, State("damaged"))
    with suppress(*_DAMAGE):
        entry.step = int(_last_line(path / "losses.csv").partition(b",")[0])
    try:
        header = read_header(path)
    except (InputError, RecursionError):
        is_ours = any(os.path.exists(path / name) for name in ("launches.jsonl", "losses.csv"))
        if not is_ours and not any(path.glob(f"checkpoints/step-*/{manifest.NAME}")):
            return None
        entry.state = _fault_of_header(path)
        return entry

    config = _DEFAULTS | header["config"]  # one run.json that has lost a setting must not end the listing
    entry.id = header["id"]
    entry.created = str(header.get("created"))
    settings = {"recipe": header["recipe"]} | header["settings"] | config
    entry.settings = params.spread(settings)
    entry.params = entry.settings.keys() - settings.keys()
    del entry.settings["run_dir"]
    with suppress(*_DAMAGE):
        fork_step = int(header["branch"]["step"]) if header["branch"] else 0
        entry.step = entry.step or fork_step
    with suppress(*_DAMAGE):
        entry.host = str(json.loads(_last_line(path / "launches.jsonl"))["hosts"][0])

    ended = None if locked else summary.read(path)  # a resume removes the old one only after its first step
    try:
        entry.state = _state(entry, path, locked, ended)
        if ended:
            entry.step = int(ended["step"])
            entry.best = ended.get("best") and _best(**ended["best"])
    except _DAMAGE:
        entry.state = State("damaged", f"{summary.NAME} cannot be read")

    lacks_best = not ended or ended["status"] == "failed"
    checkpoint = _newest_manifest(path) if lacks_best or not header["recipe"] else {}
    with suppress(*_DAMAGE):
        if checkpoint and not header["recipe"]:  # a script's rate is no field of Config
            _add_optimizer_settings(entry, _optimizer_settings(checkpoint["identity"]["optimizer"]))
    with suppress(*_DAMAGE):
        if lacks_best:
            entry.best = _best_so_far(path, config, checkpoint)
    return entry


def _state(entry: Entry, path: Path, locked: bool | None, ended: dict[str, Any] | None) -> State:
    if ended:
        reason = str(ended.get("reason") or "")
        return State(ended["status"], "" if reason == "all steps done" else reason)
    if not locked and (path / summary.NAME).exists() and summary.read(path) is None:
        raise ValueError
    timeout = _DEFAULTS["hang_timeout"]
    with suppress(InputError):
        timeout = to_seconds(entry.settings["hang_timeout"])
    return without_summary(locked, entry.host, socket.gethostname(), time.time() - entry.updated, to_seconds(timeout))


def _fault_of_header(path: Path) -> State:
    try:
        version = json.loads((path / "run.json").read_bytes())["format"]
        if version > manifest.FORMAT:
            return State("unreadable", f"format {version} needs a newer Lockstep")
    except FileNotFoundError:
        return State("damaged", "run.json is missing")
    except PermissionError:
        return State("unreadable", "no permission")
    except _DAMAGE:
        pass
    return State("damaged", "run.json cannot be read")


def _best(step: int, metric: str, value: float | None) -> dict[str, Any]:
    is_finite = value is not None and math.isfinite(value)
    return {"step": int(step), "metric": str(metric), "value": value if is_finite else None}


def _best_so_far(path: Path, config: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the best score: the checkpoint's, or that of a validation since.

    So a long log is not read, and a branch has its parent's.
    """
    metric = config["best_metric"]
    mode = config["best_mode"]
    higher = direction(metric) if mode == "auto" else mode == "max"
    if higher is None:
        higher = bool(checkpoint.get("higher_is_better"))
    best = Best()
    rows = []
    if checkpoint:
        best = Best(*checkpoint["state"]["best"]["items"])
        last = checkpoint["state"]["validation"]
        rows = [last["items"][1] | {"step": last["items"][0], "epoch": None}] if last else []
    with suppress(OSError), open(path / "metrics.jsonl", "rb") as log:
        log.seek(checkpoint["logs"].get("metrics.jsonl", 0) if checkpoint else 0)
        rows += [json.loads(line) for line in log if b'"split": "val"' in line and line.endswith(b"\n")]
    name = metric
    for row in rows:
        if "epoch" in row:  # else it is from trainer.log
            name = metric if metric in row else next((key for key in row if key.endswith(f"/{metric}")), metric)
            if isinstance(row.get(name), int | float):
                best = best.after(row[name], row["step"], higher)
    return None if best.step is None else _best(best.step, name, best.value)


def _optimizer_settings(described: dict[str, Any]) -> dict[str, Any]:
    """Return the optimizers' settings, named as the rates are in the logs: `lr`, `lr/1` and `critic/lr`."""
    settings = {}
    for key, optimizer in ({"optimizer": described} if "class" in described else described).items():
        prefix = f"{key}/".replace("optimizer/", "").replace(" ", "/")
        settings[key] = optimizer["class"]
        for number, group in enumerate(optimizer["group"]):
            values = group | {"lr": group.get("initial_lr", group.get("lr"))}
            for name in values.keys() - {"initial_lr", "parameters"}:
                settings[f"{prefix}{name}/{number}" if number else f"{prefix}{name}"] = values[name]
    return dict(sorted(settings.items()))


def _add_optimizer_settings(entry: Entry, settings: dict[str, Any]) -> None:
    """Add these to the entry's. A param such as `lr` must not hide another value that the optimizer has for it."""
    hidden = {
        f"optimizer.{name}": value
        for name, value in settings.items()
        if name in entry.params and entry.settings[name] != value
    }
    entry.settings = settings | entry.settings | hidden
    entry.params |= hidden.keys()


def _newest_manifest(path: Path) -> dict[str, Any]:
    for checkpoint in reversed(manifest.checkpoints(path)):
        with suppress(*_DAMAGE):
            return dict(manifest.read(checkpoint))
    return {}


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _last_line(path: Path) -> bytes:
    """Return a file's last complete line, without reading the rest."""
    with open(path, "rb", buffering=0) as log:
        size = log.seek(0, os.SEEK_END)
        length = 4096
        while True:
            log.seek(max(0, size - length))
            lines = log.read(length).split(b"\n")
            if len(lines) > 2 or length >= size:
                return lines[-2]
            length *= 8
