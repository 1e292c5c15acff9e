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
    """Gives a temporary path to write, which then takes the place of `path`."""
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
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


def appears(path: Path, seconds: float = 5.0) -> bool:
    """Whether another host's new file shows up here. NFS goes on answering from its cache for a few seconds."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if path.name in os.listdir(path.parent):  # listing makes NFS ask the server, where a lookup may not
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)


def sync(path: Path) -> None:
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
    """The lines of a log, without one that is still being written."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1]
    except FileNotFoundError:
        return []
