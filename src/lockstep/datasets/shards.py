"""WebDataset's tar files, read by index."""

import hashlib
import itertools
import json
import operator
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from lockstep.cluster import environment
from lockstep.datasets import display, paths, pool, tar_index
from lockstep.datasets.tar_index import HEADER, SPAN
from lockstep.errors import InputError, check_call


class Shards(Dataset[Any]):
    """The samples of WebDataset tar files, as a map-style dataset. Each is `{"__key__": str, extension: bytes}`.

    Each shard is read once to index it, into the cache. From then on a sample is one read, and its checksum is checked.

    Example:
        Shards("train-{000000..000127}.tar", transform=lambda sample: (decode(sample["jpg"]), int(sample["cls"])))

    Args:
        files: A path, a folder, a pattern with braces or wildcards, or a list of those.
        transform: Maps each sample.
    """

    def __init__(self, files: paths.Files, transform: Callable[[dict[str, Any]], Any] | None = None) -> None:
        if transform is not None:
            check_call(transform, "The transform of Shards", ("sample",), 'transform=lambda sample: sample["jpg"]')
        self._shards = paths.expand(files, (".tar", ".tar.gz", ".tgz"), "Shards")
        self.name = paths.name_of(self._shards)
        self.transform = transform
        self._indexes = [paths.File.at(path) for path in _indexed(self._shards)]
        counts, hashes = zip(*(tar_index.header(index) for index in self._indexes), strict=True)
        self._starts = [0, *itertools.accumulate(counts)]
        self.fingerprint = hashlib.sha256(b"".join(hashes)).hexdigest()
        if not self._starts[-1]:
            raise InputError(
                f"The shards ({self.name}) are empty. A sample is a group of files with one name, such as 0001.jpg and "
                "0001.cls. Check how they were written."
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def _entry(self, index: int) -> tuple[paths.File, Any]:
        at = range(len(self))[operator.index(index)]
        number = bisect_right(self._starts, at) - 1
        table = self._indexes[number]
        start, stop = SPAN.unpack(table.read(HEADER.size + 8 * (at - self._starts[number]), SPAN.size))
        return self._shards[number], json.loads(table.read(start, stop - start))

    def _place_in_file(self, index: int) -> str:
        """Return where a sample is stored, for `lockstep replay`."""
        shard, (key, *_) = self._entry(index)
        return f"{shard.path}: {key}"

    def __getitem__(self, index: int) -> Any:
        shard, (key, expected, members) = self._entry(index)
        first = members[0][1]
        content = shard.read(first, members[-1][1] + members[-1][2] - first)
        sample = {"__key__": key}
        crc = 0
        for extension, offset, size in members:
            sample[extension] = content[offset - first : offset - first + size]
            crc = zlib.crc32(sample[extension], crc)
        if crc != expected:
            raise shard.changed()
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Read several samples. With this method, samples that draw no random numbers are not seeded one by one."""
        return [self[index] for index in indices]


def _indexed(shards: list[paths.File]) -> list[Path]:
    tasks = [(shard, tar_index.path_of(shard)) for shard in shards]
    missing = [(shard, path) for shard, path in tasks if not path.exists()]
    if missing:
        total = sum(shard.size for shard, _ in missing)
        title = f"Indexing {display.counted(len(missing), 'shard')} ({total / 1e6:,.0f} MB), once."
        is_shown = environment.here().rank == 0
        with display.progress(title, total) if is_shown else nullcontext(int) as advance:
            for (shard, _), _ in zip(missing, pool.parallel_map(tar_index.build, missing), strict=True):
                advance(shard.size)
    return [path for _, path in tasks]
