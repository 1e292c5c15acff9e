"""Decide each picture's split and label from its folders and the tables beside it, or refuse and name the cause."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lockstep.datasets.decoding import is_other_file
from lockstep.datasets.display import Say, counted, printable
from lockstep.datasets.documents import Documents, is_named_as_a_split, read_documents
from lockstep.datasets.layout import BESIDE, Layout, Place
from lockstep.datasets.listing import Listing, list_all
from lockstep.datasets.matching import Index
from lockstep.datasets.names import SETTLE, SPLITS, is_whole_number, label_key, split_in, words
from lockstep.datasets.tables import Entry, Table
from lockstep.errors import InputError

LAYOUT = (
    "Put each class's images in a folder of its own, as in cat/1.jpg and dog/2.jpg, "
    "or add a table such as labels.csv with the columns file,label,split. The split may be left out."
)
_IMAGENET_CLASS = re.compile(r"n\d{8}")


@dataclass
class Source:
    """The pictures of one split. Paths are within the data set."""

    listings: list[Listing] = field(default_factory=list)
    folder_labels: dict[str, str] = field(default_factory=dict)
    """The class of the pictures in each folder."""
    table_labels: dict[str, str] = field(default_factory=dict)
    """The label of each picture that has it from a table."""
    tables: dict[str, None] = field(default_factory=dict)
    """Where those labels are, in words."""
    missing: list[str] = field(default_factory=list)
    """A line about each row whose file does not exist."""


class _Given(NamedTuple):
    """A label or a split that a table gives a picture."""

    value: str
    table: Table
    line: int

    @property
    def place(self) -> str:
        return f"{printable(self.table.path)}, line {self.line}"


def find_sources(root: Path, classes: Collection[str], plain: bool, say: Say) -> dict[str, Source]:
    """Return the pictures of each split. `classes` are those of a trained model, if there is one."""
    return _DataSet(root, classes, plain).sources(say)


class _DataSet:
    def __init__(self, root: Path, classes: Collection[str], plain: bool) -> None:
        self.root = root
        self.plain = plain
        listings = list_all(root)
        self.listings = [listing for listing in listings if any(map(self._is_picture, listing.paths()))]
        names = [name for listing in listings for name in listing.documents]
        if plain:
            names = [
                name for name in names if "/" not in name or (name.count("/") == 1 and split_in(name.split("/")[0]))
            ]
        counts = {listing.folder: listing.size() for listing in self.listings}
        self.layout = Layout(counts, classes, plain, has_tables=bool(names))

        self.documents = Documents()
        self.labels: dict[str, _Given] = {}
        self.splits: dict[str, _Given] = {}
        self.missing: dict[Path, list[tuple[Entry, str]]] = defaultdict(list)
        self.class_of_label: dict[str, str] = {}
        """The class folder that a table's label stands for, as its number often does."""
        self.settled: set[str] = set()
        """The split folders for which a table with the columns file, label and split overrules everything else."""
        if names:
            self._read_tables(names)
        if not plain and "train" not in self.settled:
            self._refuse_doubts()

    def _is_picture(self, name: str) -> bool:
        return not is_other_file(os.path.join(self.root, name))

    def _place(self, picture: str) -> Place:
        return self.layout.places[picture.rpartition("/")[0]]

    def _shown(self, name: str) -> str:
        return printable(self.root / name)

    def _read_tables(self, names: list[str]) -> None:
        pictures = (name for listing in self.listings for name in listing.paths() if self._is_picture(name))
        index = Index(self.root.name, pictures, self.layout.places)
        self.documents = read_documents(self.root, names, index, self.layout.classes, self.plain)
        # Each table may be overruled by those before it.
        for name, table in sorted(
            self.documents.tables.items(), key=lambda item: (not item[1].settles, item[1].guessed)
        ):
            rows = [(entry, index.find(entry, name)) for entry in table.entries]
            try:
                self._add(table, rows)
            except InputError as error:
                if not self.plain:
                    raise
                self.documents.hints.append(str(error))

    def _add(self, table: Table, rows: list[tuple[Entry, list[str]]]) -> None:
        places = {self._place(pictures[0]) for _, pictures in rows if pictures}
        homes = {place.split or "train" for place in places}
        if table.settles and not self.plain:
            self.settled |= homes
        elif "train" in self.settled and homes <= self.settled | {BESIDE}:
            return
        if not places and (not table.guessed or is_named_as_a_split(table.path.stem)):
            self.documents.unread_splits.append(table.path)
        if self.plain and all(place.label for place in places):
            return

        stem = table.path.stem
        named_split = "train" if "trainval" in words(stem) else split_in(stem)
        gives_labels = self._gives_labels(table, rows, places)
        gives_splits = any(entry.split for entry, _ in rows)
        # Where pictures are numbered, any log seems to name some.
        if all(entry.file.isdigit() for entry, _ in rows) and not (
            gives_labels or gives_splits or is_named_as_a_split(stem)
        ):
            return
        if not (self.plain or gives_splits or table.settles) and any(place.split is None for place in places):
            has_labels = any(place.label for place in places) or (self.labels and not gives_labels)
            # split.txt has codes that nothing explains, and val_errors.csv may be a result.
            is_list = is_named_as_a_split(stem)
            if (is_list and not named_split) or (named_split and has_labels and not is_list):
                raise InputError(
                    f"{printable(table.path)} may give a split, but not for certain. "
                    f"If it does not, give it a name that speaks of none. {SETTLE}"
                )
        if not (gives_labels or gives_splits or (named_split and not self.plain)):
            return

        for entry, pictures in rows:
            if not pictures:
                line = f"  {printable(table.path)}, line {entry.line}: there is no picture {printable(entry.file)}"
                if entry.label or not table.column:
                    self.missing[table.path].append((entry, line))
                continue
            where = f"{printable(table.path)}, line {entry.line}"
            if len(pictures) > 1:
                both = " or ".join(map(self._shown, pictures[:2]))
                raise InputError(f"{where} could mean {both}. Write the whole path in the table. {SETTLE}")
            self._add_row(pictures[0], entry, table, gives_labels, named_split)
        if gives_labels and not table.settles and not self.plain:
            self._compare_with_folders(table, rows)

    def _gives_labels(self, table: Table, rows: list[tuple[Entry, list[str]]], places: set[Place]) -> bool:
        """A column that no heading calls a label counts only where nothing else gives the labels."""
        if table.problem:
            self.documents.hints.append(table.problem)
        if not table.column or not table.guessed:
            return bool(table.column)
        found = [(entry, pictures[0]) for entry, pictures in rows if pictures]
        if any(picture in self.labels and not self.labels[picture].table.guessed for _, picture in found):
            return False
        if places and all(place.label for place in places):
            # Beside class folders, names that repeat may be the real classes. Numbers may be anything.
            labels = [entry.label for entry, _ in found if entry.label]
            are_names = not any(map(is_whole_number, labels)) and 2 * len(set(labels)) <= len(labels)
            is_list = not table.headings and is_named_as_a_split(table.path.stem)
            return (are_names or is_list) and not all(entry.file.isdigit() for entry, _ in found)
        # A competition describes its test pictures in a table too, without their labels.
        known = {label_key(label) for label in self.layout.classes} | {
            label_key(given.value) for given in self.labels.values()
        }
        is_test = all(place.split == "test" for place in places) or split_in(table.path.stem) == "test"
        are_known = not known or any(label_key(entry.label or "") in known for entry, _ in found)
        return are_known or not (is_test and table.headings)

    def _add_row(self, picture: str, entry: Entry, table: Table, gives_labels: bool, named_split: str | None) -> None:
        home = self._place(picture).split
        if gives_labels and entry.label:
            label = _Given(entry.label, table, entry.line)
            other = self.labels.setdefault(picture, label)
            if label_key(other.value) != label_key(label.value):
                raise InputError(
                    f"{self._shown(picture)} is {other.value!r} in {other.place}, "
                    f"and {label.value!r} in {label.place}. "
                    f"A classifier takes one label for each picture: remove one of them. {SETTLE}"
                )

        value = entry.split or named_split or ("train" if table.settles and home == BESIDE else None)
        is_own_split = home in ("val", "test") and not (table.settles and entry.split and not self.plain)
        if value is None or (is_own_split and (self.plain or value == home or not entry.split)):
            return
        split = _Given(value, table, entry.line)
        if is_own_split:
            raise InputError(f"{self._shown(picture)} is in a {home} folder, and in {value} ({split.place}). {SETTLE}")
        other = self.splits.setdefault(picture, split)
        # A list of the training and validation pictures together leaves it to other lists to tell them apart.
        if "trainval" in words(other.table.path.stem) and value == "val":
            self.splits[picture] = split
        elif other.value != value and not ("trainval" in words(table.path.stem) and other.value == "val"):
            raise InputError(
                f"{self._shown(picture)} is in {other.value} ({other.place}) and in {value} ({split.place}). "
                f"Remove one. {SETTLE}"
            )

    def _compare_with_folders(self, table: Table, rows: list[tuple[Entry, list[str]]]) -> None:
        """A table may call the class folders by other names or numbers, but must not group the pictures otherwise."""
        folders = {label_key(name): name for name in self.layout.classes if not is_whole_number(name)}
        label_of_class: dict[str, str] = {}
        for entry, pictures in rows:
            folder = self._place(pictures[0]).label if pictures else None
            if folder is None or entry.label is None:
                continue
            key = label_key(entry.label)
            meant = folders.get(key) or self.class_of_label.setdefault(key, folder)
            if label_key(meant) != label_key(folder) or label_of_class.setdefault(folder, key) != key:
                raise InputError(
                    f"The folders in {printable(self.root)} and {table.column} of {printable(table.path)} give "
                    f"different classes, as in line {entry.line}: {self._shown(pictures[0])} is {entry.label!r}. "
                    f"If the folders are right, add --layout plain. {SETTLE}"
                )

    def _refuse_doubts(self) -> None:
        documents = self.documents
        if documents.faults:
            raise InputError(documents.faults[0])
        if self.layout.doubts:
            raise InputError(f"{printable(self.root)} {self.layout.doubts[0]}")
        # Such a file most likely repeats what a table says, or what the split folder of its name does.
        folders = {place.split for place in self.layout.places.values()}
        unread = [] if self.labels or self.splits else list(documents.unread_labels)
        if not self.splits:
            unread[:0] = [path for path in documents.unread_splits if (split_in(path.stem) or "val") not in folders]
        if unread:
            raise InputError(
                f"{' and '.join(map(printable, unread[:3]))} may give the split or the labels, in a form that is not "
                f"read. If not, add --layout plain. {SETTLE}"
            )
        self._refuse_labelled_folders_beside_the_splits()

    def _refuse_labelled_folders_beside_the_splits(self) -> None:
        names = {listing.folder: listing.names for listing in self.listings}
        for listing in self.listings:
            if self.layout.places[listing.folder].split != BESIDE:
                continue
            parts = listing.folder.split("/")
            # An archive that was unpacked twice holds a copy of the split folders.
            shorter = ("/".join(parts[:at] + parts[at + 1 :]) for at in range(len(parts)))
            if any(map(SPLITS.get, map(str.lower, parts))) and listing.names in map(names.get, shorter):
                continue
            labelled = [name for name in listing.paths() if name in self.labels and name not in self.splits]
            if labelled or self.layout.classes.intersection(parts):
                raise InputError(
                    f"{self._shown(listing.folder)} has labelled pictures, but is in none of the split folders. Move "
                    f"them to train/, val/ or test/, or add --layout plain to leave them out. {SETTLE}"
                )

    def sources(self, say: Say) -> dict[str, Source]:
        sources: dict[str, Source] = defaultdict(Source)
        left_out: dict[str, list[str]] = defaultdict(list)
        lists_train = not self.plain and any(split.value == "train" for split in self.splits.values())
        for listing in self.listings:
            place = self.layout.places[listing.folder]
            if place.label and not self.labels and not self.splits:
                source = sources[place.split or "train"]
                source.listings.append(listing)
                source.folder_labels[listing.folder] = place.label
                continue
            members: dict[str, set[str]] = defaultdict(set)
            for picture in filter(self._is_picture, listing.paths()):
                split, is_read = self._assign(picture, place, lists_train, sources)
                if is_read:
                    members[split].add(picture)
                else:
                    left_out[split].append(picture)
            for split, pictures in members.items():
                sources[split].listings.append(listing.only(pictures))

        self._name_imagenet_classes(sources)
        test_labels = list(sources["test"].table_labels.values()) if "test" in sources else []
        if len(test_labels) >= 10 and len(set(test_labels)) == 1:
            say(f"Not reading the test images: each has the label {test_labels[0]!r}, which only fills the column.")
            del sources["test"]
        self._report_left_out(left_out, sources, say)
        self._add_missing(sources)
        return dict(sources)

    def _assign(self, picture: str, place: Place, lists_train: bool, sources: dict[str, Source]) -> tuple[str, bool]:
        """Return the picture's split, and whether it has a label. If it has, note that in the split's source."""
        home = place.split or "train"
        given = self.labels.get(picture)
        folder_label = None if home in self.settled else place.label
        split = home
        if picture in self.splits and not (self.plain and (folder_label or home == BESIDE)):
            split = self.splits[picture].value
        elif lists_train and place.split is None and folder_label:
            return split, False

        if folder_label:
            sources[split].folder_labels[picture.rpartition("/")[0]] = folder_label
        elif given and split != BESIDE:
            sources[split].table_labels[picture] = self.class_of_label.get(label_key(given.value), given.value)
            sources[split].tables[f"{given.table.column} of {printable(given.table.path)}"] = None
        elif "." not in os.path.basename(picture) and not (self.root / picture).is_file():
            # A dead link or a closed folder may hide a class or a split. It is named with the broken files.
            return "train", True
        else:
            return split, False
        return split, True

    def _name_imagenet_classes(self, sources: dict[str, Source]) -> None:
        """ImageNet's lists give a class as its place among the sorted class folders, from 0."""
        classes = sorted(self.layout.classes)
        if not classes or not all(map(_IMAGENET_CLASS.fullmatch, classes)):
            return
        names = {str(number): name for number, name in enumerate(classes)}
        for source in sources.values():
            numbers = set(source.table_labels.values())
            if "0" in numbers and numbers <= names.keys():
                source.table_labels = {picture: names[number] for picture, number in source.table_labels.items()}

    def _report_left_out(self, left_out: dict[str, list[str]], sources: dict[str, Source], say: Say) -> None:
        documents = self.documents
        for split, pictures in left_out.items():
            example = self._shown(pictures[0])
            count = counted(len(pictures), "image")
            is_labelled = split in sources and (sources[split].folder_labels or sources[split].table_labels)
            if split in ("train", "val") and not is_labelled:
                unread = [*documents.unread_splits, *documents.unread_labels]
                causes = [self.layout.no_classes.get(split), *documents.faults[:1], *documents.hints[:2]]
                causes += [f"{printable(path)} is not a table that names them." for path in unread[:2]]
                folder = self._shown(os.path.commonpath([os.path.dirname(picture) for picture in pictures]))
                raise InputError(" ".join([f"{folder} has no class folders.", *filter(None, causes), LAYOUT]))
            if split == BESIDE:
                say(f"Not reading {count} beside the split folders, such as {example}.")
            elif is_labelled and (self.labels or self.splits):
                say(f"Warning: Leaving out {count} that no table lists or labels, such as {example}.")
            else:
                say(f"Not reading {count} without a class, such as {example}.")
        if not sources:
            raise InputError(f"{printable(self.root)} has no images with a class. {LAYOUT}")

    def _add_missing(self, sources: dict[str, Source]) -> None:
        """Rows without a picture matter only in a table that decides something, and to the splits that it decides."""
        for path, rows in self.missing.items():
            decided = [
                split
                for split, source in sources.items()
                if any(self.labels[picture].table.path == path for picture in source.table_labels)
            ]
            decided += {
                given.value: None
                for picture, given in self.splits.items()
                if given.table.path == path and given.value in sources and self._place(picture).split != given.value
            }
            for entry, line in rows if decided else ():
                sources[entry.split if entry.split in sources else decided[0]].missing.append(line)
