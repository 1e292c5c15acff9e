"""Tell a folder of splits from a folder of classes, and warn where folders are unlikely to be the classes."""

import os
import re
from collections import defaultdict
from pathlib import Path

from lockstep.datasets.display import Say, printable
from lockstep.datasets.filetypes import Kind, kind_of
from lockstep.datasets.listing import Listing, children, folders_with_pictures
from lockstep.datasets.names import SPLITS, split_in, words
from lockstep.datasets.tables import has_label_heading, tables_in
from lockstep.errors import InputError

_NOT_A_CLASS = re.compile(r"(jpeg)?(images?|imgs?)[\W\d_]*|(.*[\W_])?(part|fold|batch|shard)[\W_]*\d+", re.IGNORECASE)


def split_folders(root: Path, say: Say) -> dict[str, Path]:
    """The folder of each split. Without split folders, `root` itself is `train`."""
    folders, _ = children(root)
    named = [name for name in folders if name.lower() in SPLITS]
    others = [name for name in folders if name not in named]
    # "train" is also a vehicle, and "test" an exam. They are classes if they hold pictures, as the others do.
    if len(others) >= len(named) and not any(_holds_classes(root / name) for name in named):
        if splits := _splits_beside_a_table(root, folders):
            return splits
        _warn_of_splits_as_classes(root, folders, say)
        _warn_of_splits_in_classes(root, folders, say)
        return {"train": root}
    found: dict[str, Path] = {}
    for name in named:
        split = SPLITS[name.lower()]
        if split in found:
            raise InputError(f"{printable(root)} has both {found[split].name}/ and {name}/. Keep only one of them.")
        found[split] = root / name
    if others:
        say(f"Not reading {', '.join(map(printable, others))} in {printable(root)}: only {', '.join(named)} hold data.")
    return found


def warn_of_doubtful_classes(root: Path, classes: list[str], listings: list[Listing], say: Say) -> None:
    """`classes` are the folders in `root` that are about to be trained on."""
    if doubtful := [name for name in classes if _NOT_A_CLASS.fullmatch(name)]:
        say(
            f"Warning: The folders in {printable(root)} are read as the classes, but {printable(doubtful[0])} does not "
            "look like one. Give the folder that has the class folders, or the pictures and a table of their labels."
        )
    places = defaultdict(list)
    for listing in listings:
        if any(kind_of(name) is Kind.IMAGE for name in listing.names.split("\0")):
            places[listing.folder.partition("/")[0]].append(listing.folder)
    for name, inner in places.items():
        # Folders named by a date or a number sort one class's pictures. Split folders have a warning of their own.
        leaves = [os.path.basename(folder).lower() for folder in inner]
        if name not in inner and sum(any(map(str.isalpha, leaf)) and leaf not in SPLITS for leaf in leaves) > 1:
            say(
                f"Warning: {printable(inner[0])} and {printable(inner[1])} in {printable(root)} are read as one class, "
                f"{printable(name)}. If the inner folders are the classes, move them up a level."
            )
            return


def _splits_beside_a_table(root: Path, folders: list[str]) -> dict[str, Path]:
    """Competitions ship train_images/, test_images/ and train.csv. Without the table, such names may be classes."""
    named = {name: split for name in folders if len(words(name)) == 1 and (split := split_in(name))}
    if "train" not in named.values() or len(named) < 2 or not any(map(has_label_heading, tables_in(root, ()))):
        return {}
    used = folders_with_pictures(root, limit=None)
    splits = {named[name]: root / name for name in used if name in named}
    return splits if len(splits) == len(used) else {}


def _warn_of_splits_as_classes(root: Path, folders: list[str], say: Say) -> None:
    """With names such as seg_train and seg_test, a model would learn to tell the splits apart."""
    hinted = {name: SPLITS[word] for name in folders for word in words(name) if word in SPLITS}
    if "train" in hinted.values() and len(set(hinted.values())) > 1 and 2 * len(hinted) >= len(folders):
        say(
            f"Warning: {', '.join(map(printable, hinted))} in {printable(root)} are read as classes. "
            "If they are splits, name them train, val and test, each with one folder for each class."
        )


def _warn_of_splits_in_classes(root: Path, folders: list[str], say: Say) -> None:
    def splits_in(name: str) -> set[str]:
        return {SPLITS[inner.lower()] for inner in children(root / name)[0] if inner.lower() in SPLITS}

    if folders and all(len(splits_in(name)) > 1 for name in folders):
        say(
            f"Warning: Each class in {printable(root)} has split folders, and all of them are read as training images. "
            "To keep them apart, put the splits outside and the classes inside, as in train/cat and test/cat."
        )


def _holds_classes(folder: Path) -> bool:
    folders, images = children(folder)
    return len(folders) > len(images)
