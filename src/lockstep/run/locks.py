"""Waiting for a file lock, on file systems that may have none."""

import errno
import fcntl
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

SILENCE_SECONDS = 120.0


class FileLock:
    """Waits for an exclusive lock on `path`, which lasts until the `with` block or the process ends.

    The holder touches the file to show that it is alive. If it stops, as after Ctrl-Z, the wait ends with `held` false.
    So it does at once on NFS without a lock daemon and on Cray's DVS, which refuse locks. This is flock itself, because
    the filelock package raises on those refusals or, in older releases, tries again for ever.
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
                if error.errno not in (errno.EAGAIN, errno.EACCES):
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
