"""The local folder in which a job trains a run that lives at a URL.

The store has the truth. The folder is used as it is only if it follows from the store's newest commit, and then it may
hold more, which is sent next. Any other content makes way for that commit, and none of it is mixed in.
"""

import hashlib
import itertools
import json
import shutil
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lockstep import locations
from lockstep.errors import InputError
from lockstep.locations import Location
from lockstep.run import files, layout, manifest
from lockstep.run.remote import commits, download
from lockstep.run.remote.bucket import Bucket
from lockstep.run.remote.commits import Commit

NO_COMMIT = ""  # stands for the id of the commit before a run's first
_ORIGIN = ".origin.json"


def folder_for(location: Location) -> Path:
    """Return the folder in which a job on this machine trains that run."""
    if isinstance(location, Path):
        return location
    digest = hashlib.sha256(location.encode(errors="backslashreplace")).hexdigest()[:16]
    return files.cache_dir() / "runs" / digest / locations.name_of(location)


@dataclass
class Origin:
    """What a folder knows of its run in the store. It is kept in the folder, so any later process can send from it."""

    url: str
    series: str
    follows: list[str]
    """The ids of the commit that the folder follows from, and of those that it may have written since."""
    damaged: list[str] = field(default_factory=list)
    """The hashes of blobs that the store has lost, so that they are sent again."""

    @classmethod
    def read(cls, folder: Path) -> "Origin | None":
        try:
            return cls(**json.loads((folder / _ORIGIN).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        files.write_json(folder / _ORIGIN, asdict(self))

    def follows_from(self, commit: Commit | None) -> bool:
        return (commit.id if commit else NO_COMMIT) in self.follows


class WorkingCopy:
    """Brings the folder into line with the store. The caller holds the folder's lock.

    Of the checkpoints that only the store has, the folder gets just the manifests, until one of them is needed.
    """

    def __init__(self, bucket: Bucket, folder: Path, say: Callable[[str], None]) -> None:
        self._bucket = bucket
        self._folder = folder
        self._say = say
        self._commit: Commit | None = None

    def refresh(self) -> None:
        """Make the folder follow from the store's newest commit."""
        commit = commits.newest(self._bucket)
        self._commit = commit
        if commit is None and layout.HEADER in self._bucket.names():
            raise InputError(download.plain_folder_message(self._bucket.url))
        origin = Origin.read(self._folder)
        if origin is not None and origin.follows_from(commit):
            return

        self._empty(origin)
        if commit is None:
            Origin(self._bucket.url, uuid.uuid4().hex, [NO_COMMIT]).write(self._folder)
            return
        names = [name for name in commit.files if not commits.is_tensors(name)]
        damaged = download.download(self._bucket, commit, self._folder, names)
        for name in damaged:
            self._say(f"Warning: {name} is damaged at {self._bucket.url}, so its end is lost.")
        # This comes last, so that a folder which a kill has left half filled does not count.
        hashes = [blob.sha256 for blob in damaged.values()]
        Origin(self._bucket.url, commit.series, [commit.id], hashes).write(self._folder)

    def fetch(self, path: str) -> None:
        """Download a checkpoint or a file of weights, as far as the store has it and the folder does not."""
        origin = Origin.read(self._folder)
        commit = self._commit
        if commit is None or origin is None or origin.series != commit.series:
            return
        names = commit.below(path)
        if not self._has_manifests_of(commit, names):
            return  # this job has saved that step again since
        damaged = download.download(self._bucket, commit, self._folder, filter(commits.is_tensors, names))
        if damaged:
            origin.damaged += [blob.sha256 for blob in damaged.values()]
            origin.write(self._folder)

    def begin_new_run(self) -> None:
        """Empty the folder for another run. Its first commit moves the store's run aside."""
        origin = Origin.read(self._folder)
        assert origin is not None
        self._empty(origin)
        Origin(origin.url, uuid.uuid4().hex, origin.follows).write(self._folder)

    def _has_manifests_of(self, commit: Commit, names: Iterable[str]) -> bool:
        manifests = [name for name in names if name.endswith(manifest.NAME)]
        return all(has_content(self._folder / name, commit.files[name]) for name in manifests)

    def _empty(self, origin: Origin | None) -> None:
        """Take everything out of the folder. If it has work that the store lacks, keep that beside it."""
        candidates = (self._folder.with_name(f"{self._folder.name}.old-{number}") for number in itertools.count(1))
        aside = next(path for path in candidates if not path.exists())
        is_worth_keeping = self._has_work_that_store_lacks(origin)
        with files.writing(aside):
            (self._folder / _ORIGIN).unlink(missing_ok=True)
            aside.mkdir()
            for path in list(self._folder.iterdir()):
                if path.name != layout.LOCK:
                    path.rename(aside / path.name)
        if is_worth_keeping:
            self._say(f"This machine has checkpoints that are not at {self._bucket.url}. They are now in {aside}.")
        else:
            shutil.rmtree(aside, ignore_errors=True)

    def _has_work_that_store_lacks(self, origin: Origin | None) -> bool:
        commit = self._commit
        is_same_run = commit is not None and origin is not None and origin.series == commit.series
        stored = commit.checkpoints if commit and is_same_run else {}
        for checkpoint in manifest.checkpoints(self._folder):
            step = manifest.step_of(checkpoint)
            is_needed = step > max(stored, default=-1) or (checkpoint / layout.KEEP).exists()
            if step not in stored and is_needed and (checkpoint / layout.STATE).exists():
                return True
        return False


def has_content(path: Path, blobs: list[commits.Blob]) -> bool:
    """Return whether a small file consists of these blobs."""
    try:
        with path.open("rb") as file:
            hashes = [hashlib.sha256(file.read(blob.size)).hexdigest() for blob in blobs]
            return hashes == [blob.sha256 for blob in blobs] and not file.read(1)
    except OSError:
        return False
