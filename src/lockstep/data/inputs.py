"""What every way of reading data has in common."""

import copy
import traceback
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch

from lockstep import pytree
from lockstep.data.order import MicroBatch, Pass, evaluation_share
from lockstep.errors import InputError


class BadSampleError(Exception):
    """An InputError's text, on its way from where a sample was read to where the error can be raised."""


def exit_as_error(stop: SystemExit, where: str) -> InputError:
    """For a dataset that gives up with `sys.exit()`. The job would end as a success, or lose a worker unexplained."""
    frames = traceback.extract_tb(stop.__traceback__)
    caller = next(frame for frame in reversed(frames) if "_sitebuiltins" not in frame.filename)  # a bare exit()
    code = "" if stop.code is None else repr(stop.code)
    return InputError(f"{caller.filename}, line {caller.lineno}, has called sys.exit({code}).\n{where}")


class Input(NamedTuple):
    """A micro-batch that has been read."""

    micro: MicroBatch
    raw: Any  # what the feed's `upload` takes
    size: int  # the examples that have arrived, which may be fewer than were asked for, or none
    feed: "Feed"
    error: Exception | None = None  # why none has

    def copy(self) -> "Input":
        """For running it more than once: a step may change its batch in place."""
        return self._replace(raw=pytree.map_leaves(_copy, self.raw))


Stream = Generator[Input, None, None]


class Feed:
    """Brings one dataset's micro-batches to the device."""

    checksum: int | None = None
    """Of all the samples in its last whole pass, if it has to read them all."""

    def __init__(self, device: torch.device) -> None:
        self.upload = Uploader(device)

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        """An input for each micro-batch, in order. It may read ahead."""
        raise NotImplementedError

    def one_pass(self, dataset: Any, cut: Pass) -> Stream:
        """This rank's part of the whole dataset."""
        return self.stream(evaluation_share(len(dataset), *cut))

    def transform(self, raw: Any) -> Any:
        """What the step gets, from what was uploaded. This runs after seeding, and inside a CUDA graph."""
        return raw


def _copy(leaf: Any) -> Any:
    return pytree.same_class(leaf.clone(), leaf) if isinstance(leaf, torch.Tensor) else copy.copy(leaf)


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
        batch = pytree.map_leaves(self._move, batch)
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return batch

    def _move(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.is_cuda or leaf.layout != torch.strided:
            return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf
        with torch.cuda.stream(self._stream):
            moved = leaf.pin_memory().to(self._device, non_blocking=True)
        moved.record_stream(torch.cuda.current_stream(self._device))
        return pytree.same_class(moved, leaf)
