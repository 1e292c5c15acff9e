"""File locks, on file systems that may have none: one that keeps a run folder to one job, and one to wait for.

Both call flock themselves. Lock libraries rewrite their file, although a refused command must change nothing. And where
a file system refuses locks, the filelock package raises an error or, in some versions, tries again for ever.
"""

import errno
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lockstep.errors import InputError
from lockstep.run import layout

SILENCE_SECONDS = 120.0
_HELD_BY_ANOTHER = (errno.EAGAIN, errno.EACCES)


class FolderLock:
    """Keeps a second job out of a run folder. The system frees it however the process ends."""

    def __init__(self, folder: Path, shown: Path | str, wait_seconds: float, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._shown = shown
        self._file = folder / layout.LOCK
        self._wait_seconds = wait_seconds
        self._say = say
        self._descriptor: int | None = None
        self._created: list[Path] = []  # by `acquire`, innermost first
        self._file_inode: int | None = None  # the file is held open, so no other can get this number
        self._folder_inode = 0

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    @property
    def is_same_folder(self) -> bool:
        """Whether the path still leads to the folder that was locked for training. True if none has been."""
        if self._file_inode is None:
            return True
        try:
            return self._file.stat().st_ino == self._file_inode
        except (FileNotFoundError, NotADirectoryError):
            return self._folder.exists() and self._folder.stat().st_ino == self._folder_inode
        except OSError:
            return True  # a write will say what is wrong

    def acquire(self, create: bool) -> None:
        """Take the lock, or refuse a folder that another job has. With `create`, make the folder if need be."""
        if not self._acquire(create, self._wait_seconds):
            raise InputError(f"{self._shown} is in use by another job. Stop that job, or give another --run-dir.")

    def acquire_if_free(self) -> bool:
        """Take the lock for training, unless another process has it. Return whether it has been taken."""
        return self._acquire(create=True, wait_seconds=0)

    def _acquire(self, create: bool, wait_seconds: float) -> bool:
        if self.is_held or (not create and not self._file.exists()):
            return True
        try:
            self._created = [path for path in (self._file, *self._file.parents) if not path.exists()]
            self._folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if not create:
                return True  # a run that may only be read can still be evaluated
            if isinstance(self._shown, str):
                raise InputError(
                    f"Cannot write in {self._folder}, the local copy of {self._shown}: {error.strerror}. "
                    "Set LOCKSTEP_CACHE to a writable folder."
                ) from None
            raise InputError(f"Cannot write in {self._shown}: {error.strerror}. Give another --run-dir.") from None

        deadline = time.monotonic() + wait_seconds
        while not self._try_to_lock(descriptor):
            if time.monotonic() > deadline:
                os.close(descriptor)
                self._created = []
                return False
            time.sleep(0.05)
        self._descriptor = descriptor
        _folder_locks.add(self)
        if create:
            self._file_inode = os.fstat(descriptor).st_ino
            self._folder_inode = self._folder.stat().st_ino
        return True

    def keep_folder(self) -> None:
        """Have `release` leave what `acquire` has created."""
        self._created = []

    def release(self) -> None:
        """Let go, and remove what `acquire` has created, unless it is to be kept."""
        for path in self._created:
            with suppress(OSError):
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()
        if self._descriptor is not None:
            with suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a child that has just been forked may still hold it
        self.forget()

    def forget(self) -> None:
        """Close this process's descriptor. The lock stays with any other process that shares it."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._created = []

    def _try_to_lock(self, descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _HELD_BY_ANOTHER:
                return False
            self._say(f"This file system has no locks, so nothing stops a second job from using {self._shown}.")
        return True


_folder_locks: weakref.WeakSet[FolderLock] = weakref.WeakSet()


def _leave_locks_to_the_parent() -> None:
    # A forked child shares its parent's locks. One that outlives a killed job would keep the folder from a resume.
    for lock in _folder_locks:
        lock.forget()


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)


def is_locked(run_dir: Path) -> bool | None:
    """Return whether a job holds the folder. None if this machine cannot ask.

    A job that starts meanwhile waits two seconds for the lock, so asking cannot turn it away.
    """
    try:
        descriptor = os.open(run_dir / layout.LOCK, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return False if error.errno == errno.ENOENT else None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if error.errno in _HELD_BY_ANOTHER else None
    finally:
        os.close(descriptor)
    return False


class FileLock:
    """Waits for an exclusive lock on `path`, which lasts until the `with` block or the process ends.

    The holder touches the file to show that it is alive. If it stops, as after Ctrl-Z, the wait ends with `held` false.
    It ends so at once on NFS without a lock daemon and on Cray's DVS, which refuse locks.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._released = threading.Event()
        self._toucher = threading.Thread(target=self._keep_touching, name="lockstep-lock", daemon=True)
        self.held = self._acquire()
        if self.held:
            self._toucher.start()

    def __enter__(self) -> "FileLock":
        return self

    def __exit__(self, *error: object) -> None:
        if self.held:
            self._released.set()
            self._toucher.join()
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked worker may still have the descriptor
        os.close(self._descriptor)

    def _acquire(self) -> bool:
        last_touch = None
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in _HELD_BY_ANOTHER:
                    return False
            touch = os.fstat(self._descriptor).st_mtime_ns
            if touch != last_touch:
                last_touch = touch
                deadline = time.monotonic() + SILENCE_SECONDS
            time.sleep(0.05)
        return False

    def _keep_touching(self) -> None:
        while not self._released.wait(SILENCE_SECONDS / 12):
            with suppress(OSError):
                os.utime(self._descriptor)
