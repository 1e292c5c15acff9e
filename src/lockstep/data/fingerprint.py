"""A short description of a dataset that changes when the data does."""

import hashlib
import inspect
import numbers
from typing import Any

import numpy as np
import torch

from lockstep.data.feeds import is_plain, take, unwrap
from lockstep.data.loader import one_thread
from lockstep.data.seeds import derive, preserved, reseed
from lockstep.pytree import leaves, raw_bytes

_SAMPLES = 16
_BYTES = 2**27  # a tensor up to this size is hashed whole; a larger one by evenly spaced rows


def describe(dataset: Any) -> dict[str, Any] | None:
    if dataset is None:
        return None
    base, rows = unwrap(dataset)
    digest = hashlib.sha256(b"" if rows is None else rows.tobytes())
    if (own := _own_fingerprint(base)) is not None:
        digest.update(str(own).encode(errors="backslashreplace"))
    elif is_plain(base):
        for tensor in base.tensors:
            stride = 1 + tensor.nbytes // _BYTES
            spaced = torch.arange(0, len(tensor), stride, device=tensor.device)
            _add(digest, tensor if stride == 1 else take(tensor, spaced))
    else:
        with preserved(), one_thread():
            for index in sorted(set(np.linspace(0, len(dataset) - 1, _SAMPLES).astype(int).tolist())):
                reseed(derive("fingerprint", index))
                for _, leaf in leaves(dataset[index]):
                    _add(digest, leaf)
    return {"length": len(dataset), "fingerprint": digest.hexdigest()}


def _own_fingerprint(dataset: Any) -> Any:
    own = getattr(dataset, "fingerprint", None)
    if not callable(own):
        return own
    try:
        inspect.signature(own).bind()
    except (TypeError, ValueError):
        return None  # it is about something else, such as one molecule
    return own()


def _add(digest: Any, leaf: Any) -> None:
    if isinstance(leaf, torch.Tensor):
        digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
        digest.update(raw_bytes(leaf.to_dense().cpu()).numpy())
    elif isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        for _, item in leaves(leaf.tolist()):
            _add(digest, item)
    elif isinstance(leaf, str | bytes | numbers.Number):
        digest.update(str(leaf).encode(errors="backslashreplace") + b"\0")
    elif hasattr(leaf, "tobytes"):  # arrays and PIL images
        digest.update(leaf.tobytes())
    elif hasattr(leaf, "__dict__"):  # its repr may hold an address, so only its arrays and plain values count
        for _, item in leaves(vars(leaf)):
            if isinstance(item, torch.Tensor | np.ndarray | str | numbers.Number):
                _add(digest, item)
