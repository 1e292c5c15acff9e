"""Hashes of the user's functions, by which a resume notices that one has been edited."""

import functools
import hashlib
import sysconfig
import types
from collections.abc import Iterable
from importlib import resources
from typing import Any

from lockstep.data.generators import used_globals

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(resources.files("lockstep")), "<frozen")


def function_hashes(roots: Iterable[Any]) -> dict[str, str]:
    """For the given functions, the methods of the given objects, and the functions of their own files that they call.

    Not of whole files, in which the number of processes or epochs may rightly change. Comments and layout do not count.
    """
    hashes: dict[str, set[str]] = {}
    waiting, seen = list(roots), set()
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, functools.partial | types.MethodType):
            waiting.append(thing.func if isinstance(thing, functools.partial) else thing.__func__)
        elif isinstance(thing, types.FunctionType):
            if not thing.__code__.co_filename.startswith(_LIBRARIES):
                hashes.setdefault(thing.__qualname__, set()).add(_describe(thing.__code__, thing.__doc__))
                waiting += [value for value in used_globals(thing) if isinstance(value, types.FunctionType)]
        else:
            methods = ("forward", "__call__", "__getitem__", "__getitems__", "__iter__", "training_step")
            waiting += [
                method for name in methods if isinstance(method := getattr(type(thing), name, None), types.FunctionType)
            ]
    return {name: hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:16] for name, texts in hashes.items()}


def _describe(value: Any, docstring: str | None) -> str:
    if isinstance(value, types.CodeType):
        constants = [_describe(constant, None) for constant in value.co_consts if constant is not docstring]
        return repr((value.co_code, value.co_names, constants))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
