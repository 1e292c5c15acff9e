"""Choosing how a dataset reaches the device, and doing so for datasets of tensors."""

import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lockstep import compat
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data.conventions import Conventions
from lockstep.data.fingerprint.content import array_parts
from lockstep.data.fingerprint.inspector import DatasetInspector
from lockstep.data.inputs import Feed, Input, Stream
from lockstep.data.loader import LoaderFeed
from lockstep.data.order import MicroBatch
from lockstep.data.samples import Collate
from lockstep.data.seeds import KeptGenerators
from lockstep.data.stream.reader import StreamFeed
from lockstep.data.tensors import Tensors, is_plain, take
from lockstep.data.unwrapping import Rows, among, unwrap
from lockstep.pytree import raw_bytes

# The share of a GPU's free memory that one dataset may take when the user has not chosen.
_ROOM = 0.3
_WATCHED_BYTES = 2**22  # of each tensor that a GPU has a copy of. They are read at each epoch's end


class _Contents:
    """What a feed takes from its dataset once, to tell later whether a script has changed that."""

    def __init__(self, dataset: Any, device: torch.device) -> None:
        base, self._rows = unwrap(dataset)
        self._tensors = list(base.tensors) if is_plain(base) else []  # held, so that no other tensor gets their ids
        self._marks: list[Any] = [(id(tensor), compat.version(tensor)) for tensor in self._tensors]
        self._marks.append(None if isinstance(dataset, IterableDataset) else len(dataset))
        if device.type != "cpu" and getattr(base, "fingerprint", None) is None:
            # A write through NumPy leaves the version as it is, and would never reach the GPU's copy.
            self._marks += [_checksum(tensor) for tensor in self._tensors if tensor.is_cpu and not tensor.is_sparse]

    def equals(self, other: "_Contents") -> bool:
        if isinstance(self._rows, range) and isinstance(other._rows, range):
            return self._marks == other._marks and self._rows == other._rows
        return self._marks == other._marks and np.array_equal(self._rows, other._rows)  # type: ignore[arg-type]


class Feeds:
    """A feed for each dataset. The `kept` ones go to the device once, and again only if the script has changed them."""

    def __init__(
        self, kept: Sequence[Any], device: torch.device, workers: int, collate: Collate | None,
        conventions: Conventions, watchdog: Watchdog,
    ) -> None:  # fmt: skip
        self._device, self._workers, self._collate, self.conventions = device, workers, collate, conventions
        self._watchdog, self.inspector = watchdog, DatasetInspector(collate, workers, conventions, watchdog)
        self._kept: dict[int, tuple[_Contents, Feed] | None] = dict.fromkeys(map(id, kept))

    def __getitem__(self, dataset: Any) -> Feed:
        contents, known = _Contents(dataset, self._device), self._kept.get(id(dataset))
        if known is None or not contents.equals(known[0]):
            known = contents, self._make(dataset)
        if id(dataset) in self._kept:
            self._kept[id(dataset)] = known
        return known[1]

    def _make(self, dataset: Any) -> Feed:
        (base, rows), device = unwrap(dataset), self._device
        if isinstance(dataset, IterableDataset):
            return StreamFeed(dataset, self._collate, self._workers, device, self._watchdog)
        if not is_plain(base) or self._collate is not None:
            reader = partial(self.inspector.reader, dataset, self.inspector.needs_whole_batches(dataset))
            return LoaderFeed(reader, device, self._workers)
        finish = base._batch if isinstance(base, Tensors) else list
        if self.conventions.seeding > 1 and (generators := KeptGenerators(getattr(base, "transform", None))):
            finish = partial(_seeding, generators, finish)
        hold = getattr(base, "on_device", None)
        if hold is None:
            hold = device.type == "cpu" or _size(base.tensors, rows) <= _ROOM * torch.cuda.mem_get_info(device)[0]
        return (HeldFeed if hold else StreamedFeed)(base.tensors, rows, finish, device)


def _checksum(tensor: torch.Tensor) -> list[int]:
    return [zlib.crc32(raw_bytes(part).numpy().data) for part in array_parts(tensor, _WATCHED_BYTES)]


def _seeding(generators: KeptGenerators, transform: Callable[[Any], Any], rows: Any) -> Any:
    with generators.preserved():
        generators.reseed(random.getrandbits(63))  # a draw on the host, so no graph will freeze theirs
        return transform(rows)


def _size(tensors: Sequence[torch.Tensor], rows: Rows) -> float:
    return sum(tensor.nbytes for tensor in tensors) * (1 if rows is None else len(rows) / len(tensors[0]))


class HeldFeed(Feed):
    """All rows are on the device, so a micro-batch's raw input is only its indices."""

    AHEAD = 64  # between two steps, which empty the CPU's caches, making one input takes several times as long

    def __init__(
        self, tensors: Sequence[torch.Tensor], rows: Rows, finish: Callable[..., Any], device: torch.device
    ) -> None:
        super().__init__(device)
        if rows is not None and device.type != "cpu":
            tensors, rows = [_upload_rows(tensor, rows, device) for tensor in tensors], None
        self._tensors = [tensor.detach().to(device) for tensor in tensors]
        self._rows, self._finish = rows, finish

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        inputs = self._inputs(work)
        while ready := list(islice(inputs, self.AHEAD)):
            yield from ready

    def _inputs(self, work: Iterable[MicroBatch]) -> Stream:
        order, indices = None, torch.empty(0)
        for micro in work:
            if micro.order is not order:
                order = micro.order
                indices = self.upload(torch.from_numpy(among(self._rows, order)))
            yield Input(micro, indices[micro.start : micro.stop], micro.size, self)

    def transform(self, raw: torch.Tensor) -> Any:
        return self._finish([take(tensor, raw) for tensor in self._tensors])


class StreamedFeed(Feed):
    """The rows stay on the host or on disk. A thread gathers the next few micro-batches."""

    AHEAD = 3

    def __init__(
        self, tensors: Sequence[torch.Tensor], rows: Rows, finish: Callable[..., Any], device: torch.device
    ) -> None:
        super().__init__(device)
        self._tensors = [tensor.detach().cpu() for tensor in tensors]
        self._rows, self._finish = rows, finish

    def stream(self, work: Iterable[MicroBatch]) -> Stream:
        waiting: deque[tuple[MicroBatch, Future[list[torch.Tensor]]]] = deque()
        with ThreadPoolExecutor(1, "lockstep-gather", initializer=compat.run_ops_serially) as pool:
            for micro in work:
                waiting.append((micro, pool.submit(self._gather, micro.indices)))
                if len(waiting) > self.AHEAD:
                    ready, rows = waiting.popleft()
                    yield Input(ready, rows.result(), ready.size, self)
            for ready, rows in waiting:
                yield Input(ready, rows.result(), ready.size, self)

    def transform(self, raw: list[torch.Tensor]) -> Any:
        return self._finish(raw)

    def _gather(self, indices: np.ndarray) -> list[torch.Tensor]:
        rows = torch.from_numpy(among(self._rows, indices))
        return [self.upload.pin(take(tensor, rows)) for tensor in self._tensors]


def _upload_rows(tensor: torch.Tensor, rows: np.ndarray | range, device: torch.device) -> torch.Tensor:
    """In pieces, so that a memory map never has to fit in the host's memory."""
    held = torch.empty((len(rows), *tensor.shape[1:]), dtype=tensor.dtype, device=device)
    piece = max(1, 2**27 // max(1, tensor[0].nbytes))
    for start in range(0, len(rows), piece):
        some = among(rows, np.arange(start, min(start + piece, len(rows))))
        held[start : start + piece] = take(tensor, torch.from_numpy(some).to(tensor.device))
    return held
