"""Looking at a dataset before it is used. That happens in a forked process, so it leaves no trace in the dataset."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from lockstep.cluster import forking
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data import fingerprint, seeds, streams
from lockstep.data.conventions import Conventions
from lockstep.data.mix import Mix, Sources
from lockstep.data.samples import Collate, Request, SampleReader, one_thread
from lockstep.data.unwrapping import is_plain, unwrap

T = TypeVar("T")


class Look(NamedTuple):
    description: dict[str, Any]
    """Its length and hashes, which a resume must match."""
    arrays: dict[str, str]
    """A hash of each of its attributes that has a row for each sample. It may be only a cache."""
    repeatable: bool
    """Whether a sample that is read twice under one seed is the same. For a stream, whether its start is."""


class Looker:
    def __init__(self, collate: Collate | None, workers: int, conventions: Conventions, watchdog: Watchdog) -> None:
        self._collate, self._workers, self._watchdog = collate, workers, watchdog
        self._is_old = conventions.seeding == 1

    def reader(self, dataset: Any, whole_batches: bool = False) -> SampleReader:
        return SampleReader(dataset, self._collate, not self._is_old, whole_batches)

    def look(self, dataset: Any) -> Look:
        if isinstance(dataset, IterableDataset):
            return self._look_at_stream(dataset)
        if isinstance(unwrap(dataset)[0], Mix | Sources):
            return self._look_at_sources(dataset)
        arrays = fingerprint.of_arrays(dataset)
        if is_plain(unwrap(dataset)[0]):
            return Look(fingerprint.describe(dataset, [], self._is_old), arrays, True)
        # An old run's dataset was read in its own process, which moved on any generator that it keeps.
        description, repeatable = self._aside(partial(self._read_samples, dataset), here=self._is_old)
        return Look(description, arrays, repeatable)

    def needs_whole_batches(self, dataset: Any) -> bool:
        """Whether to call `__getitems__`. Where that only loops over random transforms, each sample keeps its seed."""
        if self._is_old or not callable(getattr(unwrap(dataset)[0], "__getitems__", None)):
            return False
        return self._aside(partial(self._differs_in_batches, dataset))

    def _look_at_stream(self, dataset: Any) -> Look:
        first, second = (streams.head(dataset, self._watchdog) for _ in range(2))
        return Look({"length": None, "fingerprint": None if first is None else f"{first:08x}"}, {}, first == second)

    def _look_at_sources(self, dataset: Any) -> Look:
        base, rows = unwrap(dataset)
        looks = [self.look(own) for own in (base._sources if isinstance(base, Mix) else base).datasets]
        content: list[Any] = [own.description for own in looks]
        if isinstance(base, Mix):
            content += [base._proportions.weights, repr(rows) if isinstance(rows, range) else rows]
        arrays = {f"source {n}'s {name}": value for n, own in enumerate(looks) for name, value in own.arrays.items()}
        description = {"length": len(dataset), "fingerprint": fingerprint.of_values(content)}
        return Look(description, arrays, all(own.repeatable for own in looks))

    def _read_samples(self, dataset: Any, beat: Callable[[], None]) -> tuple[dict[str, Any], bool]:
        reader, indices = self.reader(dataset), _spread(len(dataset), 16)

        def read() -> Any:
            for index in indices:
                beat()
                yield reader.sample(index, seeds.derive("fingerprint", index))

        def collated() -> str:
            beat()
            return fingerprint.of_values([reader[Request(indices[:4], 0, 0)]])

        with reader.generators.preserved():
            description = fingerprint.describe(dataset, read(), self._is_old)
            if self._is_old:
                return description, True
            repeatable = fingerprint.of_values(read()) == fingerprint.of_values(read())
            if not repeatable and fingerprint.reads_samples(dataset):
                description["fingerprint"] = "not repeatable"
            with suppress(Exception):  # it may need samples that belong together, or a whole micro-batch
                repeatable = repeatable and (self._collate is None or collated() == collated())
        return description, repeatable

    def _differs_in_batches(self, dataset: Any, beat: Callable[[], None]) -> bool:
        reader, indices = self.reader(dataset), _spread(len(dataset), 16)

        def read(seed: int, whole: bool) -> str:
            beat()
            reader.reseed(seed)
            return fingerprint.of_values(dataset.__getitems__(indices) if whole else [dataset[at] for at in indices])

        with reader.generators.preserved(), suppress(NotImplementedError):  # it may have no __getitem__
            return (together := read(0, True)) == read(1, True) or together != read(0, False)
        return True

    def _aside(self, work: Callable[[Callable[[], None]], T], here: bool = False) -> T:
        with seeds.preserved(), one_thread():
            if not here:
                with suppress(forking.AsideError):
                    # Without workers, a dataset need not be able to run in a forked process.
                    return forking.aside(work, self._watchdog.move, self._watchdog.timeout, not self._workers)
            return work(self._watchdog.move)  # an error or a hang now shows where it comes from


def _spread(length: int, count: int) -> list[int]:
    return sorted(set(np.linspace(0, length - 1, count).astype(int).tolist()))
