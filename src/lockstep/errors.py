"""The ways in which a run ends early. Each has its own exit status."""

import difflib
import inspect
import sys
import weakref
from collections.abc import Iterable
from signal import Signals
from types import TracebackType
from typing import Any


class ExplainedError(Exception):
    """An error whose message says it all. Left uncaught, it ends the process with its status and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        _hook.hold_for(self)

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *getattr(self, "__notes__", ())])  # as a traceback would show them


class InputError(ExplainedError, ValueError):
    """Something that the user can put right. The message gives the cause and the fix.

    Left uncaught, it ends the process with status 2 and no traceback.
    """


class RunError(ExplainedError, RuntimeError):
    """A failure such as a full disk or a non-finite loss."""


class HangError(RunError):
    """Raised inside the user's code when that has made no progress for `hang_timeout`."""


class OtherRankFailedError(RunError):
    """This rank cannot go on, because another has failed. That rank reports the cause."""

    def __init__(self, message: str = "Another rank has failed.") -> None:
        super().__init__(message)


class LostRankError(RuntimeError):
    """Another rank has gone. This stands for the error that the next collective would raise."""

    def __init__(self, message: str = "Lost contact with another rank.") -> None:
        super().__init__(message)


class Interrupted(SystemExit):
    """A signal stopped the run, and its checkpoint is on disk. Exit status 128 + the signal's number."""

    def __init__(self, signal: Signals) -> None:
        super().__init__(128 + signal)


def exit_status(error: BaseException) -> int:
    """Return the status that a process ends with, if this is left uncaught."""
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return 128 + Signals.SIGINT
    return 2 if isinstance(error, InputError) else 1


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or all of them when none is near."""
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


class _ExitHook:
    """Stands in for sys.excepthook, but only while one of our errors exists: a script may catch it and go on."""

    def __init__(self) -> None:
        self._errors = 0
        self._previous = sys.excepthook

    def hold_for(self, error: ExplainedError) -> None:
        if getattr(sys.excepthook, "ends_the_job", False) or sys.flags.interactive or hasattr(sys, "ps1"):
            return
        if not self._errors and sys.excepthook is not self:
            self._previous = sys.excepthook
            sys.excepthook = self
        self._errors += 1
        weakref.finalize(error, self._release)

    def _release(self) -> None:
        self._errors -= 1
        if not self._errors and sys.excepthook is self:
            sys.excepthook = self._previous

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, ExplainedError):
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(exit_status(error))
        self._previous(kind, error, trace)


_hook = _ExitHook()
