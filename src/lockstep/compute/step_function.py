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


def resolve_precision(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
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
    def __init__(self, step: Callable[..., Any], config: Config, device: torch.device, name: str = "step") -> None:
        self.name, self.device, self._precision = name, device, resolve_precision(config.precision, device)
        self._on_gpu = device.type == "cuda"
        self._number = torch.zeros((), dtype=torch.int64, device=device) if _wants_number(step, name) else None
        self._step = step
        self._compiles = config.compile
        self._more = {} if self._number is None else {"step_number": self._number}
        self.as_given = partial(step, **self._more)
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
        return partial(step, **self._more) if self._more else step

    def set_step(self, step: int) -> None:
        if self._number is not None:
            self._number.fill_(step)

    def running(self) -> AbstractContextManager[Any]:
        context = autocast(self._precision, self.device)
        return avoiding_syncs(context) if self._on_gpu else context

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        with self.running():
            return self.function(model, batch)


def _wants_number(step: Callable[..., Any], name: str) -> bool:
    if not callable(step):
        raise InputError(f"{name} is a {type(step).__name__}. Give a function: step(model, batch) -> dict.")
    signature = inspect.signature(step)
    extra = {"step_number": 0} if "step_number" in signature.parameters else {}
    try:
        signature.bind("model", "batch", **extra)
    except TypeError:
        raise InputError(f"{name} takes {signature}. It must take (model, batch), and may take step_number.") from None
    return bool(extra)
