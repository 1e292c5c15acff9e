"""Keeping other libraries off the slow or large routes that they take for the sake of determinism or of a graph."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch

from lockstep import compat
from lockstep.compute.operators import recurrent, regions

LONG_SEQUENCE = 1024
"""From so many tokens on, flash attention counts for more than a CUDA graph."""


@compat.overlapping
@contextmanager
def with_the_same_values() -> Iterator[None]:
    """Make the changes that leave a right job's bits as they are."""
    with compat.once_imported("torchmetrics.utilities.data", _counting_by_sorting), recurrent.weights_in_place():
        yield


@contextmanager
def with_other_kernels() -> Iterator[None]:
    """Make the changes that give a job on a GPU other bits."""
    with ExitStack() as stack:
        stack.enter_context(recurrent.with_torch_dropout())
        stack.enter_context(compat.once_imported("torchvision.ops.roi_align", _aligning_in_pieces))
        for name in ("transformers.masking_utils", "transformers.modeling_attn_mask_utils"):
            stack.enter_context(compat.once_imported(name, _looking_at_long_masks))
        yield


# torchmetrics


def _counting_by_sorting(module: ModuleType) -> AbstractContextManager[None]:
    """In deterministic mode torchmetrics would compare each value with each bin, all at once."""
    counter = getattr(module, "_bincount", None)
    if counter is None or counter.__code__.co_varnames[: counter.__code__.co_argcount] != ("x", "minlength"):
        return nullcontext()
    return compat.replacing_code(counter, _bincount)  # a dozen of its modules hold the function under their own names


def _bincount(x: torch.Tensor, minlength: int | None = None) -> torch.Tensor:
    """Count the values from 0 to `minlength` - 1. It runs among torchmetrics' globals, so it may only use `torch`."""
    if minlength is None:
        minlength = len(torch.unique(x))
    edges = torch.arange(minlength + 1, device=x.device)
    return torch.searchsorted(x.flatten().long().sort().values, edges).diff()


# torchvision


def _aligning_in_pieces(module: ModuleType) -> AbstractContextManager[None]:
    has_kernel = hasattr(module, "_roi_align") and hasattr(torch.ops.torchvision, "roi_align")
    return (
        compat.replaced(module, "_roi_align", torch.compiler.disable(regions.roi_align))
        if has_kernel
        else nullcontext()
    )


# transformers


def _looking_at_long_masks(module: ModuleType) -> AbstractContextManager[None]:
    """Let transformers find out that a long sequence needs no attention mask, though that waits for the GPU.

    For a short one it does not look, and so the step can be a graph. Only shapes decide, so every rank does the same.
    """
    if not hasattr(module, "is_tracing"):
        return nullcontext()
    return compat.replaced(module, "is_tracing", partial(_must_not_look, module.is_tracing))


def _must_not_look(is_tracing: Callable[..., bool], tensor: Any = None) -> bool:
    """`tensor` is a mask or the embeddings, with the tokens on its second axis."""
    if torch.compiler.is_compiling() or not torch.is_tensor(tensor):
        return is_tracing(tensor)
    if tensor.dim() < 2 or tensor.shape[1] < LONG_SEQUENCE:
        return is_tracing(tensor)
    with compat.transformers_as_in_a_capture(torch.cuda.is_current_stream_capturing()):
        return is_tracing(tensor)
