"""Describing a model's Hugging Face parts as plain data, so that `lockstep export --format hf` needs no script."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from lockstep.compute import models
from lockstep.run import codec


def describe(model: nn.Module, prefix: str = "") -> Iterator[dict[str, Any]]:
    """An entry for each outermost transformers model, or for each of its PEFT adapters.

    `files` has the text of its configs. `keys` gives the run's name for each tensor of an adapter, and `tied` lists
    the weights of a whole model that repeat another.
    """
    if not (_is(model, "peft.peft_model", "PeftModel") or _is(model, "transformers.modeling_utils", "PreTrainedModel")):
        for name, child in model.named_children():
            yield from describe(child, models.bare(f"{prefix}{name}."))
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            adapters = getattr(model, "peft_config", None)
            parts = [_adapter(model, name, prefix) for name in adapters] if adapters else [_transformer(model)]
    except Exception as error:  # training must not fail for the sake of an export that nobody may ask for
        parts = [{"problem": str(error)}]
    yield from ({"prefix": prefix} | part for part in parts)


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

    config, entries = model.peft_config[name], models.entries(model)
    is_wrapped = hasattr(model, "get_base_model")  # else transformers' add_adapter has put it into the model itself
    base = model.get_base_model() if is_wrapped else model
    with torch.no_grad():
        saved = get_peft_model_state_dict(model, entries, name, save_embedding_layers=_needs_embeddings(base, config))
    keys = {key: _source(key, tensor, entries) for key, tensor in saved.items()}
    if len(model.peft_config) == 1 and not config.is_prompt_learning:
        # PEFT would leave out the layers that a script has unfrozen, but it does load them.
        kept = {id(tensor) for tensor in saved.values()}
        keys |= {own: own for p, own in models.names(model).items() if p.requires_grad and id(p) not in kept}
    values = config.to_dict() | {"inference_mode": True}
    values["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    if config.task_type is None:
        kind = _class_of(base)
        values["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return {
        "adapter": name,
        "files": {"adapter_config.json": json.dumps(codec.plain(values), indent=2)},
        "keys": {key if is_wrapped else f"base_model.model.{key}": prefix + own for key, own in keys.items()},
    }


def _needs_embeddings(base: Any, config: Any) -> bool:
    """Whether the script has resized them. PEFT's own test would ask the hub."""
    with suppress(OSError, AttributeError, ValueError):
        published = type(base.config).from_pretrained(config.base_model_name_or_path, local_files_only=True)
        return bool(config.base_model_name_or_path and published.vocab_size != base.config.vocab_size)
    return False


def _source(key: str, tensor: torch.Tensor, entries: dict[str, Any]) -> str:
    """The model's entry that PEFT saves under this key. A prompt's embeddings are a copy of one."""
    found = [name for name, own in entries.items() if own is tensor] or [
        name for name, own in entries.items() if getattr(own, "requires_grad", False) and torch.equal(own, tensor)
    ]
    if not found:
        raise ValueError(f"PEFT computes its {key} from the live model")
    return found[0]
