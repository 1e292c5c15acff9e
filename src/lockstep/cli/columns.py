"""Laying rows of text out in columns."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from lockstep.tools.provenance import printable


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Return the rows as aligned text, with the first as the heading.

    A column with nothing under its heading is left out. The columns in `right` hold numbers.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    used = [at for at in range(len(cells[0])) if any(row[at] for row in cells[1:])]
    widths = {at: max(cell_len(row[at]) for row in cells) for at in used}

    def padded(cell: str, at: int) -> str:
        space = " " * (widths[at] - cell_len(cell))
        return space + cell if at in right else cell + space

    lines = ["  ".join(padded(row[at], at) for at in used) for row in cells]
    return "\n".join(line.rstrip() for line in lines)
