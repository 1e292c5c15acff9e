"""Calling the user's step: autocast, compilation and deterministic kernels."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from lockstep import compat
from lockstep.compute.metrics import Outcome, measure
from lockstep.config import Config
from lockstep.errors import InputError

T = TypeVar("T")

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_COMPILED_SHAPES = 64


def resolve_precision(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"


def make_deterministic(threads: int, device: torch.device) -> None:
    torch.set_num_threads(threads)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
    if device.type == "cuda" or threads > 1:
        # Not warn_only: with that, attention keeps its faster backward pass, which is not deterministic.
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def allow_nondeterminism() -> None:
    if torch.are_deterministic_algorithms_enabled():
        warnings.filterwarnings("ignore", ".*(does not have a deterministic impl|defaults to a non-deterministic)")
        torch.use_deterministic_algorithms(True, warn_only=True)


@contextmanager
def keeping_determinism() -> Iterator[None]:
    """Undo an `allow_nondeterminism` inside, so that it does not reach the training that follows."""
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        yield
    finally:
        if torch.is_deterministic_algorithms_warn_only_enabled() and not lenient:
            torch.use_deterministic_algorithms(True)


def tolerating_nondeterminism(work: Callable[[], T], undo: Callable[[], None], leave: Callable[[str], None]) -> T:
    """Run `work`. If an op has no deterministic kernel, say so, allow such ops, and run it again."""
    try:
        return work()
    except RuntimeError as error:
        op, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found or torch.is_deterministic_algorithms_warn_only_enabled():
            raise
    allow_nondeterminism()
    leave(f"{op.splitlines()[-1]} has no deterministic kernel")
    undo()
    return work()


class Caller(nn.Module):
    """Runs `function(model, ...)` as a forward pass, so that DDP and FSDP can wrap a step that gets the bare model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.model, *arguments)


class Forward:
    """`forward(model, batch, size)` gives the loss to back-propagate and the values to report."""

    def __init__(self, step: Callable[..., Any], config: Config, device: torch.device) -> None:
        self.device = device
        self.precision = resolve_precision(config.precision, device)
        self._number = torch.zeros((), dtype=torch.int64, device=device)
        self._extra = {"step_number": self._number} if _wants_number(step) else {}
        self._step = _compiled(step) if config.compile else step

    def set_step(self, done: int) -> None:
        if self._extra:
            self._number.fill_(done)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _DTYPES[self.precision]
        # The cache of cast weights cannot live in a CUDA graph, and eager steps must give a graph's bits.
        return torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else nullcontext()

    def __call__(self, model: nn.Module, batch: Any, size: int) -> tuple[torch.Tensor, Outcome]:
        with self.autocast():
            output = self._step(model, batch, **self._extra)
        return measure(output, size, self.device)


def backward(loss: torch.Tensor, scale: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise InputError(
            'The step\'s "loss" does not depend on any trainable parameter. '
            "Look for .item(), .detach() or torch.no_grad() in the step, and for a model that is wholly frozen."
        )
    try:
        loss.backward(scale)
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise InputError(
            "The step's loss has been back-propagated already. Take backward() out of the step, as Lockstep calls it, "
            "and detach any tensor that one micro-batch hands on to the next."
        ) from None


def _wants_number(step: Callable[..., Any]) -> bool:
    if not callable(step):
        raise InputError(f"step is a {type(step).__name__}. Give a function: step(model, batch) -> dict.")
    try:
        signature = inspect.signature(step)
    except (TypeError, ValueError):
        return False
    extra = {"step_number": 0} if "step_number" in signature.parameters else {}
    try:
        signature.bind("model", "batch", **extra)
    except TypeError:
        raise InputError(f"step takes {signature}. It must take (model, batch), and may take step_number.") from None
    return bool(extra)


def _compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamic shapes would make the kernels depend on which shapes a rank happened to see first.
    compat.allow_recompiles(_COMPILED_SHAPES)
    return torch.compile(step, dynamic=False)
