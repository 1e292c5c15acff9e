"""Collect the label and the split that an image data set's tables give each picture, and refuse any that conflict."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lockstep.datasets.display import printable
from lockstep.datasets.documents import Documents, is_named_as_a_split, read_documents
from lockstep.datasets.layout import BESIDE, Layout, Place
from lockstep.datasets.matching import Index
from lockstep.datasets.names import SETTLE, is_whole_number, label_key, split_in, words
from lockstep.datasets.tables import Entry, Table
from lockstep.errors import InputError


class Annotation(NamedTuple):
    """A label or a split that a table gives a picture."""

    value: str
    table: Table
    line: int

    @property
    def where(self) -> str:
        return line_of(self.table.path, self.line)


class _Row(NamedTuple):
    """A table's row, and the pictures that it could mean. That should be exactly one."""

    entry: Entry
    pictures: list[str]


def line_of(path: Path, line: int) -> str:
    return f"{printable(path)}, line {line}"


class Annotations:
    """What the tables say about the pictures, which are named by their paths within the data set.

    A table with the columns file, label and split *settles* the splits that it covers: it overrules their folders and
    all other tables. With `plain`, as with --layout plain, the folders overrule the tables, and nothing is in doubt.
    """

    def __init__(self, root: Path, layout: Layout, plain: bool) -> None:
        self.labels: dict[str, Annotation] = {}
        self.splits: dict[str, Annotation] = {}
        self.settled: set[str] = set()
        """The split folders that a table settles."""
        self.rows_without_picture: dict[Path, list[Entry]] = defaultdict(list)
        """By the table's path."""
        self.documents = Documents()
        """The tables, and what is known of the files that could not be read as one."""
        self._root = root
        self._layout = layout
        self._plain = plain
        self._folder_of_label: dict[str, str] = {}  # the class folder that a label, such as a number, stands for

    def read(self, names: list[str], pictures: Iterable[str]) -> None:
        """Read the files of these names, which lie among the pictures and may be tables."""
        index = Index(self._root.name, pictures, self._layout.places)
        self.documents = read_documents(self._root, names, index, self._layout.classes, self._plain)
        # The surest tables come first, as each may be overruled by those before it.
        tables = sorted(self.documents.tables.items(), key=lambda item: (not item[1].settles, item[1].guessed))
        for name, table in tables:
            rows = [_Row(entry, index.find(entry, name)) for entry in table.entries]
            try:
                self._add_table(table, rows)
            except InputError as error:
                if not self._plain:
                    raise
                self.documents.hints.append(str(error))

    def class_of(self, picture: str) -> str:
        """Return a labelled picture's class: the name of the class folder that its label stands for, or the label."""
        label = self.labels[picture].value
        return self._folder_of_label.get(label_key(label), label)

    def _add_table(self, table: Table, rows: list[_Row]) -> None:
        places = {self._layout.place_of(row.pictures[0]) for row in rows if row.pictures}
        split_folders = {place.split or "train" for place in places}
        if table.settles and not self._plain:
            self.settled |= split_folders
        elif "train" in self.settled and split_folders <= self.settled | {BESIDE}:
            return  # an earlier table has settled all that this one is about

        is_split_list = is_named_as_a_split(table.path.stem)
        if not places and (is_split_list or not table.guessed):
            self.documents.unread_splits.append(table.path)  # it seems to matter, but none of its rows fits a picture
        if self._plain and all(place.label for place in places):
            return
        if table.problem:
            self.documents.hints.append(table.problem)

        gives_labels = self._gives_labels(table, rows, places)
        has_split_column = any(row.entry.split for row in rows)
        if _names_only_numbers(rows) and not (gives_labels or has_split_column or is_split_list):
            return  # where pictures are numbered, any log seems to name some
        if not (self._plain or has_split_column or table.settles):
            self._refuse_unclear_split(table, places, gives_labels)
        name_gives_split = _split_by_name(table) is not None and not self._plain
        if not (gives_labels or has_split_column or name_gives_split):
            return

        self._add_rows(table, rows, gives_labels)
        if gives_labels and not table.settles and not self._plain:
            self._match_labels_to_folders(table, rows)

    def _gives_labels(self, table: Table, rows: list[_Row], places: set[Place]) -> bool:
        """Return whether to use the table's labels.

        A column whose heading calls it a label is used. One that was guessed is used only where nothing else is surer.
        """
        if not table.column:
            return False
        if not table.guessed:
            return True
        matched = [row for row in rows if row.pictures]
        earlier_labels = [self.labels[row.pictures[0]] for row in matched if row.pictures[0] in self.labels]
        if any(not label.table.guessed for label in earlier_labels):
            return False
        if places and all(place.label for place in places):
            return _may_rival_class_folders(table, matched)

        # A competition describes its test pictures in a table too, with columns that are not their labels.
        is_about_test = all(place.split == "test" for place in places) or split_in(table.path.stem) == "test"
        if not (is_about_test and table.headings):
            return True
        known_classes = {label_key(name) for name in self._layout.classes}
        known_classes |= {label_key(label.value) for label in self.labels.values()}
        return not known_classes or any(label_key(row.entry.label or "") in known_classes for row in matched)

    def _refuse_unclear_split(self, table: Table, places: set[Place], gives_labels: bool) -> None:
        """Refuse a table without a split column whose name speaks of a split, but does not make it certain."""
        if all(place.split is not None for place in places):
            return  # the folders give the split
        names_one_split = _split_by_name(table) is not None
        if is_named_as_a_split(table.path.stem):
            is_unclear = not names_one_split  # such as split.txt, with codes that nothing explains
        else:
            are_labelled_already = any(place.label for place in places) or (bool(self.labels) and not gives_labels)
            is_unclear = names_one_split and are_labelled_already  # such as val_errors.csv, which may be a result
        if is_unclear:
            raise InputError(
                f"{printable(table.path)} may give a split, but not for certain. "
                f"If it does not, give it a name that speaks of none. {SETTLE}"
            )

    def _add_rows(self, table: Table, rows: list[_Row], gives_labels: bool) -> None:
        split_by_name = _split_by_name(table)
        for entry, pictures in rows:
            if not pictures:
                if entry.label or not table.column:
                    self.rows_without_picture[table.path].append(entry)
                continue
            if len(pictures) > 1:
                raise InputError(
                    f"{line_of(table.path, entry.line)} could mean {self._shown(pictures[0])} or "
                    f"{self._shown(pictures[1])}. Write the whole path in the table. {SETTLE}"
                )
            if gives_labels and entry.label:
                self._add_label(pictures[0], Annotation(entry.label, table, entry.line))
            split = self._split_of_row(pictures[0], entry, table, split_by_name)
            if split is not None:
                self._add_split(pictures[0], Annotation(split, table, entry.line))

    def _add_label(self, picture: str, label: Annotation) -> None:
        earlier = self.labels.setdefault(picture, label)
        if label_key(earlier.value) != label_key(label.value):
            raise InputError(
                f"{self._shown(picture)} is {earlier.value!r} in {earlier.where}, "
                f"and {label.value!r} in {label.where}. "
                f"A classifier takes one label for each picture: remove one of them. {SETTLE}"
            )

    def _split_of_row(self, picture: str, entry: Entry, table: Table, split_by_name: str | None) -> str | None:
        """Return the split that a row puts its picture in, or None if that is left to the picture's folder."""
        split_folder = self._layout.place_of(picture).split
        if split_folder not in ("val", "test"):
            split = entry.split or split_by_name
            if split is None and table.settles and split_folder == BESIDE:
                return "train"
            return split
        # Only a table that settles may move a picture out of a val or a test folder.
        if self._plain or not entry.split:
            return None
        if table.settles:
            return entry.split
        if entry.split != split_folder:
            raise InputError(
                f"{self._shown(picture)} is in a {split_folder} folder, and in {entry.split} "
                f"({line_of(table.path, entry.line)}). {SETTLE}"
            )
        return None

    def _add_split(self, picture: str, split: Annotation) -> None:
        earlier = self.splits.setdefault(picture, split)
        # A list of the training and validation pictures together leaves it to other lists to tell them apart.
        if split.value == "val" and _is_trainval(earlier.table):
            self.splits[picture] = split
            return
        if earlier.value == "val" and _is_trainval(split.table):
            return
        if earlier.value != split.value:
            raise InputError(
                f"{self._shown(picture)} is in {earlier.value} ({earlier.where}) and in {split.value} ({split.where}). "
                f"Remove one. {SETTLE}"
            )

    def _match_labels_to_folders(self, table: Table, rows: list[_Row]) -> None:
        """Find the class folder that each label stands for. Refuse a table that groups the pictures in another way."""
        folder_by_name = {label_key(name): name for name in self._layout.classes if not is_whole_number(name)}
        label_of_folder: dict[str, str] = {}
        for entry, pictures in rows:
            folder = self._layout.place_of(pictures[0]).label if pictures else None
            if folder is None or entry.label is None:
                continue
            label = label_key(entry.label)
            # A label that is no folder's name stands for the folder of its first picture.
            expected_folder = folder_by_name.get(label) or self._folder_of_label.setdefault(label, folder)
            expected_label = label_of_folder.setdefault(folder, label)
            if label_key(folder) != label_key(expected_folder) or label != expected_label:
                raise InputError(
                    f"The folders in {printable(self._root)} and {table.column} of {printable(table.path)} give "
                    f"different classes, as in line {entry.line}: {self._shown(pictures[0])} is {entry.label!r}. "
                    f"If the folders are right, add --layout plain. {SETTLE}"
                )

    def _shown(self, picture: str) -> str:
        return printable(self._root / picture)


def _may_rival_class_folders(table: Table, rows: list[_Row]) -> bool:
    """Return whether a guessed column may hold the real classes of pictures that lie in class folders."""
    if _names_only_numbers(rows):
        return False
    labels = [row.entry.label for row in rows if row.entry.label]
    # Names that repeat may be classes. Numbers may be anything, unless the file is a list such as train.txt.
    are_repeated_names = not any(map(is_whole_number, labels)) and 2 * len(set(labels)) <= len(labels)
    is_split_list = not table.headings and is_named_as_a_split(table.path.stem)
    return are_repeated_names or is_split_list


def _names_only_numbers(rows: list[_Row]) -> bool:
    return all(row.entry.file.isdigit() for row in rows)


def _is_trainval(table: Table) -> bool:
    return "trainval" in words(table.path.stem)


def _split_by_name(table: Table) -> str | None:
    """Return the split that a table's file name speaks of, as val.txt does."""
    return "train" if _is_trainval(table) else split_in(table.path.stem)
