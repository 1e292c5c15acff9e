"""What the names of splits and classes mean."""

import functools
import re
import unicodedata

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def words(name: str) -> list[str]:
    """`seg_train`, `SegTrain` and `trainset` all have the word train. Words such as "images" are left out."""
    found = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return list(filter(None, (re.sub("(dataset|set|data|images|imgs)$", "", word) for word in found)))


def split_in(name: str) -> str | None:
    """The split that a name such as `trainLabels.csv` speaks of, if it is only one."""
    splits = {SPLITS[word] for word in words(name) if word in SPLITS}
    return splits.pop() if len(splits) == 1 else None


@functools.lru_cache(maxsize=1 << 16)
def label_key(label: str) -> str:
    """Equal for `Wren` and `wren`, and for `7`, `007` and `7.0`. Not for `A` and `a`, which are classes of letters."""
    if whole := re.fullmatch(r"(-?\d{1,30})(?:[.,]0+)?", label):
        return str(int(whole[1]))
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold()
