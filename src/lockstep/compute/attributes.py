"""What a model holds outside its state dict: attributes such as `dropout.p`, and buffers that are not persistent.

A script may change these, so a checkpoint keeps the ones that have changed.
"""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep import compat, pytree
from lockstep.compute.checksum import checksum
from lockstep.compute.models import bare
from lockstep.errors import InputError
from lockstep.run import codec

Name = tuple[str, str]  # a module's name, and the attribute's
_IN_PLACE = "$in place"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def dotted(name: Name) -> str:
    """Return an attribute's path, such as `encoder.dropout.p`."""
    return ".".join(part for part in name if part)


class Attributes:
    """Reads, writes and saves the attributes of all of a model's modules."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = {bare(f"{name}.")[:-1]: module for name, module in model.named_modules()}
        self._model = model
        # A resume builds these as None again, so loading the state dict would not fill them.
        self._empty_buffers = {prefix: compat.empty_buffers(module) for prefix, module in self.modules.items()}
        self._as_built = self.read()
        self._marks_as_built = self.marks()
        self.scratch: set[Name] = set()
        """Those that a forward pass writes but does not depend on, such as a cache. They are not saved."""

    def read(self) -> dict[Name, Any]:
        """Return every attribute's value."""
        found: dict[Name, Any] = {}
        for prefix, module in self.modules.items():
            plain = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
            for name, value in (plain | self._unsaved_buffers(prefix)).items():
                found[prefix, name] = value
        return found

    def write(self, name: Name, value: Any) -> None:
        module, attribute = name
        compat.table_of(self.modules[module], attribute)[attribute] = value

    def remove(self, name: Name) -> None:
        module, attribute = name
        del compat.table_of(self.modules[module], attribute)[attribute]

    def buffer_slots(self) -> dict[str, tuple[dict[str, Any], str]]:
        """Return where each buffer that holds state is kept. One that was built as None is only an attribute."""
        return {
            dotted((prefix, name)): (table, name)
            for prefix, module in self.modules.items()
            for table, name in compat.buffer_slots(module, recurse=False)
            if name not in self._empty_buffers[prefix]
        }

    def marks(self) -> dict[Name, Any]:
        """Return something small for each attribute that a checkpoint could hold, which changes when its value does."""
        in_state_dict = {compat.storage_id(tensor) for tensor in (*self._model.parameters(), *self._saved_buffers())}
        marks = {name: _mark(value, in_state_dict) for name, value in self.read().items()}
        return {name: mark for name, mark in marks.items() if mark is not None}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Return the attributes that have changed since the model was built, by module.

        Those that were changed in place are listed too, because the script may hold them elsewhere.
        """
        values = self.read()
        saved: dict[str, dict[str, Any]] = {}
        for name, mark in self.marks().items():
            if mark != self._marks_as_built.get(name) and name not in self.scratch:
                module, attribute = name
                saved.setdefault(module, {})[attribute] = pytree.map_tensors(torch.Tensor.detach, values[name])
                if values[name] is self._as_built.get(name):
                    saved[module].setdefault(_IN_PLACE, []).append(attribute)
        return saved

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        """Set the saved attributes. One that was changed in place is filled in place again."""
        current = self.read()
        for module in saved.keys() & self.modules.keys():
            in_place = saved[module].pop(_IN_PLACE, ())
            for attribute, value in saved[module].items():
                name = (module, attribute)
                self.write(name, refill(current.get(name), value) if attribute in in_place else value)

    def _unsaved_buffers(self, prefix: str) -> dict[str, Any]:
        module = self.modules[prefix]
        return compat.unsaved_buffers(module) | {name: getattr(module, name) for name in self._empty_buffers[prefix]}

    def _saved_buffers(self) -> list[torch.Tensor]:
        unsaved = {id(value) for prefix in self.modules for value in self._unsaved_buffers(prefix).values()}
        return [buffer for buffer in self._model.buffers() if id(buffer) not in unsaved]


def refill(old: Any, new: Any) -> Any:
    """Return `old` with the content of `new`. If it cannot take that, return `new`."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and old.shape == new.shape:
        old.detach().copy_(new)
        return old
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape == new.shape:
        old[...] = new
        return old
    for kind in (list, deque, dict, set):
        if isinstance(old, kind) and isinstance(new, kind):
            container: Any = old
            container.clear()
            add_all = container.extend if kind in (list, deque) else container.update
            add_all(new)
            return old
    return new


def _mark(value: Any, in_state_dict: set[int]) -> Any:
    """Return something small that changes when the value does.

    Return None for what is not plain data, such as a function, and for other names of the state dict's tensors.
    """
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    tensors: dict[str, torch.Tensor] = {}
    try:
        tree = codec.encode(value, tensors)
    except (InputError, RecursionError):
        return None
    if not all(_can_be_saved(tensor) and compat.storage_id(tensor) not in in_state_dict for tensor in tensors.values()):
        return None
    return hash(repr(tree)), checksum(tensors.values())


def _can_be_saved(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and tensor.dtype != torch.complex128 and not (tensor.is_meta or tensor.is_quantized)
