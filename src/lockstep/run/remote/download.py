"""Reading a run from its URL: each file is put together from its blobs, checked, and only then given its name.

`Copy` is what `Run` and the commands read. It lies in a temporary folder of this process, never in a job's own, so it
has only what the store has.
"""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lockstep import locations
from lockstep.errors import InputError
from lockstep.locations import Location
from lockstep.run import files, layout
from lockstep.run.locks import FileLock
from lockstep.run.remote import commits
from lockstep.run.remote.bucket import Bucket, in_parallel
from lockstep.run.remote.commits import Blob, Commit, Part

ATTEMPTS = 5
"""How often to start again with a newer commit, when a job that is training prunes the one that is being read."""
_TEMPORARY = "lockstep-copy-"
# What a URL may name inside a run.
_INSIDE_RUN = re.compile(rf"(.+?)/({layout.CHECKPOINTS}/step-\d+(?:/[^/]+)?|[^/]+)")


class PrunedError(InputError):
    """A job has written newer commits, and removed what was being read."""


def download(bucket: Bucket, commit: Commit, folder: Path, names: Iterable[str]) -> dict[str, Blob]:
    """Write those of these files that the folder lacks. Return the first damaged blob of each file that has one.

    Such a file ends before that blob. A checkpoint's checksums then show the damage, as they would on a disk.
    """
    targets = {name: folder / name for name in names if not (folder / name).exists()}
    temporaries = {name: path.with_name(f".tmp-download-{path.name}") for name, path in targets.items()}
    parts = [
        (temporaries[name], start, part)
        for name in targets
        for start, blob in _with_offsets(commit.files[name])
        for part in blob.parts()
    ]

    def fetch(task: tuple[Path, int, Part]) -> None:
        temporary, start, part = task
        content = bucket.read(part.key, part.size)
        if content is None and commits.numbers(bucket)[-1:] > [commit.number + 1]:
            raise PrunedError(f"A job is training at {bucket.url}, and has removed what was being read. Try again.")
        with temporary.open("r+b") as file:
            file.seek(start + part.offset)
            file.write((content or b"")[: part.size])

    damaged = {}
    try:
        with files.writing(folder):
            for temporary in temporaries.values():
                temporary.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_bytes(b"")
            in_parallel(fetch, parts)
            for name, temporary in temporaries.items():
                blob = _cut_at_damage(temporary, commit.files[name])
                if blob is not None:
                    damaged[name] = blob
                os.utime(temporary, (commit.time, commit.time))
                files.sync(temporary)
                temporary.replace(targets[name])
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                temporary.unlink()
    return damaged


def _with_offsets(blobs: list[Blob]) -> Iterator[tuple[int, Blob]]:
    start = 0
    for blob in blobs:
        yield start, blob
        start += blob.size


def _cut_at_damage(path: Path, blobs: list[Blob]) -> Blob | None:
    """Check a file against its blobs' hashes. Cut it off before the first that differs, and return that."""
    with path.open("r+b") as file:
        for start, blob in _with_offsets(blobs):
            digest = hashlib.sha256()
            for part in blob.parts():
                digest.update(file.read(part.size))
            if digest.hexdigest() != blob.sha256:
                file.truncate(start)
                return blob
    return None


class Copy:
    """One commit of a run, as a run folder. It has the run's records at once, and other files after `fetch`."""

    def __init__(self, bucket: Bucket, commit: Commit) -> None:
        self.url = bucket.url
        self.commit = commit
        self.folder = _temporary_folder(self) / locations.name_of(self.url)
        self._download(bucket, commit.records())

    def fetch(self, path: str) -> None:
        """Download a file, or all in a folder. The path "" is the whole run."""
        missing = [name for name in self.commit.below(path) if not (self.folder / name).exists()]
        if missing:
            with FileLock(self.folder.with_name(layout.LOCK)):  # the ranks of one command share the folder
                self._download(Bucket(self.url), missing)

    def _download(self, bucket: Bucket, names: list[str]) -> None:
        for name in download(bucket, self.commit, self.folder, names):
            carries_checksum = commits.is_tensors(name) or name.startswith(f"{layout.CHECKPOINTS}/")
            if not carries_checksum and name != layout.CONSOLE_LOG:
                (self.folder / name).unlink()
                raise InputError(f"{name} of the run at {self.url} is damaged in the store. Restore its objects.")


# Each is kept until a newer one takes its place, so that the paths from a `Run` outlast that object.
_copies: dict[str, Copy] = {}


def copy_of(url: str) -> Copy | None:
    """Return the run as the store has it now, or None if there is no run at that URL."""
    bucket = Bucket(url)
    for attempts_left in reversed(range(ATTEMPTS)):
        commit = commits.newest(bucket)
        if commit is None:
            return None
        try:
            if url not in _copies or _copies[url].commit != commit:
                _copies[url] = Copy(bucket, commit)
            break
        except PrunedError:
            if not attempts_left:
                raise
    return _copies[url]


def records_of(location: Location) -> Path | None:
    """Return a folder with the run's small files, or None if there is no run at that URL. A path is left as it is."""
    if isinstance(location, Path):
        return location
    copy = copy_of(location)
    return None if copy is None else copy.folder


def has_run(location: Location) -> bool:
    """Return whether there is a run at a location, without downloading it."""
    if isinstance(location, Path):
        return (location / layout.HEADER).exists()
    return bool(commits.numbers(Bucket(location)))


def as_file(location: Location) -> Path:
    """Return a local path for a URL that names a file or a checkpoint of a run, or any single object."""
    if isinstance(location, Path):
        return location
    bucket = Bucket(location)
    match = _INSIDE_RUN.fullmatch(location)
    is_below_bucket = match is not None and match[1].count("/") > 2
    copy = copy_of(match[1]) if match and is_below_bucket else None
    if match and copy and copy.commit.below(match[2]):
        copy.fetch(match[2])
        return copy.folder / match[2]
    path = _temporary_folder(None) / locations.name_of(location)
    if not bucket.download(str(path)):
        bucket.check_exists()
        raise InputError(f"There is no run and no file at {location}. Check the URL with `lockstep ls`.")
    return path


def runs_below(bucket: Bucket) -> Iterator[str]:
    """Yield the URL of each run at or below the bucket's."""
    folders = bucket.names(kind="directory")
    is_run = commits.COMMITS in folders and bool(commits.numbers(bucket))
    if is_run:
        yield bucket.url
    for name in folders:
        if not name.startswith(".") and not (is_run and name in (commits.COMMITS, commits.OBJECTS)):
            yield from runs_below(Bucket(f"{bucket.url}/{name}"))


def explain_missing_run(url: str) -> str:
    """Return a message for a URL that has no commit."""
    bucket = Bucket(url)
    bucket.check_exists()
    if layout.HEADER in bucket.names():
        return plain_folder_message(url)
    return f"There is no run at {url}. `lockstep ls` with the URL of a folder above it lists those that are there."


def plain_folder_message(url: str) -> str:
    return (
        f"{url} holds a plain copy of a run folder, which is not how Lockstep stores a run there. Copy it to a disk "
        "to use it. To go on in the store, give that folder to --branch-from, and another URL to --run-dir."
    )


def _temporary_folder(owner: object) -> Path:
    """Make a folder that is removed with its owner, or when the process exits."""
    from multiprocessing.util import Finalize  # unlike atexit, it also runs in a rank, and never in a rank's child

    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_TEMPORARY))
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    Finalize(owner, _remove, (folder, descriptor), exitpriority=0)
    return folder


def _remove(folder: Path, descriptor: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)


def _remove_abandoned() -> None:
    """Remove the folders of processes that were killed. One that is in use is locked, or has only just been made."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid != os.getuid() or time.time() - status.st_mtime < 60:
                continue
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(descriptor)
