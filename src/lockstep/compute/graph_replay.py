"""Replaying a function as a graph, for as long as that provably gives the eager bits.

A graph freezes everything that Python decided while it was recorded. So the first call with each shape runs eagerly,
the second is run both ways from the same state and compared, and the comparison is repeated now and then.
"""

import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Protocol

import torch

from lockstep import compat, pytree
from lockstep.cluster.notices import Notices
from lockstep.compute import determinism
from lockstep.compute.snapshot import Snapshot
from lockstep.data import seeds
from lockstep.errors import InputError, RunError

MAX_GRAPHS = 32
MAX_SHAPES = 256
CHECK_SHARE = 0.005  # of the time
_SPARES = 32
_FIXED = (NoneType, int, float)  # leaves of a batch whose every value gets its own graph
_NO_ROOM = "the GPU has no room for both the graph and the eager run that checks it"

State = Callable[[], list[torch.Tensor]]


class Recorder(Protocol):
    def rehearse(self, function: Callable[[], Any]) -> Any:
        """Run eagerly, and raise if the function waits for the device."""

    def has_room(self, copies: int) -> bool:
        """Whether a graph of what was rehearsed leaves memory for an eager run, and for so many bytes more."""

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """The function's outputs, and a replay that writes new values into them."""

    def release(self) -> bool:
        """Free all graphs' memory. False if there were none."""


class _UnfitError(Exception):
    """Why a function cannot be replayed."""


@dataclass
class _Graph:
    function: Callable[[Any], Any]
    state: State
    inputs: Any
    tensors: list[torch.Tensor]  # those of the inputs
    outputs: Any = None
    output_tensors: list[torch.Tensor] = field(default_factory=list)
    rebuild: Callable[[Iterator[torch.Tensor]], Any] = next
    replay: Callable[[], None] = lambda: None
    checked: bool = True  # since its last replay
    spares: list[tuple[torch.Tensor, ...]] = field(default_factory=list)  # each has room for one copy of the outputs

    def copy_outputs(self) -> Any:
        """The next replay of any graph may overwrite them. Those of one type take a single kernel."""
        if not self.spares:
            self.spares = _room_for(self.output_tensors)
        compat.copy_each(copies := self.spares.pop(), self.output_tensors)
        return self.rebuild(iter(copies))


class Graphs:
    """All the graphs of one loop. They share their memory, so they are dropped together."""

    def __init__(self, recorder: Recorder | None, device: torch.device, notices: Notices) -> None:
        self.recorder, self.device, self.notices = recorder, device, notices
        self.replayers: list[Replayer] = []
        self.may_record = False  # not before the optimizer has made its state, which needs the memory more

    def drop(self) -> bool:
        """Free their memory. Each is recorded again when it is next needed. False if they had none."""
        for replayer in self.replayers:
            replayer.graphs.clear()
        return self.recorder is not None and self.recorder.release()


class Replayer:
    """Calls a function of tensors after seeding, eagerly or as a graph, with the same result."""

    def __init__(self, name: str, owner: Graphs, repeatable: bool = True, training: bool = True) -> None:
        """A `repeatable` function that has failed halfway can be called again."""
        self._name, self._owner, self._repeatable, self._training = name, owner, repeatable, training
        self.active = owner.recorder is not None
        self.graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._next_check, self._largest = 0.0, 0
        owner.replayers.append(self)

    def run(
        self, function: Callable[[Any], Any], inputs: Any, seed: int, key: Any = None, state: State = list,
        eagerly: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Any:  # fmt: skip
        """`key` stands for all that `function` depends on besides `inputs`. `state` lists what it changes in place.

        `eagerly` is entered if no graph is replayed, but not for the runs that record or check one.
        """
        if self.active:
            tensors, shapes = _take_apart(inputs)
            if graph := self.graphs.get((key, shapes)) or self._new_graph(function, inputs, seed, (key, shapes), state):
                compat.copy_each(graph.tensors, tensors)
                graph.checked = False
                self._replay(graph, seed)
                return graph.copy_outputs()
        while True:
            seeds.reseed(seed, self._owner.device)
            try:
                with eagerly():
                    # It may change its inputs in place before it fails.
                    return function(_copy(inputs) if self._repeatable and determinism.is_strict() else inputs)
            except RuntimeError as error:
                if not (self._repeatable and self._recover_from(error)):
                    raise

    def give_up(self, reason: str) -> None:
        if self.active:
            self._owner.notices.say(f"The {self._name} runs eagerly, not as a CUDA graph: {reason}.")
            self._owner.drop()
        self.active = False

    def check(self, now: bool = False) -> None:
        """Compare the graphs with eager runs again, as often as `CHECK_SHARE` allows."""
        if not self.graphs or ((began := time.monotonic()) < self._next_check and not now):
            return
        with self._or_giving_up():
            for graph in [graph for graph in self.graphs.values() if not graph.checked]:
                graph.checked = True
                if self._replays_as(_trial(graph, lambda: self._eager(graph, 0)), graph, 0):  # noqa: B023
                    continue
                if torch.is_deterministic_algorithms_warn_only_enabled():
                    raise _UnfitError("it has an op that is not deterministic, so its replays cannot be checked")
                raise RunError(
                    f"The {self._name}'s CUDA graph no longer matches the eager run: a Python value that it reads has "
                    "changed since it was recorded, so recent steps used the old one. Compute the value from the "
                    "step's step_number argument or keep it in a tensor, or use --no-graphs."
                )
        self._next_check = time.monotonic() + max(1.0, (time.monotonic() - began) / CHECK_SHARE)

    def _recover_from(self, error: RuntimeError) -> bool:
        if op := determinism.refused_op(error):
            determinism.relax()
            if self._training:
                self._owner.notices.leave_promise(f"{op} has no deterministic kernel")
            else:
                self._owner.notices.say(f"Evaluation is outside the promise of equal bits: {op} is not deterministic.")
        elif isinstance(error, torch.OutOfMemoryError) and self._owner.drop():
            for replayer in self._owner.replayers:
                replayer.give_up(_NO_ROOM)
        else:
            return False
        return True

    @contextmanager
    def _or_giving_up(self) -> Iterator[None]:
        try:
            yield
        except (_UnfitError, torch.OutOfMemoryError) as error:
            traceback.clear_frames(error.__traceback__)  # they hold the trial's activations
            self.give_up(str(error) if isinstance(error, _UnfitError) else _NO_ROOM)

    def _new_graph(self, function: Any, inputs: Any, seed: int, key: Hashable, state: State) -> _Graph | None:
        with self._or_giving_up():
            for _, leaf in pytree.leaves(inputs):
                if not isinstance(leaf, (torch.Tensor, *_FIXED)):
                    kind = type(leaf).__name__
                    raise _UnfitError(f"its batch holds a {kind}, and a graph can only be given new tensors")
            if len(self.graphs) >= MAX_GRAPHS or len(self._seen) >= MAX_SHAPES:
                self._owner.notices.say(
                    f"The {self._name} keeps changing its shapes or settings. New ones run eagerly, not as graphs."
                )
            elif key in self._seen and self._owner.may_record:
                self.graphs[key] = self._record(function, inputs, seed, state)
            else:
                self._seen.add(key)
            if (size := _bytes(inputs)) > self._largest:
                # It needs more memory than was left for it. cuDNN would not fail then, but take another algorithm.
                if self._largest and key not in self.graphs:
                    self._owner.drop()
                self._largest = size
        return self.graphs.get(key) if self.active else None

    def _record(self, function: Callable[[Any], Any], inputs: Any, seed: int, state: State) -> _Graph:
        recorder, static = self._owner.recorder, _copy(inputs)
        graph, copies = _Graph(function, state, static, pytree.tensors_in(static)), 3 * _bytes(state())
        if recorder is None or not recorder.has_room(copies):
            raise _UnfitError(_NO_ROOM)
        try:
            seeds.reseed(seed, self._owner.device)
            untouched = seeds.host_state()
            expected = _trial(graph, lambda: recorder.rehearse(lambda: self._eager(graph, seed)))
            if seeds.host_state() != untouched:
                raise _UnfitError("it draws random numbers on the host")
            if not recorder.has_room(copies):
                raise _UnfitError(_NO_ROOM)
            with Snapshot(state()):
                # On a copy, as the function may change its inputs in place, and a later check needs them.
                graph.outputs, graph.replay = recorder.record(lambda: function(_copy(static)))
        except (InputError, _UnfitError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a fault of the function's own comes back when it runs eagerly
            traceback.clear_frames(error.__traceback__)
            raise _UnfitError(_first_line(error)) from None
        graph.output_tensors, graph.rebuild = pytree.tensors_in(graph.outputs), pytree.rebuilder(graph.outputs)
        if not self._replays_as(expected, graph, seed):
            raise _UnfitError("a replay gave other bits than the eager run")
        return graph

    def _replays_as(self, expected: Any, graph: _Graph, seed: int) -> bool:
        def gives(result: Any) -> bool:
            with Snapshot(graph.state()):
                return pytree.same_bits(result, (self._replay(graph, seed), graph.state()))

        if gives(expected):
            return True
        # Two replays run no Python, so only a kernel can make them differ. torch cannot flag an extension's.
        if gives(_trial(graph, lambda: self._replay(graph, seed))):
            return False
        if not torch.is_deterministic_algorithms_warn_only_enabled():  # else it has been said
            self._owner.notices.leave_promise(f"the {self._name} has a kernel that gives other bits each time")
        raise _UnfitError("it is not deterministic, so its replays cannot be checked")

    def _replay(self, graph: _Graph, seed: int) -> Any:
        # A graph draws only on its device. After the update, a loop's body draws from the host's generators too.
        (seeds.reseed_device if self._repeatable else seeds.reseed)(seed, self._owner.device)
        graph.replay()
        return graph.outputs

    def _eager(self, graph: _Graph, seed: int) -> Any:
        seeds.reseed(seed, self._owner.device)
        return graph.function(_copy(graph.inputs))


def _take_apart(inputs: Any) -> tuple[list[torch.Tensor], Hashable]:
    """Their tensors, and all else about them that a graph would freeze."""
    tensors, parts = [], list[Any]()
    for path, leaf in pytree.leaves(inputs):
        if isinstance(leaf, _FIXED):
            parts.append((path, leaf))
        elif isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            parts.append((path, leaf.shape, leaf.stride(), leaf.dtype))
        else:
            parts.append((path, type(leaf)))
    return tensors, tuple(parts)


def _room_for(tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, ...]]:
    """Empty tensors like these, once or more. Small rows, such as metrics, are cut from one block, which is quicker."""
    if not tensors or not all(type(own) is torch.Tensor and own.dim() == 1 and own.nbytes <= 8192 for own in tensors):
        return [tuple(map(torch.empty_like, tensors))]
    # Each starts at a multiple of 512 bytes, as the allocator's do. Kernels may sum in another order if not.
    blocks = [own.new_empty(_SPARES, -(-own.nbytes // 512) * 512 // own.itemsize)[:, : len(own)] for own in tensors]
    return list(zip(*(block.unbind() for block in blocks), strict=True))


def _trial(graph: _Graph, run: Callable[[], Any]) -> Any:
    """A copy of what `run` returns and of the state that it leaves. The state is then put back."""
    with Snapshot(state := graph.state()):
        return _copy((run(), state))


def _copy(value: Any) -> Any:
    return pytree.map_tensors(lambda tensor: tensor.detach().clone(), value)


def _bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in pytree.tensors_in(value))


def _first_line(error: Exception) -> str:
    text = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if "synchronizing" in text:
        return "it waits for the GPU (.item(), a boolean mask, or a copy to or from the host)"
    return text
