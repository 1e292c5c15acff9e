"""What every way of reading data has in common: a `Feed` reads micro-batches into `Input`s, and uploads them."""

import copy
import traceback
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import torch

from lockstep import pytree
from lockstep.data.order import MicroBatch, Pass, evaluation_share
from lockstep.errors import InputError


class Input(NamedTuple):
    """A micro-batch that has been read. The step's batch is `feed.transform(feed.upload(raw))`."""

    micro: MicroBatch
    raw: Any  # a collated batch, some rows of tensors, or only their indices, depending on the feed
    size: int  # the examples that have arrived, which may be fewer than were asked for, or none
    feed: "Feed"
    error: Exception | None = None  # why nothing has arrived

    def copy(self) -> "Input":
        """Return a copy for one more call of the step, which may change its batch in place."""
        return self._replace(raw=pytree.map_leaves(_copy_leaf, self.raw))


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return pytree.same_class(leaf.clone(), leaf)
    return copy.copy(leaf)


Stream = Generator[Input, None, None]
"""Inputs in order. Closing it ends any workers that read them."""


class Feed:
    """Brings one dataset's micro-batches to the device. `Feeds` chooses the subclass."""

    checksum: int | None = None
    """A checksum of all the samples of its last whole pass. Only the feed of an iterable dataset has one."""

    def __init__(self, device: torch.device) -> None:
        self.upload = Uploader(device)

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        """Yield an input for each micro-batch, in order. A feed may read ahead in `work`."""
        raise NotImplementedError

    def one_pass(self, dataset: Any, plan: Pass) -> Stream:
        """Yield this rank's inputs for one pass over the whole dataset."""
        return self.stream(evaluation_share(len(dataset), *plan))

    def transform(self, raw: Any) -> Any:
        """Turn what was uploaded into the step's batch. This runs after seeding, and inside a CUDA graph."""
        return raw

    def before_transform(self, raw: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Return the samples that an upload stands for, and the part of `transform` that makes a batch of them."""
        return raw, self.transform


class Uploader:
    """Moves a batch to the device without making the host wait.

    It copies from pinned memory on a side stream. The host runs ahead of the GPU, so the copy overlaps earlier work.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor in pinned memory, if the device is a GPU. Any thread may call this."""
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
        can_be_pinned = isinstance(leaf, torch.Tensor) and not leaf.is_cuda and leaf.layout == torch.strided
        if not can_be_pinned:
            return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf
        with torch.cuda.stream(self._stream):
            moved = leaf.pin_memory().to(self._device, non_blocking=True)
        moved.record_stream(torch.cuda.current_stream(self._device))
        return pytree.same_class(moved, leaf)


class BadSampleError(Exception):
    """Carries an InputError's message from where a sample was read to where the error can be raised."""


def exit_as_error(stop: SystemExit, where: str) -> InputError:
    """Turn a dataset's `sys.exit()` into an error. Otherwise the job would end as a success, or lose a worker."""
    frames = traceback.extract_tb(stop.__traceback__)
    # A bare exit() adds a frame in Python's _sitebuiltins.
    caller = next(frame for frame in reversed(frames) if "_sitebuiltins" not in frame.filename)
    code = "" if stop.code is None else repr(stop.code)
    return InputError(f"{caller.filename}, line {caller.lineno}, has called sys.exit({code}).\n{where}")
