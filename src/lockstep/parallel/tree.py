"""The one binary tree in which a step's micro-batches are summed, whichever rank runs them.

A node of the tree is the range of the micro-batches' numbers below it. All functions here are pure.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

from lockstep.data.order import share

T = TypeVar("T")


class Position(NamedTuple):
    """Where a micro-batch's gradient goes, on a rank's stack of partial sums."""

    level: int
    adds: bool
    """Whether it is added to the sum at that level. Otherwise it starts a new one there."""
    merged: range = range(0)
    """The levels that are complete after it. From the top down, each is added to the one below."""


def halves(node: range) -> tuple[range, range]:
    """Return a node's two children. The left one is the larger, if they differ."""
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def subtrees(node: range, span: range) -> list[range]:
    """Return the largest whole subtrees of `node` that make up `span`, from left to right."""
    if not span or node.stop <= span.start or span.stop <= node.start:
        return []
    if span.start <= node.start and node.stop <= span.stop:
        return [node]
    left, right = halves(node)
    return subtrees(left, span) + subtrees(right, span)


@lru_cache(maxsize=8)
def subtrees_by_rank(count: int, ranks: int) -> list[list[range]]:
    """Return, for each rank, the subtrees that it can sum alone in a step of `count` micro-batches."""
    return [subtrees(range(count), share(count, ranks, rank)) for rank in range(ranks)]


def positions(node: range, level: int) -> list[Position]:
    """Return the position of each micro-batch of a subtree, so that the subtree's sum ends up at `level`."""
    if len(node) == 1:
        return [Position(level, adds=False)]
    left, right = halves(node)
    if len(right) == 1:
        return [*positions(left, level), Position(level, adds=True)]
    *earlier, last = positions(left, level) + positions(right, level + 1)
    return [*earlier, last._replace(merged=range(last.level, level, -1))]


@lru_cache(maxsize=8)
def positions_of_rank(count: int, ranks: int, rank: int) -> list[Position]:
    """Return the position of each of a rank's micro-batches. The sum of its n-th subtree ends up at level n."""
    result = []
    for level, node in enumerate(subtrees_by_rank(count, ranks)[rank]):
        result += positions(node, level)
    return result


def fold(node: range, known: Mapping[range, T], add: Callable[[T, T], T]) -> T:
    """Return the sum of a node, from the `known` sums of subtrees that cover it."""
    if node in known:
        return known[node]
    left, right = halves(node)
    return add(fold(left, known, add), fold(right, known, add))
