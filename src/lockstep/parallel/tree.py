"""The one binary tree in which a step's micro-batches are summed, whoever runs them. Pure."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

from lockstep.data.order import share

T = TypeVar("T")


class Position(NamedTuple):
    """Where a micro-batch's gradient goes, on a stack of partial sums."""

    level: int
    adds: bool  # to the sum that is there; otherwise it starts a new one
    merged: range = range(0)  # the levels that are then added, each to the one below it, from the top down


def halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def subtrees(node: range, span: range) -> list[range]:
    """The largest whole subtrees that make up `span`, from left to right."""
    if not span or node.stop <= span.start or span.stop <= node.start:
        return []
    if span.start <= node.start and node.stop <= span.stop:
        return [node]
    return [tree for half in halves(node) for tree in subtrees(half, span)]


@lru_cache(maxsize=8)
def pieces(count: int, ranks: int) -> list[list[range]]:
    """For each rank, the subtrees that it can sum alone."""
    return [subtrees(range(count), share(count, ranks, rank)) for rank in range(ranks)]


def positions(node: range, level: int) -> list[Position]:
    """One for each micro-batch of a subtree, whose sum ends up at `level`."""
    if len(node) == 1:
        return [Position(level, adds=False)]
    left, right = halves(node)
    if len(right) == 1:
        return [*positions(left, level), Position(level, adds=True)]
    *earlier, last = positions(left, level) + positions(right, level + 1)
    return [*earlier, last._replace(merged=range(last.level, level, -1))]


@lru_cache(maxsize=8)
def own_positions(count: int, ranks: int, rank: int) -> list[Position]:
    """The same for all of a rank's micro-batches. Its n-th subtree ends up at level n."""
    return [place for level, node in enumerate(pieces(count, ranks)[rank]) for place in positions(node, level)]


def fold(node: range, known: Mapping[range, T], add: Callable[[T, T], T]) -> T:
    """The sum of a node, from the sums of subtrees that cover it."""
    if node in known:
        return known[node]
    left, right = halves(node)
    return add(fold(left, known, add), fold(right, known, add))
