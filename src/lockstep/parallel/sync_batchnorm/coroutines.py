"""Running several micro-batches' forward passes by turns, so that each can wait for the others in mid-pass.

Each has its own attributes on every module, its own aliases of the parameters, its own buffers and its own random
state. So none can tell which others share its process. Threads would not do: autograd orders its nodes by a counter
for each thread, and that order decides the bits of a gradient.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from lockstep import compat
from lockstep.data import seeds


class _Modes(NamedTuple):
    """The settings that torch keeps for each thread, and that a step may change with a `with` block."""

    grad: bool
    autocast: bool
    autocast_dtype: torch.dtype
    autocast_cache: bool

    @classmethod
    def current(cls, device: torch.device) -> "_Modes":
        return cls(
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device.type),
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_cache_enabled(),
        )

    def apply(self, device: torch.device) -> None:
        torch.set_grad_enabled(self.grad)
        torch.set_autocast_enabled(device.type, self.autocast)
        torch.set_autocast_dtype(device.type, self.autocast_dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)


class Coroutine:
    """One micro-batch's forward pass, which can be paused, with its private view of the model."""

    def __init__(
        self,
        function: Callable[[], Any],
        modules: Sequence[nn.Module],
        trained: Collection[nn.Parameter],
        device: torch.device,
        has_company: bool,
    ) -> None:
        """`function` will start with the random state and the modes as they are now.

        Only a coroutine that `has_company` on its rank needs to keep its random state between turns.
        """
        self.aliases: dict[torch.Tensor, torch.Tensor] = {}
        """What stands in for each parameter and buffer."""

        def stand_in(tensor: torch.Tensor, is_parameter: bool) -> torch.Tensor:
            if tensor not in self.aliases:
                self.aliases[tensor] = compat.alias(tensor, tensor in trained) if is_parameter else tensor.clone()
            return self.aliases[tensor]

        self._modules = modules
        self._device = device
        self._task = _Task(function)
        self._attributes = [compat.attributes_with(module, stand_in) for module in modules]
        self._originals = {alias: tensor for tensor, alias in self.aliases.items()}
        self._modes = _Modes.current(device)
        self._random_state = seeds.state(device) if has_company else None

    @property
    def is_done(self) -> bool:
        return self._task.dead

    def original(self, alias: Any) -> Any:
        """Return the model's tensor that `alias` stands in for, or None."""
        return self._originals.get(alias)

    def resume(self, *answer: Any) -> Any:
        """Run until the function calls `wait` or ends. Return what it has asked, or else its result."""
        with self._turn():
            return self._task.switch(*answer)

    def close(self) -> None:
        """Unwind the function, if it has started and not ended."""
        if self._task:
            with self._turn():
                self._task.throw()

    def leave_state(self) -> None:
        """Give the model the buffers and attributes that this micro-batch has left."""
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            compat.take_attributes(module, attributes)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Swap this coroutine's modes, attributes and random state in, and afterwards out again."""
        outer_modes = _Modes.current(self._device)
        outer_attributes = [vars(module) for module in self._modules]
        self._modes.apply(self._device)
        self._set_attributes(self._attributes)
        if self._random_state is not None:
            seeds.set_state(self._random_state, self._device)
        try:
            yield
        finally:
            self._modes = _Modes.current(self._device)
            outer_modes.apply(self._device)
            self._set_attributes(outer_attributes)
            if self._random_state is not None:
                self._random_state = seeds.state(self._device)

    def _set_attributes(self, attributes_by_module: list[dict[str, Any]]) -> None:
        for module, attributes in zip(self._modules, attributes_by_module, strict=True):
            object.__setattr__(module, "__dict__", attributes)


class _Task(greenlet):
    """A coroutine's greenlet. Its class tells it from any that the user's code runs."""


def is_inside() -> bool:
    """Return whether the caller runs in a coroutine."""
    return isinstance(getcurrent(), _Task)


def wait(question: Any) -> Any:
    """Inside a coroutine, hand `question` to the caller of `resume`, and return its answer."""
    parent = getcurrent().parent
    assert parent is not None
    return parent.switch(question)
