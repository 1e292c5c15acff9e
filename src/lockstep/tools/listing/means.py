"""Grouping the runs that differ only in some settings, such as the seed, and averaging their best scores. Pure."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lockstep.errors import InputError, suggest
from lockstep.tools.listing import comparable
from lockstep.tools.listing.entry import Entry
from lockstep.tools.provenance import shown

_OWN_ENDINGS = ("time_limit", "stop() or break")  # after any other stop, the run waits to be resumed


@dataclass(frozen=True)
class Group:
    """Runs that differ only in the settings to average over."""

    entries: list[Entry]
    common: Entry  # the first of them, with only the settings that all of them share
    counted: list[Entry]  # the ones in the mean
    note: str  # which runs are not, and why

    @property
    def scores(self) -> list[float]:
        return [entry.best["value"] for entry in self.counted if entry.best]

    @property
    def metric(self) -> str | None:
        return next((entry.best["metric"] for entry in self.entries if entry.best), None)

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation, which needs two runs."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def groups_of(entries: Sequence[Entry], names: Sequence[str]) -> list[Group]:
    """Return the groups of runs that differ only in the settings with these names, in the order of their first runs."""
    known = {name for entry in entries for name in entry.settings}
    for name in names:
        if known and name not in known:
            raise InputError(f"No run has a setting named {name!r}. {suggest(name, sorted(known))}")
    # A script may put a setting into its params as well, or give one of those to its optimizer.
    spellings = [f"{prefix}{name}" for name in names for prefix in ("", "params.", "optimizer.")]
    varied = [spelling for spelling in spellings if spelling in known]

    members = defaultdict(list)
    for entry in entries:
        members[_key(_without(entry.settings, varied))].append(entry)
    return [_group(runs, varied) for runs in members.values()]


def _group(entries: list[Entry], varied: list[str]) -> Group:
    common = replace(entries[0], settings=_without(entries[0].settings, varied))
    left_out: Counter[str] = Counter()
    counted: dict[Any, Entry] = {}  # by their values of the varied settings
    for entry in entries:
        values = {name: entry.settings.get(name) for name in varied}
        reason = _why_not_counted(entry)
        twin = counted.get(_key(values))
        if reason:
            left_out[reason] += 1
        elif twin is None:
            counted[_key(values)] = entry
        elif twin.best == entry.best:
            left_out["repeated"] += 1
        else:
            # They differ in something that no setting shows, such as their code. So may the others.
            note = f"no mean: {twin.path} and {entry.path} both have {varied[0]} {shown(values[varied[0]])}"
            return Group(entries, common, [], f"{note}. Put what differs into params, or move one away")
    reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
    return Group(entries, common, list(counted.values()), f"not counted: {reasons}" if reasons else "")


def _why_not_counted(entry: Entry) -> str | None:
    """Return why a run's best score does not belong in a mean, or None if it does."""
    state = entry.state
    if re.search(r"\.old-\d+$", str(entry.path)):
        return "moved aside by --fresh"
    if state.name != "finished" and not (state.name == "stopped" and state.note in _OWN_ENDINGS):
        return state.name
    if not entry.best or entry.best["value"] is None:
        return "with no score"
    return None


def _without(settings: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _key(settings: dict[str, Any]) -> frozenset[tuple[str, Any]]:
    return frozenset((name, comparable(value)) for name, value in settings.items() if value is not None)
