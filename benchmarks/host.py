"""What a GPU step costs the host, beside another commit's. It runs on the null runtime, so it times no GPU."""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import null_cuda

import lockstep
from benchmarks import REPOSITORY
from benchmarks.measuring import Figure, in_turns, ratios
from benchmarks.recipes import config_for, recipe_for

FIRST_RELEASE = "7d657a3"
_TIME_TARGETS = {"nice": 0.5, "cifar10": 0.25}
_EPOCHS, _UNCOUNTED_EPOCHS = 12, 2


def measure(options: argparse.Namespace, scratch: Path) -> list[Figure]:
    theirs, figures = options.against, []
    sources = {"ours": REPOSITORY / "src", theirs: _unpack(theirs, scratch / "other-commit")}
    with contextlib.ExitStack() as stack:
        servers = {
            side: stack.enter_context(contextlib.closing(null_cuda.Server(first_on_path=source)))
            for side, source in sources.items()
        }
        for name, target in _TIME_TARGETS.items():
            job = partial(_train, name, options.data, scratch)
            rounds = {side: [] for side in servers}
            for side in in_turns(list(servers), 2 * options.repeats):
                rounds[side].append(servers[side].call(job).value)
            figures += _figures(name, rounds["ours"], rounds[theirs], theirs, target)
    return figures


def _unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", commit, "src"], capture_output=True)
    if archive.returncode:
        raise RuntimeError(f"git has no commit {commit} here. Fetch the history, or name another with --against.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def _train(name: str, data: Path | None, scratch: Path) -> dict[str, float]:
    """Runs under either commit's Lockstep, so it may use only what both have."""
    recipe = recipe_for(name, data, scratch, large=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer: lockstep.Trainer = recipe.build(config_for(recipe, run_dir=folder, epochs=_EPOCHS, graphs=True))
        marks = []
        for progress in trainer.steps():
            ended = time.perf_counter()
            marks.append((progress, ended, null_cuda.counters(), time.perf_counter()))
    seconds, launches = [], []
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


def _figures(name: str, ours: list[dict], theirs: list[dict], commit: str, target: float) -> list[Figure]:
    def column(rounds: list[dict], key: str) -> list[float]:
        return [row[key] for row in rounds]

    def both(key: str) -> str:
        now, then = (statistics.median(column(rounds, key)) for rounds in (ours, theirs))
        return f"{key} {now:.3g} ({commit}: {then:.3g})"

    return [
        Figure(
            f"{name}: host time of a steady step against {commit}, on the null runtime",
            ratios(column(ours, "steady ms"), column(theirs, "steady ms")),
            at_most=target if commit == FIRST_RELEASE else None,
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
