"""Reading a stream's first samples before a run, and refusing a stream that would give a wrong run."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data import seeds
from lockstep.data.objects import attributes, reachable
from lockstep.data.stream.reader import REPEATABILITY_ADVICE, StreamEpoch, run_in_reader
from lockstep.errors import InputError

_HEAD_SAMPLES = 32  # a stream's fingerprint is taken from so many
_LONG_SEED = 2**96  # NumPy takes 128 bits from the system when it is given no seed
_DRAWN_SEEDS = range(10_000, 1_000_001)  # WebDataset draws one up to a million, and people seldom type so long a one


class Head(NamedTuple):
    """What a stream's first samples have shown."""

    checksum: int
    rows: list[int | None]  # for each sample, its number of rows if it has the form of a batch
    holdings: dict[str, str]


def read_head(
    dataset: Any,
    watchdog: Watchdog,
    holdings: Callable[[], dict[str, str]] = dict,
    prepare: Callable[[], None] = lambda: None,
) -> Head:
    """Read the first samples in a forked reader. There, `prepare` runs before the reading, and `holdings` after it."""

    def work() -> Iterator[Head | None]:
        prepare()
        stream = StreamEpoch(dataset, 0, seeds.derive("fingerprint"))
        rows = []
        for sample in islice(stream, _HEAD_SAMPLES):
            rows.append(_rows_if_batch(sample))
            yield None  # a sign of progress
        yield Head(stream.checksum, rows, holdings())

    messages = list(run_in_reader(dataset, work, pin_memory=False, watchdog=watchdog))
    return messages[-1]


def check_repeats(dataset: Any, name: str, head: Head, watchdog: Watchdog) -> None:
    """Refuse a stream that is empty, or that begins in another way when it is read again."""
    if not head.rows:
        raise InputError(f"The {name} stream is empty. Check its path, and any filter or split that made it.")
    if read_head(dataset, watchdog).checksum != head.checksum:
        raise InputError(
            f"The {name} stream gives different samples when it is read twice under one seed, so the ranks would "
            f"disagree, and the run could not resume. {REPEATABILITY_ADVICE}"
        )


def check_seeds(dataset: Any, name: str, head: Head, watchdog: Watchdog) -> None:
    """Refuse a stream that drew a seed as it was built. The next launch would draw another, and could not resume."""
    problem = f"The {name} stream would differ in the next launch, so the run could not resume"
    if _has_drawn_shard_seed(dataset):
        raise InputError(
            f"{problem}: WebDataset seems to have drawn the seed {dataset.seed} for its shards. Give it a seed of at "
            "most four digits, as in WebDataset(..., seed=0)."
        )
    unseeded = [thing for thing in reachable(dataset, through_libraries=False) if _is_unseeded_generator(thing)]

    def give_other_seeds() -> None:
        for number, generator in enumerate(unseeded):
            seeds.seed_generator(generator, number)

    # Such a generator does no harm unless the samples depend on it.
    if unseeded and read_head(dataset, watchdog, prepare=give_other_seeds).checksum != head.checksum:
        raise InputError(
            f"{problem}: it draws from a NumPy generator that was given no seed. Give it a short one, as in "
            "shuffle(seed=0) or default_rng(0)."
        )


def check_single_samples(dataset: Any, name: str, head: Head, batch_size: int) -> None:
    """Refuse a stream that seems to yield batches. Samples may have that form too, so a collate function overrules."""
    rows = head.rows[0]
    if rows is None or rows == 1 or batch_size == 1:
        return
    if any(other != rows for other in head.rows[1:-1]):  # only a stream's last batch may be short
        return
    if rows == batch_size or rows in _batch_sizes_in(dataset):
        raise InputError(
            f"The {name} stream seems to yield batches of {rows} samples. Lockstep makes the batches, so a step would "
            f"take {batch_size} of those. Have it yield single samples: leave out any batched() or batch(), and set "
            f"batch_size={rows} in the Config. If they are single samples, say so with a collate function: "
            "collate=lambda samples: torch.utils.data.default_collate(samples)."
        )


def _rows_if_batch(sample: Any) -> int | None:
    """Return the length that all of a sample's parts share, or None if the sample does not have a batch's form."""
    if isinstance(sample, Mapping):
        parts = list(sample.values())
    elif isinstance(sample, list | tuple):
        parts = list(sample)
    else:
        parts = [sample]
    lengths = {_row_count(part) for part in parts}
    if len(lengths) != 1 or 0 in lengths:
        return None
    if all(_is_scalar(part[0]) for part in parts):  # such as a text's token ids and their mask
        return None
    return lengths.pop()


def _row_count(part: Any) -> int:
    has_rows = isinstance(part, list) or (isinstance(part, np.ndarray | torch.Tensor) and part.ndim > 0)
    return len(part) if has_rows else 0


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _batch_sizes_in(dataset: Any) -> Iterator[int]:
    """Yield the batch sizes that a stream or its stages were given."""
    for thing in reachable(dataset, through_libraries=False):
        settings = thing if type(thing) is dict else attributes(thing)
        sizes = [settings.get("batch_size"), settings.get("batchsize")]
        if type(thing).__name__ == "FilterFunction" and thing.f.__name__ == "_batched":  # WebDataset's batched(n)
            sizes += thing.args[:1]
        yield from (size for size in sizes if isinstance(size, int))


def _is_unseeded_generator(thing: Any) -> bool:
    if not isinstance(thing, np.random.Generator):
        return False
    seed = getattr(thing.bit_generator.seed_seq, "entropy", None)
    return isinstance(seed, int) and seed > _LONG_SEED


def _has_drawn_shard_seed(dataset: Any) -> bool:
    """Return whether this is a WebDataset that shuffles with a seed which it seems to have drawn itself."""
    if type(dataset).__name__ != "WebDataset" or not isinstance(dataset.seed, int) or dataset.seed not in _DRAWN_SEEDS:
        return False
    return any(_shuffles_with(stage, dataset.seed) for stage in dataset.pipeline)


def _shuffles_with(stage: Any, seed: int) -> bool:
    """Return whether a stage of a WebDataset has this seed. A shuffle with a buffer of size 0 does not count."""
    options = getattr(stage, "kw", None) or getattr(stage, "__dict__", {})
    if options.get("seed") != seed:
        return False
    if "bufsize" in options:
        return bool(options["bufsize"])
    arguments = getattr(stage, "args", ())
    return bool(arguments[0]) if arguments else True
