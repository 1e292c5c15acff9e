"""A dataset that is a few tensors."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from lockstep.errors import InputError
from lockstep.pytree import map_tensors

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Tensors(Dataset[Any]):
    """A dataset that lives on the device, and is read and transformed a whole micro-batch at a time.

    Example:
        Tensors(images, labels, transform=lambda x, y: (x / 255 + 0.1 * torch.randn_like(x), y))

    Args:
        tensors: Tensors or NumPy arrays with one row for each example. A memory map is not copied.
        transform: Takes one micro-batch of each tensor (or all of them as one tuple) and returns the batch.
            It runs on the device. Without it, the batch is the tuple.
        on_device: Whether a GPU holds all the rows, or is sent each micro-batch. Unset, it holds them if they fit.
            The bits are the same either way.
        fingerprint: Names the content, so that a resume need not hash it.
    """

    def __init__(
        self,
        *tensors: torch.Tensor | np.ndarray,
        transform: Callable[..., Any] | None = None,
        on_device: bool | None = None,
        fingerprint: str | None = None,
    ) -> None:
        self.tensors = tuple(_as_tensor(value, position) for position, value in enumerate(tensors, 1))
        lengths = [len(tensor) for tensor in self.tensors]
        if len(set(lengths)) != 1:
            raise InputError(f"Tensors needs tensors with one row for each example, but their lengths are {lengths}.")
        self.transform = transform
        self.on_device = on_device
        self.fingerprint = fingerprint
        self._spread = transform is not None and _takes_each(transform, len(tensors))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> Any:
        batch = self._batch([tensor[index].unsqueeze(0).clone() for tensor in self.tensors])
        return map_tensors(lambda tensor: tensor[0] if tensor.dim() else tensor, batch)

    def _batch(self, rows: Sequence[torch.Tensor]) -> Any:
        if self.transform is None:
            return tuple(rows)
        batch = self.transform(*rows) if self._spread else self.transform(tuple(rows))
        if batch is None:
            raise InputError("The transform of Tensors returned None. Return the batch, as in `return x, y`.")
        return batch


def _as_tensor(value: Any, position: int) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        if not value.dtype.isnative or any(stride < 0 for stride in value.strides):
            value = value.astype(value.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # rows are only ever copied out
            value = torch.from_numpy(value)
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        raise InputError(
            f"Argument {position} of Tensors is a {type(value).__name__} that has no rows of numbers. "
            "Give tensors or numeric NumPy arrays; for strings and other objects, use a torch Dataset."
        )
    return value.detach()


def _takes_each(transform: Callable[..., Any], count: int) -> bool:
    """Whether the transform wants one argument for each tensor, and not the tuple."""
    try:
        signature = inspect.signature(transform.forward if isinstance(transform, torch.nn.Module) else transform)
    except (TypeError, ValueError):
        return True
    for arguments in (count, 1):
        try:
            signature.bind(*range(arguments))
        except TypeError:
            continue
        return arguments == count
    raise InputError(
        f"Tensors holds {count} tensors, but its transform takes {signature}. Give it one parameter for each tensor."
    )


def is_plain(dataset: Any) -> bool:
    """Whether reading rows of `dataset.tensors` is all that `__getitem__` does."""
    own = getattr(type(dataset), "__getitem__", None) in (Tensors.__getitem__, TensorDataset.__getitem__)
    return own and not hasattr(dataset, "__getitems__")


def take(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of some rows."""
    if tensor.dtype in _SIGNED:  # torch cannot index the wide unsigned types
        return take(tensor.view(_SIGNED[tensor.dtype]), rows).view(tensor.dtype)
    # index_select would first copy the whole of a tensor that is not contiguous.
    return tensor.index_select(0, rows) if tensor.is_contiguous() else tensor[rows].contiguous()
