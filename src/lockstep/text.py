"""Small pieces of messages."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 process` or `2 processes`."""
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{ending}"


def listed(items: Sequence[object], most: int, separator: str = ", ") -> str:
    """Join the first few items, as in `1, 2, and 5 more`."""
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *more])
