"""Inspecting a dataset before it is used. Its samples are read in a forked process, which leaves it as it was."""

from collections.abc import Callable, Iterator, Mapping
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
from lockstep.data.fingerprint.description import declared_fingerprint, describe, describe_stored_rows
from lockstep.data.samples import Collate, Request, SampleReader, one_thread
from lockstep.data.sampling.mix import Mix, Sources
from lockstep.data.stream import checks as stream_checks
from lockstep.data.tensors import is_tensor_dataset
from lockstep.data.unwrapping import unwrap

_SAMPLES_READ = 16

T = TypeVar("T")


class Fingerprint(NamedTuple):
    """What inspecting a dataset has shown."""

    description: dict[str, Any]
    """Its length and hashes, which a resume must match."""
    holdings: dict[str, str]
    """A hash of each list, array and table that it holds, apart from the caches that reading fills."""
    repeatable: bool
    """Whether a sample that is read twice under one seed is the same."""


_Reading = Callable[[forking.Beat], Fingerprint]


class DatasetInspector:
    """Takes the fingerprints of a run's datasets, and finds out how they must be read."""

    def __init__(self, collate: Collate | None, workers: int, conventions: Conventions, watchdog: Watchdog) -> None:
        self._collate = collate
        self._workers = workers
        self._watchdog = watchdog
        self._has_old_seeding = conventions.seeding == 1
        self._checks_data = conventions.checks_data

    def inspect(self, datasets: Mapping[str, Any], batch_size: int) -> dict[str, Fingerprint]:
        """Return the fingerprint of each dataset, by its name. Refuse a stream that cannot be trained on."""
        streams = {name: dataset for name, dataset in datasets.items() if isinstance(dataset, IterableDataset)}
        found = {name: self._inspect_stream(stream, name, batch_size) for name, stream in streams.items()}
        readings = {name: self._reading_of(dataset) for name, dataset in datasets.items() if name not in streams}

        def read_all(beat: forking.Beat) -> dict[str, Fingerprint]:
            return {name: read(beat) for name, read in readings.items()}

        needs_fork = self._checks_data and not all(_has_only_tensors(datasets[name]) for name in readings)
        found |= self.run_in_child(read_all) if needs_fork else self._run_here(read_all)
        return {name: found[name] for name in datasets}

    def holdings(self, dataset: Any) -> dict[str, str]:
        """Hash what the dataset holds now, as far as its description does not cover that already."""
        base, _ = unwrap(dataset)
        if isinstance(base, Mix | Sources):
            return _named_by_source([self.holdings(source) for source in _source_datasets(base)])
        if not self._checks_data or is_tensor_dataset(base):
            return {}
        if not isinstance(base, IterableDataset) and declared_fingerprint(base) is not None:
            return {}
        return holdings.hashes(base)

    def needs_whole_batches(self, dataset: Any) -> bool:
        """Return whether to call the dataset's `__getitems__`.

        If that only loops over samples that draw random numbers, it is not called, so that each sample keeps its seed.
        """
        base, _ = unwrap(dataset)
        if self._has_old_seeding or not callable(getattr(base, "__getitems__", None)):
            return False
        return not self.run_in_child(partial(self._only_loops_over_random_samples, dataset))

    def run_in_child(self, work: Callable[[forking.Beat], T]) -> T:
        """Return the result of `work(beat)` in a forked process, or in this one if that gives no result."""
        with seeds.preserved(), one_thread(), suppress(forking.ChildError):
            # Without workers, a dataset need not be able to run in a forked process.
            may_block = not self._workers
            return forking.run_in_child(work, self._watchdog.move, self._watchdog.timeout, may_block)
        return self._run_here(work)  # an error or a hang now shows where it comes from

    def _run_here(self, work: Callable[[forking.Beat], T]) -> T:
        with seeds.preserved(), one_thread():
            return work(self._watchdog.move)

    def _inspect_stream(self, dataset: Any, name: str, batch_size: int) -> Fingerprint:
        held_before = self.holdings(dataset)
        head = stream_checks.read_head(dataset, self._watchdog, partial(self._without_caches, dataset, held_before))
        stream_checks.check_repeats(dataset, name, head, self._watchdog)
        if self._checks_data:
            stream_checks.check_seeds(dataset, name, head, self._watchdog)
            if self._collate is None:
                stream_checks.check_single_samples(dataset, name, head, batch_size)
        description = {"length": None, "fingerprint": f"{head.checksum:08x}"}
        return Fingerprint(description, head.holdings, repeatable=True)

    def _reading_of(self, dataset: Any) -> _Reading:
        """Look at a map-style dataset as it is before any sample is read, and return what does the rest."""
        base, _ = unwrap(dataset)
        if isinstance(base, Mix | Sources):
            of_sources = [self._reading_of(source) for source in _source_datasets(base)]
            return lambda beat: _fingerprint_of_mix(dataset, [read(beat) for read in of_sources])
        if is_tensor_dataset(base):
            description = describe(dataset, [], expands_ranges=self._has_old_seeding)
            return lambda beat: Fingerprint(description, holdings={}, repeatable=True)
        held_before = self.holdings(dataset)
        stored_rows = {} if self._checks_data else describe_stored_rows(dataset)

        def read(beat: forking.Beat) -> Fingerprint:
            description, repeatable = self._describe_by_samples(dataset, beat)
            return Fingerprint(description | stored_rows, self._without_caches(dataset, held_before), repeatable)

        # Datasets may share state, such as a vocabulary that grows. So an older run's are read as they were then:
        # each in a fork of its own, or with the old seeding in the training process.
        if self._checks_data or self._has_old_seeding:
            return read
        return lambda beat: self.run_in_child(read)

    def _without_caches(self, dataset: Any, held_before: dict[str, str]) -> dict[str, str]:
        """Return the holdings that reading some samples has left unchanged. The others are caches, and not data."""
        if not held_before:
            return {}
        held_now = self.holdings(dataset)
        return {name: digest for name, digest in held_before.items() if held_now.get(name) == digest}

    def _describe_by_samples(self, dataset: Any, beat: forking.Beat) -> tuple[dict[str, Any], bool]:
        """Return the dataset's description, and whether reading it twice under one seed gives the same."""
        reader = self._reader(dataset)
        indices = _spaced_indices(len(dataset))

        def samples() -> Iterator[Any]:
            for index in indices:
                beat()
                yield reader.sample(index, seeds.derive("fingerprint", index))

        def hash_of_batch() -> str:
            beat()
            return hashing.sha256([reader.read(Request(indices[:4], sample_seed=0, seed=0))])

        with reader.generators.preserved():
            description = describe(dataset, samples(), expands_ranges=self._has_old_seeding)
            if self._has_old_seeding:
                return description, True
            repeatable = hashing.sha256(samples()) == hashing.sha256(samples())
            if not repeatable and declared_fingerprint(unwrap(dataset)[0]) is None:
                description["fingerprint"] = "not repeatable"  # no resume could match the hash of such samples
            if repeatable and self._collate is not None:
                with suppress(Exception):  # collate may need samples that belong together, or a whole micro-batch
                    repeatable = hash_of_batch() == hash_of_batch()
        return description, repeatable

    def _only_loops_over_random_samples(self, dataset: Any, beat: forking.Beat) -> bool:
        """Return whether `__getitems__` draws random numbers, and gives just what a loop over `__getitem__` gives."""
        reader = self._reader(dataset)
        indices = _spaced_indices(len(dataset))

        def hash_of_samples(seed: int, in_one_call: bool) -> str:
            beat()
            reader.reseed(seed)
            if in_one_call:
                return hashing.sha256(dataset.__getitems__(indices))
            return hashing.sha256([dataset[index] for index in indices])

        with reader.generators.preserved(), suppress(NotImplementedError):  # it may have no __getitem__
            first = hash_of_samples(seed=0, in_one_call=True)
            is_random = first != hash_of_samples(seed=1, in_one_call=True)
            return is_random and first == hash_of_samples(seed=0, in_one_call=False)
        return False

    def _reader(self, dataset: Any) -> SampleReader:
        return SampleReader(dataset, self._collate, seeds_kept_generators=not self._has_old_seeding)


def _source_datasets(mix: Mix | Sources) -> list[Any]:
    return mix._sources.datasets if isinstance(mix, Mix) else mix.datasets


def _has_only_tensors(dataset: Any) -> bool:
    """Return whether a fingerprint can be taken without reading a sample."""
    base, _ = unwrap(dataset)
    if isinstance(base, Mix | Sources):
        return all(map(_has_only_tensors, _source_datasets(base)))
    return is_tensor_dataset(base)


def _fingerprint_of_mix(dataset: Any, sources: list[Fingerprint]) -> Fingerprint:
    base, rows = unwrap(dataset)
    hashed: list[Any] = [source.description for source in sources]
    if isinstance(base, Mix):  # it is read by index, so its weights and a Subset's rows choose the samples
        hashed.append(base._proportions.weights)
        hashed.append(repr(rows) if isinstance(rows, range) else rows)
    return Fingerprint(
        description={"length": len(dataset), "fingerprint": hashing.sha256(hashed)},
        holdings=_named_by_source([source.holdings for source in sources]),
        repeatable=all(source.repeatable for source in sources),
    )


def _named_by_source(hashes_by_source: list[dict[str, str]]) -> dict[str, str]:
    """Merge the holdings of a Mix's sources, with names such as "source 1's labels (list)"."""
    return {
        f"source {number}'s {name}": digest
        for number, hashes in enumerate(hashes_by_source)
        for name, digest in hashes.items()
    }


def _spaced_indices(length: int) -> list[int]:
    indices = np.linspace(0, length - 1, _SAMPLES_READ).astype(int)
    return sorted(set(indices.tolist()))
