"""Moving each gradient into the flat sum as soon as the backward pass has made it, so that it can be freed and sent.

That is right only for a parameter's whole gradient, as (sum + a) + b is not sum + (a + b). One backward pass gives it
in one go. But a node may run a backward pass of its own, as reentrant activation checkpointing does, and then a shared
weight gets several. So a gradient is added or sent early only in a graph whose kinds of node are known not to do that.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.autograd.graph import Node

from lockstep import compat
from lockstep.errors import RunError
from lockstep.parallel.flat import Flat

_GROUPS_A_BUCKET = 4  # small gradients wait for others, and then share a kernel


class History:
    """What the backward passes of a step function have done so far."""

    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], bucket_length: int) -> None:
        self.parameters, self._modules = parameters, list(model.modules())
        self.numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self.group_length = bucket_length // _GROUPS_A_BUCKET
        self.arrivals = bytes(len(parameters))
        """For each parameter, how late in the last pass it got its gradient, from 0 to 255."""
        self._kinds: WeakSet[type] = WeakSet()  # a step may define its own Function anew in each call
        self._surprised = False

    def is_watched(self) -> bool:
        """Whether the script has a hook that may read any parameter's `.grad`, which must then stay where it is."""
        return compat.has_gradient_hooks(self._modules, self.parameters)

    def vouches_for(self, kinds: set[type]) -> bool:
        return not self._surprised and all(kind in self._kinds for kind in kinds)

    def note(self, kinds: set[type], arrived: list[int], surprised: bool) -> None:
        self._surprised |= surprised
        # A checkpoint that has held no trained parameter so far may hold one the next time.
        self._kinds.update(kind for kind in kinds if "Checkpoint" not in kind.__name__)
        arrivals = bytearray(len(self.parameters))
        for position, number in enumerate(arrived):
            arrivals[number] = 256 * position // len(arrived)
        self.arrivals = bytes(arrivals)


class Stream:
    """One micro-batch's gradients, on their way from `.grad` into a flat vector. Parameters go by their numbers."""

    def __init__(self, history: History, flat: Flat, adds: bool, send: Callable[[Iterable[int]], None] | None) -> None:
        """`send` is told of the parameters that are done, if this is the rank's last micro-batch."""
        self._history, self._parameters, self._flat = history, history.parameters, flat
        self._adds, self._send = adds, send
        self._moved: dict[int, bool] = {}  # whether there was a gradient
        self._final = False  # what has been moved cannot be taken back
        self._settled: dict[int, bool] = {}  # what a try that failed had moved for good
        self._waiting: set[int] = set()
        self._waiting_length = 0
        self._arrived: list[int] = []
        self._expected: set[int] = set()
        self._kinds: set[type] = set()
        self._stream = 0

    def restart(self) -> None:
        """Before each try. A micro-batch runs again after an op that torch refused, or once graphs have made room."""
        if self._final:
            self._settled |= self._moved
        self._moved, self._final, self._waiting, self._waiting_length = {}, False, set(), 0
        self._arrived, self._expected, self._kinds = [], set(), set()

    @contextmanager
    def moving(self, loss: torch.Tensor) -> Iterator[None]:
        """Around the backward pass."""
        if self._history.is_watched():
            yield
            return
        graph, numbers = _graph_of(loss), self._history.numbers
        leaves = {numbers[key]: node for key, node in compat.leaf_nodes(graph).items() if key in numbers}
        self._kinds, self._expected = set(map(type, graph)), set(leaves)
        self._final = (self._adds or self._send is not None) and self._history.vouches_for(self._kinds)
        if self._final and self._send is not None:
            self._move(set(range(len(self._parameters))) - self._expected - self._settled.keys())
        self._stream = compat.current_stream_id(self._flat.data)
        hooks = [leaf.register_hook(partial(self._arrive, number)) for number, leaf in leaves.items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def finish(self, change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        """Move all that is left. Returns a flag for each parameter, which is 1 if it had a gradient."""
        got = {number for number, parameter in enumerate(self._parameters) if parameter.grad is not None}
        surprised = len(set(self._arrived)) < len(self._arrived) or not got.union(self._arrived) <= self._expected
        self._history.note(self._kinds, self._arrived, surprised and bool(self._kinds))
        for number in got & self._moved.keys():
            self._take_back(number)
        used = self._moved | self._settled
        rest = {number: parameter.grad for number, parameter in enumerate(self._parameters) if number not in used}
        self._flat.put(rest.items(), change, loss, add=self._adds)
        used |= {number: grad is not None for number, grad in rest.items()}
        return bytes(used[number] for number in range(len(used)))

    def _arrive(self, number: int, *hook_arguments: Any) -> None:
        parameter = self._parameters[number]
        self._arrived.append(number)
        if number in self._settled:
            parameter.grad = None
            return
        if number in self._moved and parameter.grad is not None:
            self._take_back(number)
        # Only at the end of the pass does autograd make the caller's stream wait for any other that the model uses.
        elsewhere = compat.current_stream_id(self._flat.data) != self._stream
        if number in self._moved or elsewhere or (self._adds and not self._final):
            return
        self._waiting.add(number)
        self._waiting_length += parameter.numel()
        if self._waiting_length >= self._history.group_length:
            self._move(self._waiting)
            self._waiting, self._waiting_length = set(), 0

    def _move(self, numbers: set[int]) -> None:
        grads = {number: self._parameters[number].grad for number in sorted(numbers)}
        self._flat.put(grads.items(), add=self._adds)
        for number, grad in grads.items():
            self._moved[number], self._parameters[number].grad = grad is not None, None
        if self._final and self._send is not None:
            self._send(numbers)

    def _take_back(self, number: int) -> None:
        """A parameter that has been moved has got more. Put the sum of both into `.grad`, as autograd would have."""
        if self._final:
            raise RunError(
                "A parameter got more gradient from a backward pass inside the backward pass, after its first part had "
                "been summed. No earlier micro-batch of this launch had done that. Use torch.utils.checkpoint with "
                "use_reentrant=False, or give any parameter a post-accumulate-grad hook: gradients then stay whole."
            )
        grad = self._parameters[number].grad
        if self._moved.pop(number) and grad is not None:
            grad.add_(self._flat.grads[number].to(grad.dtype))


def _graph_of(loss: torch.Tensor) -> set[Node]:
    unvisited = [] if loss.grad_fn is None else [loss.grad_fn]
    nodes = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                unvisited.append(node)
    return nodes
