"""Read a table or a list of pictures: find its columns of files, labels and splits."""

import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lockstep.datasets.display import printable
from lockstep.datasets.filetypes import Kind, kind_of
from lockstep.datasets.names import SETTLE, SPLITS, holding_several_labels, is_whole_number, label_key
from lockstep.errors import InputError
from lockstep.user_text import Row, read_rows, read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")

# Headings are compared in lower case, without spaces or punctuation.
LABEL_HEADING = re.compile(r"(label|class|category|target|species|breed|diagnosis|dx)(e?s|id|idx|index|name)?")
SPLIT_HEADING = re.compile(r"(data)?split|partition|k?fold|is(?P<marked>train|val|test)(id|idation|ing)?(image|set)?")
_OTHER_HEADING = re.compile(r"|unnamed\d+|index|text|caption|prompt")
_SPLIT_VALUES = SPLITS | {"dev": "val"}
_NO_LABEL = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL")
_SPREADSHEET_ERROR = re.compile(r"#[^\sa-z]+[!?]|#N/?[DVB]|#{3,}|Err:\d+")
# ImageNet's own tables follow the class with a box, once for each object in the picture.
_IMAGENET_BOXES = re.compile(r"(n\d{8})(?: \d+){4}(?: \1(?: \d+){4})*")


class Entry(NamedTuple):
    line: int
    file: str
    label: str | None
    split: str | None


@dataclass
class Table:
    path: Path
    entries: list[Entry]
    headings: list[str]
    """Empty if the table has no header."""
    column: str = ""
    """Where the labels are, in words. Empty if it gives none."""
    guessed: bool = True
    """No heading says which column has the labels."""
    problem: str = ""
    """Why it gives no labels, though it has columns that may hold them."""

    @property
    def settles(self) -> bool:
        return {"file", "label", "split"} <= set(self.headings)


class _Column(NamedTuple):
    name: str
    """The heading as it was written. Empty if there is none."""
    title: str
    """What a message calls it."""
    cells: list[str]
    values: set[str]
    """The cells that are not empty in rows whose picture exists. A row of totals must not decide what a column is."""

    @property
    def heading(self) -> str:
        return heading_of(self.name) if self.name else self.title


def heading_of(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def read_table(path: Path, is_picture: Callable[[str], bool], classes: Collection[str], plain: bool) -> Table | None:
    """Return None if the file names none of the pictures. `classes` are those of the folders or of a trained model.

    With `plain`, each label is taken as it stands.
    """
    header, rows = _header_and_rows(path, is_picture)
    if not rows:
        return None
    columns = _columns(path, header, rows, is_picture)
    files = _file_column(path, columns, is_picture)
    columns.remove(files)
    split_column = _split_column(columns, plain)
    splits: list[str | None] = [None] * len(rows)
    if split_column:
        columns.remove(split_column)
        splits = _splits(path, split_column, rows)

    table = Table(path, [], list(map(heading_of, header)))
    others = [column for column in columns if column.values and not _OTHER_HEADING.fullmatch(column.heading)]
    try:
        labels = _labels(table, others, rows, classes, plain)
    except InputError as error:
        if not table.guessed:
            raise
        table.problem = str(error)
        labels = [""] * len(rows)
    for row, file, label, split in zip(rows, files.cells, labels, splits, strict=True):
        has_label = label not in _NO_LABEL or label in classes
        if file:
            table.entries.append(Entry(row.line, file, label if has_label else None, split))
    return table


def _header_and_rows(path: Path, is_picture: Callable[[str], bool]) -> tuple[list[str], list[Row]]:
    """Return a table's header and its rows.

    The header is the last row above the first picture that is not itself data. Titles lie above it.
    """
    rows: list[Row] = []
    raw_rows = _json_rows(path) if path.suffix.lower() == ".jsonl" else read_rows(path, spaces=True)
    for line, cells in raw_rows:
        while cells and not cells[-1]:
            cells.pop()
        if path.suffix.lower() == ".txt" and is_picture(" ".join(cells)):  # a list of names with spaces in them
            cells = [" ".join(cells)]
        if not cells:
            continue
        is_comment = bool(rows) and cells[0].startswith("#") and not any(map(is_picture, cells))
        if not is_comment:
            rows.append(Row(line, cells))
    first = next((at for at, row in enumerate(rows) if any(map(is_picture, row.cells))), None)
    if first is None:
        return [], []

    values = {(column, cell) for row in rows[first:] for column, cell in enumerate(row.cells)}

    def is_data(column: int, cell: str) -> bool:
        return kind_of(cell) is Kind.IMAGE or (cell != "" and (column, cell) in values)

    above = [at for at in range(first) if len(rows[at].cells) > 1 or len(rows[first].cells) == 1]
    named = [at for at in above if any(LABEL_HEADING.fullmatch(heading_of(cell)) for cell in rows[at].cells)]
    # A row of a missing file has a picture's extension, or repeats a label.
    missing = [at for at in above if any(is_data(column, cell) for column, cell in enumerate(rows[at].cells))]
    headers = named or sorted(set(above) - set(missing))
    if not headers:
        return [], rows[min([first, *above]) :]
    header = rows[headers[-1]].cells
    return header, [row for row in rows[headers[-1] :] if row.cells != header]


def _json_rows(path: Path) -> list[Row]:
    records = {}
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        try:
            records[line] = dict(json.loads(text.strip() or "{}"))
        except (ValueError, TypeError):
            raise InputError(f"{printable(path)}, line {line}: this is not a JSON object. Repair it.") from None
    keys = list(dict.fromkeys(str(key) for record in records.values() for key in record))
    rows = [Row(0, list(keys))]
    for line, record in records.items():
        rows.append(Row(line, ["" if record.get(key) is None else str(record[key]) for key in keys]))
    return rows


def _columns(path: Path, header: list[str], rows: list[Row], is_picture: Callable[[str], bool]) -> list[_Column]:
    width = len(header) or max(len(row.cells) for row in rows)
    too_long = next((row for row in rows if len(row.cells) > width), None)
    if too_long:
        raise InputError(
            f"{printable(path)}, line {too_long.line}: there are more cells than headings. "
            "Put a label that holds the separator in double quotes."
        )
    exists = [any(map(is_picture, row.cells)) for row in rows]
    columns = []
    for at in range(width):
        cells = [row.cells[at] if at < len(row.cells) else "" for row in rows]
        values = {cell for cell, counts in zip(cells, exists, strict=True) if cell and counts}
        if header:
            columns.append(_Column(header[at] or " ", f"column {header[at]!r}", cells, values))
        else:
            columns.append(_Column("", f"column {at + 1}", cells, values))
    return columns


def _file_column(path: Path, columns: list[_Column], is_picture: Callable[[str], bool]) -> _Column:
    """Return the column that names the pictures.

    Where pictures are named 0.png, 1.png and so on, row numbers and labels look like names of pictures too.
    """

    def evidence(column: _Column) -> tuple[bool, bool, int]:
        found = list(filter(is_picture, column.values))
        is_other = _OTHER_HEADING.fullmatch(column.heading) or LABEL_HEADING.fullmatch(column.heading)
        return any(kind_of(cell) is Kind.IMAGE for cell in found), bool(found) and not is_other, len(found)

    scores = list(map(evidence, columns))
    best = [column for column, score in zip(columns, scores, strict=True) if score == max(scores)]

    def stems(column: _Column) -> tuple[str, ...]:
        return tuple(os.path.basename(cell).partition(".")[0] for cell in column.cells)

    if len(set(map(stems, best))) > 1:
        raise InputError(
            f"{printable(path)}: {best[0].title} and {best[1].title} could both name the pictures. "
            "Keep one column of file names, with their extensions."
        )
    return best[0]


def _split_column(columns: list[_Column], plain: bool) -> _Column | None:
    """Return the column that is headed as the split, or whose cells are the names of splits."""
    by_heading = []
    by_cells = []
    for column in columns:
        named = {_SPLIT_VALUES.get(cell.lower()) for cell in column.values}
        is_set = column.heading in ("set", "subset", "dataset", "partition")
        if column.heading in ("split", "isvalid") or (is_set and named and None not in named):
            return column
        if SPLIT_HEADING.fullmatch(column.heading) or (is_set and column.values and column.values <= set("0123")):
            by_heading.append(column)
        elif not LABEL_HEADING.fullmatch(column.heading):
            has_several = len(named - {None}) > 1 and len(column.values) <= 4
            if has_several or ("train" in named and (is_set or column.heading in ("usage", "phase", "stage", "mode"))):
                by_cells.append(column)
    return None if plain else next(iter(by_cells + by_heading), None)


def _splits(path: Path, column: _Column, rows: list[Row]) -> list[str | None]:
    meanings = _SPLIT_VALUES
    flag = SPLIT_HEADING.fullmatch(column.heading)
    if flag and flag["marked"]:  # such as fastai's is_valid
        other = "test" if flag["marked"] == "train" else "train"
        meanings = {"true": flag["marked"], "1": flag["marked"], "false": other, "0": other}
    for row, cell in zip(rows, column.cells, strict=True):
        if cell in column.values and cell.lower() not in meanings:
            raise InputError(
                f"{printable(path)}, line {row.line}: {column.title} has the split {cell!r}. "
                f"Write train, val or test in a column with the heading split. {SETTLE}"
            )
    return [meanings.get(cell.lower()) for cell in column.cells]


def _labels(table: Table, columns: list[_Column], rows: list[Row], classes: Collection[str], plain: bool) -> list[str]:
    """Return each row's label, and note in the table where they are."""
    path = printable(table.path)
    if "probability" in table.headings or "confidence" in table.headings:
        raise InputError(f"{path} holds a model's predictions. If they are labels, remove the scores.")
    if not columns:
        raise InputError(f"{path} has no column of labels. Add one, with the heading label.")
    for column in columns:
        if all(map(_IMAGENET_BOXES.fullmatch, column.values)):
            table.column = column.title
            table.guessed = False
            return [cell.partition(" ")[0] for cell in column.cells]

    named = [column for column in columns if LABEL_HEADING.fullmatch(column.heading)]
    are_marks = all(set(map(label_key, column.values)) <= {"0", "1"} for column in columns)
    if table.headings and not named and len(columns) > 1 and are_marks:
        labels = [_marked_class(path, row, columns, at) for at, row in enumerate(rows)]
        table.column = "the columns of 0 and 1"
        # Columns in which nearly every row has one mark are classes. Others may be attributes, such as "blurred".
        table.guessed = labels.count("") > len(labels) / 10 + 1
        return labels

    table.guessed = not named
    column = _label_column(path, named or columns, classes)
    _check_column(path, column, unsure=table.guessed and not _are_classes(column, classes))
    if not plain:
        _check_cells(path, column, rows, classes)
    table.column = column.title
    return column.cells


def _marked_class(path: str, row: Row, columns: list[_Column], at: int) -> str:
    marked = [column.name for column in columns if label_key(column.cells[at]) == "1"]
    if len(marked) > 1:
        raise InputError(
            f"{path}, line {row.line}: the picture is both {marked[0]!r} and {marked[1]!r}. "
            "A classifier takes one label for each picture: add a column with the heading label."
        )
    return marked[0] if marked else ""


def _label_column(path: str, choices: list[_Column], classes: Collection[str]) -> _Column:
    choices = [column for column in choices if _are_classes(column, classes)] or choices
    # A column of numbers and a column of names may be the same classes, and then the names say more.
    combinations = set(zip(*(column.cells for column in choices), strict=True))
    are_same = all(len(set(column.cells)) == len(combinations) for column in choices)
    names = [column for column in choices if not all(map(is_whole_number, column.values))]
    if are_same and len(names) == 1 and LABEL_HEADING.fullmatch(names[0].heading):
        return names[0]
    choices = [column for column in choices if column.heading == "label"] or choices
    if len(choices) > 1:
        raise InputError(
            f"{path} could have its labels in {' or '.join(column.title for column in choices[:8])}. "
            "Give the right one the heading label."
        )
    return choices[0]


def _are_classes(column: _Column, classes: Collection[str]) -> bool:
    """Return whether most of a column's values are classes. A misspelt one gets a better message later."""
    known = set(map(label_key, classes))
    return 2 * sum(label_key(cell) in known for cell in column.cells) > sum(map(bool, column.cells))


def _check_column(path: str, column: _Column, unsure: bool) -> None:
    values = column.values - set(_NO_LABEL)
    are_numbers = all(re.fullmatch(r"[+-]?\d*[.,]?\d+", value) for value in values)
    fraction = min((value for value in values if not is_whole_number(value.lstrip("+"))), default=None)
    if are_numbers and fraction:
        raise InputError(
            f"{path} has fractions in {column.title}, such as {fraction}. "
            "Give each picture a class's name or a whole number."
        )
    if unsure and len(values) > max(len(column.cells) / 2, 5):
        raise InputError(
            f"{path} has {len(values):,} different values in the {len(column.cells):,} rows of {column.title}. "
            "If they are classes, give the column the heading label."
        )


def _check_cells(path: str, column: _Column, rows: list[Row], classes: Collection[str]) -> None:
    def refusal(cell: str, cause: str) -> InputError:
        return InputError(f"{path}, line {rows[column.cells.index(cell)].line}: the label {cell!r} {cause}")

    values = sorted(column.values - set(_NO_LABEL) - set(classes))
    for cell in values:
        if _SPREADSHEET_ERROR.fullmatch(cell):
            raise refusal(cell, "is a spreadsheet's error. Write the class there, or empty the cell.")
        if re.search("[\x00-\x1f\ud800-\udfff\ufffd]", cell):
            raise refusal(cell, "has a control character or a damaged one. Write the class there, or empty the cell.")
    several = holding_several_labels(values)
    if several:
        raise refusal(
            several,
            "seems to be several labels, and a classifier takes one for each picture. Keep one in each cell. "
            "If it is the name of one class, add --layout plain.",
        )
