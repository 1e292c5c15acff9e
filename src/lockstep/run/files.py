"""Writing files so that a reader, or a crash, sees all of one or none of it."""

import errno
import hashlib
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lockstep.errors import RunError

_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your quota",
    errno.EFBIG: "Raise the limit on file size",
}


def cache_dir() -> Path:
    """Return where downloads and decoded images are kept: $LOCKSTEP_CACHE, else lockstep in the user's cache folder."""
    chosen = os.environ.get("LOCKSTEP_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "lockstep"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the path, the cause and the fix."""
    try:
        yield
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "Make the folder writable")
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are unharmed. "
            f"{fix}, then run the same command to resume."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write. After the block, that file takes the place of `path`."""
    temporary = path.with_name(f".tmp-{os.getpid()}-{path.name}")
    try:
        with writing(path):
            yield temporary
            sync(temporary)
            os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    """Replace the file with this text."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    """Replace the file with this value, as strict JSON."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with None in place of NaN and infinity, which JSON lacks."""
    not_finite = [name for name, value in values.items() if isinstance(value, float) and not math.isfinite(value)]
    return values | dict.fromkeys(not_finite)


def appears(path: Path, seconds: float = 5.0) -> bool:
    """Return whether another host's new file shows up here. NFS answers from its cache for a few seconds."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if path.name in os.listdir(path.parent):  # listing makes NFS ask the server, where a lookup may not
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def complete_lines(path: Path) -> list[str]:
    """Return the lines of a log, without one that is still being written."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1]
    except FileNotFoundError:
        return []
