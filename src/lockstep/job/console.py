"""What the leader prints: a progress bar on a terminal, plain lines elsewhere, and the same lines in train.log."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lockstep.cluster.world import World
from lockstep.durations import describe
from lockstep.errors import RunError
from lockstep.run import secrets
from lockstep.run.store import RunStore

_LINE_SECONDS = 10.0


def describe_values(values: Mapping[str, Any]) -> str:
    """Return values for one line of the console, as in "loss 0.25  accuracy 0.9"."""
    parts = [f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}" for name, value in values.items()]
    return "  ".join(parts)


class Console:
    """Prints on the leader. The other ranks may call it too, to no effect."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._store: RunStore | None = None
        self._unlogged: list[str] = []
        self._bar: Any = None
        self._last_line = -_LINE_SECONDS

    def say(self, text: str, end: str = "\n") -> None:
        """Print a line, and write it to train.log."""
        if not self._world.is_leader:
            return
        # A closed pipe or terminal must not end the run.
        with suppress(OSError):
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            # One write, as other threads print too.
            print((text + end).encode(encoding, "backslashreplace").decode(encoding), end="", flush=self._bar is None)
        self.log(text)

    def log(self, text: str) -> None:
        """Write to train.log alone. Lines wait until the folder is the run's."""
        self._unlogged.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {secrets.hide(text)}")
        if self._store is not None and self._store.is_owned:
            lines = self._unlogged
            self._unlogged = []
            with suppress(RunError):
                self._store.append_to_console_log(lines)

    def log_to(self, store: RunStore) -> None:
        self._store = store

    def progress(
        self, step: int, total: int | None, share: float, loss: float, rate: float, left: float | None
    ) -> None:
        """Show where the run stands. `share` is how much of the run is done, by steps or by time."""
        if not self._world.is_leader:
            return
        place = f"step {step}" if total is None else f"step {step}/{total}"
        speed = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
        figures = f"loss {loss:.5g}  {speed} samples/s" + ("" if left is None else f"  {describe(left)} left")
        if self._bar is None and _on_terminal():
            self._bar = _start_bar()
        if self._bar is not None:
            with suppress(OSError):
                self._bar.update(self._bar.task_ids[0], completed=share, place=place, figures=figures, refresh=True)
        if time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            if self._bar is None:
                self.say(f"{place}  {figures}")
            else:
                self.log(f"{place}  {figures}")

    def end_bar(self) -> None:
        bar = self._bar
        self._bar = None
        if bar is not None:
            with suppress(OSError):
                bar.stop()


def _on_terminal() -> bool:
    # Open MPI gives each rank a pseudo-terminal even when its own output goes to a file.
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ and os.environ.get("TERM") != "dumb"


def _start_bar() -> Any:
    from rich.console import Console as Terminal
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.fields[place]}"), BarColumn(bar_width=24), TextColumn("{task.fields[figures]}")
    terminal = Terminal(markup=False, highlight=False, emoji=False)
    bar = Progress(*columns, console=terminal, auto_refresh=False, transient=True, redirect_stderr=False)
    bar.add_task("", total=1.0, place="", figures="")
    bar.start()
    terminal.show_cursor(True)  # a kill -9 would leave it hidden
    return bar
