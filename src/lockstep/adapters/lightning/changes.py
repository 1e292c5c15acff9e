"""What hooks change in a module's attributes and in its data, found by comparing, and kept in checkpoints.

A resume builds all these objects anew. A checkpoint holds only the values that have changed, each with its path.
`compute/attributes.py` does that for a model's plain attributes. This also reaches into other objects, such as a
scheduler that a hook steps, a dataset or a data module, and tells which changes a checkpoint cannot hold.
"""

import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, Sampler

from lockstep.adapters.lightning import inspection
from lockstep.compute.attributes import refill
from lockstep.data import hashing, objects, seeds
from lockstep.run import codec

Path = tuple[Any, ...]
"""The name of a root, and then attribute names, keys and positions."""

_DEPTH = 8
_MOST_HASHED_BYTES = 2**24
_BOOKKEEPING = {*vars(nn.Module()), "_trainer", "trainer", "log"}
_COMPARED_AS_A_WHOLE = (torch.Tensor, np.ndarray, ModuleType, type, *objects.GENERATOR_TYPES)


class Look(NamedTuple):
    """An object as it was. It has either parts, or a mark that differs once its content does."""

    value: Any
    parts: dict[Any, "Look"] | None
    mark: Any = None


class Change(NamedTuple):
    """A place where two looks differ."""

    path: Path
    in_place: bool  # else another object has taken its place


class KeptChanges:
    """The paths at which something has changed. A checkpoint gets the values that they have then."""

    def __init__(self, roots: Callable[[], dict[str, Any]]) -> None:
        self._roots = roots
        self.kept: dict[Path, bool] = {}
        """Whether the value at each path has only ever been changed in place."""

    def look(self, is_skipped: Callable[[Any], bool], thorough: bool) -> Look:
        """Look at everything that is not skipped.

        A `thorough` look is slower. It also sees a write through `.data`, or into the middle of a long list.
        """
        depth_seen: dict[int, int] = {}

        def look_at(value: Any, depth: int) -> Look:
            if depth_seen.get(id(value), 0) >= depth or is_skipped(value):
                return Look(value, None)
            depth_seen[id(value)] = depth
            parts = _visible_parts(value, width=1000 if thorough else 64)
            if parts is None:
                return Look(value, None, _mark(value, thorough))
            return Look(value, {key: look_at(part, depth - 1) for key, part in parts.items()})

        return Look(None, {name: look_at(root, _DEPTH) for name, root in self._roots().items()})

    def keep(self, change: Change) -> None:
        self.kept[change.path] = change.in_place and self.kept.get(change.path, True)

    def can_keep(self, change: Change) -> bool:
        return codec.can_encode([change.path, _state_of(self.at(change.path), change.in_place)])

    def at(self, path: Path) -> Any:
        """Return the object at a path. Raise LookupError if there is none."""
        value = self._roots()
        for key in path:
            value = _table(value)[key]
        return value

    def state_dict(self) -> list[Any]:
        """Return a path, `in_place` and a state for each change that no other one includes."""
        entries = []
        for path, in_place in sorted(self.kept.items(), key=lambda item: repr(item[0])):
            if not any(path[:end] in self.kept for end in range(1, len(path))):
                with suppress(LookupError):
                    entries.append([list(path), in_place, _state_of(self.at(path), in_place)])
        return entries

    def load_state_dict(self, entries: list[Any]) -> None:
        for keys, in_place, state in entries:
            path = tuple(keys)
            self.kept[path] = in_place
            try:
                table = _table(self.at(path[:-1]))
            except LookupError:
                continue  # it was part of an object that each validation makes anew
            exists = not isinstance(table, dict) or path[-1] in table
            restored = _restored(table[path[-1]], state) if in_place and exists else state
            if not exists or table[path[-1]] is not restored:  # a tuple's items can only be changed in place
                table[path[-1]] = restored


def differences(before: Look, now: Look, path: Path = ()) -> Iterator[Change]:
    """Yield the smallest parts that have changed between two looks."""
    if before.value is not now.value:
        is_simple = isinstance(now.value, int | float | str | np.generic)
        if not (is_simple and repr(before.value) == repr(now.value)):
            yield Change(path, in_place=False)
    elif before.parts is None or now.parts is None:
        # A long container has a mark, and a short one has parts. What was skipped has neither.
        has_a_mark = before.mark is not None or now.mark is not None
        has_other_length = has_a_mark and (before.parts is not None or now.parts is not None)
        has_other_mark = before.mark is not None and now.mark is not None and before.mark != now.mark
        if has_other_length or has_other_mark:
            yield Change(path, in_place=True)
    elif isinstance(now.value, list | dict) and list(before.parts) != list(now.parts):
        yield Change(path, in_place=True)
    else:
        for key, part in now.parts.items():
            if key in before.parts:
                yield from differences(before.parts[key], part, (*path, key))
            else:
                yield Change((*path, key), in_place=False)


def describe(path: Path) -> str:
    """Return a path as it is written in Python, such as `self.rates[0]`."""
    return path[0] + "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path[1:])


def _table(value: Any) -> Any:
    """Return what holds an object's parts, without running any `__getattr__` of its own."""
    if isinstance(value, dict | list | tuple):
        return value
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _visible_parts(value: Any, width: int) -> dict[Any, Any] | None:
    """Return the parts to look at one by one, or None for an object that is compared as a whole."""
    if isinstance(value, dict | list | tuple):
        if len(value) > width:
            return None
        return dict(value) if isinstance(value, dict) else dict(enumerate(value))
    kind = type(value)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard and kind not in (Namespace, SimpleNamespace):
        return None
    if isinstance(value, _COMPARED_AS_A_WHOLE) or _saves_itself(value):
        return None
    # A library keeps its caches under private names, and merely reading from it may fill them.
    hides_private = objects.is_installed(kind) and not _holds_data(value)
    hidden = _BOOKKEEPING if isinstance(value, nn.Module) or inspection.is_a(value, "DataHooks") else ()
    return {
        name: part
        for name, part in _table(value).items()
        if name not in hidden and not (hides_private and name.startswith("_"))
    }


def _holds_data(value: Any) -> bool:
    """Return whether it is a LightningModule, a data module, a dataset or a sampler."""
    return inspection.is_a(value, "DataHooks") or isinstance(value, Dataset | Sampler)


def _saves_itself(value: Any) -> bool:
    """Return whether it has a state dict to save, as a scheduler has, or a network that is no layer of the module."""
    if _holds_data(value):
        return False
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    return hasattr(type(value), "load_state_dict")


def _mark(value: Any, thorough: bool) -> Any:
    """Return something that differs once the object's content does, or None if that cannot be told."""
    if isinstance(value, objects.GENERATOR_TYPES):
        return None if type(value).__name__ == "SystemRandom" else codec.plain(seeds.generator_state(value))
    if _saves_itself(value):
        parts = value.state_dict(keep_vars=True) if isinstance(value, nn.Module) else _table(value)
        return [_mark(part, thorough) if torch.is_tensor(part) else inspection.mark(part) for part in parts.values()]
    if inspect.isroutine(value):
        return None
    content: Any = None
    if thorough and type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
        content = hashing.crc(value.detach().cpu()) if value.nbytes <= _MOST_HASHED_BYTES else None
    elif thorough and isinstance(value, dict | list):
        content = _Items(value.values() if isinstance(value, dict) else value)
    return inspection.mark(value), content


class _Items:
    """Equal for the very same items. It holds them, so that no others can get their ids."""

    def __init__(self, items: Collection[Any]) -> None:
        self._items = list(items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Items) and list(map(id, self._items)) == list(map(id, other._items))


def _state_of(value: Any, in_place: bool) -> Any:
    """Return what a checkpoint is to hold of an object."""
    if in_place and isinstance(value, objects.GENERATOR_TYPES):
        return seeds.generator_state(value)
    if in_place and _saves_itself(value):
        return codec.storable(value.state_dict())
    return value


def _restored(target: Any, state: Any) -> Any:
    """Return the object with this state. It is changed in place if it can be, since the script may hold it too."""
    if isinstance(target, objects.GENERATOR_TYPES):
        seeds.set_generator_state(target, state)
        return target
    if _saves_itself(target):
        target.load_state_dict(codec.merged(target.state_dict(), state))
        return target
    return refill(target, state)
