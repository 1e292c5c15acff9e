"""`lockstep report RUN [RUN ...]`."""

import os
from pathlib import Path

from lockstep.cli.parsing.arguments import parse
from lockstep.errors import InputError


def main(argv: list[str]) -> int:
    return parse(report, argv, "lockstep report")


def report(runs: list[Path], /, out: Path | None = None) -> int:
    """Write one self-contained HTML page about one or more runs, finished or not.

    Args:
        runs: Run folders.
        out: The file to write, or a folder for it.
            Unset: report.html in the run's folder, or in the current folder for a URL or several runs.
    """
    from lockstep.run import layout
    from lockstep.run.reader import Run
    from lockstep.tools.report import render

    opened = [Run(path) for path in {path.resolve(): path for path in runs}.values()]
    for run in opened:
        run.fetch(layout.IMAGES)
    out = out or (opened[0].path if len(opened) == 1 and isinstance(opened[0].location, Path) else Path())
    if out.is_dir() or not (out.suffix or out.exists()):
        out = out / "report.html"
    if out.is_file() and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} would replace a file that is not a page. Give a name that ends in .html.")
    _write(out, render(opened).encode(errors="replace"))
    print(f"Wrote {out}")
    return 0


def _write(out: Path, page: bytes) -> None:
    # A browser that reloads meanwhile gets the old page or the new one, never half of one.
    temporary = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        if out.exists() and not out.is_file():  # such as /dev/stdout
            out.write_bytes(page)
            return
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(page)
            temporary.replace(out)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Give another place with --out.") from None
