"""Moving a batch to the device without making the host wait."""

from typing import Any

import torch

from lockstep.pytree import map_leaves, same_class


class Uploader:
    """Copies from pinned memory on a side stream. The host runs ahead of the GPU, so the copy overlaps earlier work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return tensor
        with torch.cuda.device(self._device):  # a new thread starts on GPU 0
            return tensor.pin_memory()

    def __call__(self, batch: Any) -> Any:
        if self._stream is None or (isinstance(batch, torch.Tensor) and batch.is_cuda):
            return batch
        batch = map_leaves(self._move, batch)
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return batch

    def _move(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.is_cuda or leaf.layout != torch.strided:
            return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf
        with torch.cuda.stream(self._stream):
            moved = leaf.pin_memory().to(self._device, non_blocking=True)
        moved.record_stream(torch.cuda.current_stream(self._device))
        return same_class(moved, leaf)
