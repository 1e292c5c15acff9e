"""Finding the random generators that a dataset, a transform or a sampler keeps for itself, and seeding them."""

import functools
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_PLAIN = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, types.ModuleType)
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 1000  # a long list holds samples, not transforms


def reachable(*owners: Any, through_libraries: bool = True) -> Iterator[Any]:
    """The objects that these can reach, the nearest first, apart from the global generators.

    A library's classes and globals lead to tens of thousands of them, and to caches that change by themselves.
    """
    seen = {id(torch.default_generator), id(random.random.__self__), id(np.random.mtrand._rand)}  # type: ignore[attr-defined]
    waiting = deque(owners)
    while waiting and len(seen) < _MOST_OBJECTS:
        thing = waiting.popleft()
        try:
            is_plain = isinstance(thing, _PLAIN)
        except Exception:  # a proxy answers for the object behind it, which may be gone or fail to load
            continue
        if is_plain:
            yield thing
        elif id(thing) not in seen:
            seen.add(id(thing))
            with suppress(Exception):  # a library's odd object must not keep a job from training
                if not through_libraries and isinstance(thing, type | types.FunctionType) and is_installed(thing):
                    waiting.extend(() if isinstance(thing, type) else _closure(thing))
                elif not isinstance(thing, GENERATOR_TYPES):
                    waiting.extend(_parts(thing))
            yield thing


def is_installed(code: type | types.FunctionType) -> bool:
    """Return whether a class or a function comes from a library, and not from the user's own code."""
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    return "-packages/" in file or str(code.__module__).partition(".")[0] in sys.stdlib_module_names


def _parts(thing: Any) -> Iterable[Any]:
    """What an object can reach when it is called or indexed."""
    if isinstance(thing, dict | list | tuple):
        held = [] if type(thing) in (dict, list, tuple) else _attributes(thing)
        return [*_items(thing), *held]
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, types.MethodType | types.BuiltinMethodType):
        return thing.__self__, getattr(thing, "__func__", None)
    if isinstance(thing, types.FunctionType):
        return [*_closure(thing), thing.__defaults__, *used_globals(thing)]
    if isinstance(thing, type):
        if thing.__module__.partition(".")[0] in ("builtins", "torch", "lockstep"):
            return ()
        return [*(value for name, value in vars(thing).items() if name != "__init__"), *thing.__bases__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    return _attributes(thing)


def _items(collection: Any) -> list[Any]:
    """Return what a collection holds. A library's registry would import or build each entry that it is asked for."""
    kind = type(collection)
    if is_installed(kind) and issubclass(kind, dict | list | tuple):
        return list(islice(stored_items(collection), _MOST_ITEMS))
    return list(islice(collection.values() if isinstance(collection, dict) else collection, _MOST_ITEMS))


def _attributes(thing: Any) -> list[Any]:
    return [*attributes(thing).values(), type(thing)]


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def used_globals(function: types.FunctionType) -> list[Any]:
    """The globals that a function names, apart from other modules' functions and classes."""

    def names(code: types.CodeType) -> list[str]:
        inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        return [*code.co_names, *(name for nested in inner for name in names(nested))]

    found = (function.__globals__.get(name) for name in names(function.__code__))
    return [
        value
        for value in found
        if not isinstance(value, type | types.FunctionType) or value.__module__ == function.__module__
    ]


def attributes(thing: Any) -> dict[str, Any]:
    """Return what an object holds, without running any `__getattr__` of its own."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found |= object.__getattribute__(thing, "__dict__")
    for name, slot in vars(type(thing)).items():
        if isinstance(slot, types.MemberDescriptorType):
            with suppress(AttributeError):  # it is not set
                found[name] = slot.__get__(thing)
    return found


def stored_items(collection: Any) -> Iterable[Any]:
    """Return a dict's values or another collection's items, without running a subclass's code, which may be lazy."""
    for base in (OrderedDict, dict):
        if issubclass(type(collection), base):
            return base.values(collection)
    bases: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
    return next(base.__iter__(collection) for base in bases if issubclass(type(collection), base))
