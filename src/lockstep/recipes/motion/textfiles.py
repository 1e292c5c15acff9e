"""Split files and caption files."""

import math
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from lockstep import InputError
from lockstep.datasets import read_text

_TAG = r"/[A-Z]+"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a\x00"))


@dataclass(frozen=True)
class Caption:
    """`start` and `end` are in seconds. Both are 0 for the whole clip."""

    text: str
    start: float = 0.0
    end: float = 0.0
    tokens: str = field(default="", compare=False)  # lemma/TAG, with spaces between


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def read_split(path: Path) -> list[str]:
    """Return the ids, one a line. An id that is listed twice counts twice."""
    names = [tidy(line).strip("\"',; ").removesuffix(".npy") for line in read_text(path).split("\n")]
    return [name for name in names if name and not name.startswith("#")]


def read_caption_lines(path: Path) -> list[str]:
    """Return the lines of a caption file. One whose times have decimal commas is refused."""
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines, 1):
        times = re.search(r"#[\d.,\s]*#[\d.,\s]*$", line)
        if times and re.search(r"\d,\d", times[0]):
            raise InputError(f"{path}, line {number}: its times are {times[0].strip()}. Write 0.5, not 0,5.")
    return lines


def parse_caption(line: str) -> Caption:
    """Parse a line `caption#tokens#from#to`, with or without its tokens and times. Raise ValueError for bad times."""
    caption = _split_caption(line)
    if re.search(rf"#[^#\s]+{_TAG}\b|#\d+:\d\d[\d.,]*#", caption.text):  # tokens, or minutes and seconds
        raise ValueError("it should be caption#tokens#from#to, with both times in seconds")
    return caption


def _split_caption(line: str) -> Caption:
    fields = line.split("#")
    times = [_seconds(part) for part in fields[-2:]]
    if len(fields) >= 4 and times[0] is not None and times[1] is not None:
        return _with_tokens("#".join(fields[:-2]), times[0], times[1])
    # With no tokens, whole numbers may well be words, as in "from mark #1 #2".
    if len(fields) == 3 and all(re.fullmatch(r"\d+\.\d+", part.strip()) for part in fields[1:]):
        return Caption(tidy(fields[0]), times[0] or 0.0, times[1] or 0.0)
    if any(re.search(_TAG + r"\s*$", part) for part in fields[1:-1]):
        raise ValueError("it should end in #from#to, both in seconds")
    return _with_tokens(line) if re.search(f"#.*{_TAG}\\s*$", line) else Caption(tidy(line))


def _seconds(text: str) -> float | None:
    try:
        value = float(tidy(text) or 0)
    except ValueError:
        return None
    if math.isnan(value):
        return 0.0
    return value if 0 <= value < math.inf else None


def _with_tokens(text: str, start: float = 0.0, end: float = 0.0) -> Caption:
    # A # in the caption may come again among its tokens, as in "#/SYM" or "table/NOUN #1/NUM".
    for at in reversed([match.start() for match in re.finditer("#", text)]):
        if not re.match(f"#*{_TAG}", text[at + 1 :]) and not re.search(f"{_TAG} $", text[:at]):
            return Caption(tidy(text[:at]), start, end, tidy(text[at + 1 :]))
    return Caption(tidy(text), start, end)
