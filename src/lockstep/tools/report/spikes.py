"""Finding the steps at which a loss jumps. Pure."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_RECENT = 15  # steps, whose median is the level that a loss is expected at
_HISTORY = 100  # steps, whose changes from one to the next show the noise
_FACTOR = 3.5  # times the change that three in four stay under: about six standard deviations of normal noise
_LEAST_RISE = 0.02  # of the level, for a curve that has no noise
MOST_SHOWN = 10


class Spike(NamedTuple):
    step: int  # the first that is too high. Those after it may only show the harm that its update did
    loss: float
    level: float  # the median of the steps before
    peak_step: int
    peak: float


def find_spikes(losses: Mapping[int, float], after: int = 0) -> list[Spike]:
    """Return the spikes, in step order.

    Each step is judged by earlier ones alone, so a run in progress keeps the spikes that it has.
    """
    steps = sorted(step for step, loss in losses.items() if math.isfinite(loss))
    if len(steps) <= _RECENT:
        return []
    values = np.array([losses[step] for step in steps])
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.median(sliding_window_view(values[:-1], _RECENT), axis=1)
        margins = np.maximum(_FACTOR * _noise(values), _LEAST_RISE * np.abs(levels))
        high = np.flatnonzero(values[_RECENT:] - levels > margins) + _RECENT
    high = high[np.array(steps)[high] > after]
    spikes = []
    groups = np.split(high, np.flatnonzero(np.diff(high) > _RECENT) + 1) if high.size else []
    for group in groups:
        first = int(group[0])
        peak = int(group[values[group].argmax()])
        level = float(levels[first - _RECENT])
        spikes.append(Spike(steps[first], losses[steps[first]], level, steps[peak], losses[steps[peak]]))
    return spikes


def largest(spikes: Sequence[Spike]) -> list[Spike]:
    """Return the largest spikes, as many as a page has room for, in step order."""
    return sorted(sorted(spikes, key=lambda spike: spike.level - spike.peak)[:MOST_SHOWN])


def _noise(values: np.ndarray) -> np.ndarray:
    """Return the usual size of the loss's changes before each step but the first few.

    Distances from a mean would not do, as a loss may fall fast.
    """
    changes = np.abs(np.diff(values))
    noise = np.empty(len(values))
    at = _RECENT
    while at < len(values):
        before = np.sort(changes[max(0, at - 1 - _HISTORY) : at - 1])
        end = at + min(at // 10, _HISTORY // 4)  # it changes slowly, and a run may have millions of steps
        noise[at:end] = before[len(before) * 3 // 4]
        at = end
    return noise[_RECENT:]
