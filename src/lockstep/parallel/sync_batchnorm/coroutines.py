"""Running several micro-batches' forward passes by turns, so that each can wait for the others in mid-pass.

Each has its own attributes on every module, its own aliases of the parameters, its own buffers and its own random
state. So none can tell which others share its process. Threads would not do: autograd orders its nodes by a counter
for each thread, and that order decides the bits of a gradient.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from lockstep import compat
from lockstep.data import seeds


class Coroutine:
    def __init__(
        self, function: Callable[[], Any], modules: Sequence[nn.Module], trained: Collection[nn.Parameter],
        device: torch.device, has_company: bool,
    ) -> None:  # fmt: skip
        """`function` starts with the random state and the modes as they are now."""
        self._modules, self._device, self._task = modules, device, _Task(function)
        self.aliases: dict[torch.Tensor, torch.Tensor] = {}
        """What stands in for each parameter and buffer."""

        def stand_in(tensor: torch.Tensor, is_parameter: bool) -> torch.Tensor:
            if tensor not in self.aliases:
                self.aliases[tensor] = compat.alias(tensor, tensor in trained) if is_parameter else tensor.clone()
            return self.aliases[tensor]

        self._attributes = [compat.attributes_with(module, stand_in) for module in modules]
        self._originals = {alias: tensor for tensor, alias in self.aliases.items()}
        self._modes, self._random = _modes(device), seeds.state(device) if has_company else None

    @property
    def is_done(self) -> bool:
        return self._task.dead

    def original(self, alias: Any) -> Any:
        return self._originals.get(alias)

    def resume(self, *answer: Any) -> Any:
        """Run until the function calls `wait` or ends. Returns what it has asked, or else its result."""
        with self._turn():
            return self._task.switch(*answer)

    def close(self) -> None:
        if self._task:  # it has started, and waits
            with self._turn():
                self._task.throw()

    def leave_state(self) -> None:
        """Give the model the buffers and attributes that this micro-batch has left."""
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            compat.take_attributes(module, attributes)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        modes, attributes = _modes(self._device), [vars(module) for module in self._modules]
        self._set(self._modes, self._attributes)
        if self._random is not None:
            seeds.set_state(self._random, self._device)
        try:
            yield
        finally:
            self._modes = _modes(self._device)
            self._set(modes, attributes)
            if self._random is not None:
                self._random = seeds.state(self._device)

    def _set(self, modes: tuple[Any, ...], attributes: list[dict[str, Any]]) -> None:
        torch.set_grad_enabled(modes[0])
        torch.set_autocast_enabled(self._device.type, modes[1])
        torch.set_autocast_dtype(self._device.type, modes[2])
        torch.set_autocast_cache_enabled(modes[3])
        for module, own in zip(self._modules, attributes, strict=True):
            object.__setattr__(module, "__dict__", own)


class _Task(greenlet):
    pass


def is_inside() -> bool:
    return isinstance(getcurrent(), _Task)


def wait(question: Any) -> Any:
    """Inside a coroutine, hand `question` to the caller of `resume`, and return its answer."""
    parent = getcurrent().parent
    assert parent is not None
    return parent.switch(question)


def _modes(device: torch.device) -> tuple[Any, ...]:
    """What torch keeps for each thread, and a step may change with a `with` block."""
    autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), *autocast, torch.is_autocast_cache_enabled()
