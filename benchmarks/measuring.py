"""Running rivals in turn, each in a process of its own, and turning their figures into ratios."""

import contextlib
import io
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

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


def alternate(sides: dict[str, Callable[[], Any]], repeats: int) -> dict[str, list[Any]]:
    """Each side's results. The order turns each round, so that drift and a warm cache favour nobody."""
    names, results = list(sides), {name: [] for name in sides}
    for number in range(repeats):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(isolated(sides[name]))
    return results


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
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.median >= self.at_least
        return None if self.at_most is None else self.median <= self.at_most


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]
