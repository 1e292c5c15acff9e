"""How a rank's result or exception gets back to the script that called `launch`.

It is pickled, so it travels over a private socket, and never through a file.
"""

import contextlib
import io
import operator
import pickle
import socket
import sys
from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any

import cloudpickle

from lockstep.cluster.failures import Failure
from lockstep.errors import ExplainedError, RunError

Classes = Mapping[int, type]
"""The classes that the launcher had before it forked, by their `id`. A forked rank has them under the same ids."""


class RankTraceback(Exception):
    """The `__cause__` of an exception that comes from another process. Its text is the traceback there."""


class Sender:
    """A rank's end of the socket."""

    def __init__(self, connection: socket.socket, classes: Classes, sends_errors: bool) -> None:
        self._connection = connection
        self._classes = classes
        self._sends_errors = sends_errors

    def send_result(self, result: Any) -> None:
        try:
            self._connection.sendall(_dumps(result, self._classes))
        except Exception as error:
            # The work is done and saved, so this is no reason to fail.
            print(f"warning: launch() returns None, as the result cannot be pickled ({error}).", file=sys.stderr)

    def send_error(self, error: BaseException) -> None:
        """Send an exception, if the launcher wants it and it does not merely follow from another rank's."""
        if self._sends_errors and not Failure.of(error, 0).secondary:
            with contextlib.suppress(OSError):
                self._connection.sendall(dump_error(error, self._classes))


class Receiver:
    """The launcher's end of one rank's socket. It never waits, as the rank may die or freeze while it sends."""

    def __init__(self, classes: Classes, wants_errors: bool) -> None:
        self.connection, self._other_end = socket.socketpair()
        self.connection.setblocking(False)
        self.sender = Sender(self._other_end, classes, wants_errors)
        self._classes = classes
        self._received = bytearray()

    def receive(self) -> None:
        """Take in what has arrived. A rank with much to send waits for this."""
        with contextlib.suppress(BlockingIOError):
            while True:  # there is no end of file, as this process holds the other end too
                self._received += self.connection.recv(2**20)

    def value(self) -> Any:
        """Return what the rank has sent, or None if it has sent nothing."""
        self.receive()
        return _loads(self._received, self._classes) if self._received else None

    def error(self) -> BaseException | None:
        """Return the exception that the rank has sent, or None if there is none that can be rebuilt here."""
        self.receive()
        return load_error(self._received, self._classes)

    def close(self) -> None:
        self.connection.close()
        self._other_end.close()


def to_raise(error: BaseException | None, failure: Failure) -> BaseException:
    """Return what `launch` raises for a failure: the rank's exception if there is one, with the rank's traceback."""
    if error is None:
        error = RunError(failure.message)
    if failure.traceback:
        text = f"Rank {failure.rank} on {failure.host} failed:\n{failure.traceback.rstrip()}"
        if error.__cause__ is None:
            BaseException.__setattr__(error, "__cause__", RankTraceback(text))  # the class may be a frozen dataclass
        else:
            vars(error).setdefault("__notes__", []).append(text)
    return error


def existing_classes() -> Classes:
    """Return every class of this process."""
    found: dict[int, type] = {id(object): object}
    unvisited: list[type] = [object]
    while unvisited:
        subclasses: list[type] = type.__subclasses__(unvisited.pop())
        for subclass in subclasses:
            if id(subclass) not in found:
                found[id(subclass)] = subclass
                unvisited.append(subclass)
    return found


def dump_error(error: BaseException, classes: Classes) -> bytes:
    """Return an exception as bytes. There are none if it cannot be pickled, and a RunError then takes its place."""
    try:
        return _dumps(error, classes)
    except Exception:
        return b""


def load_error(content: bytes | bytearray, classes: Classes) -> BaseException | None:
    """Return the exception in these bytes, or None if they hold none that can be rebuilt in this process."""
    try:
        value = _loads(content, classes)
    except Exception:
        return None
    return value if isinstance(value, BaseException) else None


def _dumps(value: Any, classes: Classes) -> bytes:
    file = io.BytesIO()
    _Pickler(file, classes).dump(value)
    return file.getvalue()


def _loads(content: bytes | bytearray, classes: Classes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int | str) -> Any:
            return classes[key] if isinstance(key, int) else operator.attrgetter(key)(sys.modules["__main__"])

    return Unpickler(io.BytesIO(content)).load()


class _Pickler(cloudpickle.Pickler):
    """Keeps the script's classes the same ones, and rebuilds an exception without calling its constructor."""

    def __init__(self, file: io.BytesIO, classes: Classes) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_id(self, value: Any) -> int | str | None:
        """Name a class that the launcher has too. cloudpickle would send a copy, which no `except` there catches."""
        if not isinstance(value, type):
            return None
        if id(value) in self._classes:
            return id(value)
        # A rank that was not forked has run the script itself, so both have the classes at its top level.
        if not self._classes and value.__module__ in ("__main__", "__mp_main__"):
            with contextlib.suppress(AttributeError):
                if operator.attrgetter(value.__qualname__)(sys.modules["__main__"]) is value:
                    return value.__qualname__
        return None

    def reducer_override(self, value: Any) -> Any:
        """Take an exception apart. pickle would pass its `args` to its class, which may take other arguments."""
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        kind = type(value)
        reducing_class = next(base for base in kind.__mro__ if {"__reduce__", "__reduce_ex__"} & vars(base).keys())
        if reducing_class.__module__ != "builtins":
            return NotImplemented  # the class says itself how it is pickled
        built_in: Any = next(base for base in kind.__mro__ if _is_built_in_exception(base))
        _, args, *attributes = built_in.__reduce__(value)  # this knows of fields such as an OSError's filename
        if isinstance(value, BaseExceptionGroup):
            args = (value.message, value.exceptions)
        else:
            args = tuple(map(_or_its_repr, args))
        state = dict(*attributes) | _slots(value) | {"args": tuple(map(_or_its_repr, value.args))}
        state = {name: _or_its_repr(item) for name, item in state.items()} | {"__cause__": value.__cause__}
        return _new_exception, (kind, built_in, args), state, None, None, _set_attributes


def _is_built_in_exception(kind: type) -> bool:
    return kind.__module__ == "builtins" and issubclass(kind, BaseException)


def _slots(error: BaseException) -> dict[str, Any]:
    """Return the attributes that the exception's classes keep in `__slots__`."""
    members = [item for base in type(error).__mro__ if "__slots__" in vars(base) for item in vars(base).values()]
    names = [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]
    return {name: getattr(error, name) for name in names if hasattr(error, name)}


def _or_its_repr(value: Any) -> Any:
    """Return the value, or its repr if it cannot leave this process, as an open file or a lock cannot."""
    if isinstance(value, BaseException):
        return value
    try:
        cloudpickle.dumps(value)
    except Exception:
        return repr(value)
    return value


def _new_exception(kind: type, built_in: Any, args: tuple[Any, ...]) -> BaseException:
    error: BaseException = built_in.__new__(kind, *args)
    built_in.__init__(error, *args)
    if isinstance(error, ExplainedError):
        ExplainedError.__init__(error, str(error))  # so that, left uncaught, it ends the script with its own status
    return error


def _set_attributes(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        BaseException.__setattr__(error, name, value)
