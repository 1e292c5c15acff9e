"""Recording each operator that runs: a digest of its outputs, its arguments, its place, and what it has read.

What an operator has read is followed through memory: each storage has a list of the values that were written to it. So
a view needs no entry of its own, and a write through a view is seen by whatever reads the base.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lockstep import compat, pytree
from lockstep.replay import digests
from lockstep.replay.places import Stack
from lockstep.replay.trace import Digest, Graph, Place, Value

_ALLOCATING = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_OVERWRITING = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_"}
_RUNNING_STATISTICS = ("running_mean", "running_var")  # BatchNorm's operators write to them without declaring it
_PLAIN = (bool, int, float, complex, str, torch.dtype, type(None))


class Recorder:
    """Builds one rank's `Graph`. Set `micro_batch` and `stage` to say what is about to run."""

    def __init__(self, model: nn.Module, rank: int) -> None:
        self.graph = Graph([], [], [])
        self.micro_batch: int | None = None
        self.stage = "forward"
        self._rank = rank
        self._stack = Stack(model)
        self._written = WeakIdKeyDictionary()  # for each storage, the positions of the values in it
        self._read_from_outside = WeakIdKeyDictionary()  # for each other storage, a position for each view of it
        self._forward_places: dict[int, Place] = {}  # by the number of an autograd node
        self._is_paused = False

    def recording(self) -> AbstractContextManager[Any]:
        return compat.AroundOperators(self._run)

    def unrecorded(self, work: Callable[[], Any]) -> Any:
        """Return `work()`, whose operators are no part of the step."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            return work()
        finally:
            self._is_paused = was_paused

    def add_given(self, name: str, tensor: torch.Tensor, digest: Digest) -> None:
        """Add a parameter, a buffer or another tensor that the step starts from, so that it has a name."""
        self._note_write(tensor, self._add("weight", name, digest, Place()))

    def add_data(self, batch: Any, size: int) -> None:
        """Add the parts of a micro-batch, as they were read."""
        place = Place(self.micro_batch)
        for path, leaf in pytree.leaves(batch):
            name = "batch" + "".join(f"[{key!r}]" for key in path)
            if isinstance(leaf, torch.Tensor):
                rows = digests.of_rows(leaf) if leaf.shape[:1] == (size,) else []
                self._note_write(leaf, self._add("data", name, digests.of_tensor(leaf), place, rows=rows))
            elif isinstance(leaf, _PLAIN):
                self._add("data", name, digests.of_text(repr(leaf)), place, rows=[digests.shortened(repr(leaf))])
            elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                self._add("data", name, digests.of_tensor(torch.from_numpy(leaf.copy())), place)

    def add_results(self, tensors: Iterable[torch.Tensor | None]) -> None:
        """Mark tensors as what the step has given."""
        for tensor in tensors:
            if tensor is not None:
                self.graph.results.extend(self._written.get(_memory_of(tensor), ()))

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator, and record it."""
        call = None if self._is_paused else compat.describe_call(operator, args, kwargs)
        if call is None:
            return operator(*args, **kwargs)
        place = self._place()
        name = call.name.rpartition(".")[2]
        if name in _ALLOCATING or call.changes_only_shape or (call.is_view and name != "lift_fresh"):
            return operator(*args, **kwargs)
        if call.name.startswith("c10d."):  # its result comes later, and from other ranks
            for tensor in pytree.tensors_in(args):
                self._written.pop(_memory_of(tensor), None)
            return operator(*args, **kwargs)

        targets = list(call.written)
        if call.arguments.get("training"):
            targets += [key for key in _RUNNING_STATISTICS if key in call.arguments and place.stage != "backward"]
        overwritten = call.written if name in _OVERWRITING or call.is_random else call.outs
        read = pytree.tensors_in([value for key, value in call.arguments.items() if key not in overwritten])
        inputs = list(dict.fromkeys(position for tensor in read for position in self._sources(tensor, place)))
        arguments = {key: _as_text(value) for key, value in call.arguments.items()}
        place = self._in_micro_batch(place, inputs)
        if place.stage != "backward":
            number = compat.newest_autograd_node()
            if self._forward_places[number][1:] == place[1:]:
                self._forward_places[number] = place

        result = operator(*args, **kwargs)

        def add_output(tensor: torch.Tensor) -> int:
            digest = digests.of_tensor(tensor)
            position = self._add("output", call.name, digest, place, inputs, arguments, call.is_random)
            self._note_write(tensor, position)
            return position

        given = {id(_memory_of(tensor)) for tensor in pytree.tensors_in(list(call.arguments.values()))}
        new = [tensor for tensor in pytree.tensors_in(result) if id(_memory_of(tensor)) not in given]
        new = [tensor for tensor in new if not tensor.is_meta]
        if new and isinstance(result, tuple) and place.stage != "backward":
            # The others are mostly notes for the backward pass, and may hold memory that was never written.
            position = add_output(new[0])
            for tensor in new[1:]:
                self._note_write(tensor, position)
            new = []
        for tensor in (*new, *pytree.tensors_in([call.arguments[key] for key in dict.fromkeys(targets)])):
            add_output(tensor)
        if isinstance(result, bool | int | float):
            self.graph.read_by_python.extend(inputs)
        return result

    def _place(self) -> Place:
        """Return where the running operator is. In the backward pass, that is mostly where its forward one was."""
        here = self._stack.place()
        node = compat.running_autograd_node()
        if node is None:
            place = here._replace(micro_batch=self.micro_batch, stage=self.stage)
            self._forward_places.setdefault(compat.newest_autograd_node(), place)
            return place
        forward = self._forward_places.get(node, Place(self.micro_batch))._replace(stage="backward")
        if not here.source:
            return forward
        module = here.module or forward.module
        return Place(forward.micro_batch, "backward", module, here.source, here.library, forward.source)

    def _in_micro_batch(self, place: Place, inputs: list[int]) -> Place:
        """Give a place the micro-batch of its inputs. With sync_batchnorm, several take turns."""
        numbers = {self.graph.values[position].place.micro_batch for position in inputs} - {None}
        return place._replace(micro_batch=numbers.pop()) if len(numbers) == 1 else place

    def _sources(self, tensor: torch.Tensor, place: Place) -> list[int]:
        """Return the positions of the values that a tensor holds. One that no operator has made is added now."""
        memory = _memory_of(tensor)
        if memory in self._written or tensor.is_meta:
            return self._written.get(memory, [])
        views = self._read_from_outside.setdefault(memory, {})
        view = _as_text(tensor)
        if view not in views:
            views[view] = self._add("outside", "", digests.of_tensor(tensor), place)
        return [views[view]]

    def _note_write(self, tensor: torch.Tensor, position: int) -> None:
        memory = _memory_of(tensor)
        fills_it = memory is tensor or tensor.nbytes >= memory.nbytes()
        earlier = self._written.get(memory, []) or self._read_from_outside.pop(memory, {}).values()
        self._written[memory] = [position] if fills_it else [*earlier, position]

    def _add(
        self,
        kind: Any,
        name: str,
        digest: Digest,
        place: Place,
        inputs: list[int] | None = None,
        arguments: dict[str, str] | None = None,
        is_random: bool = False,
        rows: list[str] | None = None,
    ) -> int:
        value = Value(kind, name, digest, self._rank, place, inputs or [], arguments or {}, is_random, rows or [])
        self.graph.values.append(value)
        return len(self.graph.values) - 1


def join(graphs: Iterable[Graph]) -> Graph:
    """Return the ranks' graphs as one."""
    joined = Graph([], [], [])
    for graph in graphs:
        before = len(joined.values)
        joined.results.extend(before + position for position in graph.results)
        joined.read_by_python.extend(before + position for position in graph.read_by_python)
        for value in graph.values:
            joined.values.append(value._replace(inputs=[before + position for position in value.inputs]))
    return joined


def _memory_of(tensor: torch.Tensor) -> Any:
    """Return what a tensor shares with its views. A sparse one has no storage, and stands for itself."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _as_text(argument: Any) -> str:
    """Return an argument as it is compared and shown. Devices and layouts are left out, as they change no result."""
    if isinstance(argument, torch.Tensor):
        if argument.layout != torch.strided or argument.is_nested:
            return "a tensor"
        steps = [stride for stride, length in zip(argument.stride(), argument.shape, strict=True) if length > 1]
        strides = "" if argument.is_contiguous() else f" with the strides {steps}"
        offset = f" from offset {argument.storage_offset()}" if argument.storage_offset() else ""
        return f"a tensor of shape {list(argument.shape)}{strides}{offset}"
    if isinstance(argument, list | tuple):
        return digests.shortened(f"[{', '.join(map(_as_text, argument))}]")
    if isinstance(argument, torch.Generator):
        return "a generator"
    return digests.shortened(repr(argument)) if isinstance(argument, _PLAIN) else ""
