"""The `RunStore` of a run that lives at a URL. It writes to a local folder as usual, and a thread sends that on."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lockstep.locations import Location
from lockstep.run import layout
from lockstep.run.manifest import StateEntries
from lockstep.run.remote.bucket import Bucket
from lockstep.run.remote.contents import Backlog
from lockstep.run.remote.upload import Uploader
from lockstep.run.remote.working_copy import WorkingCopy
from lockstep.run.store import RunStore
from lockstep.run.tensors.checkpoints import Draft


def open_store(location: Location, restarted: bool, say: Callable[[str], None]) -> RunStore:
    """Return the store for a run on a disk or at a URL. This reads and writes nothing yet."""
    kind = RunStore if isinstance(location, Path) else RemoteStore
    return kind(location, restarted, say)


class RemoteStore(RunStore):
    """Only the rank that has called `connect` uses the network."""

    is_at_url = True
    _working_copy: WorkingCopy
    _uploader: Uploader | None = None
    _has_unsent_changes = False
    _has_begun = False

    @property
    def is_owned(self) -> bool:
        has_lost = self._uploader is not None and self._uploader.has_lost
        return super().is_owned and not has_lost

    def check_owned(self) -> None:
        if self._uploader is not None:
            self._uploader.check_not_lost()
        super().check_owned()

    def connect(self) -> None:
        bucket = Bucket(str(self.shown))
        bucket.check_writable()
        self.lock(create=True)
        self._lock.keep_folder()
        self._working_copy = WorkingCopy(bucket, self.path, self._say)
        self._working_copy.refresh()
        self._uploader = Uploader(bucket, self.path, self._say, self._changing)

    def fetch(self, path: Path) -> None:
        # Once a launch has cut the folder back, what it lacks has been removed on purpose.
        if self._uploader is not None and not self._has_begun:
            self._working_copy.fetch(path.relative_to(self.path).as_posix())

    def take_over(self, launch: tuple[int, float] | None) -> bool:
        if not self._lock.acquire_if_free():
            return False
        self.connect()
        super().take_over(launch)
        if not (self.path / layout.BEST).exists():
            self.fetch(self.path / layout.BEST)  # a checkpoint holds a copy
        self._has_begun = True
        return True

    def move_aside(self) -> None:
        self._working_copy.begin_new_run()

    def rewind(self, step: int, log_sizes: Mapping[str, int], best: Mapping[str, Any] | None = None) -> None:
        assert self._uploader is not None
        super().rewind(step, log_sizes, best)
        self._has_begun = True
        self._has_unsent_changes = True
        self._uploader.start()

    def commit(self, draft: Draft, entries: StateEntries, keep: bool) -> None:
        super().commit(draft, entries, keep)
        if self._uploader is not None:
            self._uploader.note_checkpoint()

    def hurry(self) -> None:
        if self._uploader is not None:
            self._uploader.hurry()

    def upload(self, in_a_hurry: bool = False) -> None:
        if self._uploader is None or not self._has_begun:
            return
        # If this fails, `unlock` must not wait as long again.
        self._has_unsent_changes = False
        self._uploader.finish(Backlog.KEPT if in_a_hurry else Backlog.ALL)
        self._has_unsent_changes = self._lock.is_held

    def unlock(self) -> None:
        try:
            if self._has_unsent_changes and self.is_owned:
                self.upload_or_warn()  # the end of the logs, or what a failure has left
        finally:
            self._has_unsent_changes = False
            if self._uploader is not None:
                self._uploader.cancel()
            super().unlock()
