"""Looking at a dataset before it is used. That happens in a forked process, so it leaves no trace in the dataset."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from lockstep.cluster import forking
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data import hashing, seeds
from lockstep.data.conventions import Conventions
from lockstep.data.fingerprint import holdings
from lockstep.data.fingerprint.description import describe, of_stored_rows, reads_samples
from lockstep.data.samples import Collate, Request, SampleReader, one_thread
from lockstep.data.sampling.mix import Mix, Sources
from lockstep.data.stream import checks as stream_checks
from lockstep.data.tensors import is_plain
from lockstep.data.unwrapping import unwrap

T = TypeVar("T")


class Fingerprint(NamedTuple):
    description: dict[str, Any]
    """Its length and hashes, which a resume must match."""
    holdings: dict[str, str]
    """A hash of each list, array and table that it holds, apart from the caches that reading fills."""
    repeatable: bool
    """Whether a sample that is read twice under one seed is the same."""


class DatasetInspector:
    def __init__(self, collate: Collate | None, workers: int, conventions: Conventions, watchdog: Watchdog) -> None:
        self._collate, self._workers, self._watchdog = collate, workers, watchdog
        self._is_old = conventions.seeding == 1
        self._checks_data = conventions.checks_data

    def reader(self, dataset: Any, whole_batches: bool = False) -> SampleReader:
        return SampleReader(dataset, self._collate, not self._is_old, whole_batches)

    def inspect(self, dataset: Any, name: str, batch_size: int) -> Fingerprint:
        """Describe the dataset of this name. A stream that cannot be trained on is refused."""
        if isinstance(dataset, IterableDataset):
            return self._look_at_stream(dataset, name, batch_size)
        return self._look_at_samples(dataset)

    def holdings(self, dataset: Any) -> dict[str, str]:
        """Hash what the dataset holds now, as far as its description does not cover that already."""
        base = unwrap(dataset)[0]
        if isinstance(base, Mix | Sources):
            return _by_source([self.holdings(source) for source in _sources(base)])
        if not self._checks_data or is_plain(base):
            return {}
        return holdings.hashes(base) if isinstance(base, IterableDataset) or reads_samples(base) else {}

    def needs_whole_batches(self, dataset: Any) -> bool:
        """Whether to call `__getitems__`. Where that only loops over random transforms, each sample keeps its seed."""
        if self._is_old or not callable(getattr(unwrap(dataset)[0], "__getitems__", None)):
            return False
        return self.run_in_child(partial(self._differs_in_batches, dataset))

    def _look_at_stream(self, dataset: Any, name: str, batch_size: int) -> Fingerprint:
        before = self.holdings(dataset)
        head = stream_checks.read_head(dataset, self._watchdog, partial(self._still_held, dataset, before))
        stream_checks.check_repeats(dataset, name, head, self._watchdog)
        if self._checks_data:
            stream_checks.check_seeds(dataset, name, head, self._watchdog)
            if self._collate is None:
                stream_checks.check_single_samples(dataset, name, head, batch_size)
        return Fingerprint({"length": None, "fingerprint": f"{head.checksum:08x}"}, head.holdings, True)

    def _look_at_samples(self, dataset: Any) -> Fingerprint:
        base = unwrap(dataset)[0]
        if isinstance(base, Mix | Sources):
            return self._look_at_sources(dataset)
        if is_plain(base):
            return Fingerprint(describe(dataset, [], self._is_old), {}, True)
        before = self.holdings(dataset)

        def read(beat: Callable[[], None]) -> Fingerprint:
            description, repeatable = self._read_samples(dataset, beat)
            return Fingerprint(description, self._still_held(dataset, before), repeatable)

        stored_rows = {} if self._checks_data else of_stored_rows(dataset)
        # An old run's dataset was read in its own process, which moved on any generator that it keeps.
        look = self.run_in_child(read, here=self._is_old)
        return look._replace(description=look.description | stored_rows)

    def _look_at_sources(self, dataset: Any) -> Fingerprint:
        base, rows = unwrap(dataset)
        looks = [self._look_at_samples(source) for source in _sources(base)]
        content: list[Any] = [look.description for look in looks]
        if isinstance(base, Mix):
            content += [base._proportions.weights, repr(rows) if isinstance(rows, range) else rows]
        description = {"length": len(dataset), "fingerprint": hashing.sha256(content)}
        return Fingerprint(
            description, _by_source([look.holdings for look in looks]), all(look.repeatable for look in looks)
        )

    def _still_held(self, dataset: Any, before: dict[str, str]) -> dict[str, str]:
        """Call this after reading some samples. Whatever that has changed is a cache, and no data."""
        return holdings.unchanged(before, self.holdings(dataset)) if before else {}

    def _read_samples(self, dataset: Any, beat: Callable[[], None]) -> tuple[dict[str, Any], bool]:
        reader, indices = self.reader(dataset), _spread(len(dataset), 16)

        def read() -> Any:
            for index in indices:
                beat()
                yield reader.sample(index, seeds.derive("fingerprint", index))

        def collated() -> str:
            beat()
            return hashing.sha256([reader[Request(indices[:4], 0, 0)]])

        with reader.generators.preserved():
            description = describe(dataset, read(), self._is_old)
            if self._is_old:
                return description, True
            repeatable = hashing.sha256(read()) == hashing.sha256(read())
            if not repeatable and reads_samples(dataset):
                description["fingerprint"] = "not repeatable"
            with suppress(Exception):  # it may need samples that belong together, or a whole micro-batch
                repeatable = repeatable and (self._collate is None or collated() == collated())
        return description, repeatable

    def _differs_in_batches(self, dataset: Any, beat: Callable[[], None]) -> bool:
        reader, indices = self.reader(dataset), _spread(len(dataset), 16)

        def read(seed: int, whole: bool) -> str:
            beat()
            reader.reseed(seed)
            return hashing.sha256(dataset.__getitems__(indices) if whole else [dataset[at] for at in indices])

        with reader.generators.preserved(), suppress(NotImplementedError):  # it may have no __getitem__
            return (together := read(0, True)) == read(1, True) or together != read(0, False)
        return True

    def run_in_child(self, work: Callable[[Callable[[], None]], T], here: bool = False) -> T:
        with seeds.preserved(), one_thread():
            if not here:
                with suppress(forking.AsideError):
                    # Without workers, a dataset need not be able to run in a forked process.
                    return forking.aside(work, self._watchdog.move, self._watchdog.timeout, not self._workers)
            return work(self._watchdog.move)  # an error or a hang now shows where it comes from


def _sources(mix: Mix | Sources) -> list[Any]:
    return (mix._sources if isinstance(mix, Mix) else mix).datasets


def _by_source(hashes: list[dict[str, str]]) -> dict[str, str]:
    return {f"source {number}'s {name}": value for number, some in enumerate(hashes) for name, value in some.items()}


def _spread(length: int, count: int) -> list[int]:
    return sorted(set(np.linspace(0, length - 1, count).astype(int).tolist()))
