"""Saving state, and later restoring it in place. CUDA graphs and the user's objects hold the tensors' addresses."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn

from lockstep import compat, pytree
from lockstep.compute.attributes import Attributes, refill


class Snapshot:
    """The values that some tensors have now, and the items that some lists, dicts, sets or deques have.

    Call `restore`, or use it in a `with` block, which restores at its end.
    """

    def __init__(
        self, tensors: Iterable[torch.Tensor] = (), containers: Iterable[Any] = (), on_host: bool = False
    ) -> None:
        """With `on_host`, the copies take none of a GPU's memory."""
        self._on_host = on_host
        self._tensors: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []
        self._contents = [(container, copy.copy(container)) for container in containers]
        self.add(tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        """Also save these tensors, as they are now. Of a sharded one, this rank's part is saved."""
        for tensor in tensors:
            part = compat.local(tensor.detach() if tensor.requires_grad else tensor)
            self._tensors.append(part)
            self._copies.append(part.to("cpu", copy=True) if self._on_host else part.clone())

    def restore(self) -> None:
        """Put the saved values back, into the same tensors and containers."""
        compat.copy_each(self._tensors, self._copies)
        for container, content in self._contents:
            refill(container, content)


class ModelSnapshot(Snapshot):
    """A model's parameters, buffers and attributes as they are now.

    A copy of all the weights might not fit. So a tensor is copied only when an operator inside `watching` is about to
    write to it, which also tells which parameters a step changes.
    """

    def __init__(self, model: nn.Module, attributes: Attributes) -> None:
        self._attributes = attributes
        self._values = attributes.read()
        self._slots = [(table, name, table[name]) for table, name in compat.buffer_slots(model)]
        self._parameters = [parameter for parameter in model.parameters() if type(parameter) is nn.Parameter]
        buffers = [buffer for _, _, buffer in self._slots]
        other_tensors = [value for value in self._values.values() if type(value) is torch.Tensor]
        # A step may also resize a tensor, or give it other memory by assigning to its `.data`.
        self._data = {tensor: tensor.data for tensor in (*self._parameters, *buffers, *other_tensors)}
        self._unwritten: dict[int, list[torch.Tensor]] = {}  # by their storage
        for tensor in (*self._parameters, *other_tensors):
            self._unwritten.setdefault(compat.storage_id(tensor), []).append(self._data[tensor])
        containers = [value for value in self._values.values() if isinstance(value, list | dict | set | deque)]
        # Buffers are copied at once, because BatchNorm's operators do not declare that they write to theirs.
        super().__init__([self._data[buffer] for buffer in buffers], containers)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Undo, at the end, whatever is done to the model inside."""
        with self, compat.BeforeWrites(self._copy_before_write):
            yield

    def written_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that have been written to so far, or given other memory."""
        return [
            parameter
            for parameter in self._parameters
            if compat.storage_id(self._data[parameter]) not in self._unwritten or self._has_moved(parameter)
        ]

    def restore(self) -> None:
        super().restore()
        for tensor, data in self._data.items():
            if self._has_moved(tensor):
                tensor.data = data
        for table, key, buffer in self._slots:
            table[key] = buffer
        for name in self._attributes.read().keys() - self._values.keys():
            self._attributes.remove(name)
        for name, value in self._values.items():
            self._attributes.write(name, value)

    def _has_moved(self, tensor: torch.Tensor) -> bool:
        data = self._data[tensor]
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if type(data) is not torch.Tensor or not is_dense:  # others have no single storage or shape to compare
            return False
        return compat.storage_id(tensor) != compat.storage_id(data) or tensor.shape != data.shape

    def _copy_before_write(self, target: Any) -> None:
        for written in pytree.tensors_in(target):
            self.add(self._unwritten.pop(compat.storage_id(written), ()))


class Comparison:
    """Runs functions from the same state, and puts that back after each. An outcome is a result and the state left."""

    def __init__(self, on_host: bool) -> None:
        self._device = "cpu" if on_host else None
        self._state: list[torch.Tensor] = []
        self._start: list[torch.Tensor] = []
        self._end: list[torch.Tensor] = []

    def begin(self, state: list[torch.Tensor]) -> None:
        """Save this state. The last one's room is used again if it fits, as new memory is slow on the host."""
        state = [tensor.detach() for tensor in state]
        if _layouts(state) != _layouts(self._state):
            self._start = self._end = []  # freed first
            self._start = [torch.empty_like(tensor, device=self._device) for tensor in state]
            self._end = [torch.empty_like(tensor, device=self._device) for tensor in state]
        self._state = state
        self._copy_state_into(self._start)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            compat.copy_each(self._state, self._start)

    def outcome(self, run: Callable[[], Any]) -> Any:
        """Return a copy of the outcome of `run`. The next call overwrites it."""
        with self.undoing():
            result = copy_tensors(run())
            self._copy_state_into(self._end)
            return result, self._end

    def gives(self, outcome: Any, run: Callable[[], Any]) -> bool:
        """Return whether `run` has this outcome, in every bit."""
        with self.undoing():
            return pytree.same_bits(outcome, (run(), self._state))

    def _copy_state_into(self, copies: list[torch.Tensor]) -> None:
        for target, tensor in zip(copies, self._state, strict=True):
            target.copy_(tensor)


def copy_tensors(value: Any) -> Any:
    """Return the value with a copy of each tensor in it."""
    return pytree.map_tensors(lambda tensor: tensor.detach().clone(), value)


def _layouts(tensors: list[torch.Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
