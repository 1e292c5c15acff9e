"""State as JSON plus a table of tensors, so that loading it never runs code."""

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.errors import InputError


class PerParameter(NamedTuple):
    """A tensor with its parameter's shape, which is sharded whenever the parameter is."""

    parameter: str
    tensor: torch.Tensor


_OBJECT = "$object"  # the key under which `storable` keeps an object's own state
_SEQUENCES = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, Counter)}


def encode(value: Any, tensors: dict[str, torch.Tensor], path: str = "state") -> Any:
    """Return `value` as JSON data, and add its tensors to `tensors`, under their paths.

    A value that JSON has no type for becomes a dict, whose key "$" names the type.
    """
    if isinstance(value, PerParameter):
        return encode(value.tensor, tensors, path) | {"like": value.parameter}
    if isinstance(value, torch.Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value
        return {"$": "tensor", "key": path, "cuda": value.is_cuda}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        data = encode(torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy()), tensors, path)
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$": "numpy", "dtype": value.dtype.str, "shape": shape, "data": data}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"$": "dtype", "value": str(value)}
    if isinstance(value, Path):
        return {"$": "path", "value": str(value)}
    if isinstance(value, Mapping):
        return _encode_mapping(value, tensors, path)
    if isinstance(value, list | tuple | set | frozenset | deque):
        return _encode_collection(value, tensors, path)
    raise InputError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold without pickling. "
        "Have state_dict() return tensors, arrays, numbers, strings, lists and dicts."
    )


def _encode_mapping(mapping: Any, tensors: dict[str, torch.Tensor], path: str) -> dict[str, Any]:
    if type(mapping) is dict and all(isinstance(key, str) and key != "$" for key in mapping):
        return {key: encode(item, tensors, f"{path}/{key}") for key, item in mapping.items()}
    pairs = [[encode(key, tensors, path), encode(item, tensors, f"{path}/{key}")] for key, item in mapping.items()]
    factory: Any = mapping.default_factory if isinstance(mapping, defaultdict) else None
    if factory in _FACTORIES.values():
        return {"$": "default", "items": pairs, "factory": factory.__name__}
    tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(mapping, kind)), "dict")
    return {"$": tag, "items": pairs}


def _encode_collection(collection: Any, tensors: dict[str, torch.Tensor], path: str) -> Any:
    items = [encode(item, tensors, f"{path}/{number}") for number, item in enumerate(collection)]
    if isinstance(collection, deque):
        return {"$": "deque", "items": items, "limit": collection.maxlen}
    for tag, kind in _SEQUENCES.items():
        if isinstance(collection, kind):
            return {"$": tag, "items": items}
    return items


def decode(data: Any, fetch: Callable[[dict[str, Any]], torch.Tensor]) -> Any:
    """Return the value that `encode` was given. `fetch` returns a tensor from its entry, which has its `key`."""
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    tag = data.get("$")
    match tag:
        case None:
            return {key: decode(item, fetch) for key, item in data.items()}
        case "tensor":
            return fetch(data)
        case "numpy":
            array = np.frombuffer(fetch(data["data"]).numpy().tobytes(), data["dtype"]).copy()
            return array[0] if data["shape"] is None else array.reshape(data["shape"])
        case "float":
            return float(data["value"])
        case "bytes":
            return base64.b64decode(data["value"])
        case "dtype":
            dtypes = (kind for kind in vars(torch).values() if isinstance(kind, torch.dtype))
            return next(dtype for dtype in dtypes if str(dtype) == data["value"])
        case "path":
            return Path(data["value"])
        case "default":
            return defaultdict(_FACTORIES[data["factory"]], decode(data["items"], fetch))
        case "deque":
            return deque(decode(data["items"], fetch), data["limit"])
    items = decode(data["items"], fetch)
    return _SEQUENCES[tag](items) if tag in _SEQUENCES else _MAPPINGS[tag](dict(items))


def tensor_entries(data: Any) -> list[dict[str, Any]]:
    """Return the entries that `decode` would fetch."""
    if isinstance(data, dict):
        return [data] if data.get("$") == "tensor" else tensor_entries(list(data.values()))
    if isinstance(data, list):
        return [entry for item in data for entry in tensor_entries(item)]
    return []


def can_encode(value: Any) -> bool:
    try:
        encode(value, {})
    except InputError:
        return False
    return True


def storable(value: Any) -> Any:
    """Return what can be encoded of a scheduler's or an optimizer's state, which may hold functions and schedulers.

    Functions and other objects are code: the script that resumes makes its own, and `merged` keeps those.
    """
    if can_encode(value):
        return value
    if isinstance(value, Mapping):
        return {key: storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    if hasattr(value, "load_state_dict") and not isinstance(value, torch.optim.Optimizer):
        return {_OBJECT: storable(value.state_dict())}
    return {_OBJECT: None}


def merged(fresh: Any, saved: Any) -> Any:
    """Return a `storable` state, with the objects that it lacks taken from the state of one that was just built."""
    if isinstance(saved, dict) and _OBJECT in saved:
        if saved[_OBJECT] is not None:
            fresh.load_state_dict(merged(fresh.state_dict(), saved[_OBJECT]))
        return fresh
    if type(saved) is dict and isinstance(fresh, Mapping):
        return {key: merged(fresh.get(key), item) for key, item in saved.items()}
    if isinstance(saved, list) and isinstance(fresh, list | tuple) and len(saved) == len(fresh):
        return [merged(*pair) for pair in zip(fresh, saved, strict=True)]
    return saved


def plain(value: Any) -> Any:
    """Return `value` as strict JSON data that is only for reading and comparing. It cannot be turned back."""
    return json.loads(json.dumps(value, default=_plain_leaf, skipkeys=True), parse_constant=str)


def _plain_leaf(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Mapping):
        return dict(value)
    return str(value) if isinstance(value, Path) else f"<{type(value).__name__}>"
