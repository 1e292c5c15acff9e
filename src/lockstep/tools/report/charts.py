"""The geometry of a line chart. The page draws it as SVG, so that its style sheet can colour it light or dark."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

WIDTH = 420
HEIGHT = 250
LEFT = 52
RIGHT = 404
TOP = 10
BOTTOM = 224
MAX_POINTS = 400
_LARGEST = 1e300  # beyond it, the distance between two values may not be finite


class Point(NamedTuple):
    """The mean of one or more neighbouring values, and their range."""

    x: float
    """The step, or the time."""
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    kind: str  # "line", "faint" or "marked": a class in page.css
    points: list[Point]
    spikes: Sequence[tuple[int, float]] = ()  # each one's step and value
    skipped: Sequence[int] = ()


def downsample(values: Sequence[tuple[int, Any]], limit: int = MAX_POINTS) -> list[Point]:
    """Return at most `limit` points. Each keeps its range, so that a spike of one step shows in a run of millions."""
    finite = [(step, value) for step, value in values if isinstance(value, int | float) and abs(value) < _LARGEST]
    size = max(1, math.ceil(len(finite) / limit))
    points = []
    for at in range(0, len(finite), size):
        steps, part = zip(*finite[at : at + size], strict=True)
        low = min(part)
        high = max(part)
        points.append(Point(steps[-1], min(max(math.fsum(part) / len(part), low), high), low, high))
    return points


def number(value: Any, digits: int = 4) -> str:
    """Format a number briefly, as in `0.9722`, `1,981`, `2.5e-05` or `12M`."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "not finite" if value is None or isinstance(value, float) else str(value)
    if 1e6 <= abs(value) < 1e9:
        return f"{value / 1e6:.{digits}g}M"
    if 10 ** (digits - 1) <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def linear_ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """Return about five round values that enclose the range."""
    if high - low <= max(abs(high) * 1e-9, 1e-300):
        margin = abs(high) * 0.1 if abs(high) > 1e-290 else 1.0
        low = low - margin if low else 0.0
        high = high + margin
    rough = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 3) if len(powers) <= 5 else (1,)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    inside = [tick for tick in ticks if low <= tick <= high]
    return inside[:: max(1, math.ceil(len(inside) / 7))]


def _labels(ticks: list[float]) -> list[str]:
    choices = ([number(tick, digits) for tick in ticks] for digits in range(4, 18))
    return next(labels for labels in choices if len(set(labels)) == len(labels))


def _scale(low: float, high: float, start: float, end: float, log: bool = False) -> Callable[[float], float]:
    warp: Callable[[float], float] = math.log10 if log else float
    return lambda value: round(start + (warp(value) - warp(low)) / (warp(high) - warp(low)) * (end - start), 1)


class Chart:
    """Series over steps, or over time in `unit`. `views` has a linear drawing, and a logarithmic one if useful."""

    width = WIDTH
    height = HEIGHT
    left = LEFT
    right = RIGHT
    top = TOP
    bottom = BOTTOM

    def __init__(
        self,
        title: str,
        series: list[Series],
        end: float,
        restarts: list[tuple[int, int]],
        *,
        start: float = 0,
        forks: Sequence[tuple[int, int]] = (),
        from_zero: bool = False,
        unit: str | None = None,
    ) -> None:
        self.title = title
        self.series = series
        self.unit = unit
        end = end if end > start else start + 1
        self._x = _scale(start, end, LEFT, RIGHT)
        places = [place for place in linear_ticks(start, end, least_gap=0 if unit else 1) if start <= place <= end]
        self.x_ticks = [(self._x(place), label) for place, label in zip(places, _labels(places), strict=True)]
        self.restarts = [(self._x(step), colour) for step, colour in restarts]
        self.forks = [(self._x(step), colour) for step, colour in forks]
        self.skipped = sorted({(round(self._x(step)), each.colour) for each in series for step in each.skipped})
        # What the pointer shows: for each series, the place, step or time, and value of each point.
        self.readout = [
            [each.label, [[self._x(point.x), round(point.x, 3), number(point.mean, 5)] for point in each.points]]
            for each in series
        ]

        low = min(point.low for each in series for point in each.points)
        high = max(point.high for each in series for point in each.points)
        ticks = linear_ticks(min(low, 0) if from_zero else low, high)
        self.views = [self._view("linear", ticks, _scale(ticks[0], ticks[-1], BOTTOM, TOP))]
        if not from_zero and low > 1 / _LARGEST and high > 20 * low:
            self.views.append(self._view("log", _log_ticks(low, high), _scale(low, high, BOTTOM, TOP, log=True)))
        self.starts_log = len(self.views) == 2 and "loss" in title

    def _view(self, name: str, ticks: list[float], y: Callable[[float], float]) -> dict[str, Any]:
        drawn = []
        for each in self.series:
            line = [(self._x(point.x), y(point.mean)) for point in each.points]
            band = []
            if any(point.low != point.high for point in each.points):
                band = [(self._x(point.x), y(point.high)) for point in each.points]
                band += [(self._x(point.x), y(point.low)) for point in reversed(each.points)]
            has_dots = len(line) == 1 or (each.kind == "marked" and len(line) <= 40)
            drawn.append({"series": each, "line": _path(line), "band": _path(band), "dots": line if has_dots else []})
        spikes = [
            (self._x(step), y(value), step, each.colour)
            for each in self.series
            for step, value in each.spikes
            if abs(value) < _LARGEST
        ]
        labelled = list(zip(map(y, ticks), _labels(ticks), strict=True))
        return {"name": name, "ticks": labelled, "drawn": drawn, "spikes": spikes}


def _path(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)
