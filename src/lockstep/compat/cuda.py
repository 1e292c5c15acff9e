"""The private parts of torch's CUDA allocator, streams and libraries."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


def abandon_graph_pool(device: torch.device, pool: Any) -> None:
    """Stop allocating from the pool of a failed capture. torch 2.11 and 2.12 would go on as if it were running."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def hold_graph_pool(device: torch.device, pool: Any) -> None:
    """Make a pool live until `release_graph_pool`, with or without graphs. torch cannot revive one that has ended."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)  # it counts one more user
    torch._C._cuda_endAllocateToPool(device.index, pool)


def release_graph_pool(device: torch.device, pool: Any) -> None:
    torch._C._cuda_releasePool(device.index, pool)


@contextmanager
def allocating_from_pool(device: torch.device, pool: Any) -> Iterator[None]:
    """Take the current stream's new tensors from this pool. `torch.cuda.use_mem_pool` would miss autograd's thread."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
        release_graph_pool(device, pool)


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """Return a tensor of the bytes at this address. It does not own them."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def cublas_workspace_bytes() -> int | None:
    """Return the size of cuBLAS's workspace that is in force. Older versions of torch do not tell."""
    read = getattr(torch.backends.cuda, "cublas_workspace_size", None)
    return None if read is None else read()


def set_cublas_workspace(size: int) -> None:
    """Give cuBLAS workspaces of so many bytes from now on, if torch can."""
    if cublas_workspace_bytes() not in (None, size):
        torch.backends.cuda.cublas_workspace_size(size)
        free_cublas_workspaces()


def current_stream_id(like: torch.Tensor) -> int:
    """Return a number for the current stream of that tensor's device, or 0 on a CPU.

    `torch.cuda.current_stream` is too slow to call for every parameter.
    """
    return torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0
