"""Tell a folder of splits from a folder of classes."""

import re
from collections.abc import Callable
from pathlib import Path

from lockstep.datasets.display import printable
from lockstep.datasets.listing import children
from lockstep.errors import InputError

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_folders(root: Path, say: Callable[[str], object]) -> dict[str, Path]:
    """The folder of each split. Without split folders, `root` itself is `train`."""
    folders, _ = children(root)
    named = [name for name in folders if name.lower() in _SPLITS]
    others = [name for name in folders if name not in named]
    # "train" is also a vehicle, and "test" an exam. They are classes if they hold pictures, as the others do.
    if len(others) >= len(named) and not any(_holds_classes(root / name) for name in named):
        _warn_of_splits_as_classes(root, folders, say)
        _warn_of_splits_in_classes(root, folders, say)
        return {"train": root}
    found: dict[str, Path] = {}
    for name in named:
        split = _SPLITS[name.lower()]
        if split in found:
            raise InputError(f"{printable(root)} has both {found[split].name}/ and {name}/. Keep only one of them.")
        found[split] = root / name
    if others:
        say(f"Not reading {', '.join(map(printable, others))} in {printable(root)}: only {', '.join(named)} hold data.")
    return found


def _warn_of_splits_as_classes(root: Path, folders: list[str], say: Callable[[str], object]) -> None:
    """With names such as seg_train and seg_test, a model would learn to tell the splits apart."""
    hinted = {name: _SPLITS[word] for name in folders for word in _words(name) if word in _SPLITS}
    if "train" in hinted.values() and len(set(hinted.values())) > 1 and 2 * len(hinted) >= len(folders):
        say(
            f"Warning: {', '.join(map(printable, hinted))} in {printable(root)} are read as classes. "
            "If they are splits, name them train, val and test, each with one folder for each class."
        )


def _warn_of_splits_in_classes(root: Path, folders: list[str], say: Callable[[str], object]) -> None:
    def splits_in(name: str) -> set[str]:
        return {_SPLITS[inner.lower()] for inner in children(root / name)[0] if inner.lower() in _SPLITS}

    if folders and all(len(splits_in(name)) > 1 for name in folders):
        say(
            f"Warning: Each class in {printable(root)} has split folders, and all of them are read as training images. "
            "To keep them apart, put the splits outside and the classes inside, as in train/cat and test/cat."
        )


def _words(name: str) -> list[str]:
    """`seg_train`, `SegTrain` and `trainset` all have the word train."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [re.sub("(dataset|set|data|images|imgs)$", "", word) for word in words]


def _holds_classes(folder: Path) -> bool:
    folders, images = children(folder)
    return len(folders) > len(images)
