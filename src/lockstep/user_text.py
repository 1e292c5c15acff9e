"""The one reader of text that users write: config files, lists, captions and tables."""

import csv
import io
import json
import unicodedata
from pathlib import Path
from typing import NamedTuple

from lockstep.errors import InputError

# The separator is found from this many characters at the start of a table.
_SAMPLE = 16_384


class Row(NamedTuple):
    line: int
    """The line on which the row begins, from 1."""
    cells: list[str]
    """Without the spaces around them. A blank line has no cells, and a cleared row has empty ones."""


def read_text(path: Path, max_bytes: int = 2**30) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, with each line end as a newline.

    Any other encoding is refused. Its bytes do not say which one it is, and a guess garbles short texts.
    """
    content = _read_bytes(path, max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes // 1024:,} KiB for such a file. Check the path.")
    try:
        text = _decode(content, errors="strict")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: this holds a NUL character. Save the file as plain UTF-8 text.")
    return text


def peek(path: Path, size: int = 2**20) -> str:
    """Return the start of any file as text, only to tell whether it is worth reading."""
    return _decode(_read_bytes(path, size), errors="replace")


def read_rows(path: Path, spaces: bool = False) -> list[Row]:
    """Return every row of a table, titles and blank lines included.

    Commas, semicolons, tabs or bars separate the cells. With `spaces`, so may a space.
    """
    import clevercsv

    text = unicodedata.normalize("NFC", read_text(path))
    lines = [line.rstrip(" ") + "\n" for line in text.removesuffix("\n").split("\n")]
    separators = ",;\t| " if spaces else ",;\t|"
    sample = "".join(line for line in lines[:200] if line.strip())[:_SAMPLE]
    dialect = clevercsv.Sniffer().sniff(sample or "empty", list(separators))
    if dialect is None:
        raise InputError(f"{path} could have its cells separated in several ways. Give it a first row of headings.")

    reader = csv.reader(lines, delimiter=dialect.delimiter or "\t", skipinitialspace=True, strict=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: this is not a row of a table ({error}). Check its quotes.") from None
    return rows


def _read_bytes(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            # Asking for more than there is would reserve that much memory.
            return file.read(min(size, path.stat().st_size) if path.is_file() else size)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _decode(content: bytes, errors: str) -> str:
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
    # Files that were joined have a byte-order mark at the start of each part.
    return text.replace("\ufeff", "")
