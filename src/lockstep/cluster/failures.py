"""What went wrong on a rank, and where that is written down. This module does not import torch."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from lockstep.cluster import signals
from lockstep.cluster.environment import Placement
from lockstep.errors import ExplainedError, LostRankError, OtherRankFailedError, RunError, exit_status
from lockstep.run import secrets

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo/transport|connectFullMesh|ncclRemoteError|remote process exit"
    r"|NCCL communicator was aborted|Failed to recv, got 0 bytes|timeout caused pair closure"
)
_PACKAGE = str(Path(__file__).parent)

run_dir: str | None = None
"""The folder of the run that this process leads."""
mailbox: Path | None = None
"""If Lockstep started this rank, the folder where it leaves files for the launcher, which then does the printing."""


@dataclass(frozen=True)
class Failure:
    """An exception, a hang or a death of one rank, in a form that can be sent to the others."""

    rank: int
    host: str
    message: str
    traceback: str = ""
    """Empty where the message says it all."""
    status: int = 1
    secondary: bool = False
    """The rank only lost contact with another. The cause lies there."""
    frozen: list[int] = field(default_factory=list)
    """Ranks that cannot end themselves."""
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        """Describe an exception, without secrets and without the launcher's frames."""
        host = socket.gethostname()
        if isinstance(error, ExplainedError):
            return cls(
                rank,
                host,
                secrets.hide(str(error)),
                status=exit_status(error),
                secondary=isinstance(error, OtherRankFailedError),
            )
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            trace = trace.tb_next
        text = "".join(traceback.format_exception(type(error), error, trace))
        message = "".join(traceback.format_exception_only(error)).strip()
        return cls(rank, host, secrets.hide(message), secrets.hide(text), secondary=has_lost_peer(error))

    @property
    def is_loss(self) -> bool:
        """Whether a rank has gone or frozen. Unlike an error, that casts no doubt on the other ranks' state."""
        return self.secondary or bool(self.frozen)

    @classmethod
    def loads(cls, text: str | bytes) -> "Failure":
        return cls(**json.loads(text))

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def show(self, size: int) -> None:
        """Print this to stderr. `size` is the job's number of ranks."""
        if not self.traceback or self.secondary:
            text = f"error: {self.message}\n"
        elif size > 1:
            text = f"Rank {self.rank} on {self.host} failed:\n{self.traceback}"
        else:
            text = self.traceback
        with contextlib.suppress(OSError, ValueError):  # the terminal may be what went away
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()

    def record(self, folder: str | None) -> None:
        """Put this in the run's summary.json. Bad input leaves the folder as it was."""
        if folder is None or self.status == 2 or not os.path.isdir(folder):
            return
        from lockstep.run.summary import record_failure

        entry = {"rank": self.rank, "host": self.host, "message": self.message, "traceback": self.traceback}
        with contextlib.suppress(OSError, RunError):  # a full disk may be the very failure
            record_failure(Path(folder), entry)


def attach(folder: str | os.PathLike[str] | None) -> None:
    """Send the first real failure of any rank to this run's summary.json. None undoes that, once the run has ended."""
    global run_dir
    run_dir = None if folder is None else os.path.abspath(folder)
    post("run_dir", os.fsencode(run_dir or ""))


def post(name: str, content: bytes) -> bool:
    """Leave a file for the launcher, whole or not at all. Return False if there is no mailbox, or no room."""
    if mailbox is None:
        return False
    temporary = mailbox / f".{name}-{os.getpid()}"
    try:
        temporary.write_bytes(content)
        temporary.replace(mailbox / name)
    except OSError:
        return False
    return True


def exit_now(status: int) -> NoReturn:
    """End the process from any thread, whatever its other threads are waiting for."""
    for flush in (sys.stdout.flush, sys.stderr.flush):
        with contextlib.suppress(Exception):
            flush()
    os._exit(status)


def on_uncaught(fail: Callable[[BaseException], int]) -> None:
    """Route uncaught exceptions to `fail`, for a script that does not call launch()."""

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        status = exit_status(error) if isinstance(error, KeyboardInterrupt) else fail(error)
        logging.shutdown()
        exit_now(status)

    hook.ends_the_job = True  # type: ignore[attr-defined]
    sys.excepthook = hook


def follow_launcher(placement: Placement) -> None:
    """Make this rank die with its launcher. torchrun and mpirun leave their workers running when they are killed."""
    if placement.launcher == "mpi":
        signals.die_with_parent(os.getppid())
    elif placement.launcher == "torchrun" and "TORCHELASTIC_RUN_ID" in os.environ and mailbox is None:
        # Slurm's warning, USR1, kills torchrun. Its workers should still save, and Slurm removes what is left.
        signals.die_with_parent(os.getppid(), signal.SIGTERM if "SLURM_STEP_ID" in os.environ else signal.SIGKILL)


def has_lost_peer(error: BaseException) -> bool:
    """Return whether an exception only says that the connection to another rank has broken."""
    # A clean-up that meets a dead peer must not hide the error that it was cleaning up after.
    if isinstance(error.__context__, Exception) and not error.__suppress_context__:
        return has_lost_peer(error.__context__)
    is_network = isinstance(error, LostRankError) or type(error).__name__ in ("DistNetworkError", "DistStoreError")
    return is_network or (isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error))))
