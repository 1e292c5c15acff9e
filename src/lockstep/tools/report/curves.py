"""Which charts a report has, and what is in each."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lockstep.tools.report.charts import MAX_POINTS, Chart, Series, downsample, number
from lockstep.tools.report.snapshot import COLOURS, Snapshot
from lockstep.tools.report.spikes import largest

_RATES = "learning rate"
_SPLIT_COLOURS = {"train": 0, "val": 1, "test": 2}
_MAX_RESTART_LINES = 30  # more would hide the curves; the time line still has them all
_LOSS_POINTS = 120  # single steps are noisy: the line is their mean, and a band shows their range
_SPEED = (
    ("samples_per_second", "samples a second", 1.0),
    ("data_wait", "waiting for data (%)", 100.0),
    ("memory", "peak memory (MiB)", 2.0**-20),
)
_TIME_UNITS = (("hours", 3600), ("minutes", 60))

Columns = dict[tuple[str, str], list[tuple[int, Any]]]
"""The steps and values of each name and split."""


class Figures(NamedTuple):
    charts: list[Chart]
    values: list[tuple[str, str]]
    """What was logged only once. Its chart would be a dot."""


def is_measurement(name: str) -> bool:
    return name not in ("step", "split", "epoch") and name.rpartition("/")[2] != "count"


def learning(runs: Sequence[Snapshot]) -> Figures:
    """Return a chart for each value in metrics.jsonl: the losses first and the learning rates last."""
    return _figures(_learning_series(runs), runs)


def by_time(runs: Sequence[Snapshot]) -> tuple[str, list[Chart]]:
    """Return the unit, and the losses and validation scores against the time that `time_limit` counts."""
    clocks = {run.name: _clock(run, runs) for run in runs}
    longest = max(clocks[run.name](run.step) for run in runs)
    unit, size = next(((unit, size) for unit, size in _TIME_UNITS if longest >= 2 * size), ("seconds", 1))
    charts = []
    for title, pairs in _learning_series(runs).items():
        series = []
        for run, each in pairs:
            clock = clocks[run.name]
            if clock(run.step) > clock(run.start):
                points = [point._replace(x=clock(point.x) / size) for point in each.points]
                series.append(replace(each, points=points, spikes=(), skipped=()))
        if _has_line(series) and (_is_loss(title) or any(each.kind == "marked" for each in series)):
            charts.append(Chart(title, series, longest / size, [], unit=unit))
    return unit, charts


def speed(runs: Sequence[Snapshot]) -> Figures:
    found: dict[str, list[tuple[Snapshot, Series]]] = {}
    for name, title, factor in _SPEED:
        for run in runs:
            values = [(row["step"], row[name] * factor) for row in run.timing if row.get(name) is not None]
            points = downsample(values)
            if points:
                label = run.name if len(runs) > 1 else ""
                found.setdefault(title, []).append((run, Series(label, run.colour, "line", points)))
    return _figures(found, runs, from_zero=True)


def _columns(run: Snapshot) -> Columns:
    columns: Columns = {}
    for row in run.metrics:
        for name in filter(is_measurement, row):
            columns.setdefault((name, row["split"]), []).append((row["step"], row[name]))
    if run.losses:
        columns[_first_loss(run), "train"] = sorted(run.losses.items())
    first_rate = _first_loss(run).removesuffix("loss") + "lr"
    if first_rate != "lr" and (first_rate, "train") in columns:
        columns.pop(("lr", "train"), None)  # it repeats the first phase's
    return dict(sorted(columns.items(), key=lambda item: _SPLIT_COLOURS.get(item[0][1], 3)))


def _first_loss(run: Snapshot) -> str:
    """Return the name of what losses.csv holds. With phases, that is the first one's loss."""
    rows = sorted((row for row in run.metrics if row["split"] == "train"), key=lambda row: "epoch" not in row)
    return next((name for row in rows for name in row if _is_loss(name)), "loss")  # trainer.log's rows have no epoch


def _validation_sets(run: Snapshot) -> set[str]:
    """Return the names of a run's validation sets.

    `in` of `in/loss` is a validation set if it has a count of its own. A phase's name is in training rows too.
    """
    names = {(name, row["split"] == "train") for row in run.metrics for name in row}
    counted = {name.partition("/")[0] for name, _ in names if name.endswith("/count")}
    return counted - {name.partition("/")[0] for name, in_training in names if in_training}


def _learning_series(runs: Sequence[Snapshot]) -> dict[str, list[tuple[Snapshot, Series]]]:
    """Return the lines of each chart, by its title.

    One run's lines differ in colour. Several runs have a colour each, so there each set and rate has a chart.
    """
    found: dict[str, list[tuple[Snapshot, Series]]] = {}
    tables = {run.name: _columns(run) for run in runs}
    for run in runs:
        columns = tables[run.name]
        sets = _validation_sets(run)
        first_loss = _first_loss(run)
        parent = run.parent_among(runs)
        for (name, split), values in columns.items():
            title = name
            label = split
            prefix, _, rest = name.partition("/")
            if split == "train" and _is_rate(name) and (len(runs) == 1 or name == "lr"):
                title = _RATES
                label = name
            elif prefix in sets and rest and len(runs) == 1:
                title = rest
                label = f"{split} {prefix}"
            points = downsample(values, _LOSS_POINTS if split == "train" and _is_loss(name) else MAX_POINTS)
            if not points:
                continue
            if parent:  # the line then leaves its parent's
                inherited = [pair for pair in tables[parent.name].get((name, split), ()) if pair[0] <= run.start]
                points[:0] = downsample(inherited[-1:])
            others = found.setdefault(title, [])
            kind = "line" if split == "train" else "marked"
            if len(runs) > 1:
                kind = "faint" if split == "train" and (name, "val") in columns else kind
                label = f"{run.name} {label}"
                colour = run.colour
            else:
                colour = _free_colour(_SPLIT_COLOURS.get(split, 3), [each.colour for _, each in others])
            series = Series(label, colour, kind, points)
            if (name, split) == (first_loss, "train"):
                spikes = [(spike.step, spike.loss) for spike in largest(run.spikes)]
                series = replace(series, spikes=spikes, skipped=run.skipped)
            others.append((run, series))
    order = sorted(found, key=lambda title: (not _is_loss(title), _is_rate(title), title.endswith("grad_norm")))
    return {title: found[title] for title in order}


def _free_colour(wanted: int, taken: list[int]) -> int:
    return next((colour for colour in range(wanted, COLOURS) if colour not in taken), len(taken) % COLOURS)


def _is_loss(name: str) -> bool:
    return name.rpartition("/")[2] == "loss"


def _is_rate(name: str) -> bool:
    return name == _RATES or bool(re.fullmatch(r"(.+/)?lr(/\d+)?", name))


def _clock(run: Snapshot, runs: Sequence[Snapshot]) -> Callable[[float], float]:
    """Return a function that gives the seconds of training at a step, interpolated between the rows of timing.jsonl.

    Set-up and time in the queue do not count.

    A branch goes on from its parent's time, if the parent is among the runs.
    """
    parent = run.parent_among(runs)
    before = _clock(parent, [other for other in runs if other is not run]) if parent else lambda step: 0.0
    marks = {run.start: 0.0}
    for row in run.timing:
        marks[row["step"]] = sum(value for name, value in row.get("seconds", {}).items() if name != "setup")
    last = max(marks)
    if run.start < last < run.step:  # The steps since the last row go at the pace so far.
        marks[run.step] = marks[last] * (run.step - run.start) / (last - run.start)
    steps, seconds = np.array(sorted(marks.items()), float).T.copy()
    return lambda step: before(min(step, run.start)) + float(np.interp(step, steps, seconds))


def _has_line(series: list[Series]) -> bool:
    return any(len(each.points) > 1 for each in series)


def _figures(
    found: dict[str, list[tuple[Snapshot, Series]]], runs: Sequence[Snapshot], from_zero: bool = False
) -> Figures:
    launches = [(launch["step"], run) for run in runs for launch in run.launches]
    restarts = sorted({(step, run.colour) for step, run in launches if step > run.start})
    restarts = restarts if len(restarts) <= _MAX_RESTART_LINES else []
    forks = [(run.start, run.colour) for run in runs if run.fork]
    figures = Figures([], [])
    for title, pairs in found.items():
        series = [each for _, each in pairs]
        if _has_line(series):
            last_step = max([*(run.step for run in runs), *(each.points[-1].x for each in series)])
            start = min([*(run.start for run in runs), *(each.points[0].x for each in series)])
            chart = Chart(title, series, last_step, restarts, start=start, forks=forks, from_zero=from_zero)
            figures.charts.append(chart)
        else:
            for each in series:
                name = title if each.label in ("", "lr") else f"{each.label} {title}"
                figures.values.append((name, number(each.points[0].mean)))
    return figures
