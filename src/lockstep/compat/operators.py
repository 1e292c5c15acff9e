"""Watching the operators that torch dispatches, and the autograd nodes that they belong to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class AroundOperators(TorchDispatchMode):
    """Inside this mode, `around(operator, args, kwargs)` is called in the place of each operator."""

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(func, args, kwargs or {})


class OperatorCall(NamedTuple):
    name: str  # such as aten.addmm
    arguments: dict[str, Any]  # by name, with the defaults
    written: list[str]  # the names of those that it changes
    outs: list[str]  # of those, the ones that are only there to take its result
    is_view: bool
    changes_only_shape: bool  # as unsqueeze_ does
    is_random: bool


def describe_call(operator: Any, args: Any, kwargs: dict[str, Any]) -> OperatorCall | None:
    """Return what an operator's schema says of a call. A higher-order operator, such as `cond`, has none."""
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    declared = operator._schema.arguments
    arguments = {}
    for position, argument in enumerate(declared):
        default = kwargs.get(argument.name, argument.default_value)
        arguments[argument.name] = args[position] if position < len(args) else default
    written = [argument for argument in declared if argument.alias_info is not None and argument.alias_info.is_write]
    # Attention and recurrent layers carry the tag even if their dropout is off.
    has_no_dropout = 0 in (arguments.get("dropout_p"), arguments.get("dropout"))
    return OperatorCall(
        str(operator.overloadpacket),
        arguments,
        [argument.name for argument in written],
        [argument.name for argument in written if argument.is_out],
        operator.is_view,
        torch.Tag.inplace_view in operator.tags,
        torch.Tag.nondeterministic_seeded in operator.tags and not has_no_dropout,
    )


def newest_autograd_node() -> int:
    """Return the number of the last node that this thread has made. An operator's is made before it is dispatched."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    """Return the number of the node that the backward pass is in, or None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
