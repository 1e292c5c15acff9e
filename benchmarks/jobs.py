"""The five jobs under Lockstep, the hand-written loop, both peers and, on a GPU, a bare captured graph."""

import dataclasses
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import sides
from benchmarks.measuring import Figure, Stopwatch, alternate, ratios
from benchmarks.workloads import Workload

_GPU_TARGETS = {"nice": 12.0, "classify": 3.0, "cifar10": 2.0}


def measure(work: Workload, threads: int, compiled: bool, repeats: int) -> tuple[list[Figure], dict[str, Any]]:
    on_gpu = work.config.device == "cuda"
    work = dataclasses.replace(work, config=dataclasses.replace(work.config, threads=1 if on_gpu else threads))
    runners = {"lockstep": sides.with_lockstep, "lightning": sides.with_lightning, "accelerate": sides.with_accelerate}
    if compiled:
        runners |= {f"{name}, compiled": partial(run, compiled=True) for name, run in runners.items()}
    runners["hand-written"] = sides.hand_written
    if on_gpu:
        runners["bare graph"] = sides.bare_graph
    if on_gpu and work.name == "nice":
        runners["peer fed from the GPU"] = partial(sides.with_accelerate, compiled=compiled, resident=True)

    def timed(run: Callable[..., None]) -> dict[str, float]:
        # On a GPU the window is far longer than what a loader's workers can have ready when it starts.
        watch = Stopwatch(*((20, 500 if work.name == "nice" else 200) if on_gpu else (2, 4)), work.config.device)
        run(work, watch)
        return watch.result()

    results = alternate({name: partial(timed, run) for name, run in runners.items()}, repeats)
    raw = {"batch_size": work.config.batch_size, "micro_batch_size": work.config.micro_batch_size}
    return _figures(work, results, on_gpu), raw | {"preparation": work.preparation, "sides": results}


def _figures(work: Workload, results: dict[str, list[dict[str, float]]], on_gpu: bool) -> list[Figure]:
    steps = {name: [run["step"] for run in runs] for name, runs in results.items()}

    def fastest(*prefixes: str) -> str:
        return min(
            (name for name in steps if name.startswith(prefixes)), key=lambda name: statistics.median(steps[name])
        )

    def against(label: str, rival: str, target: float | None, ours: str = fastest("lockstep")) -> Figure:
        speeds = (f"{name} {work.config.batch_size / statistics.median(steps[name]):,.1f}/s" for name in (ours, rival))
        return Figure(
            f"{work.name}: speed against {label}", ratios(steps[rival], steps[ours]), target, detail=", ".join(speeds)
        )

    is_nice = work.name == "nice"
    figures = [
        against(
            "the best peer", fastest("lightning", "accelerate"), _GPU_TARGETS.get(work.name, 1.3) if on_gpu else 1.0
        ),
        against("the hand-written loop", "hand-written", 20.0 if on_gpu and is_nice else None),
    ]
    if on_gpu:
        figures.append(against("a bare graph", "bare graph", 0.9, ours="lockstep"))
    if on_gpu and is_nice:
        figures.append(against("a peer fed from the GPU", "peer fed from the GPU", 3.0))
    return figures
