"""What a LightningModule overrides, which attributes its methods use, and whether those have changed. Pure."""

import dis
import inspect
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep import compat
from lockstep.errors import InputError

_LIBRARIES = ("lightning", "pytorch_lightning", "torch")
_ON_THE_GRADIENT = (
    "To clip, set clip_grad_norm, which also logs the norm. For other work on the whole gradient, call "
    "optimizer.register_step_pre_hook in configure_optimizers."
)
_UNSUPPORTED = {
    **dict.fromkeys(
        ("backward", "on_before_backward", "on_after_backward", "on_before_optimizer_step"), _ON_THE_GRADIENT
    ),
    "configure_gradient_clipping": _ON_THE_GRADIENT,
    "optimizer_step": 'For a warm-up, return a scheduler with "interval": "step". Do the rest in on_train_batch_end.',
    "optimizer_zero_grad": "Remove it: Lockstep clears the gradients.",
    "on_validation_model_zero_grad": "Remove it: Lockstep clears the gradients.",
    "on_before_zero_grad": "Move its work to on_train_batch_end.",
    "on_validation_model_eval": "Set the modes in on_validation_start.",
    "on_validation_model_train": "Remove it: each layer gets back the mode that it had.",
    "configure_sharded_model": "Rename it to configure_model.",
    "configure_callbacks": "Use best_metric, patience and ema in Config, or the body of a loop over trainer.steps().",
    **dict.fromkeys(("training_step_end", "validation_step_end"), "Lightning 2 has none. Do its work in the step."),
    "training_epoch_end": "Lightning 2 has none. Append the outputs to a list, and read it in on_train_epoch_end.",
    "validation_epoch_end": "Lightning 2 has none. Append them to a list, and read it in on_validation_epoch_end.",
}
_PHASES = "Give a lockstep.Trainer phases=, with a lockstep.Phase for each optimizer whose step returns its loss."
_MARK_DEPTH = 4
_MARK_WIDTH = 64  # the items at a container's end that a mark covers


def is_a(thing: Any, name: str) -> bool:
    """Return whether it is of Lightning's class of this name. Each of Lightning's two packages has its own."""
    return any(kind.__name__ == name and _is_library(kind) for kind in type(thing).__mro__)


def overrides(thing: Any, name: str) -> bool:
    """Return whether it has a method of this name that is the user's, and not Lightning's."""
    method = getattr(thing, name, None)
    return callable(method) and not _is_library(method)


def _is_library(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


def check(module: Any) -> None:
    """Refuse what a step made of micro-batches cannot honour."""
    kind = type(module).__name__
    if not is_a(module, "LightningModule"):
        raise InputError(f"make_module returned a {kind}. Return a LightningModule, or use lockstep.Trainer.")
    for name in ("training_step", "configure_optimizers"):
        if not overrides(module, name):
            raise InputError(f"{kind} has no {name}. Give it one.")
    parameters = inspect.signature(module.training_step).parameters
    if not module.automatic_optimization or "optimizer_idx" in parameters:
        cause = "takes optimizer_idx" if module.automatic_optimization else "sets automatic_optimization = False"
        raise InputError(
            f"{kind} {cause}, but manual optimization is not supported: Lockstep steps the optimizers itself, once "
            f"all micro-batches have run. {_PHASES}"
        )
    for name in ("dataloader_iter", "hiddens"):
        if name in parameters:
            raise InputError(f"{kind}.training_step takes {name}. Have it take (batch, batch_idx).")
    for name, fix in _UNSUPPORTED.items():
        if overrides(module, name):
            raise InputError(f"{kind} overrides {name}, which Lockstep cannot call. {fix}")


def call_with_as_many(method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method with as many arguments as it takes. A step may leave out batch_idx, and a hook dataloader_idx."""
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return method(*arguments)
    count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    return method(*arguments[:count])


def attributes_used(
    module: Any, methods: Iterable[str], reading: bool = True, writing: bool = True, keys: bool = False
) -> set[str]:
    """Return the attribute names in these methods of the user's, and in the other methods that they name.

    With `keys`, every string in them counts too, as in `self.hparams["decay"]`.
    """
    found = set()
    waiting = list(methods)
    seen = set()
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        for instruction in _instructions_of_method(module, name):
            is_key = instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)
            is_read = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            is_write = instruction.opname == "STORE_ATTR"
            if (reading and is_read) or (writing and is_write) or (keys and is_key):
                found.add(instruction.argval)
            if is_read or is_write:  # it may be a method or a property
                waiting.append(instruction.argval)
    return found


def reads_argument(method: Any, position: int) -> bool:
    """Return whether a method uses the argument at this position, or a later one."""
    parameters = list(inspect.signature(method).parameters.values())
    names = {parameter.name for parameter in parameters[position:]}
    names |= {parameter.name for parameter in parameters if parameter.kind is parameter.VAR_POSITIONAL}
    for instruction in _instructions(method):
        # From Python 3.13 on, one instruction may load two variables.
        loaded = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        if instruction.opname.startswith("LOAD_") and names & set(loaded):
            return True
    return False


def _instructions_of_method(thing: Any, name: str) -> Iterator[dis.Instruction]:
    """Yield the instructions of a method or a property, in each of the user's classes that defines it."""
    for kind in type(thing).__mro__:
        if not _is_library(kind):
            member = vars(kind).get(name)
            yield from _instructions(getattr(member, "fget", member))


def _instructions(function: Any) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of the functions and comprehensions inside it."""
    code = function if isinstance(function, CodeType) else getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


class _Same:
    """Equal for one object. It holds that object, so that no other can get its id."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


def mark(value: Any, depth: int = _MARK_DEPTH) -> Any:
    """Return something that differs once this value is replaced or changed. Of a long container, it sees the end."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    inside: Any = None
    if isinstance(value, torch.Tensor):
        inside = compat.version(value)
    elif isinstance(value, np.ndarray):
        inside = zlib.crc32(value.tobytes()) if value.nbytes < 2**24 else None
    elif depth == 0 or isinstance(value, nn.Module | ModuleType | type) or inspect.isroutine(value):
        pass
    elif isinstance(value, list | tuple | deque | dict):
        last = islice(reversed(value.values() if isinstance(value, dict) else value), _MARK_WIDTH)
        inside = len(value), [mark(item, depth - 1) for item in last]
    elif isinstance(value, set):
        inside = len(value)
    elif not _is_library(type(value)) or isinstance(value, torch.utils.data.Dataset | torch.utils.data.Sampler):
        inside = [mark(item, depth - 1) for item in getattr(value, "__dict__", {}).values()]
    return _Same(value), inside


def marks(table: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: mark(table[name]) for name in names if name in table}


def changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the names whose marks are new or differ."""
    return sorted(name for name in now if before.get(name) != now[name])
