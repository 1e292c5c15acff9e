"""Running rivals in turn, each in a process of its own, and turning their figures into ratios."""

import contextlib
import gc
import io
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

DRY_RUN = "DRY RUN on the null CUDA runtime: no kernel runs, so nothing here measures a GPU or compares its bits."

Loop = Callable[[], Generator[Any, None, None]]
Side = Callable[[Callable[[], None]], Any]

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
    """Return False on a runtime whose kernels do nothing."""
    return isolated(lambda: torch.ones(3, device="cuda").sum().item() == 3)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def in_turns(names: list[str], rounds: int, deadline: float = math.inf) -> Iterator[str]:
    """Yield each name once a round. The order turns each round, so that drift and a warm cache favour nobody.

    A round is left out if it would end after the deadline, going by how long the last one took.
    """
    for number in range(rounds):
        began = time.monotonic()
        first = number % len(names)
        yield from names[first:] + names[:first]
        if time.monotonic() + (time.monotonic() - began) > deadline:
            return


def alternate(sides: dict[str, Callable[[], Any]], repeats: int, deadline: float = math.inf) -> dict[str, list[Any]]:
    """Return each side's result in each round."""
    results = {name: [] for name in sides}
    for name in in_turns(list(sides), repeats, deadline):
        results[name].append(isolated(sides[name]))
    return results


def take_turns(sides: dict[str, Side], repeats: int, deadline: float = math.inf) -> dict[str, list[Any]]:
    """Do as `alternate` does, but start all sides in each round.

    One runs at a time, until it calls the function that it was given.

    A shared core's speed drifts by more than most differences between two loops. Short turns give both that drift.
    """
    rounds = [_round(sides) for _ in in_turns(["all"], repeats, deadline)]
    return {name: [results[name] for results in rounds] for name in sides}


def _round(sides: dict[str, Side]) -> dict[str, Any]:
    context = multiprocessing.get_context("fork")
    pipes = {}
    workers = {}
    results = {}
    with contextlib.ExitStack() as stack:
        for name, side in sides.items():
            pipes[name], theirs = context.Pipe()
            workers[name] = context.Process(target=_serve, args=(side, theirs))
            workers[name].start()
            stack.callback(workers[name].kill)
            theirs.close()  # or the death of a worker would go unnoticed
        names = in_turns(list(sides), sys.maxsize)
        while len(results) < len(sides):
            name = next(names)
            if name not in results:
                pipes[name].send(None)
                try:
                    has_ended, result = pipes[name].recv()
                except EOFError:
                    raise RuntimeError(f"The side named {name} has failed.") from None
                if has_ended:
                    results[name] = result
                    workers[name].join()
    return results


def _serve(side: Side, pipe: Connection) -> None:
    def give_way() -> None:
        pipe.send((False, None))
        pipe.recv()

    pipe.recv()
    with contextlib.redirect_stdout(io.StringIO()):
        pipe.send((True, side(give_way)))


def interleave(sides: dict[str, Loop], repeats: int, turns: int, steps: int) -> dict[str, list[float]]:
    """Return each loop's mean seconds a step, in each round: so many turns of so many steps, after two, on one core."""

    def timed(loop: Loop, give_way: Callable[[], None]) -> float:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        with contextlib.closing(loop()) as running:
            next(running)
            gc.collect()  # a forked process's first full collection copies its parent's memory, which is part of set-up
            watch = Stopwatch(2, turns, give_way=give_way)
            for _ in range(watch.total):
                for _ in range(steps):
                    next(running)
                watch.tick(float)
        return watch.result()["step"] / steps

    return take_turns({name: partial(timed, loop) for name, loop in sides.items()}, repeats)


class Stopwatch:
    """Times `steps` optimizer steps after `warm_up` others. The device is waited for only at the two ends."""

    def __init__(
        self, warm_up: int, steps: int, device: str = "cpu", give_way: Callable[[], None] | None = None
    ) -> None:
        """`give_way` is called after each step, and the watch stands still meanwhile."""
        self.warm_up = warm_up
        self.steps = steps
        self.total = warm_up + steps
        self._device = device
        self._began = time.perf_counter()
        self._done = 0
        self._give_way = give_way
        self._waited = 0.0
        self._marks: list[float] = []
        self._losses: list[float] = []

    def tick(self, loss: Callable[[], Any]) -> None:
        self._done += 1
        if self._done in (1, self.total):
            self._losses.append(float(loss()))
        if self._done in (self.warm_up, self.total):
            if self._device == "cuda":
                torch.cuda.synchronize()
            self._marks.append(time.perf_counter() - self._waited)
        if self._give_way is not None:
            stopped = time.perf_counter()
            self._give_way()
            self._waited += time.perf_counter() - stopped

    def result(self) -> dict[str, float]:
        start, end = self._marks
        times = {"step": (end - start) / self.steps, "setup": start - self._began}
        return times | {
            "wall": time.perf_counter() - self._waited - self._began,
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
        """Return whether the rounds disagree on which side is faster."""
        return self.unit == "x" and min(self.values) < 1 < max(self.values)

    @property
    def verdict(self) -> str | None:
        if self.target is None:
            return None
        if self.is_level and self.target == 1:
            return "level"
        met = self.median <= self.target if self.at_least is None else self.median >= self.target
        return "met" if met else "MISSED"


def speed(
    name: str, ours: Sequence[float], theirs: Sequence[float], most_time: float | None = None, detail: str = ""
) -> Figure:
    """Return Lockstep's speed over the other side's, from their times in each round. Above 1, Lockstep is faster.

    `most_time` is the target: the longest that Lockstep may take, as a multiple of the other side's time.
    """
    return Figure(name, ratios(theirs, ours), at_least=None if most_time is None else 1 / most_time, detail=detail)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]
