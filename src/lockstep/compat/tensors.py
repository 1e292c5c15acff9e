"""Operations on lists of tensors, and what torch keeps private about a tensor and its autograd graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.compat.distributed import has_storage

Tensors = Sequence[torch.Tensor]


def copy_each(targets: Tensors, sources: Tensors) -> None:
    """Copy each source into its target."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_each(targets: Tensors) -> None:
    """Fill each target with zeros."""
    if targets:
        torch._foreach_zero_(list(targets))


def add_each(targets: Tensors, sources: Tensors) -> None:
    """Add each source to its target, in place."""
    if targets:
        torch._foreach_add_(list(targets), list(sources))


def scale_each(targets: Tensors, factor: float | torch.Tensor) -> None:
    """Multiply each target by the factor, in place."""
    if targets:
        torch._foreach_mul_(list(targets), factor)


def lerp_each(targets: Tensors, sources: Tensors, weight: float) -> None:
    """Move each target towards its source, by this share of the distance."""
    if targets:
        torch._foreach_lerp_(list(targets), list(sources), weight)


def lerp_each_on_device(targets: Tensors, sources: Tensors, weight: torch.Tensor) -> None:
    """Do as `lerp_each`, with a weight that is on the device. Each source must have its target's type and layout.

    torch's own lerp would take a kernel for each tensor. But a step of SGD that maximizes, with a weight decay of 1, is
    `target -= rate * (target - source)`, and its fused kernel takes them all at once.
    """
    sgd: dict[str, Any] = {"weight_decay": 1.0, "maximize": True, "momentum": 0.0, "dampening": 0.0, "nesterov": False}
    for dtype in dict.fromkeys(target.dtype for target in targets):
        of_type = [
            [torch.view_as_real(tensor) if dtype.is_complex else tensor for tensor in tensors if tensor.dtype == dtype]
            for tensors in (targets, sources)
        ]
        torch._fused_sgd_(of_type[0], of_type[1], [], lr=weight, is_first_step=False, **sgd)


def norm_each(tensors: Tensors, order: float) -> list[torch.Tensor]:
    """Return each tensor's norm of this order."""
    return list(torch._foreach_norm(list(tensors), order))


def norm_of_each(tensors: Tensors, dtype: torch.dtype) -> list[torch.Tensor]:
    """Return each tensor's Euclidean norm, computed in this dtype."""
    return list(torch._foreach_norm(list(tensors), 2, dtype=dtype))


def version(tensor: torch.Tensor) -> int:
    """Return a number that rises each time the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def alias(parameter: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Return a parameter with the same memory, class and hooks, but with a separate gradient."""
    other = torch.Tensor._make_subclass(type(parameter), parameter, requires_grad)
    vars(other).update(vars(parameter))
    if requires_grad and parameter._backward_hooks:
        other._backward_hooks = parameter._backward_hooks
    return other


def copy_hooks(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Give the target the hooks that `register_hook` has put on the source, and return the target."""
    if target.requires_grad and source._backward_hooks:
        for hook in source._backward_hooks.values():
            target.register_hook(hook)
    return target


def cast_from(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the trainable leaf of which this tensor is a plain cast, or a view of such a cast. Else return None."""
    cast = tensor if tensor._base is None else tensor._base
    if cast.grad_fn is None or cast.grad_fn.name() != "ToCopyBackward0":
        return None
    if cast._version != 0 or cast.dtype != tensor.dtype:
        return None
    leaf = getattr(cast.grad_fn.next_functions[0][0], "variable", None)
    if leaf is None or leaf.device != cast.device or leaf.stride() != cast.stride():
        return None
    return leaf


def backward(loss: torch.Tensor, scale: torch.Tensor, inputs: Tensors | None) -> None:
    """Do `loss.backward(scale, inputs=inputs)` for two scalars, without the checks of their shapes, which are slow."""
    if torch.overrides.has_torch_function((loss, *(inputs or ()))):
        loss.backward(scale, inputs=inputs)
    else:
        run = torch.autograd.graph._engine_run_backward
        run((loss,), (scale,), False, False, tuple(inputs or ()), allow_unreachable=True, accumulate_grad=True)


def after_this_backward(call: Callable[[], None]) -> None:
    """Have `call` run when the innermost backward pass ends. Only a backward hook may call this."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


def leaf_nodes(graph: Iterable[Any]) -> dict[int, Any]:
    """Return the nodes of an autograd graph that fill a tensor's `.grad`, by that tensor's id."""
    accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    return {id(node.variable): node for node in graph if type(node) is accumulator}


def has_pinned_thread_state() -> bool:
    """Return whether inference mode, or activation checkpointing's hooks, would leak to other code that ran now."""
    return torch.is_inference_mode_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is no more than a view of some memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_plain and tensor.layout is torch.strided and has_storage(tensor)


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
