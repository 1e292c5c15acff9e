"""Find the files below a folder that may be pictures, and note enough about each to see it change."""

import array
import errno
import functools
import itertools
import os
import stat
import unicodedata
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lockstep.datasets.decoding import is_other_file
from lockstep.datasets.display import printable
from lockstep.datasets.filetypes import Kind, is_junk, kind_of
from lockstep.datasets.pool import parallel_map
from lockstep.errors import InputError

_WORTH_A_POOL = 10_000  # files
_UNREADABLE = (-1, 0, 0)


class Listing(NamedTuple):
    """One directory's files, packed: a million of them make no million objects."""

    folder: str
    names: str
    """Joined by NUL, which no name holds."""
    stamps: bytes
    """Three int64 a file: size, mtime and ctime. The ctime shows an edit that kept the other two."""

    def paths(self) -> list[str]:
        return [os.path.join(self.folder, name) for name in self.names.split("\0")]

    def only(self, paths: Container[str]) -> "Listing | None":
        names, size = self.names.split("\0"), 3 * 8
        kept = [at for at, path in enumerate(self.paths()) if path in paths]
        stamps = b"".join(self.stamps[size * at : size * (at + 1)] for at in kept)
        return Listing(self.folder, "\0".join(names[at] for at in kept), stamps) if kept else None


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """The given files, and the pictures at any depth in the given folders, by the rules of `image_folder`."""
    found: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not os.path.lexists(path):
            raise InputError(f"{printable(path)} does not exist. Give image files, or folders that hold some.")
        if not path.is_dir():
            found.append(path)
            continue
        children(path)  # refuses a folder that cannot be read
        names = [name for listing in _walk(str(path), "", frozenset()) for name in listing.paths()]
        inside = [path / name for name in sorted(names, key=portable) if not is_other_file(str(path / name))]
        if not inside:
            raise InputError(f"{printable(path)} holds no images. Give image files, or folders that hold some.")
        found += inside
    return found


def portable(name: str) -> str:
    """macOS stores an accented letter as two characters and Linux as one. Copied data must sort and match alike."""
    return unicodedata.normalize("NFC", name)


def children(root: Path) -> tuple[list[str], list[str]]:
    """The folders directly in `root`, and the image files. A dead link that may be a folder counts as one."""
    try:
        with os.scandir(root) as scan:
            entries = [entry for entry in scan if not is_junk(entry.name)]
    except OSError as error:
        raise InputError(f"Cannot read {printable(root)}: {error.strerror}. Give a folder of images.") from None
    folders = {entry.name for entry in entries if _may_be_folder(entry)}
    images = [entry.name for entry in entries if entry.name not in folders and kind_of(entry.name) is Kind.IMAGE]
    return sorted(folders), images


def list_folders(root: Path, folders: list[str]) -> list[Listing]:
    """Everything below these folders of `root`."""
    tree = functools.partial(_tree, str(root))
    listings: list[Listing] = []
    done = files = 0
    while done < len(folders) and files < _WORTH_A_POOL:
        found = tree(folders[done])
        listings += found
        done, files = done + 1, files + sum(listing.names.count("\0") + 1 for listing in found)
    return listings + [listing for found in parallel_map(tree, folders[done:]) for listing in found]


def list_all(root: Path) -> list[Listing]:
    """Everything in `root` and below it."""
    folders, _ = children(root)
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        files, stamps, _ = _read_directory(descriptor)
    finally:
        os.close(descriptor)
    return ([Listing("", "\0".join(files), stamps)] if files else []) + list_folders(root, folders)


def folders_with_pictures(root: Path, limit: int | None = 2) -> list[str]:
    """The first few folders in `root` that have a picture at any depth."""

    def has_pictures(folder: str) -> bool:
        paths = (path for listing in _walk_below(str(root), folder) for path in listing.paths())
        return not all(is_other_file(os.path.join(root, path)) for path in paths)

    return list(itertools.islice(filter(has_pictures, children(root)[0]), limit))


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    if not entry.is_symlink():
        return entry.is_dir()
    return os.path.isdir(entry) or (not os.path.exists(entry) and kind_of(entry.name) is Kind.UNKNOWN)


def _tree(root: str, folder: str) -> list[Listing]:
    return list(_walk_below(root, folder))


def _walk_below(root: str, folder: str) -> Iterator[Listing]:
    real = Path(root).resolve()
    above = (path.stat() for path in (real, *real.parents))
    return _walk(root, folder, frozenset((status.st_dev, status.st_ino) for status in above))


def _walk(root: str, folder: str, above: frozenset[tuple[int, int]]) -> Iterator[Listing]:
    try:
        descriptor = os.open(os.path.join(root, folder), os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        # Listed as a file, it is named with the other broken ones.
        yield Listing(*os.path.split(folder), array.array("q", _UNREADABLE).tobytes())
        return
    try:
        status = os.fstat(descriptor)
        identity = (status.st_dev, status.st_ino)
        if identity in above:  # a link back up the tree
            return
        files, stamps, folders = _read_directory(descriptor)
    finally:
        os.close(descriptor)
    if files:
        yield Listing(folder, "\0".join(files), stamps)
    for name in folders:
        yield from _walk(root, os.path.join(folder, name), above | {identity})


def _read_directory(descriptor: int) -> tuple[list[str], bytes, list[str]]:
    names = sorted(os.listdir(descriptor))
    if "run.json" in names and "launches.jsonl" in names:  # A run folder's pictures are not data.
        return [], b"", []
    files, folders = [], []
    stamps: list[int] = []
    for name in names:
        if is_junk(name):
            continue
        stamp: tuple[int, int, int]
        try:
            status = os.stat(name, dir_fd=descriptor)
        except OSError as error:
            if error.errno == errno.ELOOP and kind_of(name) is not Kind.IMAGE:
                continue
            stamp = _UNREADABLE
        else:
            if stat.S_ISDIR(status.st_mode):
                folders.append(name)
                continue
            stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if kind_of(name) is not Kind.OTHER:
            files.append(name)
            stamps += stamp
    return files, array.array("q", stamps).tobytes(), folders
