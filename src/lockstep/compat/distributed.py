"""Sharded tensors, and the private parts of DDP, FSDP and the collectives."""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

_BROADCAST_BUCKET_BYTES = 2**25


def is_sharded(tensor: torch.Tensor) -> bool:
    """Return whether this is a DTensor. That module is slow to import, so it is not imported just to ask."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a tensor, which shares its memory. That is all of a tensor that is not sharded."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def has_storage(tensor: torch.Tensor) -> bool:
    """Return False for a tensor with no memory of its own, such as one that `torch.func` has left behind."""
    return torch._C._has_storage(tensor)


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors which share their memory, be they sharded or not."""
    plain = local(tensor)
    return plain.untyped_storage()._cdata if has_storage(plain) else id(plain)


def whole(tensor: Any) -> torch.Tensor:
    """Return all of a tensor. For a sharded one, every rank must call this."""
    if not is_sharded(tensor):
        return tensor
    if not tensor.placements[0].is_shard(0):
        return tensor.full_tensor()
    # For rows, full_tensor() takes a collective that crashes on gloo with CUDA tensors, as when ranks share a GPU.
    mesh = tensor.device_mesh
    local_rows = local(tensor)
    gathered = local_rows.new_zeros(mesh.size(), _rows_per_rank(tensor), *local_rows.shape[1:])
    padded = gathered[0].clone()
    padded[: len(local_rows)] = local_rows
    torch.distributed.all_gather(list(gathered), padded, group=mesh.get_group())
    return gathered.flatten(0, 1)[: len(tensor)]


def rows_of(parameter: Any) -> slice:
    """Return which rows of a sharded parameter this rank holds."""
    rows = parameter.shape[0]
    start = parameter.device_mesh.get_local_rank() * _rows_per_rank(parameter)
    stop = start + _rows_per_rank(parameter)
    return slice(min(rows, start), min(rows, stop))


def _rows_per_rank(sharded: Any) -> int:
    """Return how many rows the first rank holds. The last ranks may hold fewer."""
    return -(-sharded.shape[0] // sharded.device_mesh.size())


def rows_by_rank(tensors: Sequence[torch.Tensor], ranks: int) -> torch.Tensor:
    """Return a matrix whose line r has rank r's rows of all the tensors, padded to the same length for every rank."""
    return torch._chunk_cat(list(tensors), 0, ranks)


def sharded_like(parameter: Any, rows: torch.Tensor, copy: bool = True) -> torch.Tensor:
    """Return a tensor that is sharded as the parameter is, made from this rank's rows."""
    from torch.distributed.tensor import DTensor

    local_rows = rows.to(local(parameter).device, copy=copy)
    return DTensor.from_local(
        local_rows, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def all_gather_in_place(vector: torch.Tensor, local_shard: torch.Tensor, group: Any) -> None:
    """Fill the vector with every rank's shard. The collective has a new name in later versions of torch."""
    gather = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    gather(vector, local_shard, group=group)


def broadcast_each(tensors: Sequence[torch.Tensor], source: int, group: Any) -> None:
    """Broadcast the tensors from the source rank. Small ones travel together, as DDP sends its first weights."""
    views = []
    for tensor in tensors:
        # torch fails on a lone tensor whose strides are channels-last, so each is viewed in the order of its memory.
        view = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        views.append(view.view(-1) if view.is_contiguous() else view)
    if views:
        torch.distributed._broadcast_coalesced(group, views, _BROADCAST_BUCKET_BYTES, source)


def wrap_in_ddp(module: torch.nn.Module, **options: Any) -> torch.nn.parallel.DistributedDataParallel:
    """Return the module in a DDP wrapper that sends only gradients, and leaves the weights and the buffers to us."""
    wrapper_class = torch.nn.parallel.DistributedDataParallel
    # The switch for buffers has a new name in later versions of torch.
    has_new_name = "forward_sync_buffers" in inspect.signature(wrapper_class).parameters
    options["forward_sync_buffers" if has_new_name else "broadcast_buffers"] = False
    ddp = wrapper_class(module, init_sync=False, **options)
    # Neither warning is about a choice of the user's. The second is about dimensions of size 1, whose strides mean
    # nothing.
    warnings.filterwarnings("ignore", "find_unused_parameters=True was specified|Grad strides do not match bucket")
    ddp._post_forward = partial(_with_python_warnings, ddp._post_forward)  # type: ignore[method-assign]
    return ddp


def _with_python_warnings(function: Callable[[Any], Any], argument: Any) -> Any:
    """Return `function(argument)`, called in such a way that Python's warning filters apply to it.

    DDP's C++ code prints its warnings itself, unless it is called from inside one of torch's functions.
    """
    results = []

    def call(element: float) -> float:
        results.append(function(argument))
        return element

    torch.empty(1, device="cpu").apply_(call)
    return results[0]


def remove_ddp_hooks(wrapper: Any) -> None:
    """Take DDP's hooks off the parameters, so that a later backward pass sends nothing."""
    wrapper._remove_autograd_hooks()


def reset_fsdp(root: Any) -> None:
    """Free all gathered weights, and forget any pass that has not ended."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        root._get_fsdp_state()._root_post_backward_final_callback()
