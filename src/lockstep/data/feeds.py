"""Choosing the feed that reads a dataset, and making a new one when the script has changed the dataset."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lockstep import compat, pytree
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data.conventions import Conventions
from lockstep.data.fingerprint.content import array_parts
from lockstep.data.fingerprint.inspector import DatasetInspector
from lockstep.data.inputs import Feed
from lockstep.data.loader import LoaderFeed
from lockstep.data.samples import Collate, SampleReader
from lockstep.data.stream.reader import StreamFeed
from lockstep.data.tensors import is_tensor_dataset, tensor_feed
from lockstep.data.unwrapping import unwrap

_WATCHED_BYTES = 2**22  # of each tensor that a GPU has a copy of. They are read at each epoch's end


class Feeds:
    """Gives the feed for a dataset, as in `feeds[dataset]`.

    The feeds of the `kept` datasets are reused, so their tensors go to the device once, and again only if the script
    has changed them. Any other dataset gets a new feed each time.
    """

    def __init__(
        self,
        kept: Sequence[Any],
        device: torch.device,
        workers: int,
        collate: Collate | None,
        conventions: Conventions,
        watchdog: Watchdog,
    ) -> None:
        self.conventions = conventions
        self.inspector = DatasetInspector(collate, workers, conventions, watchdog)
        self._device = device
        self._workers = workers
        self._collate = collate
        self._watchdog = watchdog
        self._kept_ids = {id(dataset) for dataset in kept}
        self._feeds: dict[int, tuple[Feed, _DatasetVersion]] = {}  # by the dataset's id

    def __getitem__(self, dataset: Any) -> Feed:
        version = _DatasetVersion(dataset, self._device)
        if id(dataset) in self._feeds:
            feed, known_version = self._feeds[id(dataset)]
            if version.equals(known_version):
                return feed
        feed = self._new_feed(dataset)
        if id(dataset) in self._kept_ids:
            self._feeds[id(dataset)] = (feed, version)
        return feed

    def _new_feed(self, dataset: Any) -> Feed:
        if isinstance(dataset, IterableDataset):
            return StreamFeed(dataset, self._collate, self._workers, self._device, self._watchdog)
        seeds_kept_generators = self.conventions.seeding > 1
        base, rows = unwrap(dataset)
        if is_tensor_dataset(base) and self._collate is None:
            return tensor_feed(base, rows, self._device, seeds_kept_generators)
        whole_batches = self.inspector.needs_whole_batches(dataset)
        make_reader = partial(SampleReader, dataset, self._collate, seeds_kept_generators, whole_batches)
        return LoaderFeed(make_reader, self._device, self._workers)


class _DatasetVersion:
    """Tells whether the script has changed what a feed takes from its dataset only once: its rows and its tensors."""

    def __init__(self, dataset: Any, device: torch.device) -> None:
        base, self._rows = unwrap(dataset)
        self._length = None if isinstance(dataset, IterableDataset) else len(dataset)
        # The tensors are kept, so that no other tensor gets one of their ids.
        self._tensors = list(base.tensors) if is_tensor_dataset(base) else []
        self._versions = [(id(tensor), compat.version(tensor)) for tensor in self._tensors]
        self._checksums = []
        if device.type != "cpu" and getattr(base, "fingerprint", None) is None:
            # A write through NumPy leaves a tensor's version as it is, and would never reach the GPU's copy.
            self._checksums = [_checksum(tensor) for tensor in self._tensors if tensor.is_cpu and not tensor.is_sparse]

    def equals(self, other: "_DatasetVersion") -> bool:
        if self._length != other._length or self._versions != other._versions or self._checksums != other._checksums:
            return False
        if isinstance(self._rows, range) and isinstance(other._rows, range):
            return self._rows == other._rows  # they may be too long for arrays
        return np.array_equal(self._rows, other._rows)  # type: ignore[arg-type]


def _checksum(tensor: torch.Tensor) -> list[int]:
    return [zlib.crc32(pytree.raw_bytes(part).numpy().data) for part in array_parts(tensor, _WATCHED_BYTES)]
