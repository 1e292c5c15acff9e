"""Decide each picture's split and label, or refuse the data set and name the cause.

`layout.py` tells what the folders say, and `annotations.py` what the tables say. This module puts the two together.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lockstep.datasets.annotations import Annotations, line_of
from lockstep.datasets.decoding import is_other_file
from lockstep.datasets.display import Say, counted, printable
from lockstep.datasets.layout import BESIDE, Layout, Place
from lockstep.datasets.listing import Listing, list_all
from lockstep.datasets.names import SETTLE, SPLITS, split_in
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
    """Where those labels are, in words. Only the keys count, and they keep their order."""
    missing: list[str] = field(default_factory=list)
    """A line about each row whose file does not exist."""


def find_sources(root: Path, classes: Collection[str], plain: bool, say: Say) -> dict[str, Source]:
    """Return the pictures of each split.

    Args:
        classes: Those of a trained model, if there is one.
        plain: Whether the user has said, with --layout plain, that the folders are the classes as they stand.
    """
    data_set = _DataSet(root, classes, plain)
    # --layout plain answers every doubt, and so does a table with the columns file, label and split.
    if not plain and "train" not in data_set.annotations.settled:
        _refuse_doubts(data_set)

    sorter = _Sorter(data_set)
    for listing in data_set.listings:
        sorter.add_folder(listing)
    sources = dict(sorter.sources)

    _name_imagenet_classes(sources, data_set.layout.classes)
    _drop_placeholder_test_labels(sources, say)
    for split, pictures in sorter.left_out.items():
        _report_left_out(data_set, split, pictures, sources.get(split), say)
    if not sources:
        raise InputError(f"{printable(root)} has no images with a class. {LAYOUT}")
    _note_missing_pictures(data_set, sources)
    return sources


class _DataSet:
    """All that has been read from the disk: the folders with pictures, and what the folders and the tables say."""

    def __init__(self, root: Path, classes: Collection[str], plain: bool) -> None:
        self.root = root
        self.plain = plain
        all_listings = list_all(root)
        self.listings = [listing for listing in all_listings if any(self.pictures_in(listing))]
        documents = [name for listing in all_listings for name in listing.documents]
        if plain:
            documents = [name for name in documents if _is_outside_class_folders(name)]

        file_counts = {listing.folder: listing.size() for listing in self.listings}
        self.layout = Layout(file_counts, classes, plain, has_tables=bool(documents))
        self.annotations = Annotations(root, self.layout, plain)
        if documents:
            pictures = (picture for listing in self.listings for picture in self.pictures_in(listing))
            self.annotations.read(documents, pictures)

    @property
    def has_annotations(self) -> bool:
        return bool(self.annotations.labels or self.annotations.splits)

    def pictures_in(self, listing: Listing) -> Iterator[str]:
        return (name for name in listing.paths() if not is_other_file(os.path.join(self.root, name)))

    def shown(self, name: str) -> str:
        """Return a path within the data set as a message shows it."""
        return printable(self.root / name)


def _is_outside_class_folders(name: str) -> bool:
    """Return whether a file lies at the data set's top, or directly in a split folder there."""
    *folders, _ = name.split("/")
    return not folders or (len(folders) == 1 and split_in(folders[0]) is not None)


# Refusing a data set that could be read in more than one way.


def _refuse_doubts(data_set: _DataSet) -> None:
    faults = data_set.annotations.documents.faults
    if faults:
        raise InputError(faults[0])
    if data_set.layout.doubts:
        raise InputError(f"{printable(data_set.root)} {data_set.layout.doubts[0]}")
    unread = _unread_files_that_matter(data_set)
    if unread:
        raise InputError(
            f"{' and '.join(map(printable, unread[:3]))} may give the split or the labels, in a form that is not "
            f"read. If not, add --layout plain. {SETTLE}"
        )
    _refuse_labelled_folders_beside_the_splits(data_set)


def _unread_files_that_matter(data_set: _DataSet) -> list[Path]:
    """Return the files that seem to give a split or labels, and could not be read.

    One does not matter if it most likely repeats what a table says, or what the split folder of its name does.
    """
    annotations = data_set.annotations
    if annotations.splits:
        return []
    split_folders = {place.split for place in data_set.layout.places.values()}
    documents = annotations.documents
    unread = [path for path in documents.unread_splits if (split_in(path.stem) or "val") not in split_folders]
    if not annotations.labels:
        unread += documents.unread_labels
    return unread


def _refuse_labelled_folders_beside_the_splits(data_set: _DataSet) -> None:
    """Refuse to leave out a folder beside train/ and val/ whose pictures have classes."""
    annotations = data_set.annotations
    listings_by_folder = {listing.folder: listing for listing in data_set.listings}
    for listing in data_set.listings:
        is_beside = data_set.layout.places[listing.folder].split == BESIDE
        if not is_beside or _is_second_copy(listing, listings_by_folder):
            continue
        has_table_labels = any(
            name in annotations.labels and name not in annotations.splits for name in listing.paths()
        )
        is_class_folder = any(name in data_set.layout.classes for name in listing.folder.split("/"))
        if has_table_labels or is_class_folder:
            raise InputError(
                f"{data_set.shown(listing.folder)} has labelled pictures, but is in none of the split folders. Move "
                f"them to train/, val/ or test/, or add --layout plain to leave them out. {SETTLE}"
            )


def _is_second_copy(listing: Listing, listings_by_folder: dict[str, Listing]) -> bool:
    """Return whether this folder repeats one of a split, as archive/train/cat does if the data was unpacked twice."""
    parts = listing.folder.split("/")
    if not any(part.lower() in SPLITS for part in parts):
        return False
    for left_out in range(len(parts)):
        original = listings_by_folder.get("/".join(parts[:left_out] + parts[left_out + 1 :]))
        if original is not None and original.names == listing.names:
            return True
    return False


# Sorting the pictures into splits.


class _Sorter:
    """Puts each picture into the source of its split, or leaves it out."""

    def __init__(self, data_set: _DataSet) -> None:
        self.sources: dict[str, Source] = defaultdict(Source)
        self.left_out: dict[str, list[str]] = defaultdict(list)
        """By split, the pictures that have no class, or that the lists of the splits do not name."""
        self._data_set = data_set
        self._annotations = data_set.annotations
        splits = data_set.annotations.splits.values()
        self._has_train_list = not data_set.plain and any(split.value == "train" for split in splits)

    def add_folder(self, listing: Listing) -> None:
        place = self._data_set.layout.places[listing.folder]
        if place.label and not self._data_set.has_annotations:
            # The usual case: the whole folder is one class of one split, so no picture needs to be gone through.
            source = self.sources[place.split or "train"]
            source.listings.append(listing)
            source.folder_labels[listing.folder] = place.label
            return
        pictures_by_split: dict[str, set[str]] = defaultdict(set)
        for picture in self._data_set.pictures_in(listing):
            split = self._add_picture(picture, place)
            if split is not None:
                pictures_by_split[split].add(picture)
        for split, pictures in pictures_by_split.items():
            self.sources[split].listings.append(listing.only(pictures))

    def _add_picture(self, picture: str, place: Place) -> str | None:
        """Note a picture's label in the source of its split, and return that split. Return None if it is left out."""
        annotations = self._annotations
        split = place.split or "train"
        folder_label = None if split in annotations.settled else place.label

        folder_decides = self._data_set.plain and (bool(folder_label) or split == BESIDE)
        if picture in annotations.splits and not folder_decides:
            split = annotations.splits[picture].value
        elif self._has_train_list and place.split is None and folder_label:
            self.left_out[split].append(picture)  # a list names the training pictures, and this is not among them
            return None

        if folder_label:
            self.sources[split].folder_labels[picture.rpartition("/")[0]] = folder_label
            return split
        if picture in annotations.labels and split != BESIDE:
            table = annotations.labels[picture].table
            self.sources[split].table_labels[picture] = annotations.class_of(picture)
            self.sources[split].tables[f"{table.column} of {printable(table.path)}"] = None
            return split
        if "." not in os.path.basename(picture) and not (self._data_set.root / picture).is_file():
            # A dead link or a closed folder may hide a class or a split. Kept, it is named with the broken files.
            return "train"
        self.left_out[split].append(picture)
        return None


def _name_imagenet_classes(sources: dict[str, Source], class_folders: Collection[str]) -> None:
    """Turn the numbers in ImageNet's lists into class names. A number is a place among the sorted folders, from 0."""
    if not class_folders or not all(map(_IMAGENET_CLASS.fullmatch, class_folders)):
        return
    names = {str(number): name for number, name in enumerate(sorted(class_folders))}
    for source in sources.values():
        numbers = set(source.table_labels.values())
        if "0" in numbers and numbers <= names.keys():
            source.table_labels = {picture: names[number] for picture, number in source.table_labels.items()}


def _drop_placeholder_test_labels(sources: dict[str, Source], say: Say) -> None:
    """Drop the test split if a table gives all its pictures one label, as a competition's may."""
    labels = list(sources["test"].table_labels.values()) if "test" in sources else []
    if len(labels) >= 10 and len(set(labels)) == 1:
        say(f"Not reading the test images: each has the label {labels[0]!r}, which only fills the column.")
        del sources["test"]


# Telling the user what is not read.


def _report_left_out(data_set: _DataSet, split: str, pictures: list[str], source: Source | None, say: Say) -> None:
    """Say that these pictures are left out. Refuse the data set if they are all of its train or val split."""
    split_has_labels = source is not None and bool(source.folder_labels or source.table_labels)
    if split in ("train", "val") and not split_has_labels:
        raise InputError(_explain_no_classes(data_set, split, pictures))
    count = counted(len(pictures), "image")
    example = data_set.shown(pictures[0])
    if split == BESIDE:
        say(f"Not reading {count} beside the split folders, such as {example}.")
    elif split_has_labels and data_set.has_annotations:
        say(f"Warning: Leaving out {count} that no table lists or labels, such as {example}.")
    else:
        say(f"Not reading {count} without a class, such as {example}.")


def _explain_no_classes(data_set: _DataSet, split: str, pictures: list[str]) -> str:
    """Return the error message for a split without classes, with each likely cause."""
    folder = os.path.commonpath([os.path.dirname(picture) for picture in pictures])
    documents = data_set.annotations.documents
    unread = [*documents.unread_splits, *documents.unread_labels]
    sentences = [f"{data_set.shown(folder)} has no class folders."]
    if split in data_set.layout.no_classes:
        sentences.append(data_set.layout.no_classes[split])
    sentences += documents.faults[:1]
    sentences += documents.hints[:2]
    sentences += [f"{printable(path)} is not a table that names them." for path in unread[:2]]
    return " ".join([*sentences, LAYOUT])


def _note_missing_pictures(data_set: _DataSet, sources: dict[str, Source]) -> None:
    """Add each row without a picture to the `missing` of its split. Skip the tables that decide nothing."""
    for path, entries in data_set.annotations.rows_without_picture.items():
        decided = _splits_decided_by(path, data_set, sources)
        if not decided:
            continue
        for entry in entries:
            split = entry.split if entry.split in sources else decided[0]
            line = f"  {line_of(path, entry.line)}: there is no picture {printable(entry.file)}"
            sources[split].missing.append(line)


def _splits_decided_by(table: Path, data_set: _DataSet, sources: dict[str, Source]) -> list[str]:
    """Return the splits that have a label from this table, and then those that it has moved a picture into."""
    annotations = data_set.annotations
    decided = []
    for split, source in sources.items():
        if any(annotations.labels[picture].table.path == table for picture in source.table_labels):
            decided.append(split)
    for picture, annotation in annotations.splits.items():
        split = annotation.value
        is_new = annotation.table.path == table and split in sources and split not in decided
        if is_new and split != data_set.layout.place_of(picture).split:
            decided.append(split)
    return decided
