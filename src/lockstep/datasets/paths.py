"""Finding the files that a user names, and keeping them open for reading at random."""

import glob
import mmap
import os
import resource
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from lockstep.datasets.filetypes import is_junk
from lockstep.errors import InputError

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def expand(files: Files, suffixes: tuple[str, ...], reader: str) -> list["File"]:
    """Return the files that some paths, folders, and patterns with braces or wildcards name.

    A folder gives its files that have one of the suffixes.
    """
    given = list(files) if isinstance(files, Iterable) and not isinstance(files, str | bytes) else [files]
    if not given or not all(isinstance(pattern, str | os.PathLike) for pattern in given):
        raise InputError(f"{reader} got no file names. Give it a path, a folder, a pattern, or a list of those.")
    if isinstance(files, set | frozenset | Iterator):
        given.sort(key=str)  # the order of a set or of Path.glob() is not the same on every machine
    return [File.at(path) for pattern in given for path in _matches(os.path.expanduser(pattern), suffixes, reader)]


def _matches(pattern: str, suffixes: tuple[str, ...], reader: str) -> list[str]:
    if "://" in pattern or pattern.startswith("pipe:"):
        raise InputError(
            f"{reader} reads files on disk, but got {pattern}. Download them, or give the Trainer a stream, such as "
            "a webdataset.WebDataset."
        )
    try:
        names = [pattern] if os.path.exists(pattern) else list(braceexpand(pattern))
    except ValueError:
        raise InputError(f"The braces in {pattern} do not pair up. Write them as in train-{{000..127}}.") from None
    found = []
    for name in names:
        if os.path.isdir(name):
            entries = [entry for entry in os.listdir(name) if entry.lower().endswith(suffixes) and not is_junk(entry)]
            if not entries:
                raise InputError(f"{name} has no {' or '.join(suffixes)} files. Give {reader} a folder that has.")
            found += [os.path.join(name, entry) for entry in sorted(entries)]
            continue
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if matches:
            found += matches
        else:
            part = "" if name == pattern else f", which is part of {pattern}"
            raise InputError(f"There is no file {name}{part}. Check the path, and that every file has arrived.")
    return found


class File(NamedTuple):
    """A file as it was when a dataset was built."""

    path: str
    size: int
    modified: int
    inode: int

    @classmethod
    def at(cls, path: str | Path) -> "File":
        if not os.path.isfile(path):
            raise InputError(f"{path} is not a file. Give a pattern that matches only files.")
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ino)

    def open(self) -> "_Open":
        """Return the open file. Only as many stay open as the process can spare."""
        found = _open.get(self)
        if found is None:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**32  # "unlimited" is -1
            while len(_open) >= min(limit // 8, 8192):
                del _open[next(iter(_open))]
            found = _Open(self.path)
            _open[self] = found
        return found

    def read(self, start: int, size: int) -> bytes:
        """Read `size` bytes from `start`. No file position is used, so forked workers cannot disturb each other."""
        return os.pread(self.open().descriptor, size, start)

    def mapped(self) -> mmap.mmap:
        opened = self.open()
        status = os.fstat(opened.descriptor)  # reading a mapped file that has been cut would kill the process
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise self.changed()
        return opened.map

    def changed(self) -> InputError:
        return InputError(f"{self.path} has been changed or cut since it was opened. Put it back, and start again.")


class _Open:
    def __init__(self, path: str) -> None:
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Put it back, or check its permissions.") from None

    @cached_property
    def map(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def __del__(self, close: object = os.close) -> None:
        if hasattr(self, "descriptor"):
            close(self.descriptor)  # type: ignore[operator]


_open: dict[File, _Open] = {}


def name_of(files: list[File]) -> str:
    """Return a short name for these files, for the log."""
    first = os.path.basename(files[0].path)
    return first if len(files) == 1 else f"{first} and {len(files) - 1} more"
