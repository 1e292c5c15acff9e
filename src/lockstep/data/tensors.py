"""Datasets that are only a few tensors, and the two feeds that read them a whole micro-batch at a time."""

import inspect
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from lockstep import compat, pytree
from lockstep.data.inputs import Feed, Input, Stream
from lockstep.data.order import MicroBatch
from lockstep.data.seeds import KeptGenerators
from lockstep.data.unwrapping import Rows, rows_at
from lockstep.errors import InputError

_MEMORY_SHARE = 0.3  # of a GPU's free memory, which one dataset may take when the user has not set `on_device`
_UPLOAD_BYTES = 2**27
_SIGNED_TYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

MakeBatch = Callable[[list[torch.Tensor]], Any]
"""Turns a micro-batch's rows of each tensor into the step's batch."""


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
        self._passes_each = transform is not None and _takes_each_tensor(transform, len(tensors))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> Any:
        # The transform takes batches, so it gets a batch of one.
        batch = self._batch([tensor[index].unsqueeze(0).clone() for tensor in self.tensors])
        return pytree.map_tensors(lambda tensor: tensor[0] if tensor.dim() else tensor, batch)

    def _batch(self, rows: Sequence[torch.Tensor]) -> Any:
        """Return the batch that the transform makes of some rows of each tensor."""
        if self.transform is None:
            return tuple(rows)
        batch = self.transform(*rows) if self._passes_each else self.transform(tuple(rows))
        if batch is None:
            raise InputError("The transform of Tensors returned None. Return the batch, as in `return x, y`.")
        return batch


def _as_tensor(value: Any, position: int) -> torch.Tensor:
    """Return an argument of Tensors as a tensor, which shares its memory where torch allows that."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":  # booleans and all kinds of numbers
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


def _takes_each_tensor(transform: Callable[..., Any], count: int) -> bool:
    """Return whether the transform takes one argument for each of so many tensors, and not their tuple."""
    function = transform.forward if isinstance(transform, torch.nn.Module) else transform
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # a built-in function may have no signature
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


def is_tensor_dataset(dataset: Any) -> bool:
    """Return whether this is a Tensors or a TensorDataset, and no subclass has changed how it reads a sample."""
    getitem = getattr(type(dataset), "__getitem__", None)
    return getitem in (Tensors.__getitem__, TensorDataset.__getitem__) and not hasattr(dataset, "__getitems__")


def take(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy of some rows."""
    if tensor.dtype in _SIGNED_TYPES:  # torch cannot index the wide unsigned types
        return take(tensor.view(_SIGNED_TYPES[tensor.dtype]), rows).view(tensor.dtype)
    if tensor.is_contiguous():
        return tensor.index_select(0, rows)
    return tensor[rows].contiguous()  # index_select would first copy the whole tensor


def tensor_feed(dataset: Any, rows: Rows, device: torch.device, seeds_kept_generators: bool) -> Feed:
    """Return the feed for these rows of a dataset for which `is_tensor_dataset` holds."""
    make_batch: MakeBatch = dataset._batch if isinstance(dataset, Tensors) else list
    if seeds_kept_generators:
        generators = KeptGenerators(getattr(dataset, "transform", None))
        if generators:
            make_batch = partial(_make_seeded_batch, make_batch, generators)
    on_device = getattr(dataset, "on_device", None)
    if on_device is None:
        on_device = _fits_on(device, dataset.tensors, rows)
    feed_type = DeviceTensorFeed if on_device else HostTensorFeed
    return feed_type(dataset.tensors, rows, make_batch, device)


def _make_seeded_batch(make_batch: MakeBatch, generators: KeptGenerators, rows: list[torch.Tensor]) -> Any:
    with generators.preserved():
        # This draw on the host also keeps the step out of a CUDA graph, which would freeze the generators' draws.
        generators.reseed(random.getrandbits(63))
        return make_batch(rows)


def _fits_on(device: torch.device, tensors: Sequence[torch.Tensor], rows: Rows) -> bool:
    if device.type == "cpu":
        return True
    kept_share = 1 if rows is None else len(rows) / len(tensors[0])
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return kept_share * sum(tensor.nbytes for tensor in tensors) <= _MEMORY_SHARE * free_bytes


class DeviceTensorFeed(Feed):
    """Holds all the rows on the device, so that a micro-batch's raw input is only its indices."""

    # Inputs are made so many at a time. A step empties the CPU's caches, so one at a time takes several times as long.
    _AHEAD = 64

    def __init__(
        self, tensors: Sequence[torch.Tensor], rows: Rows, make_batch: MakeBatch, device: torch.device
    ) -> None:
        super().__init__(device)
        if rows is not None and device.type != "cpu":  # a GPU gets only the rows that a Subset keeps
            tensors = [_upload_rows(tensor, rows, device) for tensor in tensors]
            rows = None
        self._tensors = [tensor.detach().to(device) for tensor in tensors]
        self._rows = rows
        self._make_batch = make_batch

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        inputs = self._inputs(work)
        while True:
            ready = list(islice(inputs, self._AHEAD))
            if not ready:
                return
            yield from ready

    def _inputs(self, work: Iterable[MicroBatch]) -> Stream:
        """Yield the inputs. Many micro-batches are slices of one order, which is uploaded once."""
        order = None
        uploaded_order = torch.empty(0)
        for micro in work:
            if micro.order is not order:
                order = micro.order
                uploaded_order = self.upload(torch.from_numpy(rows_at(self._rows, order)))
            yield Input(micro, uploaded_order[micro.start : micro.stop], micro.size, self)

    def transform(self, raw: torch.Tensor) -> Any:
        return self._make_batch([take(tensor, raw) for tensor in self._tensors])

    def before_transform(self, raw: torch.Tensor) -> tuple[Any, MakeBatch]:
        return [take(tensor, raw) for tensor in self._tensors], self._make_batch


def _upload_rows(tensor: torch.Tensor, rows: np.ndarray | range, device: torch.device) -> torch.Tensor:
    """Copy some rows to the device in pieces, so that a memory map never has to fit in the host's memory."""
    uploaded = torch.empty((len(rows), *tensor.shape[1:]), dtype=tensor.dtype, device=device)
    rows_per_piece = max(1, _UPLOAD_BYTES // max(1, tensor[0].nbytes))
    for start in range(0, len(rows), rows_per_piece):
        stop = min(start + rows_per_piece, len(rows))
        piece = torch.from_numpy(rows_at(rows, np.arange(start, stop)))
        uploaded[start:stop] = take(tensor, piece.to(tensor.device))
    return uploaded


class HostTensorFeed(Feed):
    """Leaves the rows on the host or on disk. A thread gathers the next few micro-batches, as their raw inputs."""

    _AHEAD = 3

    def __init__(
        self, tensors: Sequence[torch.Tensor], rows: Rows, make_batch: MakeBatch, device: torch.device
    ) -> None:
        super().__init__(device)
        self._tensors = [tensor.detach().cpu() for tensor in tensors]
        self._rows = rows
        self._make_batch = make_batch

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        pending: deque[Future[Input]] = deque()
        with ThreadPoolExecutor(1, "lockstep-gather", initializer=compat.run_ops_serially) as pool:
            for micro in work:
                pending.append(pool.submit(self._gather, micro))
                if len(pending) > self._AHEAD:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def _gather(self, micro: MicroBatch) -> Input:
        rows = torch.from_numpy(rows_at(self._rows, micro.indices))
        pinned = [self.upload.pin(take(tensor, rows)) for tensor in self._tensors]
        return Input(micro, pinned, micro.size, self)

    def transform(self, raw: list[torch.Tensor]) -> Any:
        return self._make_batch(raw)
