"""The cache of decoded pictures: one memory-mapped array for each folder and size, shared by all ranks of a node.

    images/<folder and resize>/<names, sizes and times>/
        pixels.bin   the rows, uint8 (size, size, 3)
        rows.npy     each row's folder, stamp, checksums and place in names.bin
        names.bin    the relative paths
        index.json   the folders, and the files that could not be decoded

A changed file gives a new inner name. The new entry takes the unchanged rows from the one before, then removes it.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL

from lockstep.datasets.cache import cache_dir, cannot_write, once
from lockstep.datasets.decoding import BadImageError, Resize, decode, is_other_file
from lockstep.datasets.display import counted, printable, progress
from lockstep.datasets.images import digest
from lockstep.datasets.listing import Listing, portable
from lockstep.datasets.pool import parallel_map

_VERSION = 3  # Raise it when the same file would give other pixels, or the layout changes.
_ROW = np.dtype(
    [
        *[("folder", "<i4"), ("stamp", "<i8", 3), ("start", "<i8"), ("end", "<i8")],
        *[("content", "<u8"), ("resized", "<u8"), ("identity", "<u8"), ("white", "<f4")],
    ]
)
_TASK_BYTES = 4 << 20


class Broken(NamedTuple):
    name: str
    reason: str
    transient: bool


class _Picture(NamedTuple):
    pixels: bytes
    content: int
    """Of the file's bytes, which are the same on every machine: the fingerprint's part."""
    resized: int
    """Of the pixels as they are cached."""
    identity: int
    """Of the pixels before the resize. It decides the picture's side, and finds its copies."""
    white: float


@dataclass(frozen=True)
class Decoded:
    root: Path
    folders: list[str]
    """The folders that gave at least one picture."""
    broken: list[Broken]
    rows: np.ndarray
    pixels: np.ndarray
    names: np.ndarray

    def name(self, row: int) -> str:
        return os.fsdecode(self.names[self.rows["start"][row] : self.rows["end"][row]].tobytes())

    def path(self, row: int) -> Path:
        return self.root / self.name(row)


def decoded(root: Path, listings: list[Listing], resize: Resize, part: str = "") -> Decoded:
    """Return these pictures of `root`, from the cache if no file has changed.

    Each `part` of a folder is cached apart.
    """
    home = cache_dir() / "images" / digest(f"{_VERSION} {PIL.__version__} {resize} {root.resolve()}{part}")
    key = digest(*(part for listing in listings for part in (listing.folder, listing.names, listing.stamps)))
    make = functools.partial(_make, root, listings, resize, home)
    entry = _open_or_make(home / key, root, resize, make)
    if any(file.transient and not isinstance(_read(root, resize, file.name), Broken) for file in entry.broken):
        key += "-again"
        entry = _open_or_make(home / key, root, resize, make)
    _remove_unused(home, keep=key)
    return entry


def _open_or_make(path: Path, root: Path, resize: Resize, make: functools.partial[None]) -> Decoded:
    try:
        return _open(once(path, make), root, resize)
    except _DamagedError:  # as when a scratch disk's cleaner takes old files one by one
        shutil.rmtree(path, ignore_errors=True)
        return _open(once(path, make), root, resize)


class _DamagedError(RuntimeError):
    pass


def _open(path: Path, root: Path, resize: Resize) -> Decoded:
    try:
        index = json.loads((path / "index.json").read_text())
        broken = [Broken(*file) for file in index["broken"]]
        if not index["folders"]:
            return Decoded(root, [], broken, np.zeros(0, _ROW), np.zeros(0, np.uint8), np.zeros(0, np.uint8))
        rows = np.load(path / "rows.npy", mmap_mode="r", allow_pickle=False)
        names = np.memmap(path / "names.bin", np.uint8, "r", shape=int(rows["end"][-1]))
        with (path / "pixels.bin").open("rb") as file:
            # The map keeps the file open, and so the lock: it tells other jobs that this entry is in use.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_SH)
            pixels = np.memmap(file, np.uint8, "r", shape=(len(rows), resize.size, resize.size, 3))
    except (OSError, ValueError, EOFError) as error:
        raise _DamagedError(f"The cache entry {path} is damaged ({error}). Delete it.") from None
    return Decoded(root, index["folders"], broken, rows, pixels, names)


def _entries(home: Path) -> list[Path]:
    return [path for path in home.iterdir() if not path.name.startswith(".")]


def _remove_unused(home: Path, keep: str) -> None:
    for path in _entries(home):
        if path.name != keep:
            with contextlib.suppress(OSError), (path / "pixels.bin").open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)


def _make(root: Path, listings: list[Listing], resize: Resize, home: Path, path: Path) -> None:
    names = [name for listing in listings for name in listing.paths()]
    stamps = np.frombuffer(b"".join(listing.stamps for listing in listings), np.int64).reshape(-1, 3)
    order = sorted(range(len(names)), key=lambda index: portable(names[index]).replace("/", "\0"))
    names = [names[index] for index in order]
    stamps = stamps[order]
    try:
        needed = len(names) * resize.size**2 * 3
        free = shutil.disk_usage(home).free
        if needed > free > 0:
            raise OSError(
                errno.ENOSPC, f"the decoded images need {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB are free"
            )
        _write(path, names, stamps, _results(root, names, stamps, resize, home))
    except OSError as error:
        raise cannot_write(home, error) from None


def _write(path: Path, names: list[str], stamps: np.ndarray, results: Iterator[_Picture | Broken | None]) -> None:
    path.mkdir()
    rows = np.zeros(len(names), _ROW)
    count = 0
    end = 0
    folders: dict[str, int] = {}
    broken = []
    with (path / "pixels.bin").open("wb") as pixels, (path / "names.bin").open("wb") as text:
        for name, stamp, result in zip(names, stamps, results, strict=True):
            if isinstance(result, Broken):
                broken.append(result)
            elif result is not None:
                pixels.write(result.pixels)
                start = end
                end = end + text.write(os.fsencode(name))
                folder = folders.setdefault(os.path.dirname(name), len(folders))
                rows[count] = folder, stamp, start, end, *result[1:]
                count += 1
    np.save(path / "rows.npy", rows[:count])
    (path / "index.json").write_text(json.dumps({"folders": list(folders), "broken": broken}))


def _results(
    root: Path, names: list[str], stamps: np.ndarray, resize: Resize, home: Path
) -> Iterator[_Picture | Broken | None]:
    """Yield each file's outcome, in order."""
    earlier, kept = _unchanged(root, names, stamps, resize, home)
    new = [name for name, row in zip(names, kept, strict=True) if row < 0]
    step = max(1, min(256, _TASK_BYTES // (resize.size**2 * 3)))
    tasks = [new[start : start + step] for start in range(0, len(new), step)]
    fresh = (result for part in parallel_map(functools.partial(_read_all, root, resize), tasks) for result in part)
    with progress(f"Decoding {counted(len(new), 'file')} in {printable(root)}", len(names)) as advance:
        for row in kept:
            if earlier is None or row < 0:
                yield next(fresh)
            else:
                record = earlier.rows[row]
                yield _Picture(earlier.pixels[row].tobytes(), *(record[name] for name in _Picture._fields[1:]))
            advance(1)
    next(fresh, None)  # ends the pool


def _unchanged(
    root: Path, names: list[str], stamps: np.ndarray, resize: Resize, home: Path
) -> tuple[Decoded | None, np.ndarray]:
    """Return the newest earlier entry, and each file's row in it, or -1."""
    try:
        earlier = _open(max(_entries(home), key=os.path.getmtime), root, resize)
    except (ValueError, OSError, _DamagedError):
        return None, np.full(len(names), -1)
    known = {earlier.name(row): row for row in range(len(earlier.rows))}
    kept = np.array([known.get(name, -1) for name in names], np.int64)
    if known:
        kept[(earlier.rows["stamp"][kept] != stamps).any(1)] = -1
    return earlier, kept


def _read_all(root: Path, resize: Resize, names: list[str]) -> list[_Picture | Broken | None]:
    return [_read(root, resize, name) for name in names]


def _read(root: Path, resize: Resize, name: str) -> _Picture | Broken | None:
    path = os.path.join(root, name)
    if is_other_file(path):
        return None
    try:
        picture = decode(path, resize, identify=True)
        with open(path, "rb", buffering=0) as file:
            content = hashlib.sha256()
            for block in iter(lambda: file.read(1 << 16), b""):
                content.update(block)
    except BadImageError as error:
        return Broken(name, str(error), error.transient)
    except OSError as error:
        return Broken(name, str(error.strerror).lower(), transient=True)
    pixels = picture.pixels.tobytes()
    resized = int.from_bytes(hashlib.sha256(pixels).digest()[:8])
    return _Picture(pixels, int.from_bytes(content.digest()[:8]), resized, picture.identity, picture.white)
