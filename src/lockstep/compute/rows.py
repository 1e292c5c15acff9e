"""The outputs of a step that works with a `batch_loss`: tensors with one row for each example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lockstep import pytree
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Replayer
from lockstep.compute.micro_batch import Runner, Slot
from lockstep.compute.step_function import StepFunction
from lockstep.errors import InputError


class RowsRunner(Runner):
    """A runner whose `run` returns the step's rows, and back-propagates nothing."""

    def __init__(self, model: nn.Module, step: StepFunction, buffers: Buffers, replayer: Replayer) -> None:
        super().__init__(model, step, buffers, None, replayer)

    def _use(self, output: Any, size: int, slot: Slot, extra: Any) -> Any:
        check_rows(output, size)
        return pytree.map_tensors(lambda rows: rows.detach().clone(memory_format=torch.contiguous_format), output)


def check_rows(output: Any, size: int) -> None:
    """Refuse an output unless each part of it is a tensor with `size` rows."""
    for path, leaf in pytree.leaves(output) or [((), output)]:
        if not isinstance(leaf, torch.Tensor) or leaf.shape[:1] != (size,):
            got = f"has the shape {tuple(leaf.shape)}" if torch.is_tensor(leaf) else f"is a {type(leaf).__name__}"
            raise InputError(
                f"With batch_loss, the step must return tensors with one row for each example, but {_name(path)} {got} "
                f"for {size} examples. Stack several views as (examples, views, ...), and read a parameter such as a "
                "temperature in batch_loss, which gets the model."
            )


def check_alike(outputs: Sequence[Any]) -> None:
    """Refuse micro-batches' outputs that cannot be joined."""
    first, *others = map(_row_formats, outputs)
    for other in others:
        if list(other.items()) != list(first.items()):
            path = next((path for path in first | other if first.get(path) != other.get(path)), ())
            raise InputError(
                f"With batch_loss, all micro-batches must give rows of one shape and type, but {_name(path)} differs "
                "between two of them. Pool it in the step, or pad it to a fixed length."
            )


def _row_formats(output: Any) -> dict[tuple[Any, ...], Any]:
    return {path: (rows.shape[1:], rows.dtype) for path, rows in pytree.leaves(output)}


def join_rows(outputs: Sequence[Any]) -> Any:
    """Return the micro-batches' outputs as one, with each tensor's rows concatenated."""
    columns = zip(*map(pytree.tensors_in, outputs), strict=True)
    return pytree.map_tensors(lambda _: torch.cat(next(columns)), outputs[0])


def _name(path: tuple[Any, ...]) -> str:
    return "its output" + "".join(f"[{key!r}]" for key in path)
