"""What a run's URL holds: `objects/`, which are never changed, and `commits/`, of which the highest is the run.

A commit lists the run folder's files, each as the blobs that make it up. It is written after all of those, and only if
its number is still free. So a reader never sees half of a save, and of two jobs only one can write the next commit.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lockstep.errors import InputError
from lockstep.run import layout, manifest
from lockstep.run.remote.bucket import Bucket

COMMITS = "commits"
OBJECTS = "objects"
WEIGHTS = (layout.MODEL, layout.EMA, layout.BEST)
PART_BYTES = 8 * 2**20
_RECORDS = (layout.HEADER, layout.CONSOLE_LOG, *layout.OVERWRITTEN)
_COMMIT_NAME = re.compile(r"(\d{10})\.json")
_OBJECT_NAME = re.compile(r"(\d+)-[0-9a-f]{64}\.\d+")


class Part(NamedTuple):
    """One object, and where it lies in its blob."""

    key: str
    offset: int
    size: int


class Blob(NamedTuple):
    """A file, or a stretch of one."""

    number: int
    """Of the commit that it was sent for. A job that prunes leaves later numbers alone, as another may be sending."""
    sha256: str
    size: int

    def parts(self) -> Iterator[Part]:
        """Yield its objects. Each is small enough for one request, so no upload is ever left open in the store."""
        for index, offset in enumerate(range(0, self.size, PART_BYTES)):
            yield Part(f"{OBJECTS}/{self.number}-{self.sha256}.{index}", offset, min(PART_BYTES, self.size - offset))


@dataclass(frozen=True)
class Commit:
    """The run folder at one moment."""

    number: int
    id: str
    """A random name, by which a local folder knows the commit that it follows from."""
    series: str
    """A random name that all commits of one run share. `fresh` begins another."""
    time: float
    files: dict[str, list[Blob]]
    checkpoints: dict[int, list[str]]
    """The files that each step's checkpoint needs, with its frozen weights."""

    @cached_property
    def blobs(self) -> set[Blob]:
        return {blob for blobs in self.files.values() for blob in blobs}

    def object_keys(self) -> set[str]:
        return {part.key for blob in self.blobs for part in blob.parts()}

    def records(self) -> list[str]:
        """Return the small files that say what the run is and how it went: all but tensors and subfolders."""
        top_level = [name for name in self.files if name in _RECORDS]
        of_checkpoints = [name for names in self.checkpoints.values() for name in names]
        return [name for name in (*top_level, *of_checkpoints) if not is_tensors(name)]

    def below(self, path: str) -> list[str]:
        """Return the file of that name, or all in that folder. With a checkpoint's files come its frozen weights."""
        found = {name for name in self.files if not path or name == path or name.startswith(f"{path}/")}
        for step, names in self.checkpoints.items():
            if f"{path}/".startswith(f"{folder_of(step)}/"):
                found.update(name for name in names if not name.startswith(f"{folder_of(step)}/"))
        return sorted(found)

    def encode(self) -> bytes:
        content = {name: getattr(self, name) for name in ("number", "id", "series", "time", "files")}
        content["checkpoints"] = {str(step): names for step, names in self.checkpoints.items()}
        content["format"] = manifest.FORMAT
        return json.dumps(content | {"sha256": _checksum(content)}).encode()


def folder_of(step: int) -> str:
    return f"{layout.CHECKPOINTS}/step-{step:08}"


def is_tensors(name: str) -> bool:
    """Return whether a file is one of Lockstep's files of tensors, which are large and never change in place."""
    return name in WEIGHTS or (name.startswith(f"{layout.CHECKPOINTS}/") and name.endswith(".safetensors"))


def key_of(number: int) -> str:
    return f"{COMMITS}/{number:010}.json"


def numbers(bucket: Bucket) -> list[int]:
    """Return the numbers of the commits in the store, lowest first."""
    matches = map(_COMMIT_NAME.fullmatch, bucket.names(COMMITS))
    return [int(match[1]) for match in matches if match]


def newest(bucket: Bucket) -> Commit | None:
    """Return the newest commit that is whole, or None if there is no run."""
    while True:
        listed = numbers(bucket)
        for number in reversed(listed):
            commit = decode(bucket.read(key_of(number)) or b"", number, bucket.url)
            if commit is not None:
                return commit
        if not listed:
            return None
        if numbers(bucket) == listed:  # else a job has pruned them meanwhile
            raise InputError(f"All commits of the run at {bucket.url} are damaged. Restore one, or use another URL.")


def unused(keys: Iterable[str], up_to: int, in_use: set[str]) -> list[str]:
    """Return the objects that were sent for commits up to that number, and are not in use."""
    sent_for = {key: _OBJECT_NAME.fullmatch(key.removeprefix(f"{OBJECTS}/")) for key in keys if key not in in_use}
    return [key for key, match in sent_for.items() if match and int(match[1]) <= up_to]


def decode(text: bytes, number: int, url: str) -> Commit | None:
    """Return the commit in a file, or None if that is damaged. Refuse one that Lockstep would not have written."""
    try:
        content = json.loads(text)
        if content.pop("sha256") != _checksum(content):
            return None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    manifest.check_format(content.get("format"), f"{url}/{key_of(number)}")
    try:
        files = {_safe(name): [_blob(*blob) for blob in blobs] for name, blobs in content["files"].items()}
        checkpoints = {int(step): list(names) for step, names in content["checkpoints"].items()}
        if not all(name in files for names in checkpoints.values() for name in names):
            raise ValueError("a checkpoint needs a file that is not listed")
        return Commit(number, str(content["id"]), str(content["series"]), float(content["time"]), files, checkpoints)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{url}/{key_of(number)} is not a commit of Lockstep's: {error}. Remove it.") from None


def _safe(name: str) -> str:
    """Return a file's name if it stays inside the folder, and is none of the hidden files that Lockstep keeps there."""
    if "\0" in name or any(not part or part.startswith(".") for part in name.split("/")):
        raise ValueError(f"it names the file {name!r}, which is not inside a run folder")
    return name


def _blob(number: Any, sha256: Any, size: Any) -> Blob:
    if not re.fullmatch("[0-9a-f]{64}", sha256) or not 0 <= int(size) < 2**44:
        raise ValueError("a blob's hash or size cannot be right")
    return Blob(int(number), sha256, int(size))


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
