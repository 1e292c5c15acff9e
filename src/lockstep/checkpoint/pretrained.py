"""Describing a model's Hugging Face parts as plain data, so that `lockstep export --format hf` needs no script."""

import dis
import inspect
import json
import sys
import warnings
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.compute import models
from lockstep.data.objects import is_installed
from lockstep.run import codec


def describe(model: nn.Module, prefix: str = "") -> Iterator[dict[str, Any]]:
    """Yield an entry for each outermost transformers model, or for each of its PEFT adapters.

    `files` has the text of its configs, and `layers` what decides its outputs besides the weights. A whole model lists
    the weights that repeat another as `tied`. An adapter has its `base`, and the run's name for each tensor as `keys`.
    """
    is_peft = _is_instance(model, "peft.peft_model", "PeftModel")
    if not is_peft and not _is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        for name, child in model.named_children():
            yield from describe(child, models.bare(f"{prefix}{name}."))
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            adapters = getattr(model, "peft_config", None)
            if adapters:
                parts = [_describe_adapter(model, name, prefix) for name in adapters]
            else:
                parts = [_describe_transformer(model)]
            layers = describe_layers(model)
            parts = [part | {"layers": layers} for part in parts]
    except Exception as error:  # training must not fail for the sake of an export that nobody may ask for
        parts = [{"problem": str(error)}]
    for part in parts:
        yield {"prefix": prefix} | part


def describe_layers(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Return each layer's class, the script's own code that it runs, and its settings."""
    return {
        layer_name(name): {"$class": _kind_of(layer), "$code": _scripts_code(layer), **_settings(layer)}
        for name, layer in model.named_modules()
    }


def layer_name(name: str) -> str:
    """Return a layer's name without the parts that wrappers add, as in a state dict."""
    return models.bare(f"{name}.").replace("_checkpoint_wrapped_module.", "")[:-1]


def describe_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that are plain values. A tensor stands as the sum of its magnitudes."""
    described: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            described[name] = {"$sum": 0.0 if value.is_meta else value.detach().to(torch.complex64).abs().sum().item()}
        elif not name.startswith("_") and name not in ("training", "active_adapter") and _is_plain(value):
            described[name] = value
    return codec.plain(described)


def _settings(layer: nn.Module) -> dict[str, Any]:
    in_state_dict = layer._buffers.keys() - layer._non_persistent_buffers_set
    unsaved_buffers = {name: buffer for name, buffer in layer.named_buffers(recurse=False) if name not in in_state_dict}
    return describe_settings(vars(layer) | unsaved_buffers)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | tuple):
        items = value.values() if isinstance(value, dict) else value
        return all(isinstance(item, int | float) for item in items)
    return value is None or isinstance(value, int | float | str)


def _kind_of(layer: nn.Module) -> str:
    """Return the layer's class name. A model's file stands for its classes, of which each attention kernel has one."""
    kind = _class_of(layer)
    return kind.__module__ if kind.__module__.startswith("transformers.models.") else kind.__name__


def _scripts_code(layer: nn.Module) -> list[str]:
    """Return the names of the forward method and the forward hooks that are no library's, and that return something."""
    names = []
    for callback in (layer.forward, *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()):
        function: Any = inspect.unwrap(getattr(callback, "func", callback))
        if not inspect.isroutine(function):
            function = type(function).__call__
        if not hasattr(function, "__code__") or is_installed(function):
            continue
        if _returns_something(function) and not function.__module__.startswith("lockstep."):
            names.append(function.__name__)
    return names


def _returns_something(function: Any) -> bool:
    """Return whether the function can return anything but None. A hook that cannot only looks on."""
    for previous, instruction in pairwise(dis.get_instructions(function)):
        if instruction.opname == "RETURN_CONST" and instruction.argval is not None:
            return True
        if instruction.opname == "RETURN_VALUE" and (previous.opname, previous.argval) != ("LOAD_CONST", None):
            return True
    return False


def _is_instance(model: nn.Module, module_name: str, class_name: str) -> bool:
    """Check the model's class without importing its library. One that is not imported has built nothing."""
    return isinstance(model, getattr(sys.modules.get(module_name), class_name, ()))


def _class_of(model: nn.Module) -> type:
    """Return the model's class, and not the subclass that FSDP makes of each module that it shards."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def _describe_transformer(model: Any) -> dict[str, Any]:
    kind = _class_of(model)
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [kind.__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    files = {"config.json": json.dumps(config, indent=2)}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()

    entries = models.entries(model)
    declared = getattr(model, "all_tied_weights_keys", {})
    tied = [key for key, source in declared.items() if key in entries and entries[key] is entries.get(source)]
    is_scripts_class = not kind.__module__.startswith("transformers.")
    return {"class": kind.__name__, "own": is_scripts_class, "files": files, "tied": tied}


def _describe_adapter(model: Any, name: str, prefix: str) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    # PEFT would gather sharded weights, and only the leader is here. Their names are all that is wanted.
    entries = {key: compat.local(value) for key, value in models.entries(model).items()}
    is_wrapped = hasattr(model, "get_base_model")  # else transformers' add_adapter has put it into the model itself
    base = model.get_base_model() if is_wrapped else model
    with torch.no_grad():
        saved = get_peft_model_state_dict(model, entries, name, save_embedding_layers=False)
    peft_prefix = "" if is_wrapped else "base_model.model."
    keys = {peft_prefix + key: prefix + _key_in_model(key, tensor, entries) for key, tensor in saved.items()}

    values = config.to_dict() | {"inference_mode": True}
    values["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    if config.task_type is None:
        kind = _class_of(base)
        values["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return {
        "adapter": name,
        "base": _describe_base(base, values["base_model_name_or_path"]),
        "files": {"adapter_config.json": json.dumps(codec.plain(values), indent=2)},
        "keys": keys,
    }


def _describe_base(base: Any, source: str | None) -> dict[str, Any] | None:
    """Return how to load an adapter's base model again, or None if transformers cannot."""
    if not source or not _class_of(base).__module__.startswith("transformers."):
        return None
    described = _describe_transformer(base)
    config = json.loads(described["files"]["config.json"])
    if "quantization_config" in config:
        return None
    if Path(source).is_dir():
        source = str(Path(source).resolve())
    return {"class": described["class"], "config": config, "from": source}


def _key_in_model(peft_key: str, tensor: torch.Tensor, entries: dict[str, Any]) -> str:
    """Return the key of the model's entry that PEFT saves under this one."""
    for key, value in entries.items():
        if value is tensor:
            return key
    # A prompt's embeddings are a copy of an entry.
    for key, value in entries.items():
        if getattr(value, "requires_grad", False) and torch.equal(value, tensor):
            return key
    raise ValueError(f"PEFT computes its {peft_key} from the live model")
