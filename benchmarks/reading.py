"""Reading data: a billion samples beside ten thousand, and `Tokens` and `Shards` beside their rivals."""

import itertools
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader

import lockstep
from benchmarks.measuring import Figure, alternate, isolated, ratios
from lockstep.cluster import world
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data.conventions import Conventions
from lockstep.data.feeds import Feeds
from lockstep.data.order import Order
from lockstep.datasets import Shards, Tokens

BATCH = 32
CONTEXT = 1024
PER_SHARD = 250


class Numbers:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor([index / self.length])


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def first_step(length: int, run_dir: str, steps: int) -> tuple[float, float]:
    """Return the seconds from building the Trainer to the end of its first step, and the launch's peak memory."""
    began = time.perf_counter()
    trainer = lockstep.Trainer(
        lockstep.Config(run_dir=run_dir, steps=steps, batch_size=BATCH, device="cpu", trackers=()),
        model=lambda: torch.nn.Linear(1, 1),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        step=lambda model, batch: {"loss": model(batch)[:, 0] ** 2},
        train=Numbers(length),
    )
    ends = [time.perf_counter() for _ in trainer.steps()]
    return ends[0] - began, peak_megabytes()


def large_order(repeats: int) -> list[Figure]:
    def launches(length: int) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            return [value for steps in (150, 160) for value in isolated(partial(first_step, length, folder, steps))]

    torch.optim.SGD([torch.zeros(1)])  # its imports take seconds, on both sides alike
    results = alternate({"small": partial(launches, 10**4), "large": partial(launches, 10**9)}, repeats)
    figures = []
    for at, (launch, unit) in enumerate(itertools.product(("start", "resume in mid-epoch"), (" s", " MB"))):
        small, large = ([measures[at] for measures in results[name]] for name in results)
        added = [after - before for before, after in zip(small, large, strict=True)]
        detail = f"{statistics.median(small):.2f} to {statistics.median(large):.2f}{unit}"
        name = f"{'time' if unit == ' s' else 'memory'} added from 10^4 to 10^9 samples, to {launch}"
        figures.append(Figure(name, added, at_most=1 if unit == " s" else 50, unit=unit, detail=detail))
    return figures


def as_the_trainer_reads(dataset: Any, collate: Any = None) -> Iterator[Any]:
    """Yield batches with the Trainer's shuffled order, seeding and collating, and no workers."""
    watchdog = Watchdog(world.current().monitor, None, print)
    feed = Feeds([], torch.device("cpu"), 0, collate, Conventions(), watchdog)[dataset]
    order = Order(len(dataset), BATCH, BATCH)
    return (item.raw for item in feed.stream(order.batch(step).micro_batches[0] for step in itertools.count()))


def memmap_loop(path: Path) -> Iterator[torch.Tensor]:
    """Yield batches as nanoGPT does, but map the file only once, and take one slice for inputs and targets."""
    tokens = np.memmap(path, np.uint16, "r")
    while True:
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH,)).tolist()
        yield torch.stack([torch.from_numpy(tokens[at : at + CONTEXT + 1].astype(np.int64)) for at in starts])


def samples_a_second(batches: Callable[[], Iterable[Any]], count: int) -> float:
    """Return the samples read in a second of CPU time, as the files are in the page cache.

    The first batch is not timed.
    """
    reading = iter(batches())
    next(reading)
    began = time.process_time()
    return sum(map(len, itertools.islice(reading, count))) / (time.process_time() - began)


def race(name: str, sides: dict[str, Callable[[], Iterable[Any]]], batches: int, repeats: int) -> Figure:
    results = alternate({side: partial(samples_a_second, read, batches) for side, read in sides.items()}, repeats)
    detail = ", ".join(f"{side} {statistics.median(values):,.0f} samples/s" for side, values in results.items())
    return Figure(name, ratios(*results.values()), at_least=1, detail=detail)


def tokens(repeats: int) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.bin")
        np.random.default_rng(0).integers(50_257, size=10**8, dtype=np.uint16).tofile(path)
        sides = {
            "Tokens": lambda: as_the_trainer_reads(Tokens(path, CONTEXT, "uint16")),
            "by hand": partial(memmap_loop, path),
        }
        return [race("Tokens against a memmap loop", sides, 5000, repeats)]


def write_shards(folder: str, count: int, size: int) -> str:
    with webdataset.ShardWriter(f"{folder}/%05d.tar", maxcount=PER_SHARD, verbose=0) as writer:
        for number in range(count * PER_SHARD):
            writer.write({"__key__": f"{number:08}", "jpg": os.urandom(size), "cls": number % 1000})
    return f"{folder}/{{00000..{count - 1:05}}}.tar"


def opening(pattern: str) -> tuple[float, float]:
    """Return the seconds to open the shards, and the memory that opening them and reading every sample adds."""
    before = peak_megabytes()
    began = time.perf_counter()
    dataset = Shards(pattern)
    seconds = time.perf_counter() - began
    for index in range(len(dataset)):
        dataset[index]
    return seconds, peak_megabytes() - before


def shards(repeats: int) -> list[Figure]:
    def streamed(pattern: str) -> Iterable[Any]:
        return DataLoader(webdataset.WebDataset(pattern, shardshuffle=False), BATCH, collate_fn=list)

    figures = []
    for count, size in ((20, 100_000), (20, 10_000), (200, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            pattern = write_shards(folder, count, size)
            label = f"{count} shards of {size // 1000} kB samples"
            first, _ = isolated(partial(opening, pattern))
            seconds, memory = zip(*(isolated(partial(opening, pattern)) for _ in range(repeats)), strict=True)
            sides = {
                "Shards": lambda pattern=pattern: as_the_trainer_reads(Shards(pattern), list),
                "webdataset": partial(streamed, pattern),
            }
            figures += [
                race(f"Shards against webdataset, {label}", sides, count * PER_SHARD // BATCH - 1, repeats),
                Figure(
                    f"opening {label}", [1e3 * value for value in seconds], unit=" ms", detail=f"{first:.1f} s to index"
                ),
                Figure(f"memory added by reading {label}", list(memory), unit=" MB"),
            ]
    return figures


PARTS = {"large-order": large_order, "tokens": tokens, "shards": shards}
