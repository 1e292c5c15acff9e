"""Replacing single kernels in torch's dispatcher. Other operators cost no more for it."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lockstep.compat.patching import replaced

# Each GPU has its own thread for backward passes. One must not restore the state that another has switched off.
_switching = threading.RLock()


@contextmanager
def replacing_kernels(functions: Mapping[str, Callable[..., Any]], device_key: str) -> Iterator[None]:
    """Call `function(torch's kernel, *arguments)` in place of each named operator's kernel for "CUDA" or "CPU"."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, function in functions.items():
                kernel = partial(_call, function, torch.library.get_kernel(f"aten::{name}", device_key))
                library.impl(name, kernel, device_key, with_keyset=True, allow_override=True)
        yield


@torch._disable_dynamo
def _call(function: Callable[..., Any], torch_kernel: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    # What a kernel does inside is as hidden from the compiler, autocast and the user's modes as it is for torch's own.
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return function(partial(torch_kernel.call_boxed, keys), *arguments, **options)


@contextmanager
def unchecked_determinism() -> Iterator[None]:
    """Let torch run a kernel that it would refuse, for a call that is known to be deterministic.

    The switch is the whole process's, so put nothing else inside.
    """
    with _switching:
        is_on = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        # The public function would also change the compiler's settings.
        torch._C._set_deterministic_algorithms(False)
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(is_on, warn_only=warn_only)


@contextmanager
def without_slow_decompositions() -> Iterator[None]:
    """Make linear resizing and `max_pool3d` with indices call their usual kernels.

    In deterministic mode `torch.nn.functional` builds these from indexing, for the sake of its backward pass.
    That takes several times the memory, and sorts every value of the result.
    """
    from torch._decomp import decompositions

    usual: dict[str, Callable[..., Any]] = {
        "_upsample_linear_vec": _resize_linearly,
        "max_pool3d_with_indices": torch._C._nn.max_pool3d_with_indices,
    }
    with ExitStack() as stack:
        for name, function in usual.items():
            if hasattr(decompositions, name):  # older versions have none for pooling
                stack.enter_context(replaced(decompositions, name, _if_eager(function, getattr(decompositions, name))))
        yield


def _resize_linearly(input: torch.Tensor, *options: Any) -> torch.Tensor:
    resize = torch._C._nn.upsample_bilinear2d if input.ndim == 4 else torch._C._nn.upsample_trilinear3d
    return resize(input, *options)


def _if_eager(function: Callable[..., Any], decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Leave the decomposition to the compiler, whose cache on disk could not tell the two apart."""
    from torch._subclasses.fake_tensor import is_fake

    def choose(input: torch.Tensor, *options: Any) -> Any:
        is_eager = not torch.compiler.is_compiling() and not is_fake(input)
        return (function if is_eager and input.is_floating_point() else decomposition)(input, *options)

    return choose


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    """Return the layout that torch's kernels take this tensor to have."""
    return torch._prims_common.suggest_memory_format(tensor)
