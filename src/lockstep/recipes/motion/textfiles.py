"""Split files, caption files and anno.csv, as editors and spreadsheets save them."""

import codecs
import csv
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import chardetng_py

from lockstep import InputError

_TAG = r"/[A-Z]+"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a\x00"))
_CODECS = {"Shift_JIS": "cp932", "EUC-KR": "cp949"}  # Python's names for what browsers mean by these


@dataclass(frozen=True)
class Caption:
    """`start` and `end` are in seconds. Both are 0 for the whole clip."""

    text: str
    start: float = 0.0
    end: float = 0.0
    tokens: str = field(default="", compare=False)  # lemma/TAG, with spaces between


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "UTF-16"
    # Firefox's detector. A Western domain makes it prefer Windows-1252 where a short caption leaves doubt.
    return chardetng_py.detect(data, allow_utf8=True, tld=b"fr")


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = _encoding(data)
    text = data.decode(_CODECS.get(encoding, encoding), errors="replace")
    return re.sub("\r+\n|\r", "\n", text.translate(_INVISIBLE))


def guessed_encodings(paths: Iterable[Path]) -> list[str]:
    """A line for the user about each encoding that had to be guessed, with a sample to check it by."""
    found = defaultdict(list)
    for path in dict.fromkeys(paths):
        with suppress(OSError, ValueError):  # whoever needs the file names the fault
            if not (encoding := _encoding(path.read_bytes())).startswith("UTF"):
                found[encoding].append(path)
    notes = []
    for encoding, (first, *others) in found.items():
        words = re.search(r"[^#\n]{0,20}[^\x00-\x7f][^#\n]{0,20}", read_text(first))
        files = f"{first.name} and {len(others)} more files" if others else first.name
        sample = f", as in {words[0]!r}" if words else ""
        notes.append(f"Read {files} as {encoding}{sample}. If that is wrong, save the text as UTF-8.")
    return notes


def read_split(path: Path) -> list[str]:
    """The ids, one a line. An id that is listed twice counts twice."""
    names = [tidy(line).strip("\"',; ").removesuffix(".npy") for line in _read_or_refuse(path).split("\n")]
    return [name for name in names if name and not name.startswith("#")]


def parse_caption(line: str) -> Caption:
    """A line `caption#tokens#from#to`, with or without its tokens and times. Raises ValueError for bad times."""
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
    if len(fields) == 3 and all(re.fullmatch(r"\d+[.,]\d+", part.strip()) for part in fields[1:]):
        return Caption(tidy(fields[0]), times[0] or 0.0, times[1] or 0.0)
    if any(re.search(_TAG + r"\s*$", part) for part in fields[1:-1]):
        raise ValueError("it should end in #from#to, both in seconds")
    return _with_tokens(line) if re.search(f"#.*{_TAG}\\s*$", line) else Caption(tidy(line))


def _seconds(text: str) -> float | None:
    try:
        value = float(tidy(text).replace(",", ".") or 0)
    except ValueError:
        return None
    return 0.0 if math.isnan(value) else value if 0 <= value < math.inf else None


def _with_tokens(text: str, start: float = 0.0, end: float = 0.0) -> Caption:
    # A # in the caption may come again among its tokens, as in "#/SYM" or "table/NOUN #1/NUM".
    for at in reversed([match.start() for match in re.finditer("#", text)]):
        if not re.match(f"#*{_TAG}", text[at + 1 :]) and not re.search(f"{_TAG} $", text[:at]):
            return Caption(tidy(text[:at]), start, end, tidy(text[at + 1 :]))
    return Caption(tidy(text), start, end)


def read_annotations(path: Path, clips: int = 0) -> list[list[str]]:
    """The captions in each row of anno.csv. A row with none has one empty caption."""
    return [split_cell(row.get("utterance", "")) for row in read_rows(path, clips)]


def split_cell(cell: str) -> list[str]:
    return [text for part in cell.split("$$") if (text := tidy(part))] or [""]


def read_rows(path: Path, clips: int = 0) -> list[dict[str, str]]:
    """The cells of each row of anno.csv, by column.

    A row with nothing in it is a gap, unless it takes such rows to make one for each of the `clips`.
    """
    lines = [line.rstrip(" ") + "\n" for line in _read_or_refuse(path).split("\n")]
    start, delimiter, header = _find_header(lines, path)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[dict[str, str]] = []
    read = 0
    try:
        for row in reader:
            cells = [tidy(cell) for cell in row]
            if not any(cells):
                rows.append({})
            elif [cell.lower() for cell in cells] != header:
                _check_row(cells, header)
                rows.append(dict(zip(header, cells, strict=False)))
            read = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {start + read + 2} of {path}: {error}. "
            f"Keep one row for each clip, and put quotes around a caption that holds {delimiter!r}."
        ) from None
    if sum(map(bool, rows)) < clips <= len(rows) and not any(rows[clips:]):
        return rows[:clips]
    return [row for row in rows if row]


def _check_row(cells: list[str], header: list[str]) -> None:
    # Clips are matched to rows by position, so one row that is not a clip would shift every caption after it.
    if not header.index("utterance") < len(cells) <= len(header):
        raise csv.Error(f"it has {len(cells)} fields and the header has {len(header)}")
    shift = dict(zip(header, cells, strict=False)).get("scene_trans_x", "")
    if shift.lower() not in ("", "nan", "na") and not re.search(r"\d", shift):
        raise csv.Error(f"its scene_trans_x is {shift!r}, not a number")


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10000]], delimiter=delimiter, skipinitialspace=True), [])
            if "utterance" in (header := [tidy(cell).lower() for cell in cells]):
                return number, delimiter, header
    raise InputError(f"{path} has no column named utterance. Give it a header row, and put the captions under that.")


def _read_or_refuse(path: Path) -> str:
    try:
        return read_text(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the data folder.") from None
