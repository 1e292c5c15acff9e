"""`lockstep ls [FOLDER]`."""

import json as json_format
import shlex
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lockstep import locations
from lockstep.cli.columns import table
from lockstep.cli.parsing.arguments import parse
from lockstep.errors import InputError
from lockstep.run import files
from lockstep.text import counted
from lockstep.tools.listing import differing_settings, list_runs
from lockstep.tools.listing.entry import Entry
from lockstep.tools.listing.means import Group, groups_of
from lockstep.tools.provenance import printable, shown

_HEADING = ["run", "state", "step", "best", "age", "settings that differ", "note"]
_HEADING_OF_MEANS = ["runs", "step", "best", "mean", "std", "count", "settings that differ", "note"]
_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
_LONGEST_VALUE = 32
_LONGEST_NOTE = 70


def main(argv: list[str]) -> int:
    return parse(ls, argv, "lockstep ls")


def ls(folder: Path | None = None, /, json: bool = False, mean_over: str | None = None) -> int:
    """List the runs below a folder: state, step, best score, time since the last write, and the settings that differ.

    A state with a ? is a guess from the last write, for a run on another host whose lock does not show here.

    Args:
        folder: Where to look, which may be a URL. Unset: runs if there is such a folder, else the current one.
        json: Print a JSON list with one object a row, for scripts.
        mean_over: A setting such as seed, or several with commas between them. Runs that differ only in it share a
            row, with the mean and the standard deviation of their best scores, and their count.
    """
    location = locations.parse(folder or ("runs" if Path("runs").is_dir() else "."), "The folder")
    if isinstance(location, Path) and not location.is_dir():
        cause = "is a file" if location.exists() else "does not exist"
        raise InputError(f"{location} {cause}. Give a folder that has runs below it, such as runs.")
    entries = list_runs(location)
    if not entries and not json:
        print(printable(f"There are no runs below {locations.absolute(location)}."))
        return 0
    if mean_over is None:
        _print_runs(entries, json)
    else:
        _print_means(entries, [name.strip() for name in mean_over.split(",")], json)
    if not json:
        states = Counter(entry.state.name for entry in entries).most_common()
        print(printable(f"{counted(len(entries), 'run')}: {', '.join(f'{count:,} {name}' for name, count in states)}"))
    return 0


def _print_runs(entries: list[Entry], json: bool) -> None:
    now = time.time()
    runs = list(zip(entries, differing_settings(entries), strict=True))
    if json:
        print(json_format.dumps([_as_json(entry, settings, now) for entry, settings in runs], indent=1))
    else:
        print(table([_HEADING, *(_row(entry, settings, now) for entry, settings in runs)], right=(2, 4)))


def _print_means(entries: list[Entry], names: list[str], json: bool) -> None:
    groups = groups_of(entries, names)
    rows = list(zip(groups, differing_settings([group.common for group in groups]), strict=True))
    if json:
        print(json_format.dumps([_group_as_json(group, settings) for group, settings in rows], indent=1))
    else:
        print(
            table([_HEADING_OF_MEANS, *(_group_row(group, settings) for group, settings in rows)], right=(1, 3, 4, 5))
        )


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
        _in_a_line(settings),
        note if len(note) <= _LONGEST_NOTE else f"{note[: _LONGEST_NOTE - 3]}...",
    ]


def _group_as_json(group: Group, settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "runs": [str(entry.path) for entry in group.entries],
        "counted": [str(entry.path) for entry in group.counted],
        "metric": group.metric,
        "mean": group.mean,
        "std": group.deviation,
        "count": len(group.counted),
        "note": group.note,
        "settings": files.finite(settings),
    }


def _group_row(group: Group, settings: dict[str, Any]) -> list[str]:
    steps = sorted({entry.step or 0 for entry in group.counted})
    return [
        _pattern([str(entry.path) for entry in group.entries]),
        f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else "".join(map(str, steps)),
        group.metric or "",
        "" if group.mean is None else f"{group.mean:.5g}",
        "" if group.deviation is None else f"{group.deviation:.5g}",
        str(len(group.counted)),
        _in_a_line(settings),
        group.note,
    ]


def _pattern(paths: list[str]) -> str:
    """Return the start and the end that all these paths have, with a * for what lies between."""
    if len(paths) == 1:
        return paths[0]
    start = _common_start(paths)
    reversed_end = _common_start([path.removeprefix(start)[::-1] for path in paths])
    return f"{start}*{reversed_end[::-1]}"


def _common_start(texts: list[str]) -> str:
    start = texts[0]
    while not all(text.startswith(start) for text in texts):
        start = start[:-1]
    return start


def _in_a_line(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={_brief(value)}" for name, value in settings.items() if value not in (None, []))


def _brief(value: Any) -> str:
    """Shorten a long value. Its end is kept, as that is where paths differ."""
    text = ",".join(map(shown, value)) if isinstance(value, list) else shown(value)
    text = text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
    return shlex.quote(text) if " " in text else text


def _age(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _AGE_UNITS if seconds >= 2 * size), ("s", 1))
    return f"{max(0, int(seconds / size))}{unit}"
