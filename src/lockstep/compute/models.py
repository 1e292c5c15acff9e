"""Building the user's model, and moving weights in and out of it under their bare names."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.data.seeds import derive, reseed
from lockstep.errors import InputError, check_call
from lockstep.text import listed

last_seed: int | None = None
"""The seed of the last model that was built here. torch may still report it as its own."""


def build(factory: Callable[[], nn.Module], seed: int, device: torch.device) -> nn.Module:
    """Seed the generators, call the user's model function, and return the model in train mode."""
    if isinstance(factory, nn.Module):
        raise InputError(
            "model must be a function that builds the model, so that Lockstep can seed it first: "
            "model=MyModel, or model=lambda: MyModel(width=64)."
        )
    check_call(factory, "model", (), "model=lambda: MyModel(width=64)")
    global last_seed
    last_seed = seed
    # The seed itself where it fits, so that the first weights are those of a script that calls torch.manual_seed.
    reseed(seed if seed < 2**32 else derive(seed, "model"), device)
    model: Any = factory()
    if not isinstance(model, nn.Module):
        raise InputError(f"The model function returned a {type(model).__name__}. It must return a torch.nn.Module.")
    _refuse_unsupported(model)
    for table, name in compat.buffer_slots(model):
        if _is_expanded(table[name]):  # nothing can be copied into it
            table[name] = table[name].contiguous()
    # from_pretrained gives a model in eval mode. One in train mode keeps the parts that its maker set to eval.
    resting = [module for module in model.modules() if model.training and not module.training]
    model.train()  # a model may override this, to freeze its BatchNorm layers
    for module in resting:
        module.training = False
    return model


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _refuse_unsupported(model: nn.Module) -> None:
    for name, module in model.named_modules():
        where = name or "The model"
        kind = type(module).__name__
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise InputError(f"{where} is wrapped in {kind}. Return the bare model: Lockstep does the distributing.")
        if any(map(nn.parameter.is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            raise InputError(f"{where} is a {kind} with no size yet. Call the model once inside the model function.")
    for name, value in entries(model).items():
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.dtype == torch.complex128):
            is_dense = value.layout == torch.strided
            kind = "complex128" if is_dense else "sparse"
            other = "complex64" if is_dense else "dense"
            raise InputError(
                f"{name} is {kind}, which a safetensors file cannot hold. "
                f"Make it {other}, or if it is a constant, a buffer with persistent=False."
            )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and switch gradients off."""
    with in_eval_mode(model), torch.no_grad():
        yield


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and give each module its earlier mode back at the end."""
    was_training = model.training
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)  # a model's train() may do more than set the flags
        for module, training in flags:
            module.training = training


def modes(model: nn.Module) -> dict[str, list[str]]:
    """Return what the body of a loop may have frozen, or switched to eval mode."""
    return {
        "frozen": [name for parameter, name in names(model).items() if not parameter.requires_grad],
        "eval": [bare(f"{name}.") for name, module in model.named_modules() if not module.training],
    }


def set_modes(model: nn.Module, saved: Mapping[str, list[str]]) -> None:
    """Freeze parameters and set the modules' modes, as `modes` has listed them."""
    frozen = set(saved["frozen"])
    evaluated = set(saved["eval"])
    for parameter, name in names(model).items():
        parameter.requires_grad_(name not in frozen)
    for name, module in model.named_modules():
        module.training = bare(f"{name}.") not in evaluated


def bare(key: str) -> str:
    """Return a name without the part that torch.compile adds."""
    return key.replace("_orig_mod.", "")


def names(model: nn.Module) -> dict[nn.Parameter, str]:
    """Return each parameter's bare name."""
    return {parameter: bare(name) for name, parameter in model.named_parameters()}


def convolution_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights of the 2-D convolutions, apart from those that a parametrization computes."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    weights = [dict(layer.named_parameters(recurse=False)).get("weight") for layer in layers]
    return [weight for weight in dict.fromkeys(weights) if weight is not None and weight.dim() == 4]


def is_about_layout(error: Exception) -> bool:
    """Return whether the error seems to come from code that needs a contiguous tensor, as `view` does."""
    return re.search("view size is not compatible|contiguous", str(error)) is not None


def dense_tensors(model: nn.Module) -> list[torch.Tensor]:
    """Return the parameters and the buffers, apart from sparse ones, which have no single address."""
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.layout == torch.strided]


def check_parameters(model: nn.Module, built: Mapping[nn.Parameter, str]) -> None:
    """Refuse parameters that have changed since the model was built, since a resume builds it anew."""
    now = names(model)
    changed = [name for parameter, name in now.items() if built.get(parameter) != name]
    changed += [name for parameter, name in built.items() if now.get(parameter) != name]
    if changed:
        raise InputError(
            f"The parameter {changed[0]} has been added, replaced, renamed or removed since the model was built, so "
            "no checkpoint could be resumed. Do that in the model function (for pruning, with prune.identity), "
            "or after training. To change only its values, use copy_()."
        )


def entries(model: nn.Module) -> dict[str, Any]:
    """Return the state dict under bare names, with the parameters themselves in it."""
    return {bare(key): value for key, value in model.state_dict(keep_vars=True).items()}


def load(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Copy in the given entries, in place. Under fsdp each rank takes its rows."""
    state = model.state_dict()
    for key, held in state.items():
        value = weights.get(bare(key), held)
        if compat.is_sharded(held) and not compat.is_sharded(value):
            value = compat.sharded_like(held, value[compat.rows_of(held)])
        state[key] = value
    model.load_state_dict(state, strict=False)  # its state_dict may leave out frozen parts


def fitted(model: nn.Module, weights: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return weights from elsewhere under this model's names, or raise an error that says why they do not fit."""
    wanted = {key: value for key, value in entries(model).items() if isinstance(value, torch.Tensor)}
    extra_state = {bare(key): value for key, value in weights.items() if not isinstance(value, torch.Tensor)}
    tensors = {bare(key): value for key, value in weights.items() if isinstance(value, torch.Tensor)}
    if not tensors.keys() & wanted.keys():
        tensors = {key.removeprefix("module."): value for key, value in tensors.items()}  # saved through DDP
    # By the model's tensor, because a file may hold a tied weight only once.
    by_tensor = {id(wanted[key]): value for key, value in tensors.items() if key in wanted}
    missing = [key for key, value in wanted.items() if id(value) not in by_tensor and not _is_optional(key)]
    faults = [f"{key} is missing" for key in missing]
    for key, value in tensors.items():
        if key not in wanted:
            faults.append(f"the model has no {key}")
        elif value.shape != wanted[key].shape:
            faults.append(f"{key} is {tuple(value.shape)} there and {tuple(wanted[key].shape)} here")
    if faults:
        raise InputError(
            f"The weights in {source} do not fit the model: {listed(faults, 5, '; ')}. "
            "To use only some of them, load them inside the model function with strict=False."
        )
    return extra_state | {key: by_tensor[id(value)] for key, value in wanted.items() if id(value) in by_tensor}


def _is_optional(key: str) -> bool:
    return key.endswith("num_batches_tracked")  # older files have none


def describe(model: nn.Module) -> dict[str, Any]:
    """Return what a resume must match: each weight's shape, and a hash of torch's layers and their settings."""
    shapes = {}
    for key, value in entries(model).items():
        if isinstance(value, torch.Tensor):
            is_frozen = isinstance(value, nn.Parameter) and not value.requires_grad
            dtype = str(value.dtype).removeprefix("torch.")
            shapes[key] = f"{dtype}{list(value.shape)}{' frozen' if is_frozen else ''}"
    layers = [
        f"{bare(name)}:{type(module).__name__}({re.sub('0x[0-9a-f]+', '', module.extra_repr())})"
        for name, module in model.named_modules()
        if type(module).__module__.startswith("torch.nn.")
    ]
    return {"weights": shapes, "layers": hashlib.sha256("\n".join(layers).encode()).hexdigest()}


@contextmanager
def without_batch_effects(model: nn.Module) -> Iterator[None]:
    """Put BatchNorm and dropout in eval mode, so that an example gives the same whatever shares its batch."""
    noisy = [
        module
        for module in model.modules()
        if hasattr(module, "track_running_stats") or "Drop" in type(module).__name__
    ]
    training = [module for module in noisy if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
