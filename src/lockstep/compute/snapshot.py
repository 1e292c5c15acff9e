"""Running the user's code, and then putting the model back exactly as it was."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lockstep import compat, pytree
from lockstep.compute.attributes import Attributes, refill


class Snapshot:
    """The model's parameters, buffers and attributes as they are now.

    A copy of all the weights might not fit. So a tensor is copied only when an operator inside `watching` is about to
    write to it, which also tells which parameters a step changes.
    """

    def __init__(self, model: nn.Module, attributes: Attributes) -> None:
        self._attributes = attributes
        self._values = attributes.read()
        self._contents = {
            name: copy.copy(value)
            for name, value in self._values.items()
            if isinstance(value, list | dict | set | deque)
        }
        self._buffers = [(table, name, table[name]) for table, name in compat.buffer_slots(model)]
        self._data = {parameter: parameter.data for parameter in model.parameters() if type(parameter) is nn.Parameter}
        held = [*self._data.values()]
        held += [value for value in self._values.values() if type(value) is torch.Tensor]
        self._unwritten: dict[int, list[torch.Tensor]] = {}
        for tensor in held:
            self._unwritten.setdefault(compat.storage_id(tensor), []).append(tensor)
        # Buffers are copied at once, because BatchNorm's operators do not declare that they write to theirs.
        self._copies = [(tensor, tensor.detach().clone()) for _, _, tensor in self._buffers]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Undo, at the end, whatever is done to the model inside."""
        try:
            with compat.BeforeWrites(self._copy_before_write):
                yield
        finally:
            self.restore()

    def written_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that have been written to so far, or given other data."""
        written = {compat.storage_id(tensor) for tensor, _ in self._copies}
        return [
            parameter
            for parameter, data in self._data.items()
            if compat.storage_id(data) in written or compat.storage_id(parameter) != compat.storage_id(data)
        ]

    def restore(self) -> None:
        for tensor, value in self._copies:
            if tensor.shape != value.shape:
                tensor.resize_(value.shape)
            tensor.data.copy_(value)
        for parameter, data in self._data.items():
            if compat.storage_id(parameter) != compat.storage_id(data):
                parameter.data = data
        for table, key, tensor in self._buffers:
            table[key] = tensor
        for name in self._attributes.read().keys() - self._values.keys():
            self._attributes.remove(name)
        for name, value in self._values.items():
            self._attributes.write(name, refill(value, self._contents[name]) if name in self._contents else value)

    def _copy_before_write(self, target: Any) -> None:
        for written in pytree.tensors_in(target):
            for tensor in self._unwritten.pop(compat.storage_id(written), ()):
                self._copies.append((tensor, tensor.detach().clone()))
