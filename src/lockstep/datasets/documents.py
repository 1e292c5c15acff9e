"""Go through the files beside the pictures. Each that gives labels or a split is read, or named as a doubt."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from lockstep.datasets.display import printable
from lockstep.datasets.matching import Index
from lockstep.datasets.names import SPLITS, words
from lockstep.datasets.tables import LABEL_HEADING, SPLIT_HEADING, SUFFIXES, Table, heading_of, read_table
from lockstep.errors import InputError
from lockstep.user_text import peek

# A competition's sample submission has labels too, but they are made up.
_NEVER_LABELS = re.compile("submission|predict|readme|licen[cs]e", re.IGNORECASE)
_LIST_WORD = re.compile(r"(list|id|idx|file|filename|name|image|img|label|meta|annotation|gt|cls|loc|indice|and)s?")
_SPLIT_WORD = re.compile(r"(split|partition|fold|trainval|traintest)s?")
_NAMED_AS_LABELS = re.compile("label|class(?!if)|annot|meta|truth", re.IGNORECASE)
_TEXT = (*SUFFIXES, ".json", ".xml", ".yaml", ".yml")


@dataclass
class Documents:
    tables: dict[str, Table] = field(default_factory=dict)
    """By path within the data set."""
    faults: list[str] = field(default_factory=list)
    """Why a table that speaks of labels or a split cannot be read."""
    hints: list[str] = field(default_factory=list)
    """Why other files gave nothing. That only matters if pictures are left without labels."""
    unread_splits: list[Path] = field(default_factory=list)
    """Files that seem to give a split, in a form that is not read."""
    unread_labels: list[Path] = field(default_factory=list)


def read_documents(root: Path, names: list[str], index: Index, classes: Collection[str], plain: bool) -> Documents:
    found = Documents()
    for name in names:
        stem, suffix = os.path.splitext(os.path.basename(name))
        # A file that is named as a picture holds that one picture's caption or boxes.
        is_sidecar = index.has_name(stem) and suffix.lower() not in (".csv", ".tsv") and stem.lower() not in SPLITS
        if not (is_sidecar or _NEVER_LABELS.search(stem) or not (root / name).is_file()):
            _read(found, root, name, index, classes, plain)
    return found


def _read(found: Documents, root: Path, name: str, index: Index, classes: Collection[str], plain: bool) -> None:
    path = root / name
    suffix = path.suffix.lower()
    named_split = is_named_as_a_split(path.stem)
    named_labels = bool(_NAMED_AS_LABELS.search(path.stem))
    if suffix not in _TEXT:
        if named_split:
            found.unread_splits.append(path)
        elif named_labels:
            found.unread_labels.append(path)
        return

    start = peek(path)
    # In JSON, YAML and XML, only the keys count.
    pattern = r"[\w-]+" if suffix in SUFFIXES else r'[\w-]+(?="?[:=>])'
    headings = list(map(heading_of, re.findall(pattern, start[:4096])))
    speaks_of_labels = any(map(LABEL_HEADING.fullmatch, headings))
    speaks_of_split = named_split or any(map(SPLIT_HEADING.fullmatch, headings))
    cells = {cell.strip() for pattern in (r'[\s,;|"<>]+', r'[\n\t,;|"]+') for cell in re.split(pattern, start)}
    pictures = list(filter(index.has_name, cells))
    # Where pictures are numbered, any log seems to name some.
    names_pictures = not all(map(str.isdigit, pictures))
    lists_splits = speaks_of_split or {"train", "test"} <= cells or {"train", "val"} <= cells

    table = None
    if suffix in SUFFIXES and (pictures or speaks_of_labels or speaks_of_split):
        try:
            table = read_table(path, index.has_name, classes, plain)
        except InputError as error:
            if {"file", "label", "split"} <= set(headings) and not plain:  # It was meant to overrule the others.
                raise
            is_meant = named_split or ((speaks_of_labels or speaks_of_split) and (names_pictures or named_labels))
            if is_meant:
                found.faults.append(str(error))
            else:
                found.hints.append(str(error))
            return
    if table:
        found.tables[name] = table
    elif named_split or (names_pictures and lists_splits):
        found.unread_splits.append(path)
    elif names_pictures and (speaks_of_labels or named_labels):
        found.unread_labels.append(path)
    elif suffix in (".csv", ".tsv", ".jsonl") or named_labels:
        found.hints.append(f"{printable(path)} names none of its images.")


def is_named_as_a_split(stem: str) -> bool:
    """Return True for names such as `val`, `train_list` and `official_split`, but not for `train_log`."""
    found = [word for word in words(stem) if not _LIST_WORD.fullmatch(word)]
    if any(map(_SPLIT_WORD.fullmatch, found)):
        return True
    return bool(found) and all(word in SPLITS for word in found)
