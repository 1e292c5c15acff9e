"""What the commands that replay steps have in common: a command after `--`, which they run again and watch."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lockstep.cli.parsing.arguments import parse
from lockstep.errors import InputError
from lockstep.run.reader import Run

if TYPE_CHECKING:
    from lockstep.tools.replay import Plan

NOT_VERIFIABLE = 3
_CLEAR_LINE = "\r\x1b[K"
_LINE_SECONDS = 10.0


def run(target_for: Callable[[list[str]], Callable[..., int]], argv: list[str], prog: str) -> int:
    end = argv.index("--") if "--" in argv else len(argv)
    # As an exception, a signal also ends the replay and removes its files.
    previous = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        return parse(target_for(argv[end + 1 :]), argv[:end], prog)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def refuse_with_command(command: list[str], **flags: object) -> None:
    for name in [name for name, value in flags.items() if command and value]:
        raise InputError(f"--{name} is for built-in recipes. The command after -- runs as it is, so set it there.")


def recorded_command(run: Run) -> list[str]:
    """Return the command of the run's last launch, or no words if that is not on record."""
    launches = run.launches()
    command = launches[-1].get("command") if launches else None
    return [str(word) for word in command or ()]


def needs_command(run: Run, how: str) -> InputError:
    return InputError(
        f"Your own code trained {run.location}, and Lockstep never runs code that only a run folder names. "
        f"If you trust it, give its command: {how}"
    )


@contextmanager
def following(plan: "Plan", activity: str) -> Iterator[Callable[[int], None]]:
    """Give a function that shows how far a replay has come. `activity` is what it does with its last step."""
    line = ProgressLine()
    step = plan.step
    try:
        yield lambda done: line.show(f"{activity} step {step}" if done >= step - 1 else f"at step {done} of {step}")
    finally:
        line.clear()


class ProgressLine:
    """One line that changes on a terminal. Elsewhere it is a new line now and then."""

    def __init__(self) -> None:
        self._text = ""
        self._last = time.monotonic()

    def show(self, text: str) -> None:
        if sys.stderr.isatty() and text != self._text:
            print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)
        elif not sys.stderr.isatty() and text and time.monotonic() - self._last >= _LINE_SECONDS:
            print(text, file=sys.stderr, flush=True)
            self._last = time.monotonic()
        self._text = text

    def clear(self) -> None:
        self.show("")
