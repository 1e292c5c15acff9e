"""Laying rows of text out in columns."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from lockstep.tools.provenance import printable


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """The first row is the heading. A column with nothing under it is left out. Those in `right` hold numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    used = [at for at in range(len(cells[0])) if any(row[at] for row in cells[1:])]
    widths = {at: max(cell_len(row[at]) for row in cells) for at in used}

    def padded(cell: str, at: int) -> str:
        space = " " * (widths[at] - cell_len(cell))
        return space + cell if at in right else cell + space

    return "\n".join("  ".join(padded(row[at], at) for at in used).rstrip() for row in cells)
