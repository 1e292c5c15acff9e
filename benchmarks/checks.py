"""What the checks at a launch's start cost, and the default audit. On two CPU ranks.

Whole runs differ by more than 1% from one to the next. So each cost is taken inside a run, and set against its steps.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import lockstep
from benchmarks.batchnorm import mobilenet_job
from benchmarks.measuring import Figure, alternate, isolated
from benchmarks.overheads import flow_job, scratch_trainer, tiny_job
from lockstep.checks import channels_last
from lockstep.checks.start import Checks
from lockstep.data.fingerprint.inspector import DatasetInspector
from lockstep.recipes import digits
from lockstep.training import loop
from lockstep.training.validation import Validator

Job = dict[str, Any]

_START_CHECKS = (
    (DatasetInspector, "inspect"),
    (DatasetInspector, "needs_whole_batches"),
    (channels_last, "choose"),
    (Checks, "before_training"),
    (Checks, "after_first_step"),
    (Validator, "check_best_metric"),
)
_CHECKED_STEPS = 3  # no check of the start runs after these
_RUN = 1000  # steps
_AFTERMATH = 3  # steps after an audit that count as part of it: its fork makes the next write to each page slow


def digits_job() -> Job:
    def optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters(), 3e-3, fused=True)

    return {"model": digits.Digits().network, "optimizer": optimizer, "step": digits.step, "train": digits.load()[0]}


# Each has its batch size, its micro-batch size, and how many steps are timed.
_JOBS: dict[str, tuple[Callable[[], Job], int, int, int]] = {
    "tiny model": (tiny_job, 32, 16, _RUN),
    "digits": (digits_job, 64, 16, _RUN),
    "19 M parameters": (flow_job, 256, 64, 12),
    "MobileNetV2": (mobilenet_job, 16, 4, 12),
}
_AUDITED = ("tiny model", "digits", "19 M parameters")


@contextmanager
def timing(functions: tuple[tuple[Any, str], ...]) -> Iterator[list[float]]:
    """Time these functions, and give a list that gets the seconds of each call. None of them may call another."""
    calls: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments, **options)
            calls.append(time.perf_counter() - began)
            return result

        return call

    with ExitStack() as patches:
        for owner, name in functions:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield calls


def _step_times(name: str, before_step: Callable[[lockstep.Trainer], None], steps: int) -> list[float]:
    """Train with `fit`. A step's time runs to the start of the next, so it has all that happens between the two."""
    job, batch_size, micro_batch_size, _ = _JOBS[name]
    starts = []
    train_step = loop.train_step

    def marked(*arguments: Any) -> None:
        starts.append(time.perf_counter())
        before_step(trainer)
        train_step(*arguments)

    settings = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "sync_batchnorm": False}
    with (
        scratch_trainer(job(), steps=steps, trackers=(), **settings) as trainer,
        patch.object(loop, "train_step", marked),
    ):
        trainer.fit()
    return [end - start for start, end in itertools.pairwise(starts)]


def _start(name: str) -> tuple[float, float]:
    """Return the seconds in the checks, and in a later step."""
    checked = []
    with timing(_START_CHECKS) as calls:
        steps = _step_times(name, lambda trainer: checked.append(len(calls)), _JOBS[name][3])
    return sum(calls[: checked[_CHECKED_STEPS]]), statistics.fmean(steps[_CHECKED_STEPS:])


def start_checks(repeats: int) -> list[Figure]:
    results = alternate({name: partial(lockstep.launch, partial(_start, name), 2) for name in _JOBS}, repeats)
    figures = []
    for name, rounds in results.items():
        checks, step = map(statistics.median, zip(*rounds, strict=True))
        shares = [100 * checks / (checks + _RUN * step) for checks, step in rounds]
        detail = f"the checks {checks * 1e3:,.0f} ms, a step {step * 1e3:.3g} ms"
        title = f"{name}: the checks at the start, of {_RUN:,} steps"
        figures.append(Figure(title, shares, at_most=1.0, unit="%", detail=detail))
    return figures


def _audits(name: str, count: int) -> list[tuple[float, float]]:
    """Return the seconds that each audit has added, and the seconds since the one before or the first step."""
    audited = [0]

    def follow(trainer: lockstep.Trainer) -> None:
        audits = trainer._training.checks.audits
        assert audits.are_on, "this job is not audited"
        if audits.passed > audited[-1]:
            audited.append(audits.passed)
        if len(audited) > count and trainer.step >= audited[-1] + _AFTERMATH:
            trainer.stop()

    steps = _step_times(name, follow, 10**9)
    usual = statistics.median(steps)
    return [
        (sum(steps[step - 1 : step + _AFTERMATH]) - (1 + _AFTERMATH) * usual, sum(steps[max(1, before) : step]))
        for before, step in itertools.pairwise(audited)
    ]


def audit(repeats: int) -> list[Figure]:
    """Measure the audit's share of a run.

    The default spaces audits by their own time, so a round lasts about 200 times as long as one.
    """
    figures = []
    for name in _AUDITED:
        rounds = isolated(partial(lockstep.launch, partial(_audits, name, repeats), 2))
        cost, gap = map(statistics.median, zip(*rounds, strict=True))
        shares = [100 * cost / gap for cost, gap in rounds]
        detail = f"{cost * 1e3:,.0f} ms every {gap:,.0f} s"
        figures.append(Figure(f"{name}: the default audit, of a run", shares, at_most=1.0, unit="%", detail=detail))
    return figures


PARTS = {"start-checks": start_checks, "audit": audit}
