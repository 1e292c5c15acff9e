"""Running rivals in turn, each in a process of its own, and turning their figures into ratios."""

import contextlib
import gc
import io
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

DRY_RUN = "DRY RUN on the null CUDA runtime: no kernel runs, so nothing here measures a GPU or compares its bits."

Loop = Callable[[], Generator[Any, None, None]]

_task: Callable[[], Any]


def isolated(task: Callable[[], Any]) -> Any:
    """Run in a forked process, so that no rival inherits another's allocator, caches or global switches."""
    global _task
    _task = task
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run_quietly).result()


def _run_quietly() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return _task()


def gpu_computes() -> bool:
    """False on a runtime whose kernels do nothing."""
    return isolated(lambda: torch.ones(3, device="cuda").sum().item() == 3)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def in_turns(names: list[str], rounds: int, deadline: float = math.inf) -> Iterator[str]:
    """Each name once a round. The order turns each round, so that drift and a warm cache favour nobody.

    A round is left out if it would end after the deadline, going by how long the last one took.
    """
    for number in range(rounds):
        began, first = time.monotonic(), number % len(names)
        yield from names[first:] + names[:first]
        if time.monotonic() + (time.monotonic() - began) > deadline:
            return


def alternate(sides: dict[str, Callable[[], Any]], repeats: int, deadline: float = math.inf) -> dict[str, list[Any]]:
    """Each side's result in each round."""
    results = {name: [] for name in sides}
    for name in in_turns(list(sides), repeats, deadline):
        results[name].append(isolated(sides[name]))
    return results


def interleave(sides: dict[str, Loop], repeats: int, turns: int, steps: int) -> dict[str, list[float]]:
    """Each loop's mean seconds a step, in each round. They take so many turns of so many steps, after two of warm-up.

    A shared core's speed drifts by more than most differences between two fast loops. Short turns give both that drift.
    """
    results, context = {name: [] for name in sides}, multiprocessing.get_context("fork")
    for _ in range(repeats):
        pipes, seconds = {name: context.Pipe() for name in sides}, {name: [] for name in sides}
        workers = [context.Process(target=_serve, args=(sides[name], pipes[name][1])) for name in sides]
        for worker in workers:
            worker.start()
        for _, theirs in pipes.values():
            theirs.close()  # or the death of a worker would go unnoticed
        try:
            for name in in_turns(list(sides), 2 + turns):
                pipes[name][0].send(steps)
                seconds[name].append(pipes[name][0].recv())
        finally:
            for (ours, _), worker in zip(pipes.values(), workers, strict=True):
                with contextlib.suppress(OSError):
                    ours.send(0)
                worker.join()
        for name in sides:
            results[name].append(statistics.mean(seconds[name][2:]) / steps)
    return results


def _serve(loop: Loop, pipe: Connection) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])  # the same core for all
    with contextlib.redirect_stdout(io.StringIO()), contextlib.closing(loop()) as running:
        next(running)
        gc.collect()  # a forked process's first full collection copies its parent's memory, which is part of set-up
        while steps := pipe.recv():
            began = time.perf_counter()
            for _ in range(steps):
                next(running)
            pipe.send(time.perf_counter() - began)


class Stopwatch:
    """Times `steps` optimizer steps after `warm_up` others. The device is waited for only at the two ends."""

    def __init__(self, warm_up: int, steps: int, device: str = "cpu") -> None:
        self.warm_up, self.steps, self.total = warm_up, steps, warm_up + steps
        self._device, self._began, self._done = device, time.perf_counter(), 0
        self._marks: list[float] = []
        self._losses: list[float] = []

    def tick(self, loss: Callable[[], Any]) -> None:
        self._done += 1
        if self._done in (1, self.total):
            self._losses.append(float(loss()))
        if self._done in (self.warm_up, self.total):
            if self._device == "cuda":
                torch.cuda.synchronize()
            self._marks.append(time.perf_counter())

    def result(self) -> dict[str, float]:
        start, end = self._marks
        times = {"step": (end - start) / self.steps, "setup": start - self._began}
        return times | {
            "wall": time.perf_counter() - self._began,
            "first_loss": self._losses[0],
            "last_loss": self._losses[1],
        }


@dataclass
class Figure:
    """One row of the table: a value for each round, and the target that their median is held to."""

    name: str
    values: list[float]
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"
    detail: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def target(self) -> float | None:
        return self.at_most if self.at_least is None else self.at_least

    @property
    def is_level(self) -> bool:
        """The rounds disagree on which side is faster."""
        return self.unit == "x" and min(self.values) < 1 < max(self.values)

    @property
    def verdict(self) -> str | None:
        if self.target is None:
            return None
        if self.is_level and self.target == 1:
            return "level"
        met = self.median <= self.target if self.at_least is None else self.median >= self.target
        return "met" if met else "MISSED"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]
