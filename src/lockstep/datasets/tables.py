"""Read a table of labels: find its separator, its header, and its columns of files, labels and splits."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lockstep.datasets.display import printable
from lockstep.datasets.filetypes import Kind, is_junk, kind_of
from lockstep.datasets.names import SPLITS, label_key
from lockstep.errors import InputError

_SEPARATORS = "\t;|, "  # Of two that fit equally, the first is less likely to be part of a label.
_SAMPLE = 1000  # rows that decide the separator
# Headings are compared in lower case, without spaces or punctuation.
_LABEL_HEADING = re.compile(r"(label|class|category|target|species|breed|diagnosis|dx)(e?s|id|idx|index|name)?")
_OTHER_HEADING = re.compile(r"|unnamed\d+|index|text|caption|prompt")
_SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "isvalid")
_SPLIT_VALUES = SPLITS | {"dev": "val", "": None}
_NO_LABEL = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL")

Lines = list[tuple[int, list[str]]]


class Row(NamedTuple):
    line: int
    file: str
    label: str | None
    split: str | None


@dataclass(frozen=True)
class Table:
    path: Path
    column: str
    """Where the labels are, in words."""
    guessed: bool
    """No heading said that this column has the labels."""
    rows: list[Row]


def tables_in(folder: Path, pictures: Collection[str]) -> list[Path]:
    """The files that may be tables. A competition's sample submission has labels too, but they are made up."""
    sidecars = {f"{os.path.splitext(name)[0]}.txt" for name in pictures}
    return [
        folder / name
        for name in sorted(os.listdir(folder))
        if name.lower().endswith((".csv", ".tsv", ".txt", ".jsonl"))
        and not (is_junk(name) or name in sidecars or re.search("submission|predict", name, re.IGNORECASE))
        and os.path.isfile(folder / name)
    ]


def has_label_heading(path: Path) -> bool:
    """A quick look at the start of a file, for where there is no need to read it all."""
    with suppress(InputError):
        return any(_LABEL_HEADING.fullmatch(_heading(word)) for word in re.findall(r"\w+", _text(path, 4096)))
    return False


def read_table(path: Path, is_picture: Callable[[str], bool], classes: Collection[str]) -> Table | None:
    """None if the file names none of the pictures. `classes` are the training classes, where they are known."""
    lines = _lines(path, is_picture)
    first = next((at for at, (_, cells) in enumerate(lines) if any(map(is_picture, cells))), None)
    if first is None:
        return None
    header, lines = _split_header(lines, first)
    width = len(header) or max(len(cells) for _, cells in lines)
    columns = [[cells[at] if at < len(cells) else "" for _, cells in lines] for at in range(width)]
    headings = [_heading(name) for name in header] or [f"column{at + 1}" for at in range(width)]
    titles = [f"column {name!r}" for name in header] or [f"column {at + 1}" for at in range(width)]
    if "probability" in headings or "confidence" in headings:
        raise InputError(f"{printable(path)} holds a model's predictions. If they are labels, remove the scores.")
    if long := next((line for line, cells in lines if len(cells) > width), None):
        raise InputError(
            f"{printable(path)}, line {long}: there are more cells than headings. "
            "Put a label that holds the separator in double quotes."
        )

    files = _file_column(path, columns, headings, is_picture)
    splits_at, splits = _splits(path, columns, headings)
    others = [at for at in range(width) if at not in (files, splits_at) and any(columns[at])]
    others = [at for at in others if not _OTHER_HEADING.fullmatch(headings[at])]
    named = [at for at in others if _LABEL_HEADING.fullmatch(headings[at])]
    if header and not named and len(others) > 1 and all(_is_zero_or_one(columns[at]) for at in others):
        labels = _from_one_hot(path, lines, {header[at]: columns[at] for at in others})
        title, guessed = "the columns of 0 and 1", False
    else:
        chosen = _label_column(path, named or others, columns, headings, titles, classes)
        labels, title, guessed = columns[chosen], titles[chosen], not named
        _check_labels(path, title, labels, unsure=guessed and not _are_classes(labels, classes))
    rows = [
        Row(line, file, None if label in _NO_LABEL and label not in classes else label, split)
        for (line, _), file, label, split in zip(lines, columns[files], labels, splits, strict=True)
        if file
    ]
    if garbled := next((row for row in rows if "\ufffd" in f"{row.file}{row.label}"), None):
        raise InputError(f"{printable(path)}, line {garbled.line}: this is not UTF-8 text. Save the table as UTF-8.")
    return Table(path, title, guessed, rows)


def _text(path: Path, limit: int = -1) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit)
    except OSError as error:
        raise InputError(f"Cannot read {printable(path)}: {error.strerror}.") from None
    # A byte that does not decode is harmless in a title. `read_table` refuses it in a name or a label.
    return content.decode(json.detect_encoding(content), errors="replace")


def _lines(path: Path, is_picture: Callable[[str], bool]) -> Lines:
    """The rows that are not empty. The separator is the one that gives the most names of pictures."""
    texts = io.StringIO(_text(path), newline="").readlines()
    if path.suffix.lower() == ".jsonl":
        rows = _json_rows(path, texts)
    else:
        sample = texts[:: 1 + len(texts) // _SAMPLE]

        def pictures_named(separator: str) -> int:
            rows = _csv_rows(path, sample, separator)
            return sum(len(cells) > 1 and any(map(is_picture, cells)) for _, cells in rows)

        rows = _csv_rows(path, texts, max(_SEPARATORS, key=pictures_named))
    lines: Lines = []
    for line, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
        if cells and (not cells[0].startswith("#") or not lines or any(map(is_picture, cells))):
            lines.append((line, cells))
    return lines


def _csv_rows(path: Path, texts: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{printable(path)} is not a table ({error}). Check its quotes.") from None


def _json_rows(path: Path, texts: list[str]) -> Iterator[tuple[int, list[str]]]:
    records = {}
    for line, text in enumerate(texts, start=1):
        try:
            records[line] = dict(json.loads(text.strip() or "{}"))
        except (ValueError, TypeError):
            raise InputError(f"{printable(path)}, line {line}: this is not a JSON object. Repair it.") from None
    keys = list(dict.fromkeys(str(key) for record in records.values() for key in record))
    yield 0, list(keys)
    for line, record in records.items():
        yield line, ["" if record.get(key) is None else str(record[key]) for key in keys]


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _split_header(lines: Lines, first: int) -> tuple[list[str], Lines]:
    """The header, if any, and the data. Above the first picture there may be a title, and rows of missing files."""
    values = {(at, cell) for _, cells in lines[first : first + _SAMPLE] for at, cell in enumerate(cells)}

    def is_data(cells: list[str]) -> bool:
        if any(_LABEL_HEADING.fullmatch(_heading(cell)) for cell in cells):
            return False
        return any(kind_of(cell) is Kind.IMAGE or (cell and (at, cell) in values) for at, cell in enumerate(cells))

    above = [at for at in range(first) if len(lines[at][1]) > 1]
    named = [at for at in above if any(_LABEL_HEADING.fullmatch(_heading(cell)) for cell in lines[at][1])]
    headers = named or [at for at in above if not is_data(lines[at][1])]
    if not headers:
        return [], lines[min([first, *above]) :]
    header = lines[headers[-1]][1]
    return header, [(line, cells) for line, cells in lines[headers[-1] :] if cells != header]


def _file_column(path: Path, columns: list[list[str]], headings: list[str], is_picture: Callable[[str], bool]) -> int:
    """Where pictures are named 0.png, 1.png and so on, row numbers and labels look like names of pictures too."""

    def evidence(at: int) -> tuple[bool, bool, int]:
        found = set(filter(is_picture, columns[at][:: 1 + len(columns[at]) // (10 * _SAMPLE)]))
        is_other = _OTHER_HEADING.fullmatch(headings[at]) or _LABEL_HEADING.fullmatch(headings[at])
        return any(kind_of(cell) is Kind.IMAGE for cell in found), bool(found) and not is_other, len(found)

    scores = [evidence(at) for at in range(len(columns))]
    best = [at for at, score in enumerate(scores) if score == max(scores)]
    if len({tuple(os.path.basename(cell).partition(".")[0] for cell in columns[at]) for at in best}) > 1:
        raise InputError(
            f"{printable(path)}: columns {best[0] + 1} and {best[1] + 1} could both name the pictures. "
            "Keep one column of file names, with their extensions."
        )
    return best[0]


def _splits(path: Path, columns: list[list[str]], headings: list[str]) -> tuple[int | None, list[str | None]]:
    for at, heading in enumerate(headings):
        meanings = _SPLIT_VALUES
        if heading == "isvalid":  # fastai's
            meanings = {"true": "val", "1": "val", "false": "train", "0": "train"}
        unknown = next((cell for cell in columns[at] if cell.lower() not in meanings), None)
        if heading in _SPLIT_HEADINGS and unknown is None:
            return at, [meanings[cell.lower()] for cell in columns[at]]
        if heading == "split":
            raise InputError(f"{printable(path)} has the split {unknown!r}. Write train, val or test in that column.")
    return None, [None] * len(columns[0])


def _label_column(
    path: Path,
    choices: list[int],
    columns: list[list[str]],
    headings: list[str],
    titles: list[str],
    classes: Collection[str],
) -> int:
    if not choices:
        raise InputError(f"{printable(path)} has no column of labels. Add one, with the heading label.")
    choices = [at for at in choices if _are_classes(columns[at], classes)] or choices
    # A column of numbers and a column of names may be the same classes, and then the names say more.
    distinct = {len(set(columns[at])) for at in choices} | {
        len(set(zip(*(columns[at] for at in choices), strict=True)))
    }
    names = [at for at in choices if not all(map(_is_number, filter(None, columns[at])))]
    if len(distinct) == 1 and len(names) == 1 and _LABEL_HEADING.fullmatch(headings[names[0]]):
        return names[0]
    choices = [at for at in choices if headings[at] == "label"] or choices
    if len(choices) > 1:
        raise InputError(
            f"{printable(path)} could have its labels in {' or '.join(titles[at] for at in choices[:8])}. "
            "Give the right one the heading label."
        )
    return choices[0]


def _are_classes(cells: Sequence[str], classes: Collection[str]) -> bool:
    """Most are enough: a misspelt class gets a better message later."""
    known = set(map(label_key, classes))
    return bool(known) and 2 * sum(label_key(cell) in known for cell in cells) > sum(map(bool, cells))


def _check_labels(path: Path, title: str, labels: list[str], unsure: bool) -> None:
    distinct = set(labels) - set(_NO_LABEL)
    if all(map(_is_number, distinct)) and any(float(label.replace(",", ".")) % 1 for label in distinct):
        raise InputError(f"{printable(path)} has fractions in {title}. Give each picture a class's name or number.")
    if unsure and len(distinct) > max(len(labels) / 2, 5):
        raise InputError(
            f"{printable(path)} has {len(distinct):,} different values in the {len(labels):,} rows of {title}. "
            "If they are classes, give the column the heading label."
        )


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d*[.,]?\d+", cell))


def _is_zero_or_one(cells: list[str]) -> bool:
    return set(map(label_key, set(cells))) <= {"0", "1", ""}


def _from_one_hot(path: Path, lines: Lines, columns: dict[str, list[str]]) -> list[str]:
    labels = []
    for at, (line, _) in enumerate(lines):
        marked = [name for name, cells in columns.items() if label_key(cells[at]) == "1"]
        if len(marked) > 1:
            raise InputError(
                f"{printable(path)}, line {line}: the picture is both {marked[0]!r} and {marked[1]!r}. "
                "A classifier takes one label for each picture: add a column with the heading label."
            )
        labels.append(marked[0] if marked else "")
    return labels
