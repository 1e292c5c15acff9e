"""Waiting for a file lock, on file systems that may have none."""

import fcntl
import os
from pathlib import Path


class FileLock:
    """Waits for an exclusive lock on `path`, which lasts until the `with` block or the process ends.

    NFS without a lock daemon and Cray's DVS refuse locks. There it does not wait, and `held` is false. This is flock
    itself, because the filelock package raises on those refusals or, in older releases, tries again for ever.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor, self.held = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self.held = True
        except OSError:
            pass

    def __enter__(self) -> "FileLock":
        return self

    def __exit__(self, *error: object) -> None:
        if self.held:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked worker may still have the descriptor
        os.close(self._descriptor)
