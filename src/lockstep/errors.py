"""The ways in which a run ends early. Each has its own exit status."""

import difflib
import inspect
import sys
from collections.abc import Iterable
from types import TracebackType
from typing import Any


class InputError(ValueError):
    """Something that the user can put right. The message gives the cause and the fix.

    Left uncaught, it ends the process with status 2 and no traceback.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        _install_exit_hook()


class RunError(RuntimeError):
    """A failure whose message says it all, such as a full disk or a non-finite loss. Exit status 1."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        _install_exit_hook()


class Interrupted(SystemExit):
    """A signal stopped the run, and its checkpoint is on disk. Exit status 128 + the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches("cuda" if word.lower() == "gpu" and "cuda" in choices else word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def check_call(function: Any, name: str, takes: tuple[str, ...], example: str) -> None:
    """Refuse a user's function that could not be called with these arguments."""
    if not callable(function):
        raise InputError(f"{name} is a {type(function).__name__}, not a function. Write it as in {example}.")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*takes)
    except TypeError as error:
        raise InputError(
            f"{name} is called with ({', '.join(takes)}), but: {error}. Write it as in {example}."
        ) from None


def _install_exit_hook() -> None:
    # A script may build its Config outside launch(), or never call launch() at all.
    previous = sys.excepthook
    if getattr(previous, "from_lockstep", False) or sys.flags.interactive or hasattr(sys, "ps1"):
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, InputError | RunError):
            previous(kind, error, trace)
            return
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1)

    hook.from_lockstep = True  # type: ignore[attr-defined]
    sys.excepthook = hook
