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

_GROUPS_PER_BUCKET = 4  # small gradients wait for others, and then share a kernel


class History:
    """What the backward passes of a step function have done so far. Parameters go by their numbers."""

    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], bucket_length: int) -> None:
        self.parameters = parameters
        self.numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self.group_length = bucket_length // _GROUPS_PER_BUCKET
        """Gradients are moved once they have this many values together."""
        self.arrivals = bytes(len(parameters))
        """For each parameter, how late in the last pass it got its gradient, from 0 to 255."""
        self._modules = list(model.modules())
        self._safe_kinds: WeakSet[type] = WeakSet()  # weak, as a step may define a new Function in each call
        self._has_seen_nested_pass = False

    def is_watched(self) -> bool:
        """Return whether the script has a hook that may read any `.grad`, which must then stay where it is."""
        return compat.has_gradient_hooks(self._modules, self.parameters)

    def vouches_for(self, kinds: set[type]) -> bool:
        """Return whether a graph with these kinds of node is known to give each gradient in one go."""
        return not self._has_seen_nested_pass and all(kind in self._safe_kinds for kind in kinds)

    def note(self, kinds: set[type], arrived: list[int], had_nested_pass: bool) -> None:
        """Record a backward pass: its kinds of node, and its parameters in the order that their gradients came."""
        self._has_seen_nested_pass |= had_nested_pass
        # A checkpoint that has held no trained parameter so far may hold one the next time.
        self._safe_kinds.update(kind for kind in kinds if "Checkpoint" not in kind.__name__)
        arrivals = bytearray(len(self.parameters))
        for position, number in enumerate(arrived):
            arrivals[number] = 256 * position // len(arrived)
        self.arrivals = bytes(arrivals)


class GradientStream:
    """One micro-batch's gradients, on their way from `.grad` into a flat vector. Parameters go by their numbers."""

    def __init__(self, history: History, flat: Flat, adds: bool, send: Callable[[Iterable[int]], None] | None) -> None:
        """If this is the rank's last micro-batch, `send` is given, and is told of the parameters that are done."""
        self._history = history
        self._parameters = history.parameters
        self._flat = flat
        self._adds = adds
        self._send = send
        self._settled: dict[int, bool] = {}  # what failed tries have moved for good, as in `_moved`
        self._cuda_stream = 0
        self._forget_try()

    def _forget_try(self) -> None:
        self._moved: dict[int, bool] = {}  # for each parameter that has been moved, whether it had a gradient
        self._is_final = False  # what is moved gets added or sent, so it cannot be taken back
        self._waiting: set[int] = set()
        self._waiting_length = 0
        self._arrived: list[int] = []
        self._expected: set[int] = set()  # the parameters in the loss's graph
        self._kinds: set[type] = set()  # of the nodes in that graph

    def for_graph(self) -> "GradientStream":
        """Return a new stream into the same vector, which sends nothing."""
        return GradientStream(self._history, self._flat, self._adds, send=None)

    def restart(self) -> None:
        """Begin a try. A micro-batch runs again after an op that torch refused, or once graphs have made room."""
        if self._is_final:
            self._settled |= self._moved
        self._forget_try()

    @contextmanager
    def moving(self, loss: torch.Tensor) -> Iterator[None]:
        """Move the gradients as the backward pass of `loss`, which runs inside this, makes them."""
        if self._history.is_watched():
            yield
            return
        nodes = nodes_before([loss])
        numbers = self._history.numbers
        leaves = {numbers[key]: node for key, node in compat.leaf_nodes(nodes).items() if key in numbers}
        self._kinds = set(map(type, nodes))
        self._expected = set(leaves)
        self._is_final = (self._adds or self._send is not None) and self._history.vouches_for(self._kinds)
        if self._is_final and self._send is not None:
            unused = set(range(len(self._parameters))) - self._expected - self._settled.keys()
            self._move(unused)  # or their buckets would hold up all the later ones
        self._cuda_stream = compat.current_stream_id(self._flat.data)
        hooks = [leaf.register_hook(partial(self._on_gradient, number)) for number, leaf in leaves.items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def finish(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        """Move all that is left. Return a flag for each parameter, which is 1 if it had a gradient."""
        with_grad = {number for number, parameter in enumerate(self._parameters) if parameter.grad is not None}
        some_came_twice = len(set(self._arrived)) < len(self._arrived)
        some_were_unexpected = not with_grad.union(self._arrived) <= self._expected
        has_seen_graph = bool(self._kinds)
        self._history.note(self._kinds, self._arrived, has_seen_graph and (some_came_twice or some_were_unexpected))
        for number in with_grad & self._moved.keys():
            self._take_back(number)
        used = self._moved | self._settled
        rest = {number: parameter.grad for number, parameter in enumerate(self._parameters) if number not in used}
        self._flat.put(rest.items(), buffer_change, loss, add=self._adds)
        used |= {number: grad is not None for number, grad in rest.items()}
        return bytes(used[number] for number in range(len(used)))

    def _on_gradient(self, number: int, *hook_arguments: Any) -> None:
        parameter = self._parameters[number]
        self._arrived.append(number)
        if number in self._settled:
            parameter.grad = None
            return
        if number in self._moved and parameter.grad is not None:
            self._take_back(number)
        # Only at the end of the pass does autograd make the caller's stream wait for any other that the model uses.
        is_on_another_stream = compat.current_stream_id(self._flat.data) != self._cuda_stream
        if number in self._moved or is_on_another_stream or (self._adds and not self._is_final):
            return
        self._waiting.add(number)
        self._waiting_length += parameter.numel()
        if self._waiting_length >= self._history.group_length:
            self._move(self._waiting)
            self._waiting = set()
            self._waiting_length = 0

    def _move(self, numbers: set[int]) -> None:
        grads = {number: self._parameters[number].grad for number in sorted(numbers)}
        self._flat.put(grads.items(), add=self._adds)
        for number, grad in grads.items():
            self._moved[number] = grad is not None
            self._parameters[number].grad = None
        if self._is_final and self._send is not None:
            self._send(numbers)

    def _take_back(self, number: int) -> None:
        """Add a gradient that has been moved back to `.grad`, which has since got more, as autograd would have."""
        if self._is_final:
            raise RunError(
                "A parameter got more gradient from a backward pass inside the backward pass, after its first part had "
                "been summed. No earlier micro-batch of this launch had done that. Use torch.utils.checkpoint with "
                "use_reentrant=False, or give any parameter a post-accumulate-grad hook: gradients then stay whole."
            )
        grad = self._parameters[number].grad
        had_gradient = self._moved.pop(number)
        if had_gradient and grad is not None:
            grad.add_(self._flat.grads[number].to(grad.dtype))


def nodes_before(outputs: Iterable[torch.Tensor]) -> set[Node]:
    """Return the nodes of autograd's graph that a backward pass from these tensors reaches."""
    unvisited = [output.grad_fn for output in outputs if output.grad_fn is not None]
    nodes = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                unvisited.append(node)
    return nodes
