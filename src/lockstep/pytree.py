"""Walking batches and outputs that are tuples, lists, mappings or dataclasses of tensors."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure with `function` applied to each leaf, in a fixed order."""
    if isinstance(value, torch.Tensor | PackedSequence):  # a PackedSequence keeps one field on the CPU
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(clone, field.name, map_leaves(function, getattr(value, field.name)))
        return clone
    return function(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def leaves(value: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Each leaf with its path, in the order that `map_leaves` visits them."""
    children: Any
    if isinstance(value, torch.Tensor | PackedSequence):
        return [(path, value)]
    if isinstance(value, tuple | list):
        children = enumerate(value)
    elif isinstance(value, Mapping):
        children = value.items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        return [(path, value)]
    return [leaf for key, child in children for leaf in leaves(child, (*path, key))]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values as flat uint8, in row-major order. It shares memory with a contiguous tensor."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a lone element may have any stride
