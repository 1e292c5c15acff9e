"""The one binary tree in which a step's micro-batches are summed, whoever runs them. Pure."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypeVar

from lockstep.data.plan import share

T = TypeVar("T")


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


def fold(node: range, known: Mapping[range, T], add: Callable[[T, T], T]) -> T:
    """The sum of a node, from the sums of subtrees that cover it."""
    if node in known:
        return known[node]
    left, right = halves(node)
    return add(fold(left, known, add), fold(right, known, add))
