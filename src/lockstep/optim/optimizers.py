"""Building and checking the user's optimizers, and choosing their GPU kernels."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lockstep import compat
from lockstep.errors import InputError, check_call

# Keys of a parameter group that are not hyperparameters. A checkpoint leaves them out, so it can change device.
_MACHINERY = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_SHARDS_ITSELF = (
    "The optimizer talks to the other ranks itself, as ZeroRedundancyOptimizer does. Return the plain optimizer, and "
    "set shard_optimizer=True to spread its state over the ranks."
)


def build(factory: Callable[[nn.Module], Any] | None, model: nn.Module) -> Any:
    """What the user's function returns: an optimizer, or a list or tuple of them."""
    example = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)"
    if not callable(factory) or (isinstance(factory, type) and issubclass(factory, Optimizer)):
        raise InputError(f"optimizer must be a function that takes the model, as in {example}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no trainable parameters. Leave requires_grad on for at least one.")
    check_call(factory, "optimizer", ("model",), example)
    try:
        built: Any = factory(model)  # type: ignore[call-arg]
    except (TypeError, ValueError) as error:
        if "process group has not been initialized" in str(error):
            raise InputError(_SHARDS_ITSELF) from None
        if not re.search(f"'{type(model).__name__}' object is not iterable|can only optimize Tensors", str(error)):
            raise
        raise InputError(f"The optimizer function is given the model, not its parameters. Write {example}.") from None
    names, owned = {parameter: name for name, parameter in model.named_parameters()}, set()
    for optimizer in as_list(built) or [built]:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"The optimizer function returned a {type(optimizer).__name__}. Return an optimizer or a list of "
                f"them, as in {example}. For optimizers with losses of their own, use phases=."
            )
        _refuse_unsupported(optimizer, model)
        if shared := [names[parameter] for parameter in parameters_of(optimizer) if parameter in owned]:
            raise InputError(
                f"The parameter {shared[0]} is in two optimizers, so it would be stepped twice. Leave it out of one."
            )
        owned.update(parameters_of(optimizer))
        compat.silence_optimizer(optimizer)
    return built


def as_list(built: Any) -> list[Optimizer]:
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
    return type(optimizer).__module__.startswith("torch.optim")


def takes_plain_rows(optimizer: Optimizer) -> bool:
    """Under fsdp. Any other gets DTensors, where a norm or a product is still that of the whole tensor."""
    return is_torch_own(optimizer) and not compat.has_step_hooks(optimizer)


def keeps_own_state(optimizer: Optimizer) -> bool:
    """Wrappers such as Lookahead hold state that only their own `state_dict` knows of."""
    return type(optimizer).state_dict is not Optimizer.state_dict


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(optimizers: list[Optimizer] | None, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Those of the parameters that need a gradient. Given optimizers, only theirs."""
    held = optimizers and {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    return [parameter for parameter in parameters if parameter.requires_grad and (not held or parameter in held)]


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key not in _MACHINERY} for group in optimizer.param_groups]


def tune(optimizer: Optimizer, on_host: bool) -> bool:
    """Switch to kernels that keep everything on the GPU. True if the step can then be captured.

    This does not depend on whether graphs are on, so that a graph and an eager run give the same bits.
    """
    groups = [*optimizer.param_groups, optimizer.defaults]  # a group that is added later takes the defaults
    sharded = any(map(compat.is_sharded, parameters_of(optimizer))) and not takes_plain_rows(optimizer)
    if sharded and isinstance(optimizer, SGD):  # its fused kernel takes no DTensors
        for group in groups:
            group.update(fused=False, foreach=None)
        return False
    if on_host or not is_torch_own(optimizer):
        return False
    fusable = type(optimizer) in (SGD, Adam, AdamW) and all(p.is_floating_point() for p in parameters_of(optimizer))
    if fusable and not any(group.get("dampening") for group in groups):  # see prepare_fused_sgd
        for group in groups:
            group.update(fused=True, foreach=False)
    for group in groups:
        if "capturable" in group:
            group["capturable"] = True
    return not sharded and all(g.get("capturable") or (type(optimizer) is SGD and g["fused"]) for g in groups)


def prepare_fused_sgd(optimizer: Optimizer) -> None:
    """Fused SGD fails if only some parameters have momentum yet, and leaves garbage there if its first step is skipped.

    Without dampening, a buffer of zeros gives the same first step.
    """
    for group in optimizer.param_groups if type(optimizer) is SGD else ():
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
