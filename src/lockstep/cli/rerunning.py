"""What `verify` and `replay` have in common: a command after `--`, which they run again and watch."""

import signal
import sys
import time
from collections.abc import Callable

from lockstep.cli.parsing.arguments import parse
from lockstep.errors import InputError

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
