"""Folders of pictures, labelled by class folders or by a table."""

import difflib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from lockstep.datasets.decoded import Decoded, decoded
from lockstep.datasets.decoding import Resize
from lockstep.datasets.display import Say, counted, printable, to_stderr
from lockstep.datasets.images import Images, digest, hold_out, hold_out_by_content
from lockstep.datasets.names import PLAIN, is_whole_number, label_key, spelled_alike
from lockstep.datasets.sources import LAYOUT, Source, find_sources
from lockstep.errors import InputError
from lockstep.text import listed

_MAX_MISSING_SHOWN = 20


def image_folder(
    root: str | Path,
    size: int = 224,
    *,
    crop: float | None = None,
    interpolation: str = "bilinear",
    val_fraction: float = 0.2,
    seed: int = 42,
    split_by: Literal["content", "position"] = "content",
    layout: Literal["auto", "plain"] = "auto",
    skip_bad_files: bool = False,
    classes: Sequence[str] | None = None,
    only: Literal["train", "val", "test", "auto"] | None = None,
    say: Say = to_stderr,
) -> dict[str, Images]:
    """Return the `train`, `val` and `test` images of a folder, as far as it has them, decoded once into the cache.

    Folders, tables and lists in `root` give the labels and the splits. Where they leave a doubt, `InputError` names
    it. `layout="plain"` answers that the class folders, or the labels of a table, are right as they stand.
    `size`, `crop` and `interpolation` are as in `read_image`. `say` gets notes and warnings.

    Without validation images, about `val_fraction` of the pictures are held out. Each picture's own pixels and `seed`
    decide its side, and a copy of a scored picture is not trained on. `split_by="position"` holds out exactly that
    share of each class, but then any change to the folder moves other pictures, and copies in other splits stay.

    To evaluate a trained model, give its `classes`, and read `only` one split. `"auto"` takes the validation images,
    else the test images, else every picture, under the key `all`.

    Example:
        data = image_folder("flowers", 128)
        Trainer(config, train=data["train"].tensors(transform=to_float), ...)
    """
    if split_by not in ("content", "position") or layout not in ("auto", "plain"):
        raise InputError(f"Give split_by as content or position, and layout as auto or plain: not {split_by, layout}.")
    root = Path(root).expanduser()
    resize = Resize(size, crop, interpolation)
    plain = layout == "plain"
    sources = find_sources(root, classes or (), plain, say)
    wanted = _wanted(sources, only, need_train=classes is None)
    if not wanted:
        missing = only if only not in (None, "auto") and classes else "train"
        raise InputError(f"{printable(root)} has no {missing} images. {LAYOUT}")

    found = {}
    for split in wanted:
        if sources[split].tables:
            say(f"The {split} labels are from {' and '.join(sources[split].tables)}.")
        found[split] = decoded(root, sources[split].listings, resize, part=split)
    # Training does not need the test images. So a plain layout leaves them out where their table has a fault.
    optional = "test" if plain and only is None and "test" in found and sources["test"].tables else None
    _check_files({split: found[split] for split in found if split != optional}, sources, skip_bad_files, say)
    names = tuple(classes) if classes is not None else _classes(root, found["train"], sources["train"], plain, say)
    splits = {}
    for split, entry in found.items():
        try:
            if split == optional:
                _check_files({split: entry}, sources, skip_bad_files, say)
            splits[split] = _label(split, entry, sources[split], names, resize)
        except InputError as error:
            if split != optional:
                raise
            say(f"Not reading the test images. {error}")
    if not plain:
        _check_scale(list(found.values()))
    if classes is None:
        _check_two_labels(splits["train"], plain, say)

    if only == "auto":
        return {"all" if wanted[-1] == "train" else wanted[-1]: splits[wanted[-1]]}
    if "train" in splits and split_by == "content":
        splits |= _split_by_content(splits, 0 if "val" in sources else val_fraction, seed, classes is None, say)
    elif "train" in splits and "val" not in sources:
        splits |= hold_out(splits["train"], val_fraction, seed, found["train"].rows["resized"])
    if only is not None and only not in splits:
        raise InputError(f"{printable(root)} has no {only} images. It has: {', '.join(splits)}.")
    return {split: splits[split] for split in ("train", "val", "test") if split in splits and only in (None, split)}


def _wanted(sources: dict[str, Source], only: str | None, need_train: bool) -> list[str]:
    """Return the splits to decode. The one that was asked for is last."""
    if need_train and "train" not in sources:
        return []
    if only is None or (only == "train" and only in sources):
        return [split for split in ("train", "val", "test") if split in sources]
    choices = {"auto": ["val", "test", "train"], "val": ["val", "train"]}.get(only, [only])
    chosen = [split for split in choices if split in sources][:1]
    if chosen == ["train"] and "test" in sources:  # Copies of test pictures are not held out either.
        return ["train", "test"]
    return ["train", *chosen] if need_train and chosen != ["train"] else chosen


def _check_files(found: dict[str, Decoded], sources: dict[str, Source], skip: bool, say: Say) -> None:
    broken = [
        f"  {printable(entry.root / file.name)}: {file.reason}" for entry in found.values() for file in entry.broken
    ]
    missing = [line for split in found for line in sources[split].missing]
    count = counted(len(broken) + len(missing), "file")
    lines = broken + missing[:_MAX_MISSING_SHOWN]
    if len(missing) > _MAX_MISSING_SHOWN:
        lines.append(f"  and {counted(len(missing) - _MAX_MISSING_SHOWN, 'more row')} with no picture")
    if lines and not skip:
        fix = "Replace or remove them, or add --skip-bad-files to go on without them."
        raise InputError("\n".join([f"{count} cannot be read:", *lines, fix]))
    if lines:
        say("\n".join([f"Skipping {count} that cannot be read:", *lines]))
    for split, entry in found.items():
        if not entry.folders:
            raise InputError(f"{printable(entry.root)} has no readable {split} images. {LAYOUT}")


def _check_scale(entries: list[Decoded]) -> None:
    """Refuse pictures of more than 8 bits that were scaled to different values for white.

    Scaled to different whites, a dim picture would become brighter than a bright one.
    """
    examples: dict[float, Path] = {}
    for entry in entries:
        whites, rows = np.unique(entry.rows["white"], return_index=True)
        examples |= {white: entry.path(row) for white, row in zip(whites, rows, strict=True) if white}
    if len(examples) > 1:
        dim = min(examples)
        bright = max(examples)
        raise InputError(
            f"{printable(examples[dim])} has values up to {dim:g}, and {printable(examples[bright])} up to {bright:g}. "
            "Floating-point and 32-bit files do not say which value is white. "
            "Save them all on one scale: as 16-bit files, or as floats from 0 to 1."
        )


def _labels_by_row(entry: Decoded, source: Source) -> tuple[list[str], np.ndarray]:
    """Return labels, and for each picture its index among them."""
    if not source.table_labels:
        return [source.folder_labels[folder] for folder in entry.folders], entry.rows["folder"]
    names = map(entry.name, range(len(entry.rows)))
    labels = [source.table_labels.get(name) or source.folder_labels[name.rpartition("/")[0]] for name in names]
    return labels, np.arange(len(labels))


def _classes(root: Path, train: Decoded, source: Source, plain: bool, say: Say) -> tuple[str, ...]:
    where = printable(root) if source.folder_labels else " and ".join(source.tables)
    if source.folder_labels:
        classes = sorted({source.folder_labels[folder] for folder in train.folders if folder in source.folder_labels})
    else:
        classes = _table_classes(_labels_by_row(train, source)[0], say)
    if len(classes) < 2:
        raise InputError(
            f"There is only one class, {listed(classes, 1)!r}, in {where}. A classifier needs two or more."
        )
    twins = None if plain else spelled_alike(classes)
    if twins:
        raise InputError(f"{twins[0]!r} and {twins[1]!r} in {where} may be one class. If so, spell them alike. {PLAIN}")
    return tuple(classes)


def _table_classes(labels: list[str], say: Say) -> list[str]:
    """Return the classes of a table's labels, in order.

    Numbers are in numeric order, so that with labels from 0 a model's output k is class k.
    """
    spellings: dict[str, str] = {}
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        usual = spellings.setdefault(label_key(label), label)
        if usual != label and not label[-1].isdigit():
            say(f"Reading the label {label!r} as {usual!r}.")
    if all(map(is_whole_number, spellings)):
        return sorted(spellings, key=int)
    return sorted(spellings.values())


def _label(split: str, entry: Decoded, source: Source, classes: tuple[str, ...], resize: Resize) -> Images:
    names, rows = _labels_by_row(entry, source)
    numbers = {name: number for number, name in enumerate(classes)}
    where = f"The {split} split of {printable(entry.root)}"
    fix = "Rename or remove their folders."
    if source.table_labels:
        where = f"The {' and '.join(source.tables)}"
        fix = "Write them as the training classes are written, or remove their rows."
        keys = Counter(map(label_key, classes))
        alike = {label_key(name): number for name, number in numbers.items() if keys[label_key(name)] == 1}
        numbers = {name: alike[label_key(name)] for name in set(names) if label_key(name) in alike} | numbers
    unknown = list(dict.fromkeys(printable(name) for name in names if name not in numbers))
    if unknown:
        known = list(map(printable, classes))
        nearest = difflib.get_close_matches(unknown[0], known, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The training classes are {listed(known, 10)}."
        raise InputError(f"{where} has classes that the training images lack: {listed(unknown, 10)}. {fix} {hint}")
    labels = np.array([numbers[name] for name in names], np.int64)[rows]
    fingerprint = digest(entry.rows["content"], labels, json.dumps([classes, *vars(resize).values()]))
    return Images(classes, labels, fingerprint, entry.pixels, _path=entry.path, identities=entry.rows["identity"])


def _check_two_labels(images: Images, plain: bool, say: Say) -> None:
    """Look for pictures that are in two classes.

    Real data sets have a few pictures in two classes. A class made of those is a copy or a selection of others.
    """
    assert images.identities is not None
    order = np.lexsort((images.labels, images.identities))
    identities = images.identities[order]
    labels = images.labels[order]
    clashes = np.flatnonzero((identities[1:] == identities[:-1]) & (labels[1:] != labels[:-1]))
    if not len(clashes):
        return
    first, second = (printable(images.path(row) or "") for row in order[clashes[0] : clashes[0] + 2])
    count = counted(len(np.unique(identities[clashes])), "picture")
    found = f"The training images have {count} in two classes, as {first} and {second}."
    sizes = np.bincount(labels)
    shared = np.bincount(labels[np.isin(identities, identities[clashes])], minlength=len(sizes))
    if not plain and ((shared > 1) & (2 * shared > sizes)).any():
        name = images.classes[np.argmax(shared / sizes)]
        raise InputError(f"{found} They are most of the class {name!r}. Keep each picture in one class. {PLAIN}")
    say(found)


def _split_by_content(
    splits: dict[str, Images], fraction: float, seed: int, trains: bool, say: Say
) -> dict[str, Images]:
    """Split the images so that no training picture is also held out.

    Copies leave the training images, so that an official validation or test score keeps its meaning.
    """
    train = splits["train"]
    for split in sorted(splits.keys() - {"train"}):
        scored = splits[split]
        assert train.identities is not None and scored.identities is not None
        copies = np.isin(train.identities, scored.identities)
        if copies.any():
            first = int(np.argmax(copies))
            twin = scored.path(int(np.argmax(scored.identities == train.identities[first])))
            say(
                f"Not training on {counted(int(copies.sum()), 'image')} that the {split} split also has. "
                f"{printable(train.path(first) or '')} is the same picture as {printable(twin or '')}."
            )
            train = train.where(~copies)
        if trains:
            _require_every_class(train, f"are all in the {split} split too. Give each split pictures of its own.")
    parts = hold_out_by_content(train, fraction, seed)
    if trains:
        fix = "Add pictures to it, give the folder a val/ of its own, or hold nothing out with --val-fraction 0."
        _require_every_class(parts["train"], f"are so few that all are held out for validation. {fix}")
        if fraction and "val" not in parts:
            say(
                f"None of the {counted(len(train), 'image')} is held out, so there is no validation. Add more pictures."
            )
    return parts


def _require_every_class(train: Images, cause: str) -> None:
    sizes = np.bincount(train.labels, minlength=len(train.classes))
    empty = [repr(name) for name, size in zip(train.classes, sizes, strict=True) if not size]
    if empty:
        raise InputError(f"The class {listed(empty, 5)} has no picture to train on: its pictures {cause}")
