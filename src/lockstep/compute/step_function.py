"""Calling the user's step: its arguments, autocast and compilation."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.compute.capturable import avoiding_syncs
from lockstep.compute.denominators import Units, counting
from lockstep.config import Config
from lockstep.errors import InputError

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_COMPILED_SHAPES = 64
_NO_CONTEXT = nullcontext()


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return the precision that a setting means on this device."""
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return torch's autocast for this precision, or a context that does nothing for fp32."""
    dtype = _DTYPES[resolve_precision(precision, device)]
    # The cache of cast weights cannot live in a CUDA graph, and eager steps must give a graph's bits.
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()


class Caller(nn.Module):
    """Runs `function(model, batch)` as a forward pass, so that DDP and FSDP can wrap a step that takes a bare model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


class StepFunction:
    """One of the user's functions that take a model and a batch: a step, a val_step or a batch_loss."""

    def __init__(self, step: Callable[..., Any], config: Config, device: torch.device, name: str = "step") -> None:
        self.name = name
        self.device = device
        self._step = step
        self._precision = resolve_precision(config.precision, device)
        self._on_gpu = device.type == "cuda"
        self._compiles = config.compile
        # It is a tensor, because a CUDA graph would freeze a number.
        self._step_number = torch.zeros((), dtype=torch.int64, device=device) if _wants_number(step, name) else None
        self._keywords = {} if self._step_number is None else {"step_number": self._step_number}
        self.as_given = partial(step, **self._keywords)
        """`as_given(model, batch)` is the user's step, without compilation, and with its scalars as it returns them."""
        self.units: Units | None = None
        self.is_settled = False
        """Whether the split check has decided how the step's scalars are weighted."""
        self.function = self._prepared()
        """`function(model, batch)`. Call it inside `running`."""

    def settle(self, units: Units | None) -> None:
        """From now on, weight scalars by their counts, in these units. With None, weight them by examples."""
        self.is_settled = True
        if units != self.units:
            self.units = units
            self.function = self._prepared()

    def _prepared(self) -> Callable[..., Any]:
        step = self._step if self.units is None else counting(self._step, self.units)
        if self._compiles:
            # Dynamic shapes would make the kernels depend on which shapes a rank happened to see first.
            compat.allow_recompiles(_COMPILED_SHAPES)
            step = torch.compile(step, dynamic=False)
        return partial(step, **self._keywords) if self._keywords else step

    def set_step(self, step: int) -> None:
        """Set the `step_number` that the function is given, if it takes one."""
        if self._step_number is not None:
            self._step_number.fill_(step)

    def running(self) -> AbstractContextManager[Any]:
        """Return the context for one call: autocast, and on a GPU the routes that a CUDA graph can hold."""
        if self._on_gpu:
            return avoiding_syncs(autocast(self._precision, self.device))
        return _NO_CONTEXT if self._precision == "fp32" else autocast(self._precision, self.device)

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        with self.running():
            return self.function(model, batch)


def _wants_number(step: Callable[..., Any], name: str) -> bool:
    """Return whether the step takes `step_number`. Refuse one that cannot be called as a step."""
    if not callable(step):
        raise InputError(f"{name} is a {type(step).__name__}. Give a function: step(model, batch) -> dict.")
    signature = inspect.signature(step)
    extra = {"step_number": 0} if "step_number" in signature.parameters else {}
    try:
        signature.bind("model", "batch", **extra)
    except TypeError:
        raise InputError(f"{name} takes {signature}. It must take (model, batch), and may take step_number.") from None
    return bool(extra)
