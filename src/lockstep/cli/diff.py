"""`lockstep diff RUN RUN`."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep.cli.parsing.arguments import parse
from lockstep.run import lineage
from lockstep.run.reader import Run
from lockstep.text import listed
from lockstep.tools import diff as comparing
from lockstep.tools.provenance import printable, shown


def main(argv: list[str]) -> int:
    return parse(diff, argv, "lockstep diff")


def diff(first: Path, second: Path, /) -> int:
    """Name the first step at which two runs part, and what differs in their settings, data, code and versions.

    The exit status is 0 if they have the same steps with the same bits, and 1 if not.

    Args:
        first: A run folder.
        second: Another run folder.
    """
    runs = [Run(first), Run(second)]
    names = [str(run.location) for run in runs]
    result = comparing.diff(*runs)
    lines = [result.verdict(names), *(line for run in runs for line in _origin(run)), ""]
    if result.differences:
        lines += _table(result.differences, names)
    else:
        lines.append("Their recorded settings, data, code and versions are the same.")
    if result.parting and not result.differences.keys() - {"launch"}:
        lines += ["", "The data's fingerprint may miss a few changed samples, and only the main code files are hashed."]
    if result.parts_in_training:
        lines += ["", f"To find the first sample or operator that differs: lockstep why {shlex.join(names)}"]
        lines.append('If your own scripts trained them, add --command-a "python A.py" --command-b "python B.py".')
    print("\n".join(map(printable, lines)))
    return 0 if result.matches else 1


def _origin(run: Run) -> Iterator[str]:
    fork = lineage.fork_of(run)
    if fork:
        parent = lineage.parent_of(run)
        changed = f"Changed: {listed(fork.changes, 8, '; ')}." if fork.changes else "Nothing was changed."
        source = parent.location if parent else fork.parent
        yield f"{run.location} branched from {source} at step {fork.step}. {changed}"
        if parent is None:
            yield "That parent is not at hand, so the losses up to there were not compared."


def _table(differences: dict[str, dict[str, list[Any]]], names: list[str]) -> list[str]:
    rows = [["", *names]]
    for topic, values in differences.items():
        rows.append([topic, "", ""])
        rows += [[f"  {name}", *map(_cell, pair)] for name, pair in values.items()]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    return [f"{row[0]:<{widths[0]}}  {row[1]:<{widths[1]}}  {row[2]}".rstrip() for row in rows]


def _cell(value: Any) -> str:
    text = shown(value)
    if len(text) > 500:  # a run's info may list thousands of things
        return f"{text[:500]}..."
    return text[:12] if re.fullmatch(r"[0-9a-f]{64}", text) else text
