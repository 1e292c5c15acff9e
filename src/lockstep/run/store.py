"""Owning a run folder: the lock, starting afresh, and the files that say what the run is. For the leader."""

import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from lockstep.errors import InputError, RunError
from lockstep.run import files, layout, manifest, summary
from lockstep.run.reader import read_header

_OURS = ("config.yaml", "metrics.jsonl", "losses.csv", "summary.json", "model.safetensors", "best.safetensors")
_OURS_TOO = ("ema.safetensors", "timing.jsonl", "launches.jsonl")
_SHARED = (".lock", "checkpoints", "train.log", "tensorboard", "wandb", "mlflow")  # a run adds to these


class RunStore:
    def __init__(self, path: Path, restarted: bool, say: Callable[[str], None]) -> None:
        self.shown, self.path = path, path.absolute()  # the script may change its directory later
        # After a restart, the job's own earlier leader may still be finishing a save.
        self._wait = 60.0 if restarted else 2.0
        self._say = say
        self._lock: int | None = None
        self._made: list[Path] = []
        self._inode: int | None = None  # of the lock file, which is held open, so that no other file can have it
        self._folder_inode = 0
        self._earlier_launches: list[str] = []

    @property
    def is_run(self) -> bool:
        """Its checkpoints show that it is, even if run.json has been lost."""
        return (self.path / "run.json").exists() or any(self.path.glob(f"checkpoints/step-*/{manifest.NAME}"))

    @property
    def is_owned(self) -> bool:
        """False once the folder has been moved or removed under the job, as another may then have its name."""
        try:
            return self._inode is None or (self.path / ".lock").stat().st_ino == self._inode
        except (FileNotFoundError, NotADirectoryError):
            return self.path.exists() and self.path.stat().st_ino == self._folder_inode
        except OSError:
            return True  # a write will say what is wrong

    def saved_steps(self) -> list[int]:
        return [manifest.step_of(path) for path in manifest.checkpoints(self.path)]

    def check_owned(self) -> None:
        if not self.is_owned:
            raise RunError(
                f"{self.shown} has been moved or removed while this job was training there, so the job stops, and "
                "writes nothing more. To resume, give --run-dir the folder's new place."
            )

    def header(self) -> dict[str, Any]:
        """The content of run.json. Empty if there is none, or if it is damaged but checkpoints are there."""
        try:
            json.loads((self.path / "run.json").read_bytes())
        except (FileNotFoundError, ValueError):
            if manifest.checkpoints(self.path) or not self.is_run:
                return {}
        return read_header(self.shown if self.shown.absolute() == self.path else self.path)

    def check(self, fresh: bool) -> None:
        """Refuse a folder in which a run would overwrite someone else's files."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir {self.shown} is a file. Give a folder.")
        clashes = [name for name in (*_OURS, *_OURS_TOO) if (self.path / name).exists()]
        clashes += [str(path.relative_to(self.path)) for _, path in layout.pictures(self.path)[:1]]
        if self.is_run and not fresh:
            self.header()
        elif not self.is_run and (clashes or manifest.checkpoints(self.path)):
            raise InputError(
                f"{self.shown} holds {(clashes or ['checkpoints'])[0]} but no run.json, so it is not a Lockstep run, "
                "and training there would overwrite files. Give another --run-dir."
            )
        if self.is_run and fresh and Path.cwd().is_relative_to(self.path.resolve()):
            raise InputError(f"--fresh would move {self.shown}, which you are working in. Give another --run-dir.")

    def lock(self, create: bool) -> None:
        """Take the folder. The system frees the lock however the process ends.

        This is flock itself, because lock libraries rewrite their file, and a refused command must change nothing.
        """
        path = self.path / ".lock"
        if not create and not path.exists():
            return
        try:
            self._made = [missing for missing in (path, self.path, *self.path.parents) if not missing.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if not create:
                return  # a run that may only be read can still be evaluated
            raise InputError(f"Cannot write in {self.shown}: {error.strerror}. Give another --run-dir.") from None
        deadline = time.monotonic() + self._wait
        while not self._try_lock(descriptor):
            if time.monotonic() > deadline:
                os.close(descriptor)
                self._made = []
                raise InputError(f"{self.shown} is in use by another job. Stop that job, or give another --run-dir.")
            time.sleep(0.05)
        self._lock = descriptor
        _holders.add(self)
        if create:
            self._inode, self._folder_inode = os.fstat(descriptor).st_ino, self.path.stat().st_ino

    def _try_lock(self, descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            self._say(f"This file system has no locks, so nothing stops a second job from using {self.shown}.")
        return True

    def unlock(self) -> None:
        """Let go. If nothing was written, remove what taking the lock made."""
        for path in self._made:
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        if self._lock is not None:
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)  # a child that has just been forked may still hold it
            os.close(self._lock)
        self._lock, self._made = None, []

    def is_stale(self, restarted_by: Sequence[str]) -> bool:
        """Whether the run here is from before the job that has been restarted, so that --fresh is still to be done."""
        keepers = set()
        for line in files.complete_lines(self.path / "launches.jsonl"):
            with suppress(ValueError, TypeError, KeyError):
                keepers.update(json.loads(line)["keepers"])
        return self.is_run and keepers.isdisjoint(restarted_by)

    def holds_work_of_other(self, job: str) -> bool:
        """Whether starting again here would wipe out logs and best weights that this job would not repeat."""
        has_work = len(files.complete_lines(self.path / "losses.csv")) > 1
        movable = not Path.cwd().is_relative_to(self.path.resolve())
        return has_work and movable and self.header().get("job") != job

    def move_aside(self) -> None:
        real = self.path.resolve()
        names = (real.with_name(f"{real.name}.old-{number}") for number in itertools.count(1))
        target = next(name for name in names if not name.exists())
        theirs = self._users_entries()
        with files.writing(target):
            real.rename(target)
            real.mkdir()
            for name in theirs:
                (real / name).mkdir() if name.endswith("/") else (target / name).rename(real / name)
        self.unlock()
        self.lock(create=True)
        self._say(f"Moved the earlier run to {self.shown.with_name(target.name) if real == self.path else target}.")

    def _users_entries(self) -> list[str]:
        """What the folder held before it was a run, such as the data. An empty folder, made for outputs, ends in /."""
        try:
            earlier = self.header().get("found", []) if self.is_run else None
        except InputError:
            return []
        ours = {"run.json", *_OURS, *_OURS_TOO, *_SHARED, *(["images"] if layout.pictures(self.path) else [])}
        names = sorted({path.name for path in self.path.iterdir()} - ours)
        if earlier is None:
            return [f"{name}/" if _is_empty(self.path / name) else name for name in names]
        return [
            entry for name in names for entry in (name, f"{name}/") if isinstance(earlier, list) and entry in earlier
        ]

    def begin(self, header: dict[str, Any], launch: dict[str, Any]) -> str:
        """Record a launch, and clear away what a killed one left. Returns the run's id."""
        self._made = []
        created = datetime.now(UTC).isoformat(timespec="seconds")
        if self.is_run and not self.header():
            self._say(f"Warning: run.json in {self.shown} was missing or damaged, and has been written anew.")
        old = self.header() or {"id": uuid.uuid4().hex, "created": created}
        own = {"format": manifest.FORMAT, "found": self._users_entries()}
        files.write_json(self.path / "run.json", old | own | header)
        recipe = {"recipe": header["recipe"]} if header["recipe"] else {}
        resolved = recipe | header["config"] | header["settings"]
        files.write_text(self.path / "config.yaml", yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True))
        self._earlier_launches = files.complete_lines(self.path / "launches.jsonl")
        self.record_launch(launch)
        with files.writing(self.path):
            (self.path / summary.NAME).unlink(missing_ok=True)
            for path in _leftovers(self.path):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        return old["id"]

    def record_launch(self, launch: dict[str, Any]) -> None:
        self.check_owned()
        files.write_text(self.path / "launches.jsonl", "\n".join([*self._earlier_launches, json.dumps(launch), ""]))


_holders: "weakref.WeakSet[RunStore]" = weakref.WeakSet()


def _leave_locks_to_the_parent() -> None:
    """A forked child shares its parent's locks. One that outlives a killed job would keep the folder from a resume."""
    for folder in _holders:
        if folder._lock is not None:
            os.close(folder._lock)
        folder._lock = None
        folder._made = []


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)


def _is_empty(path: Path) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return not path.is_symlink() and next(entries, None) is None
    return False


def _leftovers(run_dir: Path) -> list[Path]:
    """What killed writes have left, by their exact names, as the folder may hold the user's files too."""

    def named(folder: Path, pattern: str) -> list[Path]:
        return [path for path in folder.glob(".tmp*") if re.fullmatch(pattern, path.name)]

    ours = "|".join(map(re.escape, ("run.json", *_OURS, *_OURS_TOO)))
    found = named(run_dir, rf"\.tmp-(\d+-({ours})|probe-[0-9a-f]{{32}})")
    # The safetensors library writes under a random name of its own, beside our temporary file and after it.
    if begun := [path.stat().st_mtime for path in found if path.suffix == ".safetensors"]:
        random = named(run_dir, r"\.tmp[A-Za-z0-9]{6}")
        found += [path for path in random if path.is_file() and path.stat().st_mtime >= min(begun)]
    return found + named(
        run_dir / "checkpoints", r"\.tmp-((old-)?step-\d+|shards-\w+(-old)?|\d+-frozen-\w+\.safetensors)"
    )
