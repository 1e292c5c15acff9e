"""The results as lines of text, as JSON and as a chart."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.measuring import Figure


def line(figure: Figure) -> str:
    value = f"{figure.median:.2f}{figure.unit}"
    if len(figure.values) > 1:
        value += f" ({min(figure.values):.2f} to {max(figure.values):.2f})"
    if figure.is_level:
        value = f"level, {value}"
    if figure.verdict:
        value += f"  [{'at most' if figure.at_least is None else 'at least'} {figure.target:.3g}: {figure.verdict}]"
    return f"{figure.name}: {value}  {figure.detail}".rstrip()


def side_lines(raw: dict[str, Any]) -> list[str]:
    lines = [
        f"    batch {raw['batch_size']}, micro-batch {raw['micro_batch_size']}, data set-up {raw['preparation']:.1f} s"
    ]
    for name, runs in raw["sides"].items():
        middle = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        lines.append(
            f"    {name:<22}{raw['batch_size'] / middle['step']:>12,.1f} samples/s   set-up {middle['setup']:5.1f} s   "
            f"wall {middle['wall']:5.1f} s   loss {middle['first_loss']:.4g} to {middle['last_loss']:.4g}"
        )
    return lines


def write(folder: Path, machine: dict[str, Any], figures: list[Figure], raw: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [dataclasses.asdict(figure) | {"median": figure.median, "verdict": figure.verdict} for figure in figures]
    (folder / "results.json").write_text(
        json.dumps({"machine": machine, "figures": rows, "jobs": raw}, indent=1) + "\n"
    )
    shown = [figure for figure in figures if figure.unit == "x"]
    if shown:
        _chart(folder / "results.png", machine, shown)
    else:
        (folder / "results.png").unlink(missing_ok=True)  # an earlier command's


def _chart(path: Path, machine: dict[str, Any], figures: list[Figure]) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(12, 1.2 + 0.3 * len(figures)), layout="constrained")
    axes = canvas.subplots()
    for row, figure in enumerate(figures):
        spread = [[figure.median - min(figure.values)], [max(figure.values) - figure.median]]
        axes.barh(
            row,
            figure.median,
            xerr=spread,
            color={"met": "#3b7dd8", "MISSED": "#d8743b"}.get(figure.verdict, "#a9b2bd"),
        )
        if figure.target:
            axes.plot(figure.target, row, ">" if figure.at_least else "<", color="black")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(figures)), [figure.name for figure in figures])
    axes.invert_yaxis()
    axes.set_xlabel("median and range; arrows are targets (blue met, orange missed)")
    canvas.suptitle(f"{machine['device']}, torch {machine['torch']}{', dry run' if machine['dry_run'] else ''}")
    canvas.savefig(path, dpi=100)
