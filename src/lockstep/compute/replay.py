"""Replaying a function as a graph, for as long as that provably gives the eager bits.

A graph freezes everything that Python decided while it was recorded. So the first call with each shape runs eagerly,
the second is run both ways from the same state and compared, and the comparison is repeated now and then.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from lockstep import compat, pytree
from lockstep.data import seeds
from lockstep.errors import InputError, RunError

MAX_GRAPHS = 8
MAX_SHAPES = 256
CHECK_EVERY = 2000
_NO_ROOM = "the GPU has no room for both the graph and the eager run that checks it"


class Recorder(Protocol):
    def rehearse(self, function: Callable[[], Any]) -> Any:
        """Run eagerly, and raise if the function waits for the device."""

    def has_room(self, copies: int) -> bool:
        """Whether a graph of what was just rehearsed leaves memory for an eager run, and for so many bytes more."""

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """The function's outputs, and a replay that writes new values into them."""


class _UnfitError(Exception):
    """Why a function cannot be replayed."""


@dataclass
class _Graph:
    inputs: list[torch.Tensor]
    outputs: Any
    replay: Callable[[], None]
    replays: int = 0
    checked: int = 0  # the period in which it last matched the eager run


class Replayer:
    """Calls `function(inputs)` after seeding. A replay's outputs hold only until the next call of any graph.

    `state` lists the tensors that the function changes in place, so that trial runs leave no trace.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any], Any],
        state: Callable[[], list[torch.Tensor]],
        device: torch.device,
        recorder: Recorder | None,
        say: Callable[[str], None],
        leave_promise: Callable[[str], None] = lambda reason: None,
    ) -> None:
        self._name, self._function, self._state = name, function, state
        self._device, self._recorder, self._say, self._leave_promise = device, recorder, say, leave_promise
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._full = False

    @property
    def active(self) -> bool:
        return self._recorder is not None

    def __call__(self, inputs: Any, seed: int, period: int = 0, variant: Hashable = None) -> Any:
        """A new `period`, such as the next epoch, repeats the check. Each `variant` has its own graph."""
        if self._recorder is not None:
            try:
                graph = self._graph_for((variant, _signature(inputs)), inputs, seed, period)
            except (_UnfitError, torch.OutOfMemoryError) as error:
                reason = error if isinstance(error, _UnfitError) else _NO_ROOM
                self._say(f"The {self._name} runs eagerly, not as a CUDA graph: {reason}.")
                self._recorder, self._graphs = None, {}
            else:
                if graph is not None:
                    return self._replay(graph, inputs, seed)
        seeds.reseed(seed, self._device)
        return self._function(inputs)

    def _graph_for(self, key: Hashable, inputs: Any, seed: int, period: int) -> _Graph | None:
        graph = self._graphs.get(key)
        if graph is None and self._has_room():
            if key in self._seen:
                graph = self._graphs[key] = self._record(inputs, seed)
                graph.checked = period
            self._seen.add(key)
        elif graph is not None and (graph.checked != period or graph.replays >= CHECK_EVERY):
            self._check_again(graph, inputs, seed)
            graph.checked, graph.replays = period, 0
        return graph

    def _has_room(self) -> bool:
        if not self._full and (len(self._graphs) >= MAX_GRAPHS or len(self._seen) >= MAX_SHAPES):
            self._full = True
            self._say(f"The {self._name} keeps changing its shapes or settings. New ones run eagerly, not as graphs.")
        return not self._full

    def _replay(self, graph: _Graph, inputs: Any, seed: int) -> Any:
        compat.copy_each(graph.inputs, pytree.tensors_in(inputs))
        seeds.reseed(seed, self._device)
        graph.replay()
        graph.replays += 1
        return graph.outputs

    def _record(self, inputs: Any, seed: int) -> _Graph:
        recorder = self._recorder
        assert recorder is not None
        static = pytree.map_tensors(torch.clone, inputs)
        try:
            seeds.reseed(seed, self._device)
            untouched = seeds.host_state()
            expected = self._trial(lambda: recorder.rehearse(lambda: self._eager(inputs, seed)))
            if seeds.host_state() != untouched:
                raise _UnfitError("it draws random numbers on the host")
            if not recorder.has_room(copies=3 * sum(tensor.nbytes for tensor in pytree.tensors_in(expected))):
                raise _UnfitError(_NO_ROOM)
            with _Restoring(self._state()):
                outputs, replay = recorder.record(lambda: self._function(static))
        except (InputError, _UnfitError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a fault of the function's own comes back when it runs eagerly
            raise _UnfitError(_first_line(error)) from None
        graph = _Graph(pytree.tensors_in(static), outputs, replay)
        if not self._replays_as(expected, graph, inputs, seed):
            raise _UnfitError("a replay gave other bits than the eager run")
        return graph

    def _check_again(self, graph: _Graph, inputs: Any, seed: int) -> None:
        expected = self._trial(lambda: self._eager(inputs, seed))
        if not self._replays_as(expected, graph, inputs, seed):
            if torch.is_deterministic_algorithms_warn_only_enabled():
                raise _UnfitError("it has an op that is not deterministic, so its replays cannot be checked")
            raise RunError(
                f"The {self._name}'s CUDA graph no longer matches the eager run: a Python value that it reads has "
                "changed since it was recorded, so recent steps used the old one. Compute the value from the step's "
                "step_number argument or keep it in a tensor, or use --no-graphs."
            )

    def _replays_as(self, expected: Any, graph: _Graph, inputs: Any, seed: int) -> bool:
        replayed = self._trial(lambda: self._replay(graph, inputs, seed))
        if _same(expected, replayed):
            return True
        # Two replays run no Python, so only a kernel can make them differ. torch cannot flag an extension's.
        if not _same(replayed, self._trial(lambda: self._replay(graph, inputs, seed))):
            if not torch.is_deterministic_algorithms_warn_only_enabled():  # else it has been said
                self._leave_promise(f"the {self._name} has a kernel that gives other bits each time")
            raise _UnfitError("it is not deterministic, so its replays cannot be checked")
        return False

    def _eager(self, inputs: Any, seed: int) -> Any:
        seeds.reseed(seed, self._device)
        return self._function(pytree.map_tensors(torch.clone, inputs))  # it may change its inputs in place

    def _trial(self, run: Callable[[], Any]) -> Any:
        """A copy of what `run` returns and of the state that it leaves. The state is then put back."""
        state = self._state()
        with _Restoring(state):
            return pytree.map_tensors(lambda tensor: tensor.detach().clone(), (run(), state))


class _Restoring:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]

    def __enter__(self) -> None:
        self._saved = [tensor.clone() for tensor in self._tensors]

    def __exit__(self, *error: object) -> None:
        compat.copy_each(self._tensors, self._saved)


def _signature(inputs: Any) -> Hashable:
    parts: list[Hashable] = []
    for path, leaf in pytree.leaves(inputs):
        if isinstance(leaf, torch.Tensor):
            parts.append((path, leaf.shape, leaf.stride(), leaf.dtype))
        elif leaf is None or isinstance(leaf, int | float):
            parts.append((path, leaf))
        else:
            raise _UnfitError(f"its batch holds a {type(leaf).__name__}, and a graph can only be given new tensors")
    return tuple(parts)


def _same(first: Any, second: Any) -> bool:
    ours, theirs = pytree.leaves(first), pytree.leaves(second)
    if [path for path, _ in ours] != [path for path, _ in theirs]:
        return False
    differs = []  # read once at the end, so that the host waits for the device only once
    for (_, a), (_, b) in zip(ours, theirs, strict=True):
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                return False
            differs.append((pytree.raw_bytes(a) != pytree.raw_bytes(b)).any())
        elif type(a) is not type(b) or a != b:
            return False
    return not (differs and torch.stack([flag.to(differs[0].device) for flag in differs]).any())


def _first_line(error: Exception) -> str:
    text = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if "synchronizing" in text:
        return "it waits for the GPU (.item(), a boolean mask, or a copy to or from the host)"
    return text
