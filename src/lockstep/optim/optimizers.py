"""Building and checking the user's optimizers, and choosing their GPU kernels."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lockstep import compat
from lockstep.errors import InputError, check_call

# Keys of a parameter group that are not hyperparameters. A checkpoint leaves them out, so it can change device.
_MACHINERY = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_EXAMPLE = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)"
_SHARDS_ITSELF = (
    "The optimizer talks to the other ranks itself, as ZeroRedundancyOptimizer does. Return the plain optimizer, and "
    "set shard_optimizer=True to spread its state over the ranks."
)


def build(factory: Callable[[nn.Module], Any] | None, model: nn.Module) -> Any:
    """Call the user's optimizer function, and return its checked result: an optimizer, or a list or tuple of them."""
    built = _call(factory, model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    taken: set[nn.Parameter] = set()
    for optimizer in as_list(built) or [built]:  # an empty list is refused as it is
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"The optimizer function returned a {type(optimizer).__name__}. Return an optimizer or a list of "
                f"them, as in {_EXAMPLE}. For optimizers with losses of their own, use phases=."
            )
        _refuse_unsupported(optimizer, model)
        shared = [names[parameter] for parameter in parameters_of(optimizer) if parameter in taken]
        if shared:
            raise InputError(
                f"The parameter {shared[0]} is in two optimizers, so it would be stepped twice. Leave it out of one."
            )
        taken.update(parameters_of(optimizer))
        compat.silence_optimizer(optimizer)
    return built


def _call(factory: Any, model: nn.Module) -> Any:
    """Return `factory(model)`, and explain the usual mistakes in such a function."""
    if not callable(factory) or (isinstance(factory, type) and issubclass(factory, Optimizer)):
        raise InputError(f"optimizer must be a function that takes the model, as in {_EXAMPLE}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no trainable parameters. Leave requires_grad on for at least one.")
    check_call(factory, "optimizer", ("model",), _EXAMPLE)
    try:
        return factory(model)
    except (TypeError, ValueError) as error:
        if "process group has not been initialized" in str(error):
            raise InputError(_SHARDS_ITSELF) from None
        if not re.search(f"'{type(model).__name__}' object is not iterable|can only optimize Tensors", str(error)):
            raise
        raise InputError(f"The optimizer function is given the model, not its parameters. Write {_EXAMPLE}.") from None


def as_list(built: Any) -> list[Optimizer]:
    """Return the optimizers in what `build` gave."""
    return list(built) if isinstance(built, list | tuple) else [built]


def _refuse_unsupported(optimizer: Optimizer, model: nn.Module) -> None:
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        raise InputError(_SHARDS_ITSELF)
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise InputError("SparseAdam needs sparse gradients, which are not supported. Use Adam.")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise InputError(f"{name or 'The model'} has sparse gradients, which are not supported. Set sparse=False.")
    known = set(model.parameters())
    if any(parameter not in known for parameter in parameters_of(optimizer)):
        raise InputError(
            "The optimizer holds a parameter that is not in the model. Build it from the model that the optimizer "
            "function is given, and make any learned part of the loss a submodule of that model."
        )


def is_torch_own(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's class is one of torch's, and not a library's or the user's."""
    return type(optimizer).__module__.startswith("torch.optim")


def make_channels_last(kernels: Iterable[nn.Parameter], all_optimizers: Sequence[Optimizer]) -> None:
    """Give these weights the channels-last layout, and their state too, since fused kernels go by the memory."""
    states = [optimizer.state for optimizer in all_optimizers]
    for kernel in kernels:
        _, channels, height, width = shape = kernel.shape
        strides = (height * width * channels, 1, width * channels, channels)
        tensors = [kernel]
        for state in states:
            tensors += state.get(kernel, {}).values()
        for tensor in tensors:
            # This runs after each call of a loop's body, so the usual case is told by the strides alone.
            if isinstance(tensor, torch.Tensor) and tensor.stride() != strides and tensor.shape == shape:
                arranged = tensor.data.to(memory_format=torch.channels_last)
                if arranged.stride() != tensor.stride():
                    tensor.data = arranged


def takes_plain_rows(optimizer: Optimizer) -> bool:
    """Return whether fsdp can give the optimizer each rank's rows as plain tensors.

    Any other gets DTensors, where a norm or a product is still that of the whole tensor.
    """
    return is_torch_own(optimizer) and not compat.has_step_hooks(optimizer)


def keeps_own_state(optimizer: Optimizer) -> bool:
    """Return whether the optimizer overrides `state_dict`, as a wrapper such as Lookahead does for its state."""
    return type(optimizer).state_dict is not Optimizer.state_dict


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(optimizers: list[Optimizer] | None, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Return those of the parameters that need a gradient. Given optimizers, return only those that they hold."""
    held = {parameter for optimizer in optimizers or () for parameter in parameters_of(optimizer)}
    return [parameter for parameter in parameters if parameter.requires_grad and (not held or parameter in held)]


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return each group's settings, without its parameters and its choice of kernels."""
    return [{key: value for key, value in group.items() if key not in _MACHINERY} for group in optimizer.param_groups]


def tune(optimizer: Optimizer, on_host: bool) -> bool:
    """Switch to kernels that keep everything on the GPU. Return whether the step can then be captured.

    This does not depend on whether graphs are on, so that a graph and an eager run give the same bits.
    """
    groups = [*optimizer.param_groups, optimizer.defaults]  # a group that is added later takes the defaults
    gets_dtensors = any(map(compat.is_sharded, parameters_of(optimizer))) and not takes_plain_rows(optimizer)
    if gets_dtensors and isinstance(optimizer, SGD):  # its fused kernel takes no DTensors
        for group in groups:
            group.update(fused=False, foreach=None)
        return False
    if on_host or not is_torch_own(optimizer):
        return False
    has_fused_kernel = type(optimizer) in (SGD, Adam, AdamW)
    is_real = all(parameter.is_floating_point() for parameter in parameters_of(optimizer))
    has_dampening = any(group.get("dampening") for group in groups)  # see prepare_fused_sgd
    if has_fused_kernel and is_real and not has_dampening:
        for group in groups:
            group.update(fused=True, foreach=False)
    for group in groups:
        if "capturable" in group:
            group["capturable"] = True
    if gets_dtensors:
        return False
    return all(group.get("capturable") or (type(optimizer) is SGD and group["fused"]) for group in groups)


def prepare_fused_sgd(optimizer: Optimizer) -> None:
    """Give fused SGD a momentum of zeros for each parameter that has none yet.

    It fails if only some parameters have momentum, and leaves garbage there if its first step is skipped. Without
    dampening, zeros give the same first step.
    """
    if type(optimizer) is not SGD:
        return
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
