"""Making one commit: its blobs first, then the commit itself, and last the removal of what is no longer needed."""

import hashlib
import itertools
import os
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from lockstep.errors import RunError
from lockstep.run.remote import commits, contents
from lockstep.run.remote.bucket import Bucket, StoreError, in_parallel
from lockstep.run.remote.commits import Blob, Commit, Part
from lockstep.run.remote.contents import Backlog, Draft, Inventory, Signature, Stretch
from lockstep.run.remote.working_copy import Origin


class OtherJobError(Exception):
    """Another job has written a commit."""


class Sender:
    """Makes the commits of one folder.

    Args:
        changing: Held by whoever renames or removes checkpoints.
        before_request: Called before each write. It may raise, to give the commit up.

    Attributes:
        last_progress: When the store last took something.
    """

    def __init__(
        self,
        bucket: Bucket,
        folder: Path,
        say: Callable[[str], None],
        changing: AbstractContextManager[Any],
        before_request: Callable[[], None],
    ) -> None:
        self._bucket = bucket
        self._folder = folder
        self._say = say
        self._changing = changing
        self._before_request = before_request
        self.last_progress = 0.0

        self._newest: Commit | None = None  # as last seen in the store
        self._signatures: dict[str, Signature] = {}  # of the files, when they were read for that commit
        self._number = 0  # of the commit that is under way
        self._blobs: dict[str, Blob] = {}  # that it may use, by their hash
        self._sent: set[str] = set()  # the objects written for that number, which another try need not repeat
        self._in_store: set[str] | None = None  # all objects, once they have been listed

    @property
    def newest_step(self) -> int:
        """The step of the store's newest checkpoint, or 0."""
        return max(self._newest.checkpoints, default=0) if self._newest else 0

    def commit(self, backlog: Backlog, is_ending: bool) -> bool:
        """Bring the store up to date with the folder. Return False if that leaves something for the next commit."""
        origin = Origin.read(self._folder)
        if origin is None:
            raise RunError(f"{self._folder} has been emptied")
        previous = self._find_newest(origin)
        is_same_run = previous is not None and previous.series == origin.series
        stored = previous.files if previous and is_same_run else {}
        checkpoints = previous.checkpoints if previous and is_same_run else {}
        stored = {name: blobs for name, blobs in stored.items() if not _has_any(blobs, origin.damaged)}
        self._blobs = {blob.sha256: blob for blobs in stored.values() for blob in blobs}

        with ExitStack() as closing:
            with self._changing:
                inventory = Inventory(self._folder, stored, checkpoints, self._signatures)
                draft = inventory.draft(backlog, is_ending, closing)
            files = draft.reused | self._send_open_files(draft)
        # The logs are read after the checkpoints, so they are at least as long as a manifest says.
        sent = in_parallel(self._send_small_file, draft.small_files)
        files |= {name: blobs for name, blobs in zip(draft.small_files, sent, strict=True) if blobs is not None}

        if previous is not None and not is_same_run:
            self._move_aside(previous)
        if previous is None or not is_same_run or files != previous.files:
            commit = Commit(self._number, uuid.uuid4().hex, origin.series, time.time(), files, draft.checkpoints)
            self._write(commit, origin)
            with suppress(StoreError):  # the next commit tries again
                self._prune(commit, previous)
        self._signatures = draft.signatures
        return draft.is_everything

    def _find_newest(self, origin: Origin) -> Commit | None:
        """Return the store's newest commit, which must be one that the folder follows from."""
        listed = commits.numbers(self._bucket)
        if self._newest is None or listed[-1:] != [self._newest.number]:
            self._newest = commits.newest(self._bucket)
            self._signatures = {}
        if not origin.follows_from(self._newest):
            is_gone = self._newest is None
            self._newest = None
            if is_gone:  # it is tried again, as a store that is starting up may answer so too
                raise RunError("the run is no longer there")
            raise OtherJobError
        number = 1 + max([0, *listed, self._newest.number if self._newest else 0])  # a damaged commit has one too
        if number != self._number:
            self._number = number
            self._sent = set()
        return self._newest

    def _send_open_files(self, draft: Draft) -> dict[str, list[Blob]]:
        has_frozen = any(contents.is_frozen(name) for names in draft.checkpoints.values() for name in names)
        files: dict[str, list[Blob]] = {}
        to_send: dict[str, tuple[BinaryIO, int, Part]] = {}
        for name, (file, sha256) in draft.open_files.items():
            if sha256 is None:
                stretches = list(contents.stretches(file, by_tensor=has_frozen and commits.is_tensors(name)))
            else:
                stretches = [Stretch(0, os.fstat(file.fileno()).st_size, sha256)]
            files[name] = [self._blob(stretch.sha256, stretch.size) for stretch in stretches]
            for stretch, blob in zip(stretches, files[name], strict=True):
                to_send |= {part.key: (file, stretch.start, part) for part in self._unsent(blob)}

        def send(task: tuple[BinaryIO, int, Part]) -> None:
            file, start, part = task
            self._send(part, os.pread(file.fileno(), part.size, start + part.offset))

        in_parallel(send, list(to_send.values()))
        return files

    def _send_small_file(self, name: str) -> list[Blob] | None:
        """Send a file that may change meanwhile, so each block is read only once. Return None if it is gone."""
        blobs = []
        try:
            file = (self._folder / name).open("rb")
        except FileNotFoundError:
            return None
        with file:
            for block in iter(partial(file.read, contents.BLOCK_BYTES), b""):
                blob = self._blob(hashlib.sha256(block).hexdigest(), len(block))
                blobs.append(blob)
                for part in self._unsent(blob):
                    self._send(part, block)
                if len(block) < contents.BLOCK_BYTES:
                    break  # what is appended from now on is for the next commit
        return blobs

    def _blob(self, sha256: str, size: int) -> Blob:
        return self._blobs.get(sha256) or Blob(self._number, sha256, size)

    def _unsent(self, blob: Blob) -> list[Part]:
        return [] if blob.sha256 in self._blobs else [part for part in blob.parts() if part.key not in self._sent]

    def _send(self, part: Part, content: bytes) -> None:
        self._before_request()
        if self._in_store is not None:
            self._in_store.add(part.key)  # first, as a request that fails may still arrive
        self._bucket.write(part.key, content)
        self._sent.add(part.key)
        self.last_progress = time.monotonic()

    def _move_aside(self, earlier: Commit) -> None:
        """Have the store copy an earlier run to URL.old-N, before the new run's first commit takes its place."""
        for count in itertools.count(1):
            aside = Bucket(f"{self._bucket.url}.old-{count}")
            found = commits.newest(aside)
            if found is None:
                break
            if found.id == earlier.id:
                return  # an earlier try has got this far

        def copy(key: str) -> None:
            self._bucket.copy_to(aside, key)
            self.last_progress = time.monotonic()

        in_parallel(copy, sorted(earlier.object_keys()))
        if not aside.create(commits.key_of(earlier.number), earlier.encode()):
            raise OtherJobError
        self._say(f"Moved the earlier run to {aside.url}.")

    def _write(self, commit: Commit, origin: Origin) -> None:
        """Write the commit, if no other job has taken its number."""
        self._before_request()
        # It is noted first. After a kill or a lost answer, the folder then still knows the commit as its own.
        origin.follows.append(commit.id)
        origin.write(self._folder)
        is_first = self._bucket.create(commits.key_of(commit.number), commit.encode())
        # A job that was suspended may find its number free again, because another has gone on and pruned it.
        if not is_first or max(commits.numbers(self._bucket), default=0) > commit.number:
            self._newest = None
            self._find_newest(origin)  # it raises, unless that commit is from an earlier try of this job
            raise RunError("an earlier request has arrived late")
        self._newest = commit
        self._signatures = {}
        self.last_progress = time.monotonic()
        Origin(origin.url, origin.series, [commit.id]).write(self._folder)

    def _prune(self, commit: Commit, previous: Commit | None) -> None:
        """Remove all but this commit and the one before, which a reader may still be downloading."""
        kept = [commit] if previous is None else [previous, commit]
        if self._in_store is None:
            self._in_store = {f"{commits.OBJECTS}/{name}" for name in self._bucket.names(commits.OBJECTS)}
        in_store = self._in_store

        def remove(key: str) -> None:
            self._before_request()
            self._bucket.remove(key)
            in_store.discard(key)
            self.last_progress = time.monotonic()

        older = [commits.key_of(number) for number in commits.numbers(self._bucket) if number < kept[0].number]
        in_parallel(remove, older)
        in_use = {key for each in kept for key in each.object_keys()}
        in_parallel(remove, commits.unused(in_store, commit.number, in_use))


def _has_any(blobs: list[Blob], hashes: list[str]) -> bool:
    return any(blob.sha256 in hashes for blob in blobs)
