"""Decide which files make up each split, and whether folders or a table give their labels."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from lockstep.datasets.decoding import is_other_file
from lockstep.datasets.display import Say, counted, printable
from lockstep.datasets.layout import split_folders
from lockstep.datasets.listing import Listing, children, folders_with_pictures, list_all
from lockstep.datasets.matching import Index, Label, Matches, Picture, match
from lockstep.datasets.names import label_key
from lockstep.datasets.tables import has_label_heading, tables_in
from lockstep.errors import InputError

LAYOUT = (
    "Put each class's images in a folder of its own, as in cat/1.jpg and dog/2.jpg, "
    "or put a CSV table with the columns file and label beside them."
)


@dataclass(frozen=True)
class Source:
    folder: Path
    labels: dict[str, str] | None = None
    """From tables, by path within the folder. None if the class folders give the labels."""
    listings: list[Listing] = field(default_factory=list)
    """The files that have such a label."""
    tables: str = ""
    missing: list[str] = field(default_factory=list)
    """A line about each row whose file does not exist."""


def find_sources(root: Path, classes: Collection[str] | None, say: Say) -> dict[str, Source]:
    """Class folders give the labels wherever there are some. Tables give those of the other splits."""
    folders = split_folders(root, say)
    inner = {split: folders_with_pictures(folder) for split, folder in folders.items()}
    if classes is None:
        classes = children(folders["train"])[0] if len(inner.get("train", ())) > 1 else ()
    unlabelled = [split for split, names in inner.items() if len(names) < 2 and not set(names) & set(classes)]

    places = {root: None} | {folder: split for split, folder in folders.items() if folder != root}
    paths = {path: split for place, split in places.items() for path in tables_in(place, children(place)[1])}
    if not unlabelled:
        paths = {path: split for path, split in paths.items() if has_label_heading(path)}
    listings = {split: list_all(folder) for split, folder in folders.items() if paths}
    pictures = [
        Picture(split, name)
        for split, listed in listings.items()
        for listing in listed
        for name in listing.paths()
        if not is_other_file(os.path.join(folders[split], name))
    ]
    matches = match(paths, Index(folders, pictures), classes)

    sources: dict[str, Source] = {}
    for split, folder in folders.items():
        labels = {picture.name: label for picture, label in matches.labels.items() if picture.home == split}
        if split not in unlabelled:
            headed = {name: label for name, label in labels.items() if not label.table.guessed}
            _warn_of_unused_table(split, folder, headed, say)
            found = {split: Source(folder)}
        elif labels and split not in matches.conflicts:
            unlisted = [picture.name for picture in pictures if picture.home == split and picture.name not in labels]
            _warn_of_unlisted(folder, unlisted, matches.problems.get(split), say)
            found = _from_tables(split, folder, labels, listings[split], matches)
        else:
            found = _without_table(split, folder, matches.problems.get(split), list(paths), say)
        if twice := found.keys() & sources.keys():
            raise InputError(f"{printable(root)} has {twice.pop()} images in a folder and in a table. Keep only one.")
        sources |= found
    return sources


def _from_tables(
    home: str, folder: Path, labels: dict[str, Label], listings: list[Listing], matches: Matches
) -> dict[str, Source]:
    """Tables may divide the training folder into splits."""
    splits: dict[str, dict[str, Label]] = defaultdict(dict)
    for name, label in labels.items():
        splits[(label.split or home) if home == "train" else home][name] = label
    sources = {}
    for split, own in splits.items():
        tables = {label.table.path: label.table for label in own.values()}.values()
        sources[split] = Source(
            folder,
            {name: label.text for name, label in own.items()},
            [kept for listing in listings if (kept := listing.only(own))],
            " and ".join(f"{table.column} of {printable(table.path)}" for table in tables),
            matches.missing[split],
        )
    return sources


def _without_table(split: str, folder: Path, problem: str | None, tables: list[Path], say: Say) -> dict[str, Source]:
    """Test images may have no labels, as in a competition. They are left out."""
    inner, images = children(folder)
    if inner and not problem and not (split == "test" and [name.lower() for name in inner] == ["images"]):
        return {split: Source(folder)}
    if split == "train" or (split == "val" and (images or inner)):
        cause = "no class folders" if images else "no images"
        if images and (unused := [path for path in tables if path.suffix.lower() != ".txt"]):
            cause += f", and {printable(unused[0])} names none of its images, such as {printable(images[0])}"
        raise InputError(problem or f"{printable(folder)} has {cause}. {LAYOUT}")
    say(f"Not reading {printable(folder)}: it has no class folders. {problem or ''}".rstrip())
    return {}


def _warn_of_unlisted(folder: Path, names: list[str], problem: str | None, say: Say) -> None:
    if names:
        say(
            f"Warning: Leaving out {counted(len(names), 'image')} that no table gives a label, "
            f"such as {printable(folder / names[0])}. {problem or ''}".rstrip()
        )


def _warn_of_unused_table(split: str, folder: Path, labels: dict[str, Label], say: Say) -> None:
    """The folders may be only the parts of a download, or the table may hold the official splits."""
    pairs = {(name.partition("/")[0], label_key(label.text)): label for name, label in labels.items() if "/" in name}
    renames = len(pairs) == len({name for name, _ in pairs}) == len({text for _, text in pairs})
    differing = [label for label in labels.values() if label.split not in (None, split)]
    if differing or not renames:
        table = (differing or list(pairs.values()))[0].table
        say(
            f"Warning: The folders in {printable(folder)} are read as the classes, but {printable(table.path)} gives "
            f"other {'labels' if not renames else 'splits'}. To use the table, move those folders into one new folder."
        )
