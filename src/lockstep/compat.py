"""Every difference between the supported versions of torch (2.11 to 2.14), and the private names that training uses."""

import ctypes
import inspect
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

_COLLECTIVES = (
    *("allreduce", "allgather", "_allgather_base", "all_gather_single", "broadcast", "barrier", "reduce"),
    *("gather", "scatter", "alltoall", "alltoall_base", "all_to_all_single", "reduce_scatter"),
)
_RUNNING_BUFFERS = "_lockstep_running_buffers"  # an attribute of a module, which a checkpoint keeps like any other
Many = Sequence[torch.Tensor]
_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


def copy_each(targets: Many, sources: Many) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(list(targets), list(sources))


def norm_of_each(tensors: Many, dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(list(tensors), 2, dtype=dtype))


def add_each(targets: Many, sources: Many) -> None:
    if targets:
        torch._foreach_add_(list(targets), list(sources))


def scale_each(targets: Many, factor: float | torch.Tensor) -> None:
    if targets:
        torch._foreach_mul_(list(targets), factor)


def norm_each(tensors: Many, order: float) -> list[torch.Tensor]:
    return list(torch._foreach_norm(list(tensors), order))


def lerp_each(targets: Many, sources: Many, weight: float) -> None:
    if targets:
        torch._foreach_lerp_(list(targets), list(sources), weight)


def decay_each(targets: Many, sources: Many, decay: torch.Tensor) -> None:
    """`lerp_each` with a weight of 1 - `decay`, for a decay on the device. It needs no memory of its own."""
    if targets:
        torch._foreach_sub_(list(targets), list(sources))
        torch._foreach_mul_(list(targets), decay)
        torch._foreach_add_(list(targets), list(sources))


def backward(loss: torch.Tensor, scale: torch.Tensor, inputs: Many | None) -> None:
    """`loss.backward(scale, inputs=inputs)` for two scalars, without the checks of their shapes, which are slow."""
    if torch.overrides.has_torch_function((loss, *(inputs or ()))):
        loss.backward(scale, inputs=inputs)
    else:
        run = torch.autograd.graph._engine_run_backward
        run((loss,), (scale,), False, False, tuple(inputs or ()), allow_unreachable=True, accumulate_grad=True)


def mend_thread_pool() -> None:
    """After a fork, torch remakes its pool at first use. In 2.11 it aborts if two threads get there at once."""
    torch.init_num_threads()


def run_ops_serially() -> None:
    """For a background thread: its CPU ops then use no other thread. `torch.set_num_threads` would change all threads'.

    Otherwise it keeps a pool of its own. Once OpenMP has more threads than cores, they sleep between any two ops,
    and waking them slows the training down.
    """
    # The first call on a thread gives it the process's count, so that must come first.
    if torch.get_num_threads() > 1 and torch.backends.openmp.is_available():
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


def update_loss_scale(scale: torch.Tensor, good_steps: torch.Tensor, overflowed: torch.Tensor) -> None:
    """GradScaler's rule and defaults, on the device: halve on an overflow, double after 2000 steps without one."""
    torch._amp_update_scale_(scale, good_steps, overflowed, 2.0, 0.5, 2000)


def silence_optimizer(optimizer: Any) -> None:
    """torch warns when a scheduler follows a skipped or replayed step, and when a capturable step runs eagerly."""
    optimizer._opt_called = True
    optimizer._warned_capturable_if_run_uncaptured = True


def is_optimizer_machinery(attribute: str) -> bool:
    known = ("defaults", "state", "param_groups", "step", "_opt_called", "_zero_grad_profile_name")
    return attribute in known or attribute.startswith(("_optimizer_", "_warned_"))


def has_step_hooks(optimizer: Any) -> bool:
    """A scheduler also puts a `step` of its own on the optimizer, but that only takes a note."""
    own = vars(optimizer)
    if "step" in own and not (
        hasattr(own["step"], "_wrapped_by_lr_sched") and own["step"].__wrapped__ is type(optimizer).step
    ):
        return True
    hooks = own.get("_optimizer_step_pre_hooks"), own.get("_optimizer_step_post_hooks")
    return any(hooks) or bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def step(optimizer: Any) -> None:
    """`optimizer.step()`. torch wraps that to run hooks and tell the profiler, which takes as long as a small update.

    So the wrapper is left out if it is torch's own, and nobody is listening.
    """
    wrapper = type(optimizer).step
    is_torchs = getattr(wrapper, "__code__", None) is _STEP_WRAPPER
    if is_torchs and not has_step_hooks(optimizer) and not torch.autograd._profiler_enabled():
        wrapper.__wrapped__(optimizer)
    else:
        optimizer.step()


def step_unless(optimizer: Any, flag: torch.Tensor) -> None:
    """A fused optimizer's step, which changes nothing if the flag is 1. This is how GradScaler tells it."""
    optimizer.grad_scale, optimizer.found_inf = None, flag
    optimizer.step()
    del optimizer.grad_scale, optimizer.found_inf


def end_loader_workers(iterator: Any) -> None:
    iterator._shutdown_workers()
    for worker in iterator._workers:
        if worker.is_alive():  # torch's last resort is TERM, which our workers block
            worker.kill()
            worker.join()


def allow_child_processes() -> None:
    """In a loader worker, which is a daemon. Its `daemon` property cannot be set once it has started."""
    multiprocessing.current_process()._config["daemon"] = False  # type: ignore[attr-defined]


def forget_loader_worker() -> None:
    """From now on, `get_worker_info()` says that this is no loader worker."""
    torch.utils.data._utils.worker._worker_info = None


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether this is a DTensor, without the slow import when nothing has made one."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def version(tensor: torch.Tensor) -> int:
    """A number that rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """All of a tensor. For a sharded one, every rank must call this."""
    if not is_sharded(tensor):
        return tensor
    if not tensor.placements[0].is_shard(0):
        return tensor.full_tensor()
    # For rows, full_tensor() takes a collective that crashes on gloo with CUDA tensors, as when ranks share a GPU.
    mesh, own = tensor.device_mesh, local(tensor)
    rows = own.new_zeros(mesh.size(), -(-len(tensor) // mesh.size()), *own.shape[1:])
    mine = rows[0].clone()
    mine[: len(own)] = own
    torch.distributed.all_gather(list(rows), mine, group=mesh.get_group())
    return rows.flatten(0, 1)[: len(tensor)]


def allow_recompiles(count: int) -> None:
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(count, torch._dynamo.config.recompile_limit)


def child_schedulers(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def buffer_slots(model: torch.nn.Module, recurse: bool = True) -> list[tuple[dict[str, Any], str]]:
    """Where each buffer that holds state is kept: its module's table, and its name there."""
    return [
        (module._buffers, name)
        for module in (model.modules() if recurse else [model])
        for name, buffer in module._buffers.items()
        if buffer is not None
        and (name not in module._non_persistent_buffers_set or name in vars(module).get(_RUNNING_BUFFERS, ()))
    ]


def treat_as_persistent(module: torch.nn.Module, buffer: str) -> None:
    """Have `buffer_slots` list a buffer that is not persistent. It stays out of the state dict."""
    vars(module)[_RUNNING_BUFFERS] = tuple(sorted({*vars(module).get(_RUNNING_BUFFERS, ()), buffer}))


def unsaved_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own buffers that are not persistent."""
    return {name: buffer for name, buffer in module._buffers.items() if name in module._non_persistent_buffers_set}


def empty_buffers(module: torch.nn.Module) -> list[str]:
    return [name for name, buffer in module._buffers.items() if buffer is None]


def table_of(module: torch.nn.Module, name: str) -> Any:
    """The dict in which a module keeps a buffer or a plain attribute of this name."""
    return module._buffers if name in module._buffers else vars(module)


def storage_id(tensor: torch.Tensor) -> int:
    """A number that is equal for tensors which share their memory."""
    plain = local(tensor)
    return plain.untyped_storage()._cdata if torch._C._has_storage(plain) else id(plain)


class BeforeWrites(TorchDispatchMode):
    """Inside this mode, each argument that an operator is about to write to is first given to `call`."""

    supports_higher_order_operators = True

    def __init__(self, call: Callable[[Any], None]) -> None:
        super().__init__()
        self._call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = getattr(func, "_schema", None)
        if schema is not None and schema.is_mutable:
            for position, argument in enumerate(schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    self._call(args[position] if position < len(args) else kwargs.get(argument.name))
        return func(*args, **kwargs)


@contextmanager
def replacing_collectives(function: Callable[..., None]) -> Iterator[None]:
    """Call `function` with a collective's name, in place of each collective of any process group."""
    group = torch.distributed.ProcessGroup
    with ExitStack() as stack:
        for name in filter(partial(hasattr, group), _COLLECTIVES):
            stack.enter_context(patch.object(group, name, partial(function, name)))
        yield


def alias(parameter: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A parameter with the same memory, class and hooks, but a gradient of its own."""
    other = torch.Tensor._make_subclass(type(parameter), parameter, requires_grad)
    vars(other).update(vars(parameter))
    if requires_grad and parameter._backward_hooks:
        other._backward_hooks = parameter._backward_hooks
    return other


def attributes_with(module: Any, stand_in: Callable[[torch.Tensor, bool], torch.Tensor]) -> dict[str, Any]:
    """A copy of a module's `__dict__`, with `stand_in(tensor, is_parameter)` for its parameters and saved buffers."""
    parameters = {name: own if own is None else stand_in(own, True) for name, own in module._parameters.items()}
    saved = {name: stand_in(table[name], False) for table, name in buffer_slots(module, recurse=False)}
    return vars(module) | {"_parameters": parameters, "_buffers": module._buffers | saved}


def take_attributes(module: Any, attributes: dict[str, Any]) -> None:
    """The way back, for all but the parameters."""
    vars(module).update(attributes | {"_parameters": module._parameters, "_buffers": module._buffers})
    module._buffers.update(attributes["_buffers"])


@contextmanager
def replacing_batch_norm(function: Callable[..., torch.Tensor]) -> Iterator[None]:
    """In every BatchNorm layer. A single example is then no error, as it may be only part of the batch."""
    with patch.object(torch, "batch_norm", function), patch("torch.nn.functional._verify_batch_size", len):
        yield


@contextmanager
def plain_sync_batchnorm() -> Iterator[None]:
    """Make torch's SyncBatchNorm act as a plain layer, so that it leaves the other ranks to us."""
    ddp, plain = torch.nn.parallel.DistributedDataParallel, torch.nn.modules.batchnorm._BatchNorm.forward
    with (
        patch.object(torch.nn.SyncBatchNorm, "forward", plain),
        patch.object(ddp, "_passing_sync_batchnorm_handle", lambda self, module: None),
    ):
        yield


def has_pinned_thread_state() -> bool:
    """Whether inference mode, or activation checkpointing's hooks, would leak to other code that ran now."""
    return torch.is_inference_mode_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def abandon_graph_pool(device: torch.device, pool: Any) -> None:
    """After a failed capture, torch 2.11 and 2.12 go on treating allocations as part of it."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def has_gradient_hooks(modules: Sequence[torch.nn.Module], parameters: Many) -> bool:
    """Those that are called once `.grad` has been set: a module's backward hook, or a post-accumulate one."""
    hooked = any(module._backward_hooks for module in modules) or bool(torch.nn.modules.module._global_backward_hooks)
    return hooked or any(parameter._post_accumulate_grad_hooks for parameter in parameters)


def leaf_nodes(graph: Iterable[Any]) -> dict[int, Any]:
    """The nodes of an autograd graph that fill a tensor's `.grad`, by that tensor's id."""
    kind = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    return {id(node.variable): node for node in graph if type(node) is kind}


def current_stream_id(like: torch.Tensor) -> int:
    """On that tensor's device. `torch.cuda.current_stream` is too slow to call for every parameter."""
    return torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def wrap_in_ddp(module: torch.nn.Module, **options: Any) -> torch.nn.parallel.DistributedDataParallel:
    """DDP that leaves weights and buffers to us. The switch for buffers has a new name in later versions."""
    wrapper = torch.nn.parallel.DistributedDataParallel
    known = inspect.signature(wrapper).parameters
    options["forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"] = False
    ddp = wrapper(module, init_sync=False, **options)
    # Neither is the user's choice. The second is about dimensions of size 1, whose strides mean nothing.
    warnings.filterwarnings("ignore", "find_unused_parameters=True was specified|Grad strides do not match bucket")
    ddp._post_forward = partial(_with_python_warnings, ddp._post_forward)  # type: ignore[method-assign]
    return ddp


def _with_python_warnings(function: Callable[[Any], Any], argument: Any) -> Any:
    """DDP's C++ code prints its warnings itself, unless it is called from inside one of torch's own functions."""
    results = []

    def call(element: float) -> float:
        results.append(function(argument))
        return element

    torch.empty(1, device="cpu").apply_(call)
    return results[0]


def all_gather_in_place(vector: torch.Tensor, own_shard: torch.Tensor, group: Any) -> None:
    gather = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    gather(vector, own_shard, group=group)


def broadcast_each(tensors: Many, source: int, group: Any) -> None:
    """Small ones travel together, as DDP sends its first weights."""
    # In the order of their memory: torch fails on a lone one whose strides are channels-last.
    ordered = [own.permute(sorted(range(own.dim()), key=own.stride, reverse=True)) for own in tensors]
    if flat := [own.view(-1) if own.is_contiguous() else own for own in ordered]:
        torch.distributed._broadcast_coalesced(group, flat, 2**25, source)


def remove_ddp_hooks(wrapper: Any) -> None:
    wrapper._remove_autograd_hooks()


def rows_of(parameter: Any) -> slice:
    """Which rows of a sharded parameter this rank holds."""
    mesh, rows = parameter.device_mesh, parameter.shape[0]
    each = -(-rows // mesh.size())
    return slice(min(rows, mesh.get_local_rank() * each), min(rows, (mesh.get_local_rank() + 1) * each))


def rows_by_rank(tensors: Many, ranks: int) -> torch.Tensor:
    """Line r has rank r's rows of all the tensors, each padded to the same number on every rank."""
    return torch._chunk_cat(list(tensors), 0, ranks)


def cast_from(tensor: torch.Tensor) -> torch.Tensor | None:
    """The trainable leaf of which this is a plain cast, or a view of one."""
    cast = tensor if tensor._base is None else tensor._base
    if cast.grad_fn is None or cast.grad_fn.name() != "ToCopyBackward0" or cast._version or cast.dtype != tensor.dtype:
        return None
    leaf = getattr(cast.grad_fn.next_functions[0][0], "variable", None)
    return leaf if leaf is not None and (leaf.device, leaf.stride()) == (cast.device, cast.stride()) else None


def copy_hooks(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Those from `register_hook`. Returns the target."""
    for hook in (source._backward_hooks or {}).values() if target.requires_grad else ():
        target.register_hook(hook)
    return target


def after_this_backward(call: Callable[[], None]) -> None:
    """From a hook: run `call` when the innermost backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


def reset_fsdp(root: Any) -> None:
    """Free all gathered weights, and forget any pass that has not ended."""
    (getattr(root, "reset_iter_state", None) or root._get_fsdp_state()._root_post_backward_final_callback)()


def sharded_like(parameter: Any, rows: torch.Tensor, copy: bool = True) -> torch.Tensor:
    """A tensor that is sharded as the parameter is, from this rank's rows."""
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    own = rows.to(local(parameter).device, copy=copy)
    return DTensor.from_local(own, mesh, placements, shape=parameter.shape, stride=parameter.stride())
