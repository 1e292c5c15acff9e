"""Folders of pictures, with one folder for each class."""

import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from lockstep.datasets.decoded import Decoded, decoded
from lockstep.datasets.decoding import Resize
from lockstep.datasets.display import counted, printable, to_stderr
from lockstep.datasets.images import Images, digest, hold_out
from lockstep.datasets.layout import split_folders
from lockstep.datasets.listing import children, portable
from lockstep.errors import InputError, suggest

Say = Callable[[str], object]
_LAYOUT = "Put each class's images in a folder of its own, as in cat/1.jpg and dog/2.jpg."


def image_folder(
    root: str | Path,
    size: int = 224,
    *,
    crop: float | None = None,
    interpolation: str = "bilinear",
    val_fraction: float = 0.2,
    seed: int = 42,
    skip_bad_files: bool = False,
    classes: Sequence[str] | None = None,
    only: Literal["train", "val", "test", "auto"] | None = None,
    say: Say = to_stderr,
) -> dict[str, Images]:
    """The `train`, `val` and `test` images of a folder, as far as it has them, decoded once into the cache.

    `root` holds class folders, or split folders that do. Without a validation folder, `val_fraction` of each class
    is held out by `seed`. `size`, `crop` and `interpolation` are as in `read_image`. `say` gets notes and warnings.

    To evaluate a trained model, give its `classes`, and read `only` one split. `"auto"` takes the validation folder,
    else the test folder, else every picture, under the key `all`.

    Example:
        data = image_folder("flowers", 128)
        Trainer(config, train=data["train"].tensors(transform=to_float), ...)
    """
    root, resize = Path(root).expanduser(), Resize(size, crop, interpolation)
    folders = _labelled(split_folders(root, say), say)
    wanted = _wanted(folders, only, need_train=classes is None)
    if not wanted:
        raise InputError(
            f"{printable(root)} has no {only if only != 'auto' and classes else 'train'} folder. {_LAYOUT}"
        )
    found = {split: _decode(folders[split], resize, say) for split in wanted}
    _check_files(found, skip_bad_files, say)
    names = tuple(classes) if classes is not None else _classes(found["train"])
    splits = {split: _label(entry, names, resize) for split, entry in found.items()}
    _warn_of_copies(found, say)
    if "train" in found:
        _warn_of_two_labels(found["train"], say)

    if only == "auto":
        split = wanted[-1]
        return {"all" if split == "train" else split: splits[split]}
    if "train" in splits and "val" not in folders:
        splits = splits | hold_out(splits["train"], val_fraction, seed, found["train"].rows["picture"])
    if only is not None and only not in splits:
        raise InputError(f"{printable(root)} has no {only} images. It has: {', '.join(splits)}.")
    return {split: splits[split] for split in ("train", "val", "test") if split in splits and only in (None, split)}


def _labelled(folders: dict[str, Path], say: Say) -> dict[str, Path]:
    """Leave out a split that has no class folders, such as a competition's unlabelled test images."""
    kept = {}
    for split, folder in folders.items():
        inner, images = children(folder)
        if inner:
            kept[split] = folder
        elif split == "train" or (split == "val" and images):
            raise InputError(f"{printable(folder)} has {'no class folders' if images else 'no images'}. {_LAYOUT}")
        else:
            say(f"Not reading {printable(folder)}: it has no class folders.")
    return kept


def _wanted(folders: dict[str, Path], only: str | None, need_train: bool) -> list[str]:
    """The folders to decode. The one that was asked for is last."""
    if need_train and "train" not in folders:
        return []
    if only is None:
        return [split for split in ("train", "val", "test") if split in folders]
    choices = {"auto": ["val", "test", "train"], "val": ["val", "train"]}.get(only, [only])
    chosen = [split for split in choices if split in folders][:1]
    return ["train", *chosen] if need_train and chosen != ["train"] else chosen


def _decode(folder: Path, resize: Resize, say: Say) -> Decoded:
    inner, loose = children(folder)
    entry = decoded(folder, inner, resize)
    if loose:
        say(f"Not reading the images directly in {printable(folder)} ({len(loose):,}): they have no class.")
    if empty := sorted(set(inner) - set(entry.folders)):
        say(f"Not counting {', '.join(map(printable, empty))} in {printable(folder)} as a class: no images there.")
    return entry


def _check_files(found: dict[str, Decoded], skip: bool, say: Say) -> None:
    lines = [
        f"  {printable(entry.root / file.name)}: {file.reason}" for entry in found.values() for file in entry.broken
    ]
    count = counted(len(lines), "file")
    if lines and not skip:
        fix = "Replace or remove them, or add --skip-bad-files to go on without them."
        raise InputError("\n".join([f"{count} cannot be read:", *lines, fix]))
    if lines:
        say("\n".join([f"Skipping {count} that cannot be read:", *lines]))
    for entry in found.values():
        if not entry.folders:
            raise InputError(f"{printable(entry.root)} has no readable images in class folders. {_LAYOUT}")


def _class_name(folder: str) -> str:
    return portable(os.fsencode(folder).decode("utf-8", "backslashreplace"))


def _classes(train: Decoded) -> tuple[str, ...]:
    names = sorted({_class_name(folder) for folder in train.folders})
    if len(names) < 2:
        only = train.root / train.folders[0]
        fix = f"Did you mean {printable(only)}?" if children(only)[0] else _LAYOUT
        raise InputError(f"{printable(train.root)} has only one class, {printable(only.name)}. {fix}")
    return tuple(names)


def _label(entry: Decoded, classes: tuple[str, ...], resize: Resize) -> Images:
    numbers = {name: number for number, name in enumerate(classes)}
    names = [_class_name(folder) for folder in entry.folders]
    if unknown := [printable(name) for name in names if name not in numbers]:
        raise InputError(
            f"{printable(entry.root)} has classes that the training images lack: {', '.join(unknown)}. "
            f"Rename or remove their folders. {suggest(unknown[0], map(printable, classes))}"
        )
    labels = np.array([numbers[name] for name in names], np.int64)[entry.rows["folder"]]
    fingerprint = digest(entry.rows["content"], labels, json.dumps([classes, *vars(resize).values()]))
    return Images(classes, labels, fingerprint, entry.pixels, _path=entry.path)


def _warn_of_copies(found: dict[str, Decoded], say: Say) -> None:
    for (first, seen), (second, held) in itertools.combinations(found.items(), 2):
        known = np.sort(seen.rows["picture"])
        places = np.searchsorted(known, held.rows["picture"]).clip(max=len(known) - 1)
        copies = np.flatnonzero(known[places] == held.rows["picture"])
        if len(copies):
            twin = int(np.argmax(seen.rows["picture"] == held.rows["picture"][copies[0]]))
            say(
                f"Warning: {len(copies):,} of the {len(held.rows):,} {second} images "
                f"{'is' if len(copies) == 1 else 'are'} also in {first}, which inflates the {second} score. "
                f"{printable(held.path(int(copies[0])))} is the same picture as {printable(seen.path(twin))}."
            )


def _warn_of_two_labels(entry: Decoded, say: Say) -> None:
    """As when an archive was unpacked a second time, inside its own folder."""
    order = np.argsort(entry.rows["picture"])
    pictures, folders = entry.rows["picture"][order], entry.rows["folder"][order]
    clashes = np.flatnonzero((pictures[1:] == pictures[:-1]) & (folders[1:] != folders[:-1]))
    if count := len(np.unique(pictures[clashes])):
        first, second = (printable(entry.path(int(row))) for row in sorted(order[clashes[0] : clashes[0] + 2]))
        say(f"Warning: {count:,} picture{' is' if count == 1 else 's are'} in two classes, as {first} and {second}.")
