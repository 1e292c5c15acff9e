"""What goes into the next commit: which checkpoints, which other files, and how a file is cut into blobs."""

import enum
import hashlib
import itertools
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lockstep.run import layout, manifest
from lockstep.run.remote import commits
from lockstep.run.remote.commits import Blob
from lockstep.run.remote.working_copy import has_content

Signature = tuple[int, int, int]
"""A file's inode, size and time of change. While they stay the same, the file is not read again."""

BLOCK_BYTES = 2**18
"""A log is cut into blobs of this size, so that only its last one is sent again when it has grown."""
_LARGE_TENSOR_BYTES = 2**16
# These trackers have a server of their own, and each launch brings them up to date from the logs.
_STAYS_LOCAL = (layout.CHECKPOINTS, "wandb", "mlflow")


class Backlog(enum.Enum):
    """Which of the older checkpoints to send, if the upload has fallen behind and passed them by."""

    NONE = enum.auto()
    ONE_KEPT = enum.auto()
    """The oldest that is kept for good, so that neither those nor the newest wait for ever."""
    KEPT = enum.auto()
    ALL = enum.auto()


class Saved(NamedTuple):
    """A checkpoint in the local folder."""

    step: int
    is_sent: bool
    is_kept: bool


def choose(
    saved: Sequence[Saved], stored: Collection[int], kept: Collection[int], backlog: Backlog
) -> tuple[list[int], list[int]]:
    """Return the steps to send, and those of the `stored` ones that stay. `saved` is in step order.

    The store is pruned as the folder is. But where it lacks some of the folder's checkpoints, it keeps older ones in
    their place, for a resume to fall back on. It never loses its newest, or one that is `kept` for good, just because
    someone is deleting the folder.
    """
    if not saved:
        return [], sorted(stored)
    newest = saved[-1]
    passed_by = [checkpoint for checkpoint in saved[:-1] if not checkpoint.is_sent]
    waiting = [checkpoint for checkpoint in passed_by if checkpoint.is_kept]
    older = {Backlog.NONE: [], Backlog.ONE_KEPT: waiting[:1], Backlog.KEPT: waiting, Backlog.ALL: passed_by}[backlog]
    to_send = [checkpoint.step for checkpoint in (newest, *older) if not checkpoint.is_sent]
    staying = [checkpoint.step for checkpoint in saved if checkpoint.is_sent]

    only_stored = set(stored) - {checkpoint.step for checkpoint in saved}
    staying += [step for step in only_stored if step > newest.step or step in kept]
    pruned = sorted(only_stored.difference(staying), reverse=True)
    free_places = len([checkpoint for checkpoint in passed_by if checkpoint not in older and not checkpoint.is_kept])
    return to_send, sorted(staying + pruned[:free_places])


class OpenFile(NamedTuple):
    """A file of weights or of a checkpoint. It is held open, so it can still be read once it is pruned or replaced."""

    file: BinaryIO
    sha256: str | None  # if a manifest has it


class Draft(NamedTuple):
    """The next commit, before anything of it is sent."""

    reused: dict[str, list[Blob]]
    """The files that the store has already."""
    open_files: dict[str, OpenFile]
    small_files: list[str]
    checkpoints: dict[int, list[str]]
    signatures: dict[str, Signature]
    is_everything: bool
    """Whether it leaves nothing for a later commit."""


class Inventory:
    """Compares the folder with the store's newest commit.

    Args:
        stored: That commit's files, without those that are damaged.
        checkpoints: Its checkpoints.
        signatures: Those that the folder's files had when they were read for it, as far as they are known.
    """

    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, list[Blob]],
        checkpoints: Mapping[int, list[str]],
        signatures: Mapping[str, Signature],
    ) -> None:
        self._folder = folder
        self._stored = stored
        self._checkpoints = {step: names for step, names in checkpoints.items() if stored.keys() >= set(names)}
        self._earlier_signatures = signatures
        self._signatures: dict[str, Signature] = {}

    def draft(self, backlog: Backlog, is_ending: bool, closing: ExitStack) -> Draft:
        """Decide what the next commit has, and open the large files that must be sent for it."""
        # This comes first: if it finds a summary, all that the summary describes is in the folder already.
        others = _other_files(self._folder)
        saved = self._saved()
        # The machine may go at any moment, so the last checkpoint gets a commit of its own.
        is_urgent = is_ending and bool(saved) and not saved[-1].is_sent
        in_use = [step for step in self._checkpoints if not self._is_set_aside(step)]
        kept = [step for step in in_use if f"{commits.folder_of(step)}/{layout.KEEP}" in self._stored]
        to_send, staying = choose(saved, in_use, kept, Backlog.NONE if is_urgent else backlog)

        # A job never removes these, so they stay even if the folder lacks them. A resume does not download the weights.
        reused = {layout.MODEL, layout.EMA, layout.HEADER, layout.CONFIG, layout.LAUNCHES, *layout.STEP_LOGS}
        if is_urgent:
            reused.add(layout.BEST)
            others = [name for name in others if name not in (layout.SUMMARY, *commits.WEIGHTS)]
        reused.update(name for name in others if self._is_unchanged(name))
        hashes: dict[str, str | None] = {name: None for name in others if not self._is_unchanged(name)}

        checkpoints = {step: self._checkpoints[step] for step in staying}
        reused.update(name for names in checkpoints.values() for name in names)
        for step in to_send:
            needed = self._files_of(step)
            checkpoints[step] = list(needed)
            reused.update(filter(is_frozen, needed))
            sent_before = {name for name in needed if is_frozen(name) and name in self._stored}
            hashes |= {name: sha256 for name, sha256 in needed.items() if name not in sent_before}

        to_open = [name for name in hashes if name not in others or name in commits.WEIGHTS]
        opened = {name: OpenFile(closing.enter_context(self._open(name)), hashes[name]) for name in to_open}
        is_behind = any(each.is_kept and not each.is_sent and each.step not in to_send for each in saved)
        return Draft(
            reused={name: self._stored[name] for name in reused if name in self._stored and name not in hashes},
            open_files=opened,
            small_files=[name for name in hashes if name not in opened],
            checkpoints=checkpoints,
            signatures=self._signatures,
            is_everything=not is_urgent and not is_behind,
        )

    def _saved(self) -> list[Saved]:
        """Return the folder's checkpoints, without those that neither it nor the store has whole."""
        saved = []
        for checkpoint in manifest.checkpoints(self._folder):
            step = manifest.step_of(checkpoint)
            name = f"{commits.folder_of(step)}/{manifest.NAME}"
            is_sent = step in self._checkpoints and name in self._stored
            is_sent = is_sent and (self._is_unchanged(name) or has_content(self._folder / name, self._stored[name]))
            if is_sent or self._has_all_files(step):
                saved.append(Saved(step, is_sent, (checkpoint / layout.KEEP).exists()))
            if not is_sent:
                self._signatures.pop(name, None)
        return saved

    def _files_of(self, step: int) -> dict[str, str | None]:
        """Return the names of all files that a checkpoint needs, each with its hash if the manifest has that."""
        folder = commits.folder_of(step)
        content = manifest.read(self._folder / folder)
        needed: dict[str, str | None] = {f"{folder}/{manifest.NAME}": None}
        needed |= {f"{folder}/{Path(name).name}": entry["sha256"] for name, entry in content["files"].items()}
        needed |= {f"{layout.CHECKPOINTS}/{Path(name).name}": None for name in content["frozen"]}
        if (self._folder / folder / layout.KEEP).exists():
            needed[f"{folder}/{layout.KEEP}"] = None
        return needed

    def _has_all_files(self, step: int) -> bool:
        try:
            sizes = {name: (self._folder / name).stat().st_size for name in self._files_of(step)}
        except (OSError, ValueError):
            return False
        return all(size for name, size in sizes.items() if commits.is_tensors(name))

    def _is_set_aside(self, step: int) -> bool:
        """Return whether the folder has taken this checkpoint out of use, as damaged or as untrusted."""
        checkpoint = manifest.folder_for(self._folder, step)
        return not checkpoint.exists() and any(checkpoint.parent.glob(f"{checkpoint.name}.*"))

    def _is_unchanged(self, name: str) -> bool:
        """Return whether the store has this file as it is, going by its signature. That is noted for the next time."""
        if name not in self._signatures:
            try:
                status = (self._folder / name).stat()
            except FileNotFoundError:
                return False
            self._signatures[name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return name in self._stored and self._signatures[name] == self._earlier_signatures.get(name)

    def _open(self, name: str) -> BinaryIO:
        return (self._folder / name).open("rb")


def is_frozen(name: str) -> bool:
    """Return whether a file has frozen weights. Such a file is named for its content."""
    return name.startswith(f"{layout.CHECKPOINTS}/frozen-")


def _other_files(folder: Path) -> list[str]:
    """Return the names of the files to send beside the checkpoints. Hidden files and links stay on this machine."""
    names = []
    for parent, folders, found in os.walk(folder):
        is_top = parent == str(folder)
        folders[:] = [name for name in folders if not name.startswith(".") and not (is_top and name in _STAYS_LOCAL)]
        for name in found:
            path = Path(parent, name)
            is_plain_file = path.is_file() and not path.is_symlink()
            if is_plain_file and not name.startswith(".") and not name.endswith(".untrusted"):
                names.append(path.relative_to(folder).as_posix())
    return sorted(names)


class Stretch(NamedTuple):
    """The bytes of a file that make one blob."""

    start: int
    size: int
    sha256: str


def stretches(file: BinaryIO, by_tensor: bool) -> Iterator[Stretch]:
    """Yield a file as one stretch, or a file of weights with one for each large tensor.

    Frozen weights are in every top-level file of weights too. Cut by tensor, they are the same blobs in all of them.
    """
    size = os.fstat(file.fileno()).st_size
    cuts = {0, size}
    if by_tensor:
        header_size = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
        header = json.loads(os.pread(file.fileno(), min(header_size, size), 8))
        for start, end in (entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"):
            if end - start >= _LARGE_TENSOR_BYTES:
                cuts |= {8 + header_size + start, 8 + header_size + end}
    for start, end in itertools.pairwise(sorted(cuts)):
        digest = hashlib.sha256()
        for offset in range(start, end, commits.PART_BYTES):
            digest.update(os.pread(file.fileno(), min(commits.PART_BYTES, end - offset), offset))
        yield Stretch(start, end - start, digest.hexdigest())
