"""What the data sets show while they load. It goes to stderr, as no trainer exists yet."""

import contextlib
import os
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator

Say = Callable[[str], object]
_SECONDS_BETWEEN_LINES = 10


def printable(name: str | os.PathLike[str]) -> str:
    """Return a file name with its control characters and undecodable bytes spelled out."""
    text = os.fsencode(name).decode("utf-8", "backslashreplace")
    return "".join(repr(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in text)


def counted(number: int, noun: str) -> str:
    """Return a count with its noun, as in `1 file` or `1,200 files`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield `advance(amount)`. A terminal gets a bar; a log gets a line now and then."""
    to_stderr(title)
    if not sys.stderr.isatty():
        yield _lines(total)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda amount: bar.advance(task, amount)


def _lines(total: int | None) -> Callable[[int], None]:
    done = 0
    last = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last
        done += amount
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            to_stderr(f"  {done / total:.0%}" if total else f"  {done:,}")

    return advance
