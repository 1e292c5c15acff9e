"""What torch keeps private about a module: its tables of parameters, buffers and hooks, and the compiler's limits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

# The name of an attribute that `treat_as_persistent` gives a module. A checkpoint keeps it like any other attribute.
_RUNNING_BUFFERS = "_lockstep_running_buffers"


def buffer_slots(model: nn.Module, recurse: bool = True) -> list[tuple[dict[str, Any], str]]:
    """Return where each buffer that holds state is kept: its module's table of buffers, and its name there."""
    slots = []
    for module in model.modules() if recurse else [model]:
        for name, buffer in module._buffers.items():
            is_persistent = name not in module._non_persistent_buffers_set
            if buffer is not None and (is_persistent or name in vars(module).get(_RUNNING_BUFFERS, ())):
                slots.append((module._buffers, name))
    return slots


def treat_as_persistent(module: nn.Module, buffer: str) -> None:
    """Have `buffer_slots` list a buffer that is not persistent. It stays out of the state dict."""
    names = {*vars(module).get(_RUNNING_BUFFERS, ()), buffer}
    vars(module)[_RUNNING_BUFFERS] = tuple(sorted(names))


def unsaved_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the buffers that are not persistent, of this module and not of its children."""
    return {name: buffer for name, buffer in module._buffers.items() if name in module._non_persistent_buffers_set}


def empty_buffers(module: nn.Module) -> list[str]:
    """Return the names of the module's buffers that are registered as None."""
    return [name for name, buffer in module._buffers.items() if buffer is None]


def table_of(module: nn.Module, name: str) -> Any:
    """Return the dict in which a module keeps a buffer or a plain attribute of this name."""
    return module._buffers if name in module._buffers else vars(module)


def attributes_with(module: Any, stand_in: Callable[[torch.Tensor, bool], torch.Tensor]) -> dict[str, Any]:
    """Return a copy of a module's `__dict__`, with `stand_in(tensor, is_parameter)` for its parameters and buffers.

    Buffers that hold no state stay as they are.
    """
    parameters = {
        name: None if parameter is None else stand_in(parameter, True) for name, parameter in module._parameters.items()
    }
    buffers = {name: stand_in(table[name], False) for table, name in buffer_slots(module, recurse=False)}
    return vars(module) | {"_parameters": parameters, "_buffers": module._buffers | buffers}


def take_attributes(module: Any, attributes: dict[str, Any]) -> None:
    """Give a module the contents of a dict from `attributes_with`, except for the parameters."""
    vars(module).update(attributes | {"_parameters": module._parameters, "_buffers": module._buffers})
    module._buffers.update(attributes["_buffers"])


def has_gradient_hooks(modules: Sequence[nn.Module], parameters: Sequence[torch.Tensor]) -> bool:
    """Return whether a hook runs once `.grad` has been set: a module's backward hook, or a post-accumulate hook."""
    if nn.modules.module._global_backward_hooks or any(module._backward_hooks for module in modules):
        return True
    return any(parameter._post_accumulate_grad_hooks for parameter in parameters)


def allow_recompiles(count: int) -> None:
    """Let torch.compile make at least this many versions of one function, before it falls back to eager code."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(count, torch._dynamo.config.recompile_limit)
