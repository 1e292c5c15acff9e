"""Which charts a report has, and what is in each."""

from collections.abc import Sequence

from lockstep.tools.report.charts import MAX_POINTS, Chart, Series, downsample
from lockstep.tools.report.snapshot import Snapshot

BOOKKEEPING = ("step", "split", "epoch", "count")
_SPLIT_COLOURS = {"train": 0, "val": 1, "test": 2}
_MAX_RESTART_LINES = 30  # more would hide the curves; the time line still has them all
_LOSS_POINTS = 120  # single steps are noisy: the line is their mean, and a band shows their range
_SPEED = (
    ("samples_per_second", "samples a second", 1.0),
    ("data_wait", "waiting for data (%)", 100.0),
    ("memory", "peak memory (MiB)", 2.0**-20),
)


def learning(runs: Sequence[Snapshot]) -> list[Chart]:
    """A chart for each value in metrics.jsonl: the loss first and the learning rate last."""
    charts: dict[str, list[Series]] = {"loss": []}
    for run in runs:
        columns: dict[tuple[str, str], list[tuple[int, object]]] = {("loss", "train"): []}
        for row in run.metrics:
            for name in [name for name in row if name not in BOOKKEEPING]:
                columns.setdefault((name, row["split"]), []).append((row["step"], row[name]))
        if run.losses:
            columns["loss", "train"] = sorted(run.losses.items())
        for (name, split), values in columns.items():
            limit = _LOSS_POINTS if (name, split) == ("loss", "train") else MAX_POINTS
            is_backdrop = split == "train" and len(runs) > 1 and (name, "val") in columns
            kind = "faint" if is_backdrop else "line" if split == "train" else "marked"
            label, colour = (
                (f"{run.name} {split}", run.colour) if len(runs) > 1 else (split, _SPLIT_COLOURS.get(split, 3))
            )
            charts.setdefault(name, []).append(Series(label, colour, kind, downsample(values, limit)))
    names = sorted(charts, key=lambda name: name == "lr")
    return [chart for name in names for chart in _chart("learning rate" if name == "lr" else name, charts[name], runs)]


def speed(runs: Sequence[Snapshot]) -> list[Chart]:
    charts = []
    for name, title, factor in _SPEED:
        series = []
        for run in runs:
            values = [(row["step"], row[name] * factor) for row in run.timing if row.get(name) is not None]
            series.append(Series(run.name, run.colour, "line", downsample(values)))
        charts += _chart(title, series, runs, from_zero=True)
    return charts


def _chart(title: str, series: list[Series], runs: Sequence[Snapshot], from_zero: bool = False) -> list[Chart]:
    """The chart, or none if it would be empty."""
    series = [each for each in series if each.points]
    restarts = sorted({(launch["step"], run.colour) for run in runs for launch in run.launches[1:] if launch["step"]})
    restarts = restarts if len(restarts) <= _MAX_RESTART_LINES else []
    last_step = max([*(run.step for run in runs), *(each.points[-1].step for each in series)])
    return [Chart(title, series, last_step, restarts, from_zero=from_zero)] if series else []
