"""Checking the user's optimizer, choosing its GPU kernels, and keying its state by parameter name."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lockstep import compat
from lockstep.errors import InputError, check_call
from lockstep.run import codec
from lockstep.run.codec import PerParameter

# Keys of a parameter group that are not hyperparameters. A checkpoint leaves them out, so it can change device.
_MACHINERY = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def build(factory: Callable[[nn.Module], Optimizer] | None, model: nn.Module) -> Optimizer:
    example = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)"
    if not callable(factory) or (isinstance(factory, type) and issubclass(factory, Optimizer)):
        raise InputError(f"optimizer must be a function that takes the model, as in {example}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no trainable parameters. Leave requires_grad on for at least one.")
    check_call(factory, "optimizer", ("model",), example)
    try:
        optimizer: Any = factory(model)  # type: ignore[call-arg]
    except TypeError as error:
        if not re.search(f"'{type(model).__name__}' object is not iterable|can only optimize Tensors", str(error)):
            raise
        raise InputError(f"The optimizer function is given the model, not its parameters. Write {example}.") from None
    if isinstance(optimizer, list | tuple | dict):
        raise InputError("Several optimizers are not supported. Use one, with a parameter group for each part.")
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"The optimizer function returned a {type(optimizer).__name__}. Write it as in {example}.")
    _refuse_unsupported(optimizer, model)
    compat.silence_optimizer(optimizer)
    return optimizer


def _refuse_unsupported(optimizer: Optimizer, model: nn.Module) -> None:
    kind = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise InputError(f"{kind} needs a closure, which is not supported. Use an optimizer such as SGD or AdamW.")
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


def keeps_own_state(optimizer: Optimizer) -> bool:
    """Wrappers such as Lookahead hold state that only their own `state_dict` knows of."""
    return type(optimizer).state_dict is not Optimizer.state_dict


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key not in _MACHINERY} for group in optimizer.param_groups]


def tune(optimizer: Optimizer, on_host: bool) -> bool:
    """Switch to kernels that keep everything on the GPU. True if the step can then be captured.

    This does not depend on whether graphs are on, so that a graph and an eager run give the same bits.
    """
    groups = [*optimizer.param_groups, optimizer.defaults]  # a group that is added later takes the defaults
    sharded = any(map(compat.is_sharded, parameters_of(optimizer)))
    if sharded and isinstance(optimizer, SGD):  # its fused kernel takes no sharded tensors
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


def state_by_name(optimizer: Optimizer, names: dict[nn.Parameter, str]) -> dict[str, Any]:
    if keeps_own_state(optimizer):
        return {"own": codec.storable(optimizer.state_dict())}

    def slots(parameter: nn.Parameter) -> dict[str, Any]:
        return {
            slot: PerParameter(names[parameter], value) if _is_like(value, parameter) else value
            for slot, value in optimizer.state[parameter].items()
        }

    return {
        "groups": codec.storable(hyperparameters(optimizer)),
        "members": [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups],
        "state": {names[p]: slots(p) for p in parameters_of(optimizer) if optimizer.state.get(p)},
        "other": {key: value for key, value in optimizer.state.items() if isinstance(key, str)},
    }


def load_state_by_name(optimizer: Optimizer, names: dict[nn.Parameter, str], saved: dict[str, Any]) -> None:
    if "own" in saved:
        optimizer.load_state_dict(codec.merged(optimizer.state_dict(), saved["own"]))
        return
    by_name = {name: parameter for parameter, name in names.items()}
    for members in saved["members"][len(optimizer.param_groups) :]:  # groups that were added during the run
        optimizer.add_param_group({"params": [by_name[name] for name in members]})
    current, parameters = optimizer.state_dict(), parameters_of(optimizer)
    for group, values in zip(current["param_groups"], saved["groups"], strict=True):
        group.update(codec.merged(group, values))
    current["state"] = {n: saved["state"][names[p]] for n, p in enumerate(parameters) if names[p] in saved["state"]}
    optimizer.load_state_dict(current | {"state": current["state"] | saved["other"]})
    for parameter in parameters:
        # load_state_dict casts all but "step" to the parameter's type and device, and keeps the file's layout.
        for slot, value in saved["state"].get(names[parameter], {}).items():
            if slot != "step" and isinstance(value, torch.Tensor):
                optimizer.state[parameter][slot] = _placed(value, parameter, optimizer)
    compat.silence_optimizer(optimizer)


def _is_like(value: Any, parameter: nn.Parameter) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == parameter.shape


def _placed(value: torch.Tensor, parameter: nn.Parameter, optimizer: Optimizer) -> torch.Tensor:
    if _is_like(value, parameter):
        return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
    # NAdam keeps a scalar on the host unless it is capturable.
    on_host = isinstance(optimizer, torch.optim.NAdam) and value.dim() == 0
    return value.clone() if on_host and not optimizer.param_groups[0]["capturable"] else value.to(parameter.device)
