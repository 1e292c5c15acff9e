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
    if not (_is(model, "peft.peft_model", "PeftModel") or _is(model, "transformers.modeling_utils", "PreTrainedModel")):
        for name, child in model.named_children():
            yield from describe(child, models.bare(f"{prefix}{name}."))
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            adapters = getattr(model, "peft_config", None)
            parts = [_adapter(model, name, prefix) for name in adapters] if adapters else [_transformer(model)]
            layers = describe_layers(model)
            parts = [part | {"layers": layers} for part in parts]
    except Exception as error:  # training must not fail for the sake of an export that nobody may ask for
        parts = [{"problem": str(error)}]
    yield from ({"prefix": prefix} | part for part in parts)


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
    """A model's own file stands for all its classes, as it has one for each attention kernel."""
    kind = _class_of(layer)
    return kind.__module__ if kind.__module__.startswith("transformers.models.") else kind.__name__


def _scripts_code(layer: nn.Module) -> list[str]:
    """Return the names of the forward method and the forward hooks that are no library's, and that return something."""
    names = []
    for given in (layer.forward, *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()):
        function: Any = inspect.unwrap(getattr(given, "func", given))
        if not inspect.isroutine(function):
            function = type(function).__call__
        if hasattr(function, "__code__") and not is_installed(function) and _returns_something(function):
            names += [] if function.__module__.startswith("lockstep.") else [function.__name__]
    return names


def _returns_something(function: Any) -> bool:
    for before, step in pairwise(dis.get_instructions(function)):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return True
        if step.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None):
            return True
    return False


def _is(model: nn.Module, library: str, kind: str) -> bool:
    """A library that the script has not imported has built nothing."""
    return isinstance(model, getattr(sys.modules.get(library), kind, ()))


def _class_of(model: nn.Module) -> type:
    """FSDP makes a subclass of each module that it shards."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def _transformer(model: Any) -> dict[str, Any]:
    kind, entries = _class_of(model), models.entries(model)
    config = json.loads(model.config.to_json_string()) | {"architectures": [kind.__name__]}
    files = {"config.json": json.dumps(config | {"dtype": str(model.dtype).removeprefix("torch.")}, indent=2)}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    declared = getattr(model, "all_tied_weights_keys", {})
    tied = [key for key, source in declared.items() if key in entries and entries[key] is entries.get(source)]
    return {
        "class": kind.__name__,
        "own": not kind.__module__.startswith("transformers."),
        "files": files,
        "tied": tied,
    }


def _adapter(model: Any, name: str, prefix: str) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    # PEFT would gather sharded weights, and only the leader is here. Their names are all that is wanted.
    entries = {key: compat.local(value) for key, value in models.entries(model).items()}
    is_wrapped = hasattr(model, "get_base_model")  # else transformers' add_adapter has put it into the model itself
    base = model.get_base_model() if is_wrapped else model
    with torch.no_grad():
        saved = get_peft_model_state_dict(model, entries, name, save_embedding_layers=False)
    keys = {key: _source(key, tensor, entries) for key, tensor in saved.items()}
    values = config.to_dict() | {"inference_mode": True}
    values["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    if config.task_type is None:
        kind = _class_of(base)
        values["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return {
        "adapter": name,
        "base": _base(base, values["base_model_name_or_path"]),
        "files": {"adapter_config.json": json.dumps(codec.plain(values), indent=2)},
        "keys": {key if is_wrapped else f"base_model.model.{key}": prefix + own for key, own in keys.items()},
    }


def _base(base: Any, source: str | None) -> dict[str, Any] | None:
    """Return how to load an adapter's base model again, or None if transformers cannot."""
    if not source or not _class_of(base).__module__.startswith("transformers."):
        return None
    described = _transformer(base)
    config = json.loads(described["files"]["config.json"])
    source = str(Path(source).resolve()) if Path(source).is_dir() else source
    return None if "quantization_config" in config else {"class": described["class"], "config": config, "from": source}


def _source(key: str, tensor: torch.Tensor, entries: dict[str, Any]) -> str:
    """The model's entry that PEFT saves under this key. A prompt's embeddings are a copy of one."""
    found = [name for name, own in entries.items() if own is tensor] or [
        name for name, own in entries.items() if getattr(own, "requires_grad", False) and torch.equal(own, tensor)
    ]
    if not found:
        raise ValueError(f"PEFT computes its {key} from the live model")
    return found[0]
