"""A classifier's results as tables, CSV and a picture. The names of files and classes always stay plain text."""

import csv
import io
import os
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import lockstep
from lockstep.recipes.vision.checks import writing

_MAX_COLUMNS = 20  # A wider confusion matrix is unreadable in a terminal.
_MAX_ROWS = 50
_MAX_DRAWN = 500


class Prediction(NamedTuple):
    file: Path
    classes: list[str]
    probabilities: list[float]


class Confusion:
    """How often each class was taken for each other. It keeps pairs, as a dense matrix grows with classes squared."""

    def __init__(self, labels: np.ndarray, predicted: np.ndarray, classes: int) -> None:
        pairs, self.counts = np.unique(labels * classes + predicted, return_counts=True)
        self.true, self.predicted = np.divmod(pairs, classes)
        self.totals = np.bincount(labels, minlength=classes)
        self.right = np.bincount(labels[labels == predicted], minlength=classes)

    def row(self, label: int) -> np.ndarray:
        start, end = np.searchsorted(self.true, [label, label + 1])
        row = np.zeros(len(self.totals), np.int64)
        row[self.predicted[start:end]] = self.counts[start:end]
        return row

    def balanced_accuracy(self) -> float:
        seen = self.totals > 0
        return float((self.right[seen] / self.totals[seen]).mean())


def summary(title: str, scores: dict[str, Any], confusion: Confusion, classes: Sequence[str]) -> str:
    shares = ", ".join(f"{name.replace('_', ' ')} {value:.1%}" for name, value in scores.items() if "accuracy" in name)
    heading = f"{title}: {shares}, loss {scores['loss']:.4f}, on {scores['count']:,} images"
    labels = list(range(len(classes)))
    accuracy = np.where(confusion.totals > 0, confusion.right / confusion.totals.clip(min=1), np.nan)
    if len(classes) <= _MAX_COLUMNS:
        columns = [str(label) for label in labels]
        more = [[str(count) if count else "." for count in confusion.row(label)] for label in labels]
        legend = "A row is the true class; the numbered columns count what it was taken for."
    else:
        labels = sorted(np.argsort(accuracy, kind="stable")[:_MAX_ROWS].tolist())
        columns = ["most often taken for"]
        more = [[_worst_mistake(confusion, label, classes)] for label in labels]
        legend = "`lockstep eval RUN --out FILE.csv` writes the whole confusion matrix."
        if len(labels) < len(classes):
            legend = f"These are the {len(labels)} hardest of {len(classes):,} classes. {legend}"
    rows = [
        [str(label), classes[label], f"{confusion.totals[label]:,}", _percent(accuracy[label]), *cells]
        for label, cells in zip(labels, more, strict=True)
    ]
    table = _table(["", "class", "images", "accuracy", *columns], rows, left=("class", "most often taken for"))
    return f"{heading}\n{table}\n{legend}"


def predictions(rows: Sequence[Prediction]) -> str:
    header = _prediction_header(rows)
    cells = [[str(row.file), *_ranked(row, "{:.1%}")] for row in rows]
    return _table(header, cells, left=[name for name in header if not name.startswith("probability")])


def write_predictions(path: Path, rows: Sequence[Prediction]) -> None:
    _write_csv(path, _prediction_header(rows), ([str(row.file), *_ranked(row, "{:.6f}")] for row in rows))


def write_confusion(path: Path, confusion: Confusion, classes: Sequence[str]) -> None:
    if path.suffix.lower() == ".png":
        from PIL import Image

        with writing(path):
            Image.fromarray(picture(confusion, classes).permute(1, 2, 0).numpy()).save(path)
        return
    rows = ([name, *map(str, confusion.row(label))] for label, name in enumerate(classes))
    _write_csv(path, ["true class", *classes], rows)


def check_target(path: Path, or_png: bool = False) -> None:
    """Find out before the work whether its result can be written, and would replace nothing of another kind."""
    from PIL import Image

    ending = path.suffix.lower()
    folder = path.resolve().parent
    if path.is_dir():
        raise lockstep.InputError(f"--out {path} is a folder. Give a file, such as {path / 'predictions.csv'}.")
    if ending in (*Image.registered_extensions(), ".heic", ".svg") and not (or_png and ending == ".png"):
        # `--out *.jpg`, with the name forgotten, would write over the first picture.
        raise lockstep.InputError(f"--out {path} names a picture, but would get CSV. Give a file such as table.csv.")
    in_a_run = (folder / "run.json").exists() or (folder.parent.parent / "run.json").exists()
    is_a_log = path.name in ("losses.csv", "step_checksums.csv")
    if in_a_run and path.exists() and (is_a_log or ending not in (".csv", ".txt", ".png")):
        raise lockstep.InputError(f"{path} would replace one of a run's own files. Give --out another name.")
    with writing(path):
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise PermissionError(0, "Permission denied")


def picture(confusion: Confusion, classes: Sequence[str], title: str = "") -> torch.Tensor:
    """Return the confusion matrix as uint8 (3, height, width). The shade is the share of the true class."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    cells = min(len(classes), _MAX_DRAWN)  # More classes share cells with their neighbours.
    counts = np.zeros((cells, cells), np.int64)
    places = confusion.true * cells // len(classes), confusion.predicted * cells // len(classes)
    np.add.at(counts, places, confusion.counts)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    side = min(3.5 + 0.3 * cells, 12)
    figure = Figure((side, side), dpi=100, layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class", title=title)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(-0.5, len(classes) - 0.5, len(classes) - 0.5, -0.5))
    if cells <= _MAX_ROWS:
        names = [_drawable(name, label) for label, name in enumerate(classes)]
        axes.set_xticks(range(cells), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(cells), names, parse_math=False)
    if cells <= _MAX_COLUMNS:
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=9)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore"):
        canvas.draw()
    return torch.from_numpy(np.array(canvas.buffer_rgba())[..., :3]).permute(2, 0, 1)


def _drawable(name: str, label: int) -> str:
    """Return a class's name for the picture.

    A script that the font lacks would be a row of boxes, so such a class goes by its number in the table.
    """
    from matplotlib import font_manager

    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    if any(ord(char) not in glyphs for char in name):
        return f"class {label}"
    return name if len(name) <= 24 else f"{name[:23]}…"


def _percent(share: float) -> str:
    return "-" if np.isnan(share) else f"{share:.1%}"


def _worst_mistake(confusion: Confusion, label: int, classes: Sequence[str]) -> str:
    row = confusion.row(label)
    row[label] = 0
    return f"{classes[int(row.argmax())]} ({row.max():,})" if row.any() else ""


def _prediction_header(rows: Sequence[Prediction]) -> list[str]:
    ranks = ["", *(f"_{rank}" for rank in range(2, len(rows[0].classes) + 1))]
    return ["file", *(f"{name}{rank}" for rank in ranks for name in ("class", "probability"))]


def _ranked(row: Prediction, style: str) -> list[str]:
    pairs = zip(row.classes, row.probabilities, strict=True)
    return [cell for name, probability in pairs for cell in (name, style.format(probability))]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[str]) -> str:
    """Return aligned columns that never wrap or cut a name, so that the output can be searched."""
    from rich.cells import cell_len  # A Chinese character fills two columns, and an accent none.

    lines = [[_one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = io.StringIO()
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [cell + gap if name in left else gap + cell for name, cell, gap in zip(header, line, gaps, strict=True)]
        print("  ".join(cells).rstrip(), file=text)
    return text.getvalue().rstrip("\n")


def _one_line(text: str) -> str:
    """Escape control characters, and bytes that are not UTF-8."""
    if text.isprintable():
        return text
    return "".join(repr(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in _unicode(text))


def _unicode(text: str) -> str:
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula, which makes it text."""
    risky = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return _unicode(f"'{cell}" if risky else cell)
