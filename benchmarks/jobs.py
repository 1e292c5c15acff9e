"""The jobs under Lockstep, the hand-written loop, both peers and, on a GPU, a bare captured graph."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import scaling, sides, workloads
from benchmarks.measuring import Figure, Stopwatch, alternate, cores, isolated, ratios, take_turns

_GPU_TARGETS = {"nice": 12.0, "classify": 3.0, "cifar10": 2.0}


def measure(name: str, options: argparse.Namespace, scratch: Path) -> tuple[list[Figure], dict[str, Any]]:
    on_gpu = options.device == "cuda"
    began = time.monotonic()
    # Only forks load the job, in case that starts CUDA. The first one generates and decodes the data for the others.
    threads = 1 if on_gpu else cores()
    load = partial(workloads.load, name, options.device, threads, options.data, scratch, options.dry_run)

    def describe() -> dict[str, Any]:
        work = load()
        sizes = {"batch_size": work.config.batch_size, "micro_batch_size": work.config.micro_batch_size}
        return sizes | {"preparation": work.preparation, "model": scaling.modelled(work)}

    def timed(run: Callable[..., None], give_way: Callable[[], None] | None = None) -> dict[str, float]:
        work = load()
        # On a GPU the window is far longer than what a loader's workers can have ready when it starts.
        warm_up, steps = (20, 500 if name == "nice" else 200) if on_gpu else (2, 10)
        watch = Stopwatch(3, 2) if options.dry_run else Stopwatch(warm_up, steps, options.device, give_way)
        run(work, watch)
        return watch.result()

    raw = isolated(describe)
    runners = {side: partial(timed, run) for side, run in _sides(name, on_gpu, options.compile).items()}
    # A GPU's queue and a loader's workers would go on during another side's turn.
    results = (alternate if on_gpu else take_turns)(runners, options.repeats, deadline=began + 60 * options.minutes)
    return _figures(name, raw["batch_size"], results, on_gpu), raw | {"sides": results}


def _sides(name: str, on_gpu: bool, compiled: bool) -> dict[str, Callable[..., None]]:
    runners = {"lockstep": sides.with_lockstep, "lightning": sides.with_lightning, "accelerate": sides.with_accelerate}
    if compiled:
        runners |= {f"{side}, compiled": partial(run, compiled=True) for side, run in runners.items()}
    runners["hand-written"] = sides.hand_written
    if on_gpu:
        runners["bare graph"] = sides.bare_graph
    if on_gpu and name == "nice":
        runners["peer fed from the GPU"] = partial(sides.with_accelerate, compiled=compiled, resident=True)
    return runners


def _figures(name: str, batch_size: int, results: dict[str, list[dict[str, float]]], on_gpu: bool) -> list[Figure]:
    steps = {side: [run["step"] for run in runs] for side, runs in results.items()}

    def fastest(*prefixes: str) -> str:
        return min(
            (side for side in steps if side.startswith(prefixes)), key=lambda side: statistics.median(steps[side])
        )

    def against(label: str, rival: str, target: float | None, ours: str = fastest("lockstep")) -> Figure:
        speeds = (f"{side} {batch_size / statistics.median(steps[side]):,.1f}/s" for side in (ours, rival))
        return Figure(
            f"{name}: speed against {label}", ratios(steps[rival], steps[ours]), target, detail=", ".join(speeds)
        )

    figures = [
        against("the best peer", fastest("lightning", "accelerate"), _GPU_TARGETS.get(name, 1.3) if on_gpu else 1.0),
        against("the hand-written loop", "hand-written", None),
    ]
    if on_gpu:
        figures.append(against("a bare graph", "bare graph", 0.9, ours="lockstep"))
    if on_gpu and name == "nice":
        figures.append(against("a peer fed from the GPU", "peer fed from the GPU", 3.0))
    return figures
