"""Sending a job's folder to its URL, on a thread, so that training never waits for the network.

Nothing is queued. Each commit begins with a look at the folder as it is then, so a slow link skips checkpoints, and
costs neither memory nor more disk than the files that are on their way.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lockstep.durations import describe
from lockstep.errors import InputError, RunError
from lockstep.run.remote import bucket as buckets
from lockstep.run.remote.bucket import Bucket, brief_cause
from lockstep.run.remote.contents import Backlog
from lockstep.run.remote.sending import OtherJobError, Sender

_SECONDS_BETWEEN_COMMITS = 2.0  # at least. Each takes a dozen requests, whose Python code holds up the training thread
_SECONDS_BETWEEN_LOGS = 60.0  # at most, so that readers can follow a run whose checkpoints are far apart
_LONGEST_RETRY_SECONDS = 15.0


class _GivenUpError(Exception):
    """The commit that is under way is no longer wanted."""


class Uploader:
    """Keeps the store up to date with a folder, from `start` until `finish`.

    Args:
        changing: Held by whoever renames or removes checkpoints, so that a commit has none of that half done.

    Attributes:
        has_lost: Whether another job has taken the run over. Nothing more is sent then.
    """

    def __init__(
        self, bucket: Bucket, folder: Path, say: Callable[[str], None], changing: AbstractContextManager[Any]
    ) -> None:
        self._url = bucket.url
        self._folder = folder
        self._say = say
        self.has_lost = False
        self._sender = Sender(bucket, folder, say, changing, self._before_request)

        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_ending = threading.Event()
        self._has_newer_checkpoint = False  # than the commit that is under way
        self._last_backlog: Backlog | None = None  # set by `finish`
        self._is_cancelled = False
        self._is_up_to_date = False
        self._problem: str | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive() and not self._is_cancelled

    def start(self) -> None:
        """Start the thread, unless it is running. It makes a commit at once."""
        if self.is_running:
            return
        if self._thread is not None:
            self._thread.join()
        self._is_ending.clear()
        self._last_backlog = None
        self._is_cancelled = False
        self._is_up_to_date = False
        self._thread = threading.Thread(target=self._run, name="lockstep-upload", daemon=True)
        self._thread.start()

    def note_checkpoint(self) -> None:
        """Say that the folder has a new checkpoint."""
        self._has_newer_checkpoint = True
        self._wake.set()

    def hurry(self) -> None:
        """Say that the job is about to end. The next checkpoint then takes the place of one that is on its way."""
        self._is_ending.set()

    def finish(self, backlog: Backlog) -> None:
        """Wait until the store has the folder as it is now, and end the thread.

        Raises:
            RunError: The store has taken nothing for too long.
            InputError: Another job has taken the run over.
        """
        self.start()
        assert self._thread is not None
        began = time.monotonic()
        self._last_backlog = backlog
        self._is_ending.set()
        self._wake.set()
        patience = buckets.timeout()
        try:
            while self._thread.is_alive() and time.monotonic() - max(began, self._sender.last_progress) < patience:
                self._thread.join(0.2)
        finally:
            self.cancel()
        self.check_not_lost()
        if not self._is_up_to_date:
            raise RunError(
                f"Could not upload to {self._url} for {describe(patience)}: {self._problem or 'no answer'}. "
                f"The run is saved on this machine, in {self._folder}. Run the same command here to send it."
            )

    def cancel(self) -> None:
        """Have the thread end after the requests that are under way."""
        self._is_cancelled = True
        self._is_ending.set()
        self._wake.set()

    def check_not_lost(self) -> None:
        # As bad input, this is not retried. A restart would take the run back, and the two jobs would take turns.
        if self.has_lost:
            raise InputError(
                f"Another job has written to {self._url}, so this one stops, and sends nothing more. "
                "Once that job has ended, the same command goes on from its work. Or give this one another --run-dir."
            )

    def _run(self) -> None:
        pause = _SECONDS_BETWEEN_COMMITS
        while not self._is_cancelled:
            self._wake.clear()
            self._has_newer_checkpoint = False
            last_backlog = self._last_backlog
            try:
                is_everything = self._sender.commit(last_backlog or Backlog.ONE_KEPT, self._is_ending.is_set())
            except _GivenUpError:
                continue
            except OtherJobError:
                self.has_lost = True
                return
            except Exception as error:
                self._note_problem(brief_cause(error))
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
                if self._is_ending.wait(pause):
                    time.sleep(0.5)
                continue
            self._note_problem(None)
            pause = _SECONDS_BETWEEN_COMMITS
            if is_everything and last_backlog is not None:
                self._is_up_to_date = True
                return
            self._is_ending.wait(pause)
            if is_everything:
                self._wake.wait(_SECONDS_BETWEEN_LOGS)

    def _before_request(self) -> None:
        if self._is_cancelled or (self._is_ending.is_set() and self._has_newer_checkpoint):
            raise _GivenUpError

    def _note_problem(self, problem: str | None) -> None:
        """Tell the user when the store goes away, and when it is back."""
        if self._is_cancelled:
            return
        if problem is not None and self._problem is None:
            going_on = "" if self._is_ending.is_set() else f"Training goes on, and saves in {self._folder}. "
            self._say(f"Warning: cannot upload to {self._url}: {problem}. {going_on}The upload is tried again.")
        elif problem is None and self._problem is not None:
            self._say(f"The upload to {self._url} works again. It has the run up to step {self._sender.newest_step}.")
        self._problem = problem
