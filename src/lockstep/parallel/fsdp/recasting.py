"""Under autocast, autograd keeps a 16-bit copy of each weight for the backward pass: half a model on every rank.

FSDP gathers the weight again for that pass, so the copy can be made again then, to the same bits.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from lockstep import compat

Unpack = Callable[[], torch.Tensor]


def recasting(weights: Callable[[], Sequence[torch.Tensor]]) -> AbstractContextManager[Any]:
    """Return a context in which autograd saves no casts of `weights()`, those of the block that is being called."""

    def pack(tensor: torch.Tensor) -> Unpack:
        source = compat.cast_from(tensor)
        if source is not None and any(source is weight for weight in weights()):
            weight = source.detach()
            dtype = tensor.dtype
            layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: weight.to(dtype, copy=True).as_strided(*layout)
        kept = tensor.detach()
        version = compat.version(tensor)

        def unpack() -> torch.Tensor:
            if compat.version(kept) != version:  # torch leaves this check to whoever has hooks
                raise RuntimeError(
                    f"A tensor of the shape {tuple(kept.shape)} that the backward pass needs has been modified by an "
                    "inplace operation. Use an op that makes a new tensor."
                )
            return kept

        return unpack

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
