"""anno.csv, in which row n describes clip n. Nothing but its place ties a row to its clip."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from lockstep import InputError
from lockstep.datasets import read_rows
from lockstep.recipes.motion.textfiles import tidy

_SHIFT = "scene_trans_x"


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By column. A blank line has none."""

    @property
    def is_filled(self) -> bool:
        return any(self.cells.values())


class Annotations:
    """The table for `clips` clips. `rows` has each clip's cells by column, and `check` refuses any doubt of them."""

    def __init__(self, path: Path, clips: int) -> None:
        self.path = path
        self._clips = clips
        self._all = _read(path)
        self._kept = [row for row in self._all if row.is_filled]
        # An empty row stands for a clip with no caption, if it takes such rows to make one for each clip.
        if len(self._kept) < clips <= len(self._all) and not any(row.is_filled for row in self._all[clips:]):
            self._kept = self._all[:clips]
        self.rows = [row.cells for row in self._kept]

    def check(self) -> None:
        """Refuse a table in which a row that was added, cleared or deleted may have shifted those after it."""
        filled = [row for row in self._kept if row.is_filled]
        has_shifts = any(row.cells.get(_SHIFT) for row in filled)
        for row in filled:
            if has_shifts and not row.cells.get(_SHIFT):
                raise self._unsure(
                    f"line {row.line} has no {_SHIFT}, as the other rows do",
                    f"Delete it if it is a title or a note. If it is a clip, give it a {_SHIFT}, such as 0.",
                )

        kept_lines = {row.line for row in self._kept}
        last_line = max(kept_lines, default=0)
        for row in self._all:
            if row.cells and row.line < last_line and row.line not in kept_lines:
                raise self._unsure(
                    f"the row on line {row.line} is empty",
                    "Delete it if it is a gap. If it is a clip, fill it in.",
                )

        # The table may go on past the last file, if each row is plainly a clip and none was pasted or skipped.
        repeats = any(first.cells == second.cells for first, second in itertools.pairwise(filled))
        skips = any(not row.is_filled and row.line < last_line for row in self._all)
        may_go_on = has_shifts and not repeats and not skips
        if len(self.rows) < self._clips or (len(self.rows) > self._clips > 0 and not may_go_on):
            raise self._unsure(
                f"it has {len(self.rows)} rows, and the clips' files are numbered 0 to {self._clips - 1}",
                f"Make it {self._clips} rows, one for each number, in order.",
            )

    def _unsure(self, cause: str, fix: str) -> InputError:
        return InputError(f"{self.path} could give clips the captions of others: {cause}. {fix}")


def split_cell(cell: str) -> list[str]:
    """Return the captions in a cell. One with none has a single empty caption."""
    captions = [tidy(part) for part in cell.split("$$")]
    return [caption for caption in captions if caption] or [""]


def _read(path: Path) -> list[Row]:
    """Return the rows under the header. Tables that were joined repeat the header, and those rows are left out."""
    header: list[str] = []
    rows = []
    for line, written in read_rows(path):
        cells = [tidy(cell) for cell in written]
        headings = [cell.lower() for cell in cells]
        if not header and "utterance" in headings:
            header = headings
        elif header and headings != header:
            if any(cells):
                _check_cells(cells, header, f"{path}, line {line}")
            rows.append(Row(line, dict(zip(header, cells, strict=False))))
    if not header:
        raise InputError(
            f"{path} has no column named utterance. Give it a header row, and put the captions under that."
        )
    return rows


def _check_cells(cells: list[str], header: list[str], place: str) -> None:
    fix = "Keep one row for each clip, and put quotes around a caption that holds the separator."
    if not header.index("utterance") < len(cells) <= len(header):
        raise InputError(f"{place}: this row has {len(cells)} cells and the header has {len(header)}. {fix}")
    shift = dict(zip(header, cells, strict=False)).get(_SHIFT, "")
    if shift.lower() not in ("", "nan", "na") and not re.search(r"\d", shift):
        raise InputError(f"{place}: its {_SHIFT} is {shift!r}, not a number. {fix}")
