"""What the folders of an image data set say about each picture's split and class. Nothing here reads the disk."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lockstep.datasets.display import printable
from lockstep.datasets.listing import portable
from lockstep.datasets.names import PLAIN, SETTLE, SPLITS, split_in, words

BESIDE = "beside"
"""The split of a folder that lies beside the split folders, and is none of them."""

_NOT_A_CLASS = re.compile(r"(jpeg)?(images?|imgs?)[\W\d_]*|(.*[\W_])?(part|fold|batch|shard)[\W_]*\d+", re.IGNORECASE)
_NO_LABELS = re.compile(r"unlabell?ed|unsorted|pred(ict|ictions?)?|holdout", re.IGNORECASE)


class Place(NamedTuple):
    """What a picture's folders say about it. None where they say nothing."""

    split: str | None
    label: str | None


class Layout:
    """The place of each folder that has pictures. Folders are paths within the data set, and "" is its top.

    With `plain`, no folder is looked through, and the folders inside a class are never splits.
    """

    def __init__(self, counts: Mapping[str, int], classes: Collection[str], plain: bool, has_tables: bool) -> None:
        self.places = dict.fromkeys(counts, Place(BESIDE, None))
        self.classes = set(classes)
        """Those of a trained model, or else the names of the training class folders."""
        self.doubts: list[str] = []
        """Why these places may be wrong. Only a table of every picture's label and split answers that."""
        self.no_classes: dict[str, str] = {}
        """For a split whose folders are not its classes, the reason."""
        self._counts = counts
        self._plain = plain
        self._has_tables = has_tables
        self._children: dict[str, set[str]] = defaultdict(set)
        for folder in counts:
            while folder:
                folder, name = os.path.split(folder)
                self._children[folder].add(name)

        top = self._look_through("", stop_at_splits=True)
        split_folders = self._split_folders(top)
        if not split_folders:
            self._place_classes(top, None)
        for name, split in sorted(split_folders.items(), key=lambda item: item[1] != "train"):
            self._place_classes(os.path.join(top, name), split)

    def place_of(self, picture: str) -> Place:
        """Return the place of the folder that a picture lies in."""
        return self.places[picture.rpartition("/")[0]]

    def _below(self, folder: str) -> list[str]:
        """Return the folders with pictures at or below this one."""
        found = [folder] if folder in self._counts else []
        for name in sorted(self._children[folder]):
            found += self._below(os.path.join(folder, name))
        return found

    def _holds_folders(self, folder: str) -> bool:
        return len(self._children[folder]) > self._counts.get(folder, 0)

    def _look_through(self, folder: str, stop_at_splits: bool = False) -> str:
        """Go down through folders that only wrap another. A stray picture, such as a preview, does not count."""
        while len(self._children[folder]) == 1 and not self._plain:
            (name,) = self._children[folder]
            inner = os.path.join(folder, name)
            if _class_name(name) in self.classes or (stop_at_splits and name.lower() in SPLITS):
                break
            if len(self._children[inner]) <= self._counts.get(folder, 0):
                break
            folder = inner
        return folder

    def _split_folders(self, top: str) -> dict[str, str]:
        """Return the split of each folder in `top` that is one."""
        names = sorted(self._children[top])
        exact = {name: SPLITS[name.lower()] for name in names if name.lower() in SPLITS}
        split_of = {name: split_in(name) for name in names}
        hinted = {name: split for name, split in split_of.items() if split}
        nested = {name for name in hinted if self._holds_folders(os.path.join(top, name))}
        # "train" is also a vehicle, and "test" an exam. They are classes if they hold pictures, as most others do.
        exact_are_splits = 2 * len(exact) > len(names) or bool(nested & exact.keys())
        is_pair = "train" in hinted.values() and len(set(hinted.values())) > 1
        if self._plain:
            only_splits = all(map(_is_only_a_split, names))
            if exact_are_splits:
                return exact
            return hinted if is_pair and only_splits and self._has_tables else {}
        hinted_are_splits = is_pair and (len(nested) > 1 or 2 * len(hinted) > len(names))
        if not exact_are_splits and not hinted_are_splits:
            return {}

        first: dict[str, str] = {}
        for name, split in hinted.items():
            if first.setdefault(split, name) != name:
                both = f"both {printable(first[split])}/ and {printable(name)}/"
                self.doubts.append(f"has {both}, which could each be the {split} split. Keep only one. {SETTLE}")
        return hinted

    def _place_classes(self, folder: str, split: str | None) -> None:
        for inner in self._below(folder):
            self.places[inner] = Place(split, None)
        folder = self._look_through(folder)
        names = sorted(self._children[folder])
        unknown = [name for name in names if _class_name(name) not in self.classes]
        # One folder alone only holds the pictures, as test/unknown does. Validation may well have a single class.
        if len(names) == 1 and unknown and (split != "val" or self._has_tables):
            self.no_classes[split or "train"] = f"{printable(names[0])}/ would be only one class."
            return
        containers = [name for name in unknown if _NOT_A_CLASS.fullmatch(name)]
        if containers and not self._plain:
            self.no_classes[split or "train"] = f"{printable(containers[0])}/ does not look like a class. {PLAIN}"
            return

        # Beside a class "train", "test" may be one too. Alone it more likely holds pictures that have no labels.
        splits = {SPLITS.get(name.lower()) for name in names}
        for name in unknown:
            is_split = SPLITS.get(name.lower()) in ("val", "test") and "train" not in splits
            if is_split or _NO_LABELS.fullmatch(name):
                self.doubts.append(f"has {printable(name)}/ among its class folders. {PLAIN} {SETTLE}")
        for name in names:
            self._place_class(os.path.join(folder, name), split, is_known=name not in unknown)
        if split in (None, "train"):
            self.classes.update(map(_class_name, names))

    def _place_class(self, folder: str, split: str | None, is_known: bool) -> None:
        label = _class_name(os.path.basename(folder))
        divides = split in (None, "train") and not self._plain
        named = []
        has_splits = False
        for inner in self._below(folder):
            parts = inner[len(folder) :].lower().split("/")
            inner_split = next((SPLITS[part] for part in parts if part in SPLITS), None) if divides else None
            self.places[inner] = Place(inner_split or split, label)
            if inner_split:
                has_splits = True
            elif any(map(str.isalpha, parts[-1])):  # Folders named by a date or a number only sort the pictures.
                named.append(inner)

        if is_known or not named:
            return
        leaves = [os.path.basename(inner) for inner in named]
        fix = f"If all of {printable(folder)}/ is training images of one class, add --layout plain. {SETTLE}"
        if len(named) > 1 and folder not in self._counts and not all(map(_NOT_A_CLASS.fullmatch, leaves)):
            self.doubts.append(f"has {printable(named[0])}/ and {printable(named[1])}/, which could be classes. {fix}")
        elif has_splits or (divides and any(map(_is_only_a_split, leaves))):
            self.doubts.append(f"has {printable(named[0])}/, which could be a class or a split of its own. {fix}")


def _is_only_a_split(name: str) -> bool:
    """Return whether a name is one word that means a split, as `Train` and `trainset` are, and `seg_train` is not."""
    return split_in(name) is not None and len(words(name)) == 1


def _class_name(folder: str) -> str:
    return portable(os.fsencode(folder).decode("utf-8", "backslashreplace"))
