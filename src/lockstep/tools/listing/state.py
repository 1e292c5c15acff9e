"""Whether a job is still at work on a run that has no summary."""

import errno
import fcntl
import os
from pathlib import Path
from typing import NamedTuple


class State(NamedTuple):
    name: str
    note: str = ""
    certain: bool = True


def is_locked(run_dir: Path) -> bool | None:
    """Return whether a job holds the folder. None if this machine cannot ask.

    A job that starts meanwhile waits two seconds for the lock, so asking cannot turn it away.
    """
    try:
        descriptor = os.open(run_dir / ".lock", os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return False if error.errno == errno.ENOENT else None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if error.errno in (errno.EAGAIN, errno.EACCES) else None
    finally:
        os.close(descriptor)
    return False


def without_summary(locked: bool | None, host: str | None, here: str, silent: float, hang_timeout: float) -> State:
    """Return the state of a run that has written no summary.

    `host` is the leader's, and `silent` the seconds since its last write.

    A free lock proves something only on that host, as Lustre and NFS may keep locks local to each. Elsewhere the
    time decides: a job that is stuck for `hang_timeout` ends itself, and writes a summary.
    """
    where = "" if host in (here, None) else f"on {host}"
    if locked:
        return State("running", where)
    if locked is False and not where:
        return State("killed")
    note = f"{where or 'no locks here'}, going by its last write"
    return State("running" if silent < hang_timeout else "killed", note, certain=False)
