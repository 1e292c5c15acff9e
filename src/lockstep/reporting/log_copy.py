"""Each rank's copy of the ends of the leader's logs, so that it can complete them if the leader is lost.

The leader may die before it has written a row, or take a row with it that has not reached a shared folder or a URL yet.
"""

from collections.abc import Callable

from lockstep.run.store import LogEnd, RunStore

_MOST_BYTES = 4 * 2**20  # of each log. That is 80,000 steps or more, and the folder has the earlier ones
_FIRST_BYTES = 2**12  # of what the logs hold already, for a new run's headings


class LogCopy:
    """Holds the leader's lines up to the last vote, and this rank's own since then."""

    def __init__(self, store: RunStore | None) -> None:
        """Only the leader has a `store`. It keeps no lines, and only notes how far it has sent them."""
        self._store = store
        self._ends: dict[str, LogEnd] = {}
        self._later_writes: list[Callable[[RunStore], None]] = []
        self._has_new_lines = True
        sizes = {} if store is None else store.log_sizes()
        self._sent_sizes = {name: max(0, size - _FIRST_BYTES) for name, size in sizes.items()}

    def note_write(self, write: Callable[[RunStore], None]) -> None:
        """Note that the leader writes something now. `write` is what this rank would write in its place."""
        self._has_new_lines = True
        if self._store is None:
            self._later_writes.append(write)

    def new_lines(self) -> dict[str, LogEnd]:
        """On the leader, return what it has written since the last `take_in`, by the log's name."""
        assert self._store is not None
        return self._store.read_log_ends(self._sent_sizes) if self._has_new_lines else {}

    def take_in(self, new_lines: dict[str, LogEnd]) -> None:
        """Add the leader's `new_lines`, on every rank. They take the place of this rank's own."""
        self._has_new_lines = False
        self._later_writes.clear()
        for name, new in new_lines.items():
            self._sent_sizes[name] = new.start + len(new.content)
            if self._store is None:
                self._ends[name] = joined(self._ends.get(name), new, _MOST_BYTES)

    def write_to(self, store: RunStore) -> None:
        """Make the folder's logs end as the leader's would now."""
        store.replace_log_ends(self._ends)
        for write in self._later_writes:
            write(store)


def joined(earlier: LogEnd | None, later: LogEnd, most_bytes: int) -> LogEnd:
    """Return the last bytes of both. Where they do not meet, as when a log has been edited, only the later count."""
    start = later.start
    content = bytearray()
    if earlier is not None and earlier.start + len(earlier.content) == later.start:
        start, content = earlier
    content += later.content  # in place, as this happens twice a second
    surplus = max(0, len(content) - most_bytes)
    del content[:surplus]
    return LogEnd(start + surplus, content)
