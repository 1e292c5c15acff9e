"""What the names of splits and classes mean."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}

# Every refusal of a layout ends with this, because such a table overrules all folders, lists and other tables.
SETTLE = (
    "To settle it, add a table such as labels.csv with the columns file,label,split and a row for each picture. "
    "A split is train, val, test or empty."
)
PLAIN = "If they are the classes as they stand, add --layout plain."


def words(name: str) -> list[str]:
    """Return the words of a name. `seg_train`, `SegTrain` and `trainset` all have the word train."""
    found = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return list(filter(None, (re.sub("(dataset|set|data|images|imgs)$", "", word) for word in found)))


def split_in(name: str) -> str | None:
    """Return the split that a name such as `trainLabels.csv` speaks of, if it is only one."""
    splits = {SPLITS[word] for word in words(name) if word in SPLITS}
    return splits.pop() if len(splits) == 1 else None


@functools.lru_cache(maxsize=1 << 16)
def label_key(label: str) -> str:
    """Return what `Wren` and `wren` share, or `7`, `007` and `7.0`. `A` and `a` differ, as classes of letters do."""
    whole = re.fullmatch(r"(-?\d{1,30})(?:\.0+)?", label)
    if whole:
        return str(int(whole[1]))
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold()


def is_whole_number(label: str) -> bool:
    return bool(re.fullmatch(r"-?\d{1,30}", label_key(label)))


def spelled_alike(classes: Iterable[str]) -> tuple[str, str] | None:
    """Return two names that differ only in letter case or punctuation."""
    seen: dict[str, str] = {}
    for name in classes:
        letters = re.sub(r"(?<!\d)[\s._]|(?<=\w)-(?=\w)", "", label_key(name))
        if seen.setdefault(letters, name) != name:
            return seen[letters], name
    return None


def holding_several_labels(cells: Collection[str]) -> str | None:
    """Return one of a column's different cells that is a list of labels, and not a name of several words."""
    keys = {label_key(cell): cell for cell in sorted(cells)}
    parts = {key: {part.strip() for part in re.split(r"[,/+&]", key)} for key in keys}
    uses = Counter(part for found in parts.values() for part in found)
    for key, cell in keys.items():
        is_list = re.search(r"[|;]|^\[.*\]$|^\{.*\}$", key)
        joins_shared_parts = len(parts[key]) > 1 and all(uses[part] > 1 for part in parts[key])
        joins_classes = " " in key and all(word in keys for word in key.split())
        if is_list or joins_shared_parts or joins_classes:
            return cell

    # Tags that never stand alone: a few words make many cells, and one word comes and goes among the others.
    tags = {frozenset(key.split()): cell for key, cell in keys.items()}
    if len(frozenset().union(*tags)) > len(tags):
        return None
    optional = [(word, cell) for found, cell in tags.items() for word in sorted(found) if found - {word} in tags]
    times = Counter(word for word, _ in optional)
    return next((cell for word, cell in optional if times[word] > 1), None)
