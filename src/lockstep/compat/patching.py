"""Every function of torch or of another library that Lockstep replaces. Each is put back when its `with` block ends."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

# Each version of torch has only some of these.
_COLLECTIVES = (
    "allreduce",
    "allgather",
    "_allgather_base",
    "all_gather_single",
    "broadcast",
    "barrier",
    "reduce",
    "gather",
    "scatter",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "reduce_scatter",
)
_INHERITED = object()

torch_cross_entropy: Any = torch._C._nn.cross_entropy_loss
"""The function that `replacing_cross_entropy` replaces."""


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Give an attribute of a module, a class or an object another value, inside a `with` block."""
    if not hasattr(owner, name):
        raise AttributeError(f"{owner!r} has no attribute {name!r} to replace")
    # getattr would lose a staticmethod's wrapper, and would not tell that an attribute comes from a class.
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def replacing_collectives(function: Callable[..., None]) -> Iterator[None]:
    """Call `function` with a collective's name, in place of each collective of any process group."""
    group = torch.distributed.ProcessGroup
    with ExitStack() as stack:
        for name in _COLLECTIVES:
            if hasattr(group, name):
                stack.enter_context(replaced(group, name, partial(function, name)))
        yield


@contextmanager
def replacing_batch_norm(function: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Call `function` in place of `torch.batch_norm`, in every BatchNorm layer.

    A single example is then no error, as it may be only a part of the batch.
    """
    with replaced(torch, "batch_norm", function), replaced(nn.functional, "_verify_batch_size", len):
        yield


@contextmanager
def plain_sync_batchnorm() -> Iterator[None]:
    """Make torch's SyncBatchNorm act as a plain layer, so that it leaves the other ranks to us."""
    with (
        replaced(nn.SyncBatchNorm, "forward", nn.modules.batchnorm._BatchNorm.forward),
        replaced(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", _do_nothing),
    ):
        yield


def replacing_cross_entropy(function: Callable[..., torch.Tensor]) -> AbstractContextManager[None]:
    """Call `function` in place of the operator behind `F.cross_entropy`, which is `torch_cross_entropy`."""
    return replaced(torch._C._nn, "cross_entropy_loss", function)


def transformers_as_in_a_capture() -> AbstractContextManager[None]:
    """Make transformers take the route that it takes while a CUDA graph is captured, if it has been imported."""
    checks = sys.modules.get("transformers.utils.import_utils")
    if not hasattr(checks, "is_cuda_stream_capturing"):
        return nullcontext()
    return replaced(checks, "is_cuda_stream_capturing", _say_yes)


def trl_without_boolean_masks() -> AbstractContextManager[None]:
    """Make TRL's output layer take all tokens on a GPU, as it does on a CPU. Picking some makes the host wait."""
    helpers = sys.modules.get("trl.trainer.utils")
    if not hasattr(helpers, "_use_triton"):
        return nullcontext()
    return replaced(helpers, "_use_triton", _do_nothing)  # the kernels have their own reference to it


def filling_gpu_integers() -> AbstractContextManager[None]:
    """Make `torch.tensor(integer, device=gpu)` fill the tensor there. Its copy from the host would wait for the GPU."""
    from_data = torch.tensor

    def tensor(data: Any, **options: Any) -> torch.Tensor:
        is_for_gpu = getattr(options.get("device"), "type", None) == "cuda"
        return torch.full((), data, **options) if is_for_gpu and type(data) is int else from_data(data, **options)

    return replaced(torch, "tensor", tensor)


def torchmetrics_without_syncing() -> AbstractContextManager[None]:
    """Stop torchmetrics from adding the other ranks' states to a metric's."""
    from torchmetrics import Metric

    return replaced(Metric, "sync", _do_nothing)


def _do_nothing(*arguments: Any, **options: Any) -> None:
    pass


def _say_yes() -> bool:
    return True
