"""Replaying a function as a graph, for as long as that provably gives the eager bits.

A graph freezes everything that Python decided while it was recorded. So the first call with each shape runs eagerly,
the second is run both ways from the same state and compared, and the comparison is repeated now and then.
A graph also holds the addresses of the model's tensors, so those are looked at after any of the user's code has run.

The comparison takes little memory of its own: its eager run borrows the graphs', and large copies are kept on the host.
"""

import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import NoneType
from typing import Any

import torch

from lockstep import compat, pytree
from lockstep.cluster.notices import Notices
from lockstep.compute import determinism
from lockstep.compute.cuda_graphs import Recorder
from lockstep.compute.snapshot import Comparison, Snapshot, copy_tensors
from lockstep.data import seeds
from lockstep.errors import InputError, RunError

MAX_GRAPHS = 32
MAX_SHAPES = 256
CHECK_SHARE = 0.005  # of the time
MAX_UPDATE_BYTES = 2**30  # that an update may change. Its check holds two copies of them
STEPS_TO_PAY_OFF = 100  # an estimate of how many replayed steps make up for recording them
_SPARES = 32  # copies of a graph's outputs that are allocated at once
_SMALL_BYTES = 8192
_ALIGNMENT = 512  # of the allocator's blocks, in bytes
_FIXED = (NoneType, int, float)  # leaves of a batch whose every value gets its own graph
_NO_ROOM = "the GPU has no room for both the graph and the eager run that checks it"

_Key = tuple[Hashable, Hashable]  # the caller's key, and the shapes of the inputs
State = Callable[[], list[torch.Tensor]]
"""Lists the tensors that a function changes in place."""


class _UnfitError(Exception):
    """A function cannot be replayed. The message says why."""


@dataclass
class _Graph:
    """One recording of a function, with the tensors that it reads and writes."""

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
        """Return a copy of the outputs, which the next replay of any graph may overwrite."""
        if not self.spares:
            self.spares = _room_for(self.output_tensors)
        copies = self.spares.pop()
        compat.copy_each(copies, self.output_tensors)
        return self.rebuild(iter(copies))


class Graphs:
    """All the graphs of one loop. They share their memory, so they are dropped together."""

    def __init__(
        self, recorder: Recorder | None, device: torch.device, notices: Notices, weights: Iterable[torch.Tensor] = ()
    ) -> None:
        """`weights` are the model's parameters and buffers."""
        self.recorder = recorder
        self.device = device
        self.notices = notices
        self.replayers: list[Replayer] = []
        self.may_record = False  # not before the optimizer has made its state, which needs the memory more
        self.may_have_moved = False
        """Whether code that could give a weight other memory has run since `follow_moves`."""
        self._weights = list(weights) if recorder is not None else []
        self._addresses = addresses_of(self._weights)
        self._borrowers: set[Hashable] = set()  # whose tensors may still be in the graphs' memory
        self._barred: set[Hashable] = set()  # those that have once left a tensor there
        self.needed_beside: int | None = None
        """The bytes that a step needs apart from its micro-batches. Unless that is known, no graph crowds the GPU."""
        self.crowds_gpu = False
        """Whether the graphs leave too little memory for an eager run, so that they must `make_room` for other work."""
        self.check_all: Callable[[], None] = lambda: None
        """It compares all graphs of the step with eager runs, between two micro-batches or two steps."""
        self._steps = 0
        self.pause = 0
        """The number of steps without graphs after they last made room, or 0 if they have never had to."""
        self._end_of_pause = 0

    def end_step(self) -> None:
        self._steps += 1
        self.may_record = self._steps >= self._end_of_pause

    def has_room(self, more: int, may_crowd: bool) -> bool:
        """Return whether a graph of what was rehearsed fits, with so many bytes `more`. Note if it crowds the GPU."""
        if self.recorder is None or self.recorder.has_room(more):
            return self.recorder is not None
        if not may_crowd or self.needed_beside is None:
            return False
        has_room = self.recorder.has_room(more + self.needed_beside, for_eager_run=False)
        self.crowds_gpu |= has_room
        return has_room

    def make_room(self, checking: bool = True) -> None:
        """Drop the graphs if they crowd the GPU. Whenever they have not paid off, they stay away twice as long."""
        if not self.crowds_gpu:
            return
        if checking:
            self.check_all()  # the next save could no longer tell whether they were out of date
        self.drop()
        has_paid_off = self._steps - self._end_of_pause >= STEPS_TO_PAY_OFF
        self.pause = 1 if has_paid_off else max(1, 2 * self.pause)
        self._end_of_pause = self._steps + self.pause
        self.may_record = False

    # Eager code may borrow the graphs' memory. A replay would overwrite any tensor that it leaves there, such as a
    # cache. So `end_loans` comes before the next replay or recording, and drops the graphs if there is such a tensor.

    def may_lend_to(self, borrower: Hashable) -> bool:
        return self.recorder is not None and self.recorder.can_lend and borrower not in self._barred

    def lend_to(self, borrower: Hashable) -> bool:
        """Return whether this borrower may run in the graphs' memory now, and note the loan."""
        if not self.may_lend_to(borrower):
            return False
        self._borrowers.add(borrower)
        self.may_have_moved = True
        return True

    def lending(self, borrower: Hashable) -> AbstractContextManager[None]:
        """Return a context in which eager code takes its memory from the graphs', if this borrower may."""
        return self.recorder.lending() if self.recorder is not None and self.lend_to(borrower) else nullcontext()

    def lending_to_trial(self) -> AbstractContextManager[None]:
        """Return `lending` for a check's own run of the step. The memory would only grow unless the step is a graph."""
        self.make_room(checking=False)
        steps = [replayer for replayer in self.replayers if replayer.runs_training_step]
        return self.lending("trials") if steps and all(replayer.graphs for replayer in steps) else nullcontext()

    def leftovers(self) -> list[torch.Tensor]:
        """Return the memory that borrowers still hold among the graphs'."""
        leftovers = self.recorder.leftovers() if self.recorder is not None and self._borrowers else []
        if not leftovers:
            self._borrowers.clear()
        return leftovers

    def end_loans(self) -> bool:
        """Make it safe to replay and to record. Return whether the graphs had to be dropped for that.

        A borrower that has left a tensor gets no more loans.
        """
        if not self.leftovers():
            return False
        self._barred |= self._borrowers
        self.drop()
        return True

    def follow_moves(self) -> None:
        """Drop the graphs if a weight has been given other memory, as by `parameter.data = ...`.

        None is recorded for the rest of the step. So weights that move in every step do not cost a recording each time.
        """
        self.may_have_moved = False
        addresses = addresses_of(self._weights)
        if addresses == self._addresses:
            return
        self._addresses = addresses
        self.may_record = False
        if any(replayer.graphs for replayer in self.replayers):
            self.drop()
            self.notices.say(
                "A weight has been given other memory, as by `.data = ...`, so the CUDA graphs are dropped. "
                "With copy_() they could stay."
            )

    @contextmanager
    def refusing_moves(self) -> Iterator[None]:
        """Raise at the end if the code inside has given a weight other memory. A replay could not repeat that."""
        before = [weight.detach() for weight in self._weights]  # held, so that no new tensor gets an old address
        yield
        if addresses_of(before) != addresses_of(self._weights):
            raise _UnfitError("it gives a weight other memory, as `.data = ...` does and copy_() does not")

    def drop(self) -> bool:
        """Free their memory, and return False if they had none. Each is recorded again when it is next needed."""
        for replayer in self.replayers:
            replayer.graphs.clear()
        self._borrowers.clear()  # the next graphs get other memory
        self.crowds_gpu = False
        return self.recorder is not None and self.recorder.release()


class Replayer:
    """Calls a function of tensors after seeding, eagerly or as a graph, with the same result."""

    def __init__(self, name: str, owner: Graphs, repeatable: bool = True, training: bool = True) -> None:
        """A `repeatable` function that has failed halfway can be called again."""
        self._name = name
        self._owner = owner
        self._repeatable = repeatable
        self._training = training
        self.runs_training_step = repeatable and training
        self.active = owner.recorder is not None
        """Whether it still tries to use graphs."""
        self.graphs: dict[Hashable, _Graph] = {}
        self._seen: set[_Key] = set()  # the keys that have run eagerly
        self._next_check = 0.0
        self._largest_inputs = 0  # in bytes
        owner.replayers.append(self)

    def run(
        self,
        function: Callable[[Any], Any],
        inputs: Any,
        seed: int,
        key: Any = None,
        state: State = list,
        eagerly: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Any:
        """Seed the generators, and return `function(inputs)`.

        Args:
            key: It stands for all that `function` depends on besides `inputs`.
            state: It lists what `function` changes in place.
            eagerly: It is entered if no graph is replayed, but not for the runs that record or check one.
        """
        if self.active:
            if self._owner.may_have_moved:
                self._owner.end_loans()
                self._owner.follow_moves()
            tensors, shapes = _take_apart(inputs)
            graph = self.graphs.get((key, shapes))
            if graph is None:
                graph = self._new_graph(function, inputs, seed, (key, shapes), state)
            if graph is not None:
                compat.copy_each(graph.tensors, tensors)
                graph.checked = False
                self._replay(graph, seed)
                return graph.copy_outputs()
        self._owner.may_have_moved = True
        while True:
            seeds.reseed(seed, self._owner.device)
            try:
                with eagerly():
                    # It may change its inputs in place before torch refuses one of its ops.
                    may_run_again = self._repeatable and determinism.is_strict()
                    return function(copy_tensors(inputs) if may_run_again else inputs)
            except RuntimeError as error:
                if not (self._repeatable and self._recover_from(error)):
                    raise

    def give_up(self, reason: str) -> None:
        """Run eagerly from now on, and tell the user why."""
        if self.active:
            self._owner.notices.say(f"The {self._name} runs eagerly, not as a CUDA graph: {reason}.")
            self._owner.drop()
        self.active = False

    def check(self, now: bool = False) -> None:
        """Compare the graphs with eager runs again, as often as `CHECK_SHARE` allows."""
        if not self.graphs:
            return
        began = time.monotonic()
        if began < self._next_check and not now:
            return
        self._owner.follow_moves()
        self._owner.may_have_moved = True  # so that the next replay still ends the loans
        # When a check is due depends on the clock, so the random numbers that a script draws next must not show it.
        with seeds.preserved(self._owner.device), self._or_giving_up():
            comparison = None
            for graph in [graph for graph in self.graphs.values() if not graph.checked]:
                comparison = comparison or Comparison(self._copies_to_host(graph))
                graph.checked = self._still_matches(graph, comparison)
                if graph.checked:
                    continue
                if torch.is_deterministic_algorithms_warn_only_enabled():
                    raise _UnfitError("it has an op that is not deterministic, so its replays cannot be checked")
                raise RunError(
                    f"The {self._name}'s CUDA graph no longer matches the eager run: a Python value that it reads has "
                    "changed since it was recorded, so recent steps used the old one. Compute the value from the "
                    "step's step_number argument or keep it in a tensor, or use --no-graphs."
                )
        self._next_check = time.monotonic() + max(1.0, (time.monotonic() - began) / CHECK_SHARE)

    def _still_matches(self, graph: _Graph, comparison: Comparison) -> bool:
        """Compare one graph with an eager run."""

        def eager_run() -> Any:
            with self._owner.lending(self):
                return self._eager(graph, 0)

        comparison.begin(graph.state())
        # The replay comes first, so that it cannot find this eager run's results in the memory that they share.
        replayed = comparison.outcome(partial(self._trial_replay, graph, 0))
        if comparison.gives(replayed, eager_run):
            return True
        self._require_equal_replays(comparison, replayed, graph, 0)
        return False

    def _copies_to_host(self, graph: _Graph) -> bool:
        return self._owner.recorder is not None and self._owner.recorder.copies_to_host(_bytes(graph.state()))

    def _recover_from(self, error: RuntimeError) -> bool:
        """Remove the cause of an eager run's error if that can be done, and return whether to run it again."""
        op = determinism.refused_op(error)
        if op:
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
        """Give up on graphs if the code inside finds the function unfit, or runs out of memory."""
        try:
            yield
        except (_UnfitError, torch.OutOfMemoryError) as error:
            traceback.clear_frames(error.__traceback__)  # they hold the trial's activations
            self.give_up(str(error) if isinstance(error, _UnfitError) else _NO_ROOM)

    def _new_graph(self, function: Any, inputs: Any, seed: int, key: _Key, state: State) -> _Graph | None:
        """Record a graph if this key has run eagerly before. Return None if this call has to run eagerly."""
        size = _bytes(inputs)
        with self._or_giving_up():
            for _, leaf in pytree.leaves(inputs):
                if not isinstance(leaf, (torch.Tensor, *_FIXED)):
                    kind = type(leaf).__name__
                    raise _UnfitError(f"its batch holds a {kind}, and a graph can only be given new tensors")
            if len(self.graphs) >= MAX_GRAPHS or len(self._seen) >= MAX_SHAPES:
                self._owner.notices.say(
                    f"The {self._name} keeps changing its shapes or settings. New ones run eagerly, not as graphs."
                )
            elif self._owner.may_record and self._is_ready(key, size):
                self.graphs[key] = self._record(function, inputs, seed, state)
            elif not self._repeatable and _bytes(state()) > MAX_UPDATE_BYTES:
                self.active = False  # beside the step of so large a model, its few launches take no time
            else:
                self._seen.add(key)
            if self.runs_training_step and key not in self.graphs:
                self._owner.make_room()
            if size > self._largest_inputs:
                # It needs more memory than was left for it. cuDNN would not fail then, but take another algorithm.
                if self._largest_inputs and key not in self.graphs:
                    self._owner.drop()
                self._largest_inputs = size
        return self.graphs.get(key) if self.active else None

    def _is_ready(self, key: _Key, size: int) -> bool:
        """Return whether to record this key, whose inputs have so many bytes. It must have run eagerly before."""
        if self.runs_training_step and self._owner.crowds_gpu:  # an eager run would cost all graphs, so shapes will do
            return any(shapes == key[1] for _, shapes in self._seen)
        waits_for_largest = self.runs_training_step and self._owner.pause and size < self._largest_inputs
        return key in self._seen and not waits_for_largest  # only that one may begin to crowd the GPU again

    def _has_room(self, graph: _Graph, on_host: bool) -> bool:
        owner = self._owner
        copies = 0 if on_host else 3 * _bytes(graph.state())  # a comparison holds two, and needs room to compare
        # A pool that crowds the GPU could not grow, so it begins with the largest batch. Its checks must borrow it.
        may_crowd = owner.crowds_gpu or (self.runs_training_step and _bytes(graph.inputs) >= self._largest_inputs)
        return owner.has_room(copies + 2 * self._largest_inputs, may_crowd and owner.may_lend_to(self))

    def _record(self, function: Callable[[Any], Any], inputs: Any, seed: int, state: State) -> _Graph:
        """Record a graph, and check it against an eager run. The state is left as it was."""
        recorder = self._owner.recorder
        static = copy_tensors(inputs)
        graph = _Graph(function, state, static, pytree.tensors_in(static))
        on_host = self._copies_to_host(graph)
        if recorder is None or not self._has_room(graph, on_host):
            raise _UnfitError(_NO_ROOM)
        comparison = Comparison(on_host)
        comparison.begin(state())
        try:
            seeds.reseed(seed, self._owner.device)
            untouched = seeds.host_state()
            rehearse = partial(recorder.rehearse, partial(self._eager, graph, seed))
            with self._owner.refusing_moves():
                expected = comparison.outcome(partial(rehearse, in_pool=self._owner.lend_to(self)))
                if self._owner.end_loans():  # that has also undone what a rehearsal prepares for the recording
                    expected = comparison.outcome(partial(rehearse, in_pool=False))
            if seeds.host_state() != untouched:
                raise _UnfitError("it draws random numbers on the host")
            if not self._has_room(graph, on_host):
                raise _UnfitError(_NO_ROOM)
            with comparison.undoing():
                # On a copy, as the function may change its inputs in place, and a later check needs them.
                graph.outputs, graph.replay = recorder.record(lambda: function(copy_tensors(static)))
        except (InputError, _UnfitError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a fault of the function's own comes back when it runs eagerly
            traceback.clear_frames(error.__traceback__)
            raise _UnfitError(_first_line(error)) from None
        if self._owner.crowds_gpu and not self._has_room(graph, on_host=True):  # the driver takes some for a graph
            raise _UnfitError(_NO_ROOM)
        graph.output_tensors = pytree.tensors_in(graph.outputs)
        graph.rebuild = pytree.rebuilder(graph.outputs)
        replay = partial(self._trial_replay, graph, seed)
        if comparison.gives(expected, replay):
            return graph
        self._require_equal_replays(comparison, comparison.outcome(replay), graph, seed)
        raise _UnfitError("a replay gave other bits than the eager run")

    def _require_equal_replays(self, comparison: Comparison, replayed: Any, graph: _Graph, seed: int) -> None:
        """Raise if another replay does not give the outcome of the one that has been `replayed`."""
        # Two replays run no Python, so only a kernel can make them differ. torch cannot flag an extension's.
        if comparison.gives(replayed, partial(self._trial_replay, graph, seed)):
            return
        if not torch.is_deterministic_algorithms_warn_only_enabled():  # else it has been said
            self._owner.notices.leave_promise(f"the {self._name} has a kernel that gives other bits each time")
        raise _UnfitError("it is not deterministic, so its replays cannot be checked")

    def _trial_replay(self, graph: _Graph, seed: int) -> Any:
        """Replay for a comparison. That must go on even if an eager run has left tensors in the graphs' memory."""
        with Snapshot(self._owner.leftovers()):
            return self._replay(graph, seed)

    def _replay(self, graph: _Graph, seed: int) -> Any:
        # A graph draws only on its device. After the update, a loop's body draws from the host's generators too.
        if self._repeatable:
            seeds.reseed_device(seed, self._owner.device)
        else:
            seeds.reseed(seed, self._owner.device)
        graph.replay()
        return graph.outputs

    def _eager(self, graph: _Graph, seed: int) -> Any:
        self._owner.may_have_moved = True
        seeds.reseed(seed, self._owner.device)
        return graph.function(copy_tensors(graph.inputs))


def addresses_of(tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, tensors))


def _take_apart(inputs: Any) -> tuple[list[torch.Tensor], Hashable]:
    """Return the inputs' tensors, and all else about the inputs that a graph would freeze."""
    tensors = []
    parts: list[Any] = []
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
    """Return one or more sets of empty tensors like these.

    Small rows, such as metrics, are cut from one block, which is quicker than allocating each.
    """
    are_small = [
        type(tensor) is torch.Tensor and tensor.dim() == 1 and tensor.nbytes <= _SMALL_BYTES for tensor in tensors
    ]
    if not tensors or not all(are_small):
        return [tuple(map(torch.empty_like, tensors))]
    blocks = []
    for tensor in tensors:
        # Each row is aligned as the allocator's blocks are. Kernels may sum in another order if it is not.
        row_bytes = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        blocks.append(tensor.new_empty(_SPARES, row_bytes // tensor.itemsize)[:, : len(tensor)])
    return list(zip(*(block.unbind() for block in blocks), strict=True))


def _bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in pytree.tensors_in(value))


def _first_line(error: Exception) -> str:
    """Return why a capture has failed, in a few words."""
    text = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if "synchronizing" in text:
        return "it waits for the GPU (.item(), a boolean mask, or a copy to or from the host)"
    return text
