"""Finding the value at which two graphs of one step begin to differ. Pure.

The graphs need not have the same operators, so they are not compared place by place. A value is new if the other graph
has none with its bits. The search goes back from the results, through new values only, and the earliest that it
reaches is the origin. So a metric that only one script logs, or a detour that ends in the same bits, is passed over.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from lockstep.replay.trace import Graph, Value


class Origins(NamedTuple):
    """Where each of two graphs begins to differ from the other. One of them may have no such value."""

    first: Value | None
    second: Value | None
    are_counterparts: bool  # whether they are the same tensor, or outputs of the same operator in the same place


def find(first: Graph, second: Graph) -> Origins | None:
    """Return where two graphs begin to differ, or None if they give the same results."""
    ours = _origin(first, second)
    theirs = _origin(second, first)
    if ours is None and theirs is None:
        return None
    for kind in ("weight", "data"):  # these come before any operator
        for given in (ours, theirs):
            if given is not None and given.kind == kind:
                ours, theirs = (given, _named(second, given)) if given is ours else (_named(first, given), given)
                return Origins(ours, theirs, ours is not None and theirs is not None)
    if ours is None or theirs is None:
        return Origins(ours, theirs, False)
    if _role(ours) == _role(theirs):
        return Origins(ours, theirs, True)
    # If one graph has an operator more, the other's origin is only the next operator, which gets another input.
    our_roles = Counter(map(_role, first.values))
    their_roles = Counter(map(_role, second.values))
    ours_is_extra = our_roles[_role(ours)] > their_roles[_role(ours)]
    theirs_is_extra = their_roles[_role(theirs)] > our_roles[_role(theirs)]
    if ours_is_extra == theirs_is_extra:
        return Origins(ours, theirs, False)
    return Origins(ours, None, False) if ours_is_extra else Origins(None, theirs, False)


def inputs_of(value: Value, graph: Graph) -> list[Value]:
    return [graph.values[position] for position in value.inputs]


def ranks_that_differ(graph: Graph, other: Graph) -> set[int]:
    """Return the ranks on which a graph has a result that the other lacks."""
    is_new = _are_new(graph, other)
    return {graph.values[position].rank for position in graph.results if is_new[position]}


def _origin(graph: Graph, other: Graph) -> Value | None:
    is_new = _are_new(graph, other)
    reached = _reached(graph, graph.results, is_new)
    if not reached:
        return None
    earliest = min(reached)
    origin = graph.values[earliest]

    # It may follow from an earlier value, by a way that no operator shows: a Python number, or for a tensor from
    # outside also NumPy, a tokenizer or another rank.
    suspects = range(len(graph.values)) if origin.kind == "outside" else _reached(graph, graph.read_by_python, is_new)
    known_roles = set(map(_role, other.values))
    for position in sorted(suspects):
        value = graph.values[position]
        is_start = is_new[position] and not any(is_new[earlier] for earlier in value.inputs)
        is_earlier = position < earliest or (origin.kind == "outside" and value.rank != origin.rank)
        if is_start and is_earlier and value.kind != "outside" and _role(value) in known_roles:
            return value
    return origin


def _reached(graph: Graph, ends: list[int], is_new: list[bool]) -> set[int]:
    """Return the positions of the new values that lead to these through new values only."""
    reached = {position for position in ends if is_new[position]}
    for position in reversed(range(len(graph.values))):
        if position in reached:
            reached.update(earlier for earlier in graph.values[position].inputs if is_new[earlier])
    return reached


def _are_new(graph: Graph, other: Graph) -> list[bool]:
    known = set(map(_content, other.values))
    return [_content(value) not in known for value in graph.values]


def _content(value: Value) -> Hashable:
    """Return what must be in the other graph. Data and weights must also be in the same role there."""
    return (_role(value), value.digest.identity) if value.kind in ("data", "weight") else value.digest.identity


def _role(value: Value) -> Hashable:
    """Return what a value is, in terms that an edit of the script does not shift, as it does a line's number."""
    place = value.place
    return value.kind, value.name, place.micro_batch, place.stage, place.module


def _named(graph: Graph, like: Value) -> Value | None:
    """Return the data or the weight of that name in a graph, if possible one with other bits."""
    found = [value for value in graph.values if _role(value) == _role(like)]
    return min(found, key=lambda value: value.digest.identity == like.digest.identity, default=None)
