"""Every function of torch or of another library that Lockstep replaces. Each is put back when its `with` block ends."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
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
def replacing_code(function: Any, replacement: Any) -> Iterator[None]:
    """Give a function another's body, which also reaches those who have imported it by name. Its globals stay."""
    original = function.__code__
    function.__code__ = replacement.__code__
    try:
        yield
    finally:
        function.__code__ = original


@contextmanager
def once_imported(name: str, change: Callable[[ModuleType], AbstractContextManager[None]]) -> Iterator[None]:
    """Enter `change(module)` now, or as soon as the code inside the block imports the submodule with this name."""
    with ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(change(sys.modules[name]))
        else:
            finder = _AfterImport(name, lambda module: stack.enter_context(change(module)))
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    """An entry of `sys.meta_path` that has one submodule imported as usual, and then calls a function with it."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._then = then

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None

        def execute(module: ModuleType) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self._then(module)

        spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec


def overlapping(make: Callable[[], AbstractContextManager[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Let a context's blocks overlap, as the loops of two trainers do. The first enters it, and the last one leaves."""
    entered = ExitStack()
    users = 0

    @wraps(make)
    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        if users == 0:
            entered.enter_context(make())
        users += 1
        try:
            yield
        finally:
            users -= 1
            if users == 0:
                entered.close()

    return shared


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


def replacing_recurrent(name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have the layers of `torch.nn` call `function` in place of `torch.lstm`, or the relative with this name."""
    return replaced(torch._VF, name, function)


def transformers_as_in_a_capture(is_capturing: bool = True) -> AbstractContextManager[None]:
    """Make transformers take the route that it takes while a CUDA graph is captured, or else the other one."""
    checks = sys.modules.get("transformers.utils.import_utils")
    if not hasattr(checks, "is_cuda_stream_capturing"):
        return nullcontext()
    return replaced(checks, "is_cuda_stream_capturing", _say_yes if is_capturing else _say_no)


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


def _say_no() -> bool:
    return False
