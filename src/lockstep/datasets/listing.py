"""Find the files below a folder that may be pictures, and note enough about each to see it change."""

import array
import errno
import functools
import os
import stat
import unicodedata
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lockstep.datasets.decoding import is_other_file
from lockstep.datasets.display import printable
from lockstep.datasets.filetypes import Kind, is_document, is_junk, kind_of
from lockstep.datasets.pool import parallel_map
from lockstep.errors import InputError

_WORTH_A_POOL = 10_000  # files
_UNREADABLE = (-1, 0, 0)
_STAMP_BYTES = 3 * 8


class Listing(NamedTuple):
    """One directory's files, packed: a million of them make no million objects."""

    folder: str
    names: str
    """Joined by NUL, which no name holds."""
    stamps: bytes
    """Three int64 a file: size, mtime and ctime. The ctime shows an edit that kept the other two."""
    documents: tuple[str, ...] = ()
    """The paths of the files beside them that may give labels or splits."""

    def size(self) -> int:
        return len(self.stamps) // _STAMP_BYTES

    def paths(self) -> list[str]:
        folder = os.path.join(self.folder, "")
        return [folder + name for name in self.names.split("\0") if name]

    def only(self, paths: Container[str]) -> "Listing":
        names = self.names.split("\0")
        kept = [at for at, path in enumerate(self.paths()) if path in paths]
        stamps = b"".join(self.stamps[_STAMP_BYTES * at : _STAMP_BYTES * (at + 1)] for at in kept)
        return Listing(self.folder, "\0".join(names[at] for at in kept), stamps)


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """Return the given files, and the pictures at any depth in the given folders, by the rules of `image_folder`."""
    found: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not os.path.lexists(path):
            raise InputError(f"{printable(path)} does not exist. Give image files, or folders that hold some.")
        if not path.is_dir():
            found.append(path)
            continue
        names = [name for listing in list_all(path) for name in listing.paths()]
        inside = [path / name for name in sorted(names, key=portable) if not is_other_file(str(path / name))]
        if not inside:
            raise InputError(f"{printable(path)} holds no images. Give image files, or folders that hold some.")
        found += inside
    return found


def portable(name: str) -> str:
    """Return a name in the same Unicode form on every system.

    macOS stores an accented letter as two characters and Linux as one. Copied data must sort and match alike.
    """
    return unicodedata.normalize("NFC", name)


def list_all(root: Path) -> list[Listing]:
    """List `root` and every folder below it."""
    try:
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"Cannot read {printable(root)}: {error.strerror}. Give a folder of images.") from None
    try:
        top, folders = _read_directory(descriptor, "")
    finally:
        os.close(descriptor)
    tree = functools.partial(_tree, str(root))
    listings = [top]
    files = 0
    while folders and files < _WORTH_A_POOL:
        found = tree(folders.pop(0))
        listings += found
        files += sum(map(Listing.size, found))
    return listings + [listing for found in parallel_map(tree, folders) for listing in found]


def _tree(root: str, folder: str) -> list[Listing]:
    real = Path(root).resolve()
    above = (path.stat() for path in (real, *real.parents))
    return list(_walk(root, folder, frozenset((status.st_dev, status.st_ino) for status in above)))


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
        listing, folders = _read_directory(descriptor, folder)
    finally:
        os.close(descriptor)
    if listing.names or listing.documents:
        yield listing
    for name in folders:
        yield from _walk(root, os.path.join(folder, name), above | {identity})


def _read_directory(descriptor: int, folder: str) -> tuple[Listing, list[str]]:
    """Return the listing of an open directory, and the names of the folders in it."""
    names = sorted(os.listdir(descriptor))
    if "run.json" in names and "launches.jsonl" in names:  # A run folder's pictures are not data.
        return Listing(folder, "", b""), []
    files = []
    folders = []
    documents = []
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
        elif is_document(name):
            documents.append(os.path.join(folder, name))
    return Listing(folder, "\0".join(files), array.array("q", stamps).tobytes(), tuple(documents)), folders
