"""Files that many processes need and only one should make. This module does not import torch."""

import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from lockstep.errors import InputError
from lockstep.run.files import cache_dir as cache_dir
from lockstep.run.locks import FileLock


def once(path: str | Path, make: Callable[[Path], object]) -> Path:
    """Return `path`. If it is missing, one process calls `make(temporary_path)` while the others wait.

    `make` writes a file or a folder, which appears at `path` only when it is whole. A file lock decides who makes it,
    so this works across ranks and across jobs, once for each file system. If `make` raises an `InputError`, the
    processes that were waiting raise it too. On a file system without locks, each process that finds `path` missing
    makes it, and one copy is kept.

    Example:
        table = once(cache_dir() / "table.npy", lambda path: np.save(path, slow_table()))
    """
    path = Path(path)
    if os.path.exists(path):
        return path
    failure = path.with_name(f".{path.name}.failed")
    earlier = _read(failure)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
    except OSError as error:
        raise cannot_write(path, error) from None
    with lock:
        if not path.exists():
            latest = _read(failure)
            if latest and latest != earlier:
                raise InputError(latest.partition("\n")[2])
            _make(path, make, failure, alone=lock.held)
    return path


def cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror or error}. Set LOCKSTEP_CACHE to a writable folder with room."
    )


def _make(path: Path, make: Callable[[Path], object], failure: Path, alone: bool) -> None:
    prefix = f".{path.name}.partial-"
    if alone:
        for leftover in path.parent.glob(glob.escape(prefix) + "*"):  # from a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent, ignore_cleanup_errors=True) as scratch:
        temporary = Path(scratch, path.name)
        try:
            make(temporary)
        except InputError as error:
            # Without this, each waiting rank would sit through the same slow failure in turn.
            failure.write_text(f"{uuid.uuid4()}\n{error}", encoding="utf-8", errors="backslashreplace")
            raise
        _flush(temporary)
        _publish(temporary, path)
    failure.unlink(missing_ok=True)


def _publish(temporary: Path, path: Path) -> None:
    """Move a finished entry into place.

    Without locks another process may have finished first. Its copy stays, as others may be reading it.
    """
    try:
        if not path.exists():
            temporary.replace(path)
    except OSError:
        if not path.exists():
            raise


def _flush(path: Path) -> None:
    files = list(path.rglob("*")) if path.is_dir() else [path]
    for file in files:
        if file.is_file():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())


def _read(failure: Path) -> str:
    try:
        return failure.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
