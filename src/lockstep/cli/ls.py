"""`lockstep ls [FOLDER]`."""

import json as json_format
import shlex
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lockstep.cli.columns import table
from lockstep.cli.parsing.arguments import parse
from lockstep.errors import InputError
from lockstep.run import files
from lockstep.text import counted
from lockstep.tools.listing import differing_settings, list_runs
from lockstep.tools.listing.entry import Entry
from lockstep.tools.provenance import printable, shown

_HEADING = ["run", "state", "step", "best", "age", "settings that differ", "note"]
_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
_LONGEST_VALUE = 32
_LONGEST_NOTE = 70


def main(argv: list[str]) -> int:
    return parse(ls, argv, "lockstep ls")


def ls(folder: Path | None = None, /, json: bool = False) -> int:
    """List the runs below a folder: state, step, best score, time since the last write, and the settings that differ.

    A state with a ? is a guess from the last write, for a run on another host whose lock does not show here.

    Args:
        folder: Where to look. Unset: runs if there is such a folder, else the current one.
        json: Print a JSON list with one object a run, for scripts.
    """
    folder = folder or Path("runs" if Path("runs").is_dir() else ".")
    if not folder.is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Give a folder that has runs below it, such as runs.")
    entries = list_runs(folder)
    now = time.time()
    runs = list(zip(entries, differing_settings(entries), strict=True))
    if json:
        print(json_format.dumps([_as_json(entry, settings, now) for entry, settings in runs], indent=1))
    elif not runs:
        print(printable(f"There are no runs below {folder.absolute()}."))
    else:
        print(table([_HEADING, *(_row(entry, settings, now) for entry, settings in runs)], right=(2, 4)))
        states = Counter(entry.state.name for entry in entries).most_common()
        print(printable(f"{counted(len(runs), 'run')}: {', '.join(f'{count:,} {name}' for name, count in states)}"))
    return 0


def _as_json(entry: Entry, settings: dict[str, Any], now: float) -> dict[str, Any]:
    return {
        "run": str(entry.path),
        "id": entry.id,
        "state": entry.state.name,
        "certain": entry.state.certain,
        "note": entry.state.note,
        "step": entry.step,
        "best": entry.best,
        "age": round(max(0.0, now - entry.updated), 1),
        "created": entry.created,
        "updated": datetime.fromtimestamp(entry.updated, UTC).isoformat(timespec="seconds"),
        "host": entry.host,
        "settings": files.finite(settings),
    }


def _row(entry: Entry, settings: dict[str, Any], now: float) -> list[str]:
    best = entry.best
    note = entry.state.note
    return [
        str(entry.path),
        entry.state.name + ("" if entry.state.certain else "?"),
        "" if entry.step is None else str(entry.step),
        f"{best['metric']} {best['value']:.5g}" if best and best["value"] is not None else "",
        _age(now - entry.updated),
        " ".join(f"{name}={_brief(value)}" for name, value in settings.items() if value not in (None, [])),
        note if len(note) <= _LONGEST_NOTE else f"{note[: _LONGEST_NOTE - 3]}...",
    ]


def _brief(value: Any) -> str:
    """Shorten a long value. Its end is kept, as that is where paths differ."""
    text = ",".join(map(shown, value)) if isinstance(value, list) else shown(value)
    text = text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
    return shlex.quote(text) if " " in text else text


def _age(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _AGE_UNITS if seconds >= 2 * size), ("s", 1))
    return f"{max(0, int(seconds / size))}{unit}"
