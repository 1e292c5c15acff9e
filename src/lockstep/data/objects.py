"""Walking the user's objects to find what they hold, such as a random generator deep inside a transform."""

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
_LEAF_TYPES = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, types.ModuleType)
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 1000  # of one collection. A longer one holds samples, not transforms


def reachable(*owners: Any, through_libraries: bool = True) -> Iterator[Any]:
    """Yield the objects that the owners can reach, the nearest first, apart from the global generators.

    Each generator's seed follows from its position in this order, so the order must not change.

    Args:
        through_libraries: Whether to enter a library's classes and its functions' globals. They lead to tens of
            thousands of objects, and to caches that change by themselves.
    """
    global_generators = (torch.default_generator, random.random.__self__, np.random.mtrand._rand)  # type: ignore[attr-defined]
    seen = {id(generator) for generator in global_generators}
    waiting = deque(owners)
    while waiting and len(seen) < _MOST_OBJECTS:
        thing = waiting.popleft()
        try:
            is_leaf = isinstance(thing, _LEAF_TYPES)
        except Exception:  # a proxy answers for the object behind it, which may be gone or fail to load
            continue
        if is_leaf:
            yield thing
        elif id(thing) not in seen:
            seen.add(id(thing))
            with suppress(Exception):  # a library's odd object must not keep a job from training
                waiting.extend(_references(thing, through_libraries))
            yield thing


def is_installed(code: type | types.FunctionType) -> bool:
    """Return whether a class or a function comes from a library, and not from the user's code."""
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    package = str(code.__module__).partition(".")[0]
    return "-packages/" in file or package in sys.stdlib_module_names


def attributes(thing: Any) -> dict[str, Any]:
    """Return an object's attributes and slots by name, without running its `__getattr__`."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found |= object.__getattribute__(thing, "__dict__")
    for name, slot in vars(type(thing)).items():
        if isinstance(slot, types.MemberDescriptorType):
            with suppress(AttributeError):  # the slot is not set
                found[name] = slot.__get__(thing)
    return found


def stored_items(collection: Any) -> Iterable[Any]:
    """Return a dict's values or another collection's items, without running a subclass's code, which may be lazy."""
    for dict_type in (OrderedDict, dict):
        if issubclass(type(collection), dict_type):
            return dict_type.values(collection)
    builtin_types: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
    builtin = next(base for base in builtin_types if issubclass(type(collection), base))
    return builtin.__iter__(collection)


def _references(thing: Any, through_libraries: bool) -> Iterable[Any]:
    """Return the objects that this one can use directly when it is called or indexed."""
    if not through_libraries and isinstance(thing, type | types.FunctionType) and is_installed(thing):
        return [] if isinstance(thing, type) else _closure(thing)
    if isinstance(thing, GENERATOR_TYPES):
        return []
    if type(thing) in (dict, list, tuple):
        return _items(thing)
    if isinstance(thing, dict | list | tuple):
        held = _attributes_and_class(thing)
        return [*_items(thing), *held]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.MethodType | types.BuiltinMethodType):
        return [thing.__self__, getattr(thing, "__func__", None)]
    if isinstance(thing, types.FunctionType):
        return [*_closure(thing), thing.__defaults__, *_used_globals(thing)]
    if isinstance(thing, type):
        return _members_and_bases(thing)
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    return _attributes_and_class(thing)


def _items(collection: Any) -> list[Any]:
    """Return the first items of a list or a tuple, or the first values of a dict."""
    kind = type(collection)
    if is_installed(kind) and issubclass(kind, dict | list | tuple):
        items = stored_items(collection)  # a library's registry would import or build each entry that it is asked for
    elif isinstance(collection, dict):
        items = collection.values()
    else:
        items = collection
    return list(islice(items, _MOST_ITEMS))


def _attributes_and_class(thing: Any) -> list[Any]:
    return [*attributes(thing).values(), type(thing)]


def _members_and_bases(cls: type) -> list[Any]:
    if cls.__module__.partition(".")[0] in ("builtins", "torch", "lockstep"):
        return []
    members = [member for name, member in vars(cls).items() if name != "__init__"]
    return [*members, *cls.__bases__]


def _closure(function: types.FunctionType) -> Iterator[Any]:
    """Yield the variables that a function has captured from the functions around it."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not set yet
            yield cell.cell_contents


def _used_globals(function: types.FunctionType) -> list[Any]:
    """Return the globals that a function names, apart from the functions and classes of other modules."""
    used = []
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        is_imported = isinstance(value, type | types.FunctionType) and value.__module__ != function.__module__
        if not is_imported:
            used.append(value)
    return used


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the global and attribute names that some code uses, with those of the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
