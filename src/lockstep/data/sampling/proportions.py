"""Dealing whole samples out to sources in given proportions, step after step. Pure."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_HORIZON = 2**64  # steps


class Proportions(NamedTuple):
    weights: tuple[int, ...]

    def after(self, steps: int, size: int) -> Sequence[int]:
        """How many samples each source has given in so many steps of this size.

        In every step a source gives its exact share, rounded up or down, and its total stays near the exact total.
        """
        return _after(self.weights, steps, size)


@lru_cache(maxsize=1024)
def _after(weights: tuple[int, ...], steps: int, size: int) -> Sequence[int]:
    """Any step is found by halving: the middle of a span has half of that span's samples from each source.

    So each step has a 2^64th of the totals at the horizon, rounded up or down. What is left over from rounding goes
    to the sources that are furthest behind.
    """
    whole, exact = sum(weights), [steps * size * weight for weight in weights]
    if steps in (0, _HORIZON):
        halves = [divmod(own, whole) for own in exact]
    else:
        reach = steps & -steps
        ends = _after(weights, steps - reach, size), _after(weights, steps + reach, size)
        halves = [divmod(before + after, 2) for before, after in zip(*ends, strict=True)]
    counts = [count for count, _ in halves]
    rounded = [source for source, (_, rest) in enumerate(halves) if rest]
    rounded.sort(key=lambda source: counts[source] * whole - exact[source])
    for source in rounded[: steps * size - sum(counts)]:
        counts[source] += 1
    return counts
