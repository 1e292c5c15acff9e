"""Walking batches and outputs that are tuples, lists, mappings or dataclasses of tensors."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType, NoneType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

# Asking whether anything else is a Tensor is slow. A PackedSequence keeps one field on the CPU.
_LEAVES = (NoneType, str, bytes, int, float, torch.Tensor, PackedSequence)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_PIECE_BYTES = 2**20


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `function` applied to each leaf, in a fixed order. Containers keep their class."""
    parts = children(value)
    if parts is None:
        return function(value)
    return with_children(value, [map_leaves(function, child) for _, child in parts])


def with_children(value: Any, new: list[Any]) -> Any:
    """Return a container like `value`, with these in the places of its children."""
    old = [child for _, child in children(value) or ()]
    if all(map(operator.is_, old, new)):
        return value
    kind = type(value)
    if kind in (list, tuple) or hasattr(kind, "n_fields"):  # the last is what torch.max returns
        return kind(new)
    if hasattr(kind, "_fields") and not hasattr(value, "__dict__"):
        return tuple.__new__(kind, new)
    if kind in (dict, MappingProxyType):
        return kind(dict(zip(value, new, strict=True)))
    # Any other class knows how to copy itself. It takes the new children for copies that have been made already.
    copied = copy.deepcopy(value, dict(zip(map(id, old), new, strict=True)))
    for name, attribute in getattr(value, "__dict__", {}).items():
        vars(copied).setdefault(name, attribute)  # its __getstate__ may leave some out
    return copied


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor. Each tensor keeps its class."""
    return map_leaves(lambda leaf: same_class(function(leaf), leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def rebuilder(value: Any) -> Callable[[Iterator[torch.Tensor]], Any]:
    """Return a function that gives `value` with other tensors in it. Used often, it is faster than a walk."""
    if not tensors_in(value):
        return lambda tensors: value
    kind = type(value)
    if kind in _PLAIN:
        return next
    if kind is tuple or (hasattr(kind, "_fields") and isinstance(value, tuple) and not hasattr(value, "__dict__")):
        parts = [rebuilder(child) for child in value]
        return lambda tensors: tuple.__new__(kind, [part(tensors) for part in parts])
    return lambda tensors: map_tensors(lambda old: next(tensors), value)


def same_class(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Return `new` with the class and the attributes of `old`.

    Most operators drop a subclass, such as torchvision's BoundingBoxes, or at least its attributes.
    """
    kind = type(old)
    if new is old or kind in _PLAIN or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return new
    new = new.as_subclass(kind)
    vars(new).update(vars(old))
    return new


def leaves(value: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Return each leaf with its path, in the order in which `map_leaves` visits them."""
    parts = children(value)
    if parts is None:
        return [(path, value)]
    return [leaf for key, child in parts for leaf in leaves(child, (*path, key))]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the leaves that are tensors."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for _, child in children(value) or () for tensor in tensors_in(child)]


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values as flat uint8, in row-major order. It shares memory with a contiguous tensor."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a lone element may have any stride


def same_bits(first: Any, second: Any) -> bool:
    """Return whether two values have the same structure, and the same bits in every leaf. NaN equals NaN."""
    first_leaves = leaves(first)
    second_leaves = leaves(second)
    if [path for path, _ in first_leaves] != [path for path, _ in second_leaves]:
        return False
    differs = []  # read once at the end, so that the host waits for the device only once
    for (_, a), (_, b) in zip(first_leaves, second_leaves, strict=True):
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                return False
            differs.append(_differ(_bits(a), _bits(b)))
        elif type(a) is not type(b) or a != b:
            return False
    if not differs:
        return True
    return not torch.stack([flag.to(differs[0].device) for flag in differs]).any()


def _differ(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return whether two vectors differ anywhere. One on another device is brought to the second in small pieces."""
    if first.device == second.device:
        return (first != second).any()
    length = _PIECE_BYTES // first.itemsize
    pairs = zip(first.split(length), second.split(length), strict=True)
    return torch.stack([(a.to(b.device) != b).any() for a, b in pairs]).any()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bits, in words where it can, as a comparison takes a byte for each element."""
    return raw_bytes(tensor).view(torch.int32 if tensor.element_size() >= 4 else torch.uint8)


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's keys and items, or None for a leaf."""
    if type(value) is not tuple and isinstance(value, _LEAVES):
        return None
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A field with init=False may be one that the step fills in.
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return [(name, getattr(value, name)) for name in names]
    return None
