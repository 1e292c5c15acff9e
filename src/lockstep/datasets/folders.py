"""Folders of pictures, labelled by class folders or by a table."""

import difflib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from lockstep.datasets.decoded import Decoded, decoded
from lockstep.datasets.decoding import Resize
from lockstep.datasets.display import Say, counted, printable, to_stderr
from lockstep.datasets.images import Images, digest, hold_out
from lockstep.datasets.layout import warn_of_doubtful_classes
from lockstep.datasets.listing import children, list_folders, portable
from lockstep.datasets.names import label_key
from lockstep.datasets.sources import LAYOUT, Source, find_sources
from lockstep.errors import InputError

_MAX_MISSING_SHOWN = 20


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

    `root` holds class folders, or pictures and a table of their labels, or split folders that do. Without validation
    images, `val_fraction` of each class is held out by `seed`. `size`, `crop` and `interpolation` are as in
    `read_image`. `say` gets notes and warnings.

    To evaluate a trained model, give its `classes`, and read `only` one split. `"auto"` takes the validation folder,
    else the test folder, else every picture, under the key `all`.

    Example:
        data = image_folder("flowers", 128)
        Trainer(config, train=data["train"].tensors(transform=to_float), ...)
    """
    root, resize = Path(root).expanduser(), Resize(size, crop, interpolation)
    sources = find_sources(root, classes, say)
    wanted = _wanted(sources, only, need_train=classes is None)
    if not wanted:
        raise InputError(f"{printable(root)} has no {only if only != 'auto' and classes else 'train'} folder. {LAYOUT}")
    # Training does not need the test images, so a faulty table of them does not stop it.
    optional = ["test"] if only is None and "test" in sources and sources["test"].labels else []
    found = {split: _decode(split, sources[split], resize, say) for split in wanted if split not in optional}
    _check_files(found, sources, skip_bad_files, say)
    names = tuple(classes) if classes is not None else _classes(found["train"], sources["train"], say)
    splits = {split: _label(entry, sources[split], names, resize) for split, entry in found.items()}
    for split in optional:
        entry = _decode(split, sources[split], resize, say)
        try:
            _check_files({split: entry}, sources, skip_bad_files, say)
            splits[split], found[split] = _label(entry, sources[split], names, resize), entry
        except InputError as error:
            say(f"Warning: Leaving out the test images. {error}")
    _warn_of_copies(found, say)
    if "train" in found:
        _warn_of_two_labels(found["train"], splits["train"].labels, say)

    if only == "auto":
        split = wanted[-1]
        return {"all" if split == "train" else split: splits[split]}
    if "train" in splits and "val" not in sources:
        splits = splits | hold_out(splits["train"], val_fraction, seed, found["train"].rows["picture"])
    if only is not None and only not in splits:
        raise InputError(f"{printable(root)} has no {only} images. It has: {', '.join(splits)}.")
    return {split: splits[split] for split in ("train", "val", "test") if split in splits and only in (None, split)}


def _wanted(folders: dict[str, Source], only: str | None, need_train: bool) -> list[str]:
    """The folders to decode. The one that was asked for is last."""
    if need_train and "train" not in folders:
        return []
    if only is None:
        return [split for split in ("train", "val", "test") if split in folders]
    choices = {"auto": ["val", "test", "train"], "val": ["val", "train"]}.get(only, [only])
    chosen = [split for split in choices if split in folders][:1]
    return ["train", *chosen] if need_train and chosen != ["train"] else chosen


def _decode(split: str, source: Source, resize: Resize, say: Say) -> Decoded:
    folder = source.folder
    if source.labels is not None:
        say(f"The {split} labels are from {source.tables}.")
        return decoded(folder, source.listings, resize, part=f"\0{split}")
    inner, loose = children(folder)
    listings = list_folders(folder, inner)
    entry = decoded(folder, listings, resize)
    if loose:
        say(f"Not reading the images directly in {printable(folder)} ({len(loose):,}): they have no class.")
    if empty := sorted(set(inner) - set(entry.folders)):
        say(f"Not counting {', '.join(map(printable, empty))} in {printable(folder)} as a class: no images there.")
    if split == "train":
        warn_of_doubtful_classes(folder, entry.folders, listings, say)
    return entry


def _check_files(found: dict[str, Decoded], sources: dict[str, Source], skip: bool, say: Say) -> None:
    broken = [
        f"  {printable(entry.root / file.name)}: {file.reason}" for entry in found.values() for file in entry.broken
    ]
    missing = [line for split in found for line in sources[split].missing]
    count, lines = counted(len(broken) + len(missing), "file"), broken + missing[:_MAX_MISSING_SHOWN]
    if len(missing) > _MAX_MISSING_SHOWN:
        lines.append(f"  and {counted(len(missing) - _MAX_MISSING_SHOWN, 'more row')} with no picture")
    if lines and not skip:
        fix = "Replace or remove them, or add --skip-bad-files to go on without them."
        raise InputError("\n".join([f"{count} cannot be read:", *lines, fix]))
    if lines:
        say("\n".join([f"Skipping {count} that cannot be read:", *lines]))
    for entry in found.values():
        if not entry.folders:
            raise InputError(f"{printable(entry.root)} has no readable images in class folders. {LAYOUT}")


def _class_name(folder: str) -> str:
    return portable(os.fsencode(folder).decode("utf-8", "backslashreplace"))


def _classes(train: Decoded, source: Source, say: Say) -> tuple[str, ...]:
    if source.labels is not None:
        return _table_classes(_table_labels(train, source.labels), source.tables, say)
    names = sorted({_class_name(folder) for folder in train.folders})
    if len(names) < 2:
        only = train.root / train.folders[0]
        fix = f"Did you mean {printable(only)}?" if children(only)[0] else LAYOUT
        raise InputError(f"{printable(train.root)} has only one class, {printable(only.name)}. {fix}")
    _warn_of_like_names(names, printable(train.root), say)
    return tuple(names)


def _warn_of_like_names(classes: Iterable[str], where: str, say: Say) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        if (twin := seen.setdefault(re.sub(r"(?<!\d)[\s._]|(?<=\w)-(?=\w)", "", label_key(name)), name)) != name:
            say(
                f"Warning: {twin!r} and {name!r} in {where} are read as two classes. If they are one, spell them alike."
            )
            return


def _table_labels(entry: Decoded, labels: dict[str, str]) -> list[str]:
    return [portable(labels[entry.name(row)]) for row in range(len(entry.rows))]


def _table_classes(labels: list[str], tables: str, say: Say) -> tuple[str, ...]:
    """Numbers are in numeric order, so that with labels from 0 a model's output k is class k."""
    spellings: dict[str, str] = {}
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        if (usual := spellings.setdefault(label_key(label), label)) != label and not label[-1].isdigit():
            say(f"Reading the label {label!r} as {usual!r}.")
    if len(spellings) < 2:
        raise InputError(f"There is only one class, {labels[0]!r}, in {tables}. A classifier needs two or more.")
    _warn_of_like_names(spellings.values(), tables, say)
    for key, label in spellings.items():
        parts = re.split(r"[\s,]+", key)
        if re.search(r"[|;]|^[\[{]", key) or (len(parts) > 1 and all(part in spellings for part in parts)):
            say(f"Warning: {label!r} in {tables} looks like several labels, and is read as a class of its own.")
            break
    if all(re.fullmatch(r"-?\d{1,30}", key) for key in spellings):
        return tuple(sorted(spellings, key=int))
    return tuple(sorted(spellings.values()))


def _label(entry: Decoded, source: Source, classes: tuple[str, ...], resize: Resize) -> Images:
    numbers = {name: number for number, name in enumerate(classes)}
    if source.labels is None:
        names, rows = [_class_name(folder) for folder in entry.folders], entry.rows["folder"]
        where, fix = printable(entry.root), "Rename or remove their folders."
    else:
        names, rows = _table_labels(entry, source.labels), np.arange(len(entry.rows))
        where, fix = f"The {source.tables}", "Write them as the training classes are written, or remove their rows."
        keys = Counter(map(label_key, classes))
        alike = {label_key(name): number for name, number in numbers.items() if keys[label_key(name)] == 1}
        numbers = {name: alike[label_key(name)] for name in set(names) if label_key(name) in alike} | numbers
    if unknown := list(dict.fromkeys(printable(name) for name in names if name not in numbers)):
        raise InputError(
            f"{where} has classes that the training images lack: {_first_few(unknown)}. {fix} "
            + _class_hint(unknown[0], list(map(printable, classes)))
        )
    labels = np.array([numbers[name] for name in names], np.int64)[rows]
    fingerprint = digest(entry.rows["content"], labels, json.dumps([classes, *vars(resize).values()]))
    return Images(classes, labels, fingerprint, entry.pixels, _path=entry.path)


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def _class_hint(name: str, classes: list[str]) -> str:
    nearest = difflib.get_close_matches(name, classes, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The training classes are {_first_few(classes)}."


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


def _warn_of_two_labels(entry: Decoded, labels: np.ndarray, say: Say) -> None:
    """As when an archive was unpacked a second time, inside its own folder."""
    order = np.argsort(entry.rows["picture"])
    pictures, labels = entry.rows["picture"][order], labels[order]
    clashes = np.flatnonzero((pictures[1:] == pictures[:-1]) & (labels[1:] != labels[:-1]))
    if count := len(np.unique(pictures[clashes])):
        first, second = (printable(entry.path(int(row))) for row in sorted(order[clashes[0] : clashes[0] + 2]))
        say(f"Warning: {count:,} picture{' is' if count == 1 else 's are'} in two classes, as {first} and {second}.")
