"""What a GPU step costs the host, beside another commit's. It runs on the null runtime, so it times no GPU."""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import null_cuda

import lockstep
from benchmarks import REPOSITORY
from benchmarks.measuring import Figure, speed
from benchmarks.recipes import config_for, recipe_for

FIRST_RELEASE = "7d657a3"
_TIME_TARGETS = {"nice": 0.5, "cifar10": 0.25}
_EPOCHS = 12
_UNCOUNTED_EPOCHS = 2


def measure(options: argparse.Namespace, scratch: Path) -> list[Figure]:
    theirs = options.against
    figures = []
    sources = {"ours": REPOSITORY / "src", theirs: _unpack(theirs, scratch / "other-commit")}
    with contextlib.ExitStack() as stack:
        servers = {
            side: stack.enter_context(contextlib.closing(null_cuda.Server(first_on_path=source)))
            for side, source in sources.items()
        }
        for name, target in _TIME_TARGETS.items():
            job = partial(_train, name, options.data, scratch)
            rounds = [_by_turns(job, list(servers.values())) for _ in range(2 * options.repeats)]
            figures += _figures(name, *zip(*rounds, strict=True), theirs, target)
    return figures


def _by_turns(job: Callable[[list[Path], bool], dict], servers: list[null_cuda.Server]) -> list[dict]:
    """Run both sides at once, taking turns by the epoch. So they meet the same drift in a shared core's speed."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        pipes = [Path(folder, name) for name in ("to-first", "to-second")]
        for pipe in pipes:
            os.mkfifo(pipe)
        jobs = [partial(job, pipes, is_first) for is_first in (True, False)]
        return [outcome.value for outcome in pool.map(null_cuda.Server.call, servers, jobs)]


@contextlib.contextmanager
def _taking_turns(pipes: list[Path], is_first: bool) -> Iterator[Callable[[], None]]:
    """Give a function that lets the other side run, until that side calls its function or ends."""
    modes = ("rb", "wb") if is_first else ("wb", "rb")
    with pipes[0].open(modes[0], buffering=0) as one, pipes[1].open(modes[1], buffering=0) as other:
        inbox, outbox = (one, other) if is_first else (other, one)

        def give_way() -> None:
            with contextlib.suppress(BrokenPipeError):
                outbox.write(b".")
            inbox.read(1)

        if not is_first:
            inbox.read(1)
        yield give_way


def _unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", commit, "src"], capture_output=True)
    if archive.returncode:
        raise RuntimeError(f"git has no commit {commit} here. Fetch the history, or name another with --against.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def _train(name: str, data: Path | None, scratch: Path, pipes: list[Path], is_first: bool) -> dict[str, float]:
    """Train and time one side. This runs under either commit's Lockstep, so it may use only what both have."""
    with _taking_turns(pipes, is_first) as give_way, tempfile.TemporaryDirectory() as folder:
        recipe = recipe_for(name, data, scratch, large=False)
        trainer: lockstep.Trainer = recipe.build(config_for(recipe, run_dir=folder, epochs=_EPOCHS, graphs=True))
        marks = []
        for progress in trainer.steps():
            ended = time.perf_counter()
            if progress.epoch_end:
                give_way()
            marks.append((progress, ended, null_cuda.counters(), time.perf_counter()))
    seconds = []
    launches = []
    for (_, _, before, began), (progress, ended, after, _) in itertools.pairwise(marks):
        if progress.epoch > _UNCOUNTED_EPOCHS and progress.val is None:
            seconds.append(ended - began)
            launches.append((after - before).launches + (after - before).copies)
    return {
        "steady ms": 1e3 * statistics.median(seconds),
        "mean ms": 1e3 * statistics.mean(seconds),
        "steady launches": statistics.median(launches),
        "mean launches": statistics.mean(launches),
    }


def _figures(name: str, ours: Sequence[dict], theirs: Sequence[dict], commit: str, target: float) -> list[Figure]:
    def column(rounds: Sequence[dict], key: str) -> list[float]:
        return [row[key] for row in rounds]

    def both(key: str) -> str:
        now, then = (statistics.median(column(rounds, key)) for rounds in (ours, theirs))
        return f"{key} {now:.3g} ({commit}: {then:.3g})"

    return [
        speed(
            f"{name}: host speed of a steady step against {commit}, on the null runtime",
            column(ours, "steady ms"),
            column(theirs, "steady ms"),
            most_time=target if commit == FIRST_RELEASE else None,
            detail=f"{both('steady ms')}, {both('mean ms')}",
        ),
        Figure(
            f"{name}: launches and copies outside graphs in a step, checks included",
            column(ours, "mean launches"),
            at_most=12,
            unit="",
            detail=f"{both('steady launches')}, {both('mean launches')}",
        ),
    ]
