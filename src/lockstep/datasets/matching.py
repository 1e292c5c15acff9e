"""Match the rows of a data set's tables with its pictures."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lockstep.datasets.display import printable
from lockstep.datasets.listing import portable
from lockstep.datasets.names import label_key, split_in
from lockstep.datasets.tables import Row, Table, read_table
from lockstep.errors import InputError


class Picture(NamedTuple):
    home: str
    """The split whose folder it is in."""
    name: str
    """Its path within that folder."""


class Label(NamedTuple):
    text: str
    split: str | None
    table: Table
    line: int

    @property
    def place(self) -> str:
        return f"{printable(self.table.path)}, line {self.line}"


@dataclass
class Matches:
    labels: dict[Picture, Label] = field(default_factory=dict)
    missing: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each split, a line about each row whose file does not exist."""
    problems: dict[str, str] = field(default_factory=dict)
    """For each split folder, why a table of its pictures could not be used."""
    conflicts: set[str] = field(default_factory=set)
    """The split folders whose labels contradict each other, so that none of them can be trusted."""


class Index:
    """Finds a picture by its path or any end of it, in any letter case, with or without the extension."""

    def __init__(self, folders: dict[str, Path], pictures: Iterable[Picture]) -> None:
        self.folders = folders
        self._by_name: dict[str, list[Picture]] = defaultdict(list)
        for picture in pictures:
            name = portable(os.path.basename(picture.name)).casefold()
            for key in {name, os.path.splitext(name)[0]}:
                self._by_name[key].append(picture)
        self._names_repeat = any(named[0].home != named[-1].home for named in self._by_name.values())

    def has_name(self, cell: str, home: str | None) -> bool:
        named = self._by_name.get(_parts(cell)[-1].casefold(), ())
        return any(home in (None, picture.home) for picture in named)

    def find(self, cell: str, home: str | None) -> list[Picture]:
        """The pictures that fit best, in the folder of the split `home` if that is known."""
        parts = _parts(cell)
        if home is None and self._names_repeat and len(parts) == 1:
            home = "train"  # Test pictures are often numbered in the same way, and have no labels.
        fits: dict[tuple[bool, ...], list[Picture]] = defaultdict(list)
        for picture in self._by_name.get(parts[-1].casefold(), ()):
            own = [self.folders[picture.home].name, *portable(picture.name).split("/")]
            shared = list(zip(reversed(parts[:-1]), reversed(own[:-1]), strict=False))
            if home in (None, picture.home) and all(a.casefold() == b.casefold() for a, b in shared):
                same_case = own[-1].startswith(parts[-1]) and all(a == b for a, b in shared)
                fits[same_case, parts in (own, own[1:])].append(picture)
        return fits[max(fits)] if fits else []


def match(paths: dict[Path, str | None], index: Index, classes: Collection[str]) -> Matches:
    """`paths` has each table, and the split whose folder it lies in."""
    matches, tables = Matches(), []
    for path, home in paths.items():
        try:
            if table := read_table(path, functools.partial(index.has_name, home=home), classes):
                tables.append(table)
        except InputError as error:
            split = home or split_in(path.stem)
            for each in [split] if split in index.folders else index.folders:
                matches.problems.setdefault(each, str(error))
    for table in sorted(tables, key=lambda table: table.guessed):
        _add(table, paths[table.path], index, matches)
    return matches


def _add(table: Table, home: str | None, index: Index, matches: Matches) -> None:
    named_split = split_in(table.path.stem)
    found: list[tuple[Row, str | None, list[Picture]]] = []
    for row in table.rows:
        split = home if home in ("val", "test") else row.split or named_split
        found.append((row, split, index.find(row.file, home or (split if split in index.folders else None))))
    earlier = (matches.labels.get(picture) for _, _, pictures in found for picture in pictures)
    if table.guessed and any(label and not label.table.guessed for label in earlier):
        return  # It holds something else about pictures that already have labels.

    usual = next((pictures[0].home for _, _, pictures in found if pictures), home or "train")
    for row, split, pictures in found:
        if row.label is None:
            continue
        label = Label(row.label, split, table, row.line)
        if not pictures:
            matches.missing[split or usual].append(f"  {label.place}: there is no picture {printable(row.file)}")
        elif problem := _conflict(label, pictures, index, matches.labels.get(pictures[0])):
            if pictures[0].home not in matches.conflicts:
                matches.problems[pictures[0].home] = problem
            matches.conflicts.add(pictures[0].home)
        elif split or pictures[0] not in matches.labels:
            matches.labels[pictures[0]] = label


def _conflict(label: Label, pictures: list[Picture], index: Index, other: Label | None) -> str | None:
    paths = (printable(index.folders[picture.home] / picture.name) for picture in pictures)
    if len(pictures) > 1:
        return f"{label.place} could mean {next(paths)} or {next(paths)}. Write the whole path in the table."
    if other and label_key(other.text) != label_key(label.text):
        return (
            f"{next(paths)} is {other.text!r} in {other.place}, and {label.text!r} in {label.place}. "
            "A classifier takes one label for each picture: remove one of them."
        )
    if other and other.split and label.split and other.split != label.split:
        return f"{next(paths)} is in {other.split} ({other.place}) and in {label.split} ({label.place}). Remove one."
    return None


def _parts(cell: str) -> list[str]:
    return [part for part in portable(cell).replace("\\", "/").split("/") if part not in ("", ".", "..")] or [""]
