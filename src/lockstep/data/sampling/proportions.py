"""Dealing whole samples out to sources in set proportions, step after step."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_HORIZON = 2**64  # steps


class Proportions(NamedTuple):
    """The sources' weights, as whole numbers."""

    weights: tuple[int, ...]

    def after(self, steps: int, size: int) -> Sequence[int]:
        """Return how many samples each source has given in so many steps of this size.

        In every step a source gives its exact share, rounded up or down, and its total stays near the exact total.
        """
        return _counts_after(self.weights, steps, size)


@lru_cache(maxsize=1024)
def _counts_after(weights: tuple[int, ...], steps: int, size: int) -> Sequence[int]:
    """Find the counts by bisection, so that no earlier step has to be gone through.

    The counts at step 0 and at the horizon are the exact shares. The middle of a span has the mean of the counts at its
    two ends. So each step has a 2^64th of the totals at the horizon, rounded up or down.
    """
    total_weight = sum(weights)
    exact = [steps * size * weight for weight in weights]  # each source's exact count, times the total weight
    if steps in (0, _HORIZON):
        quotients = [divmod(count, total_weight) for count in exact]
    else:
        half_span = steps & -steps  # the largest power of 2 that divides it
        at_start = _counts_after(weights, steps - half_span, size)
        at_end = _counts_after(weights, steps + half_span, size)
        quotients = [divmod(start + end, 2) for start, end in zip(at_start, at_end, strict=True)]
    counts = [count for count, _ in quotients]

    # The samples that rounding down has left over go to the sources that are furthest behind.
    rounded_down = [source for source, (_, remainder) in enumerate(quotients) if remainder]
    rounded_down.sort(key=lambda source: counts[source] * total_weight - exact[source])
    left_over = steps * size - sum(counts)
    for source in rounded_down[:left_over]:
        counts[source] += 1
    return counts
