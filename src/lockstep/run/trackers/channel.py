"""The thread that stands between the training loop and one tracker."""

import queue
import threading
from collections.abc import Callable

from lockstep.run.trackers.entries import Entry, Sink, Start, batches


class Channel:
    """Feeds one tracker. After its first failure the user is told, and it gets nothing more in this launch."""

    def __init__(self, name: str, start: Start, say: Callable[[str], None]) -> None:
        self._name = name
        self._say = say
        self._entries: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self._dropped = False
        self._abandon: Callable[[], None] = lambda: None
        # Imports and process creation stay on this thread: a loader worker that is forked while
        # another thread is in the middle of either would inherit its locks and pipes.
        if name == "tensorboard":
            from lockstep.run.trackers.to_tensorboard import TensorBoard

            open_sink: Callable[[Start], Sink] = TensorBoard
        else:
            from lockstep.run.trackers.feeder import Feeder

            feeder = Feeder(name)
            open_sink = feeder.begin
            self._abandon = feeder.kill
        self._thread = threading.Thread(target=self._run, args=(open_sink, start), name=name, daemon=True)
        self._thread.start()

    def put(self, entry: Entry | None) -> None:
        """Queue an entry. None is the end."""
        if not self._dropped:
            self._entries.put(entry)

    def wait(self, seconds: float) -> None:
        """Wait until the tracker has all entries, and drop it if that takes too long."""
        self._thread.join(max(seconds, 1.0))
        if self._thread.is_alive():
            self._drop("it did not finish in time")

    def _run(self, open_sink: Callable[[Start], Sink], start: Start) -> None:
        try:
            sink = open_sink(start)
            for batch in batches(self._entries):
                sink.write(batch)
            sink.close()
        except Exception as error:
            self._drop(str(error) or type(error).__name__)

    def _drop(self, cause: str) -> None:
        if self._dropped:
            return
        self._dropped = True
        self._abandon()
        self._say(
            f"The {self._name} tracker is off for this launch: {cause.rstrip('.')}. "
            "metrics.jsonl has every row, and the next launch catches up."
        )
