"""Planning who sends what to whom, to finish the fixed sum of one bucket. All functions here are pure.

The ranks of a node divide the bucket between them, and each sums its part over the node, as far as the tree allows.
The ranks that have the same part on different nodes divide that again, and finish the tree. The totals go back the same
way. If each node and each rank holds one subtree, a rank sends the bytes of a ring all-reduce, and a node no more.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import groupby, pairwise
from typing import NamedTuple

from lockstep.parallel import tree

INBOX = -1
"""The level of a `Place` in the memory where a rank receives the others' sums."""


class Place(NamedTuple):
    """Memory on a rank: a span of the bucket at one level of its stack of sums, or a span of its inbox."""

    level: int
    span: range


@dataclass
class Stage:
    """Transfers that run at once, and then some arithmetic. Messages between two ranks keep their order."""

    sends: list[tuple[Place, int]] = field(default_factory=list)  # with the peer
    receives: list[tuple[Place, int]] = field(default_factory=list)
    adds: list[tuple[Place, Place]] = field(default_factory=list)  # the target, and what is added to it
    copies: list[tuple[Place, Place]] = field(default_factory=list)


class Route(NamedTuple):
    """One rank's work. Its n-th subtree is at level n, and the total ends up at level 0."""

    stages: list[Stage]
    inbox: int  # its length


@lru_cache(maxsize=8)
def route(count: int, hosts: tuple[str, ...], rank: int, length: int) -> Route:
    """Return a rank's route for a bucket of `length`, in a step of `count` micro-batches. `hosts` has each rank's."""
    bucket = range(length)
    subtrees_of_rank = tree.subtrees_by_rank(count, len(hosts))
    subtrees_of_host = _subtrees_by_host(count, hosts)
    parts_by_host = _parts_by_host(bucket, hosts)
    local_parts = parts_by_host[hosts[rank]]
    part = local_parts[rank]
    planner = _Planner(rank)

    # Within the node, each rank receives its part of all the node's subtrees, and sums them as far as the tree allows.
    scatter_in_node = Stage()
    sums = {subtree: Place(level, bucket) for level, subtree in enumerate(subtrees_of_rank[rank])}
    held_locally = {peer: subtrees_of_rank[peer] for peer in local_parts}
    sums = planner.scatter(scatter_in_node, bucket, local_parts, held_locally, sums)
    sums = {node: tree.fold(node, sums, partial(_add, scatter_in_node)) for node in subtrees_of_host[hosts[rank]]}

    # Between nodes, the ranks that hold the same span divide it again, finish the tree, and send each other the total.
    scatter_between_nodes = Stage()
    gather_between_nodes = Stage()
    all_parts = {peer: span for parts in parts_by_host.values() for peer, span in parts.items()}
    for span in _common_spans(part, all_parts.values()):
        holders = [peer for peer, peers_part in all_parts.items() if span.start in peers_part]
        remote_parts = _divide(span, holders)
        held_remotely = {peer: subtrees_of_host[hosts[peer]] for peer in holders}
        known = planner.scatter(scatter_between_nodes, part, remote_parts, held_remotely, sums)
        total = tree.fold(range(count), known, partial(_add, scatter_between_nodes))
        if total.level != 0 and total.span:
            scatter_between_nodes.copies.append((Place(0, remote_parts[rank]), total))
        planner.gather(gather_between_nodes, remote_parts)

    gather_in_node = Stage()
    planner.gather(gather_in_node, local_parts)
    return Route([scatter_in_node, scatter_between_nodes, gather_between_nodes, gather_in_node], planner.inbox)


def _subtrees_by_host(count: int, hosts: Sequence[str]) -> dict[str, list[range]]:
    """Return, for each node, the subtrees that its ranks can sum without the other nodes."""
    subtrees_of_rank = tree.subtrees_by_rank(count, len(hosts))
    result: dict[str, list[range]] = {host: [] for host in hosts}
    for host, consecutive_ranks in groupby(range(len(hosts)), key=hosts.__getitem__):
        held = [subtree for rank in consecutive_ranks for subtree in subtrees_of_rank[rank]]
        if held:
            result[host] += tree.subtrees(range(count), range(held[0].start, held[-1].stop))
    return result


def _parts_by_host(bucket: range, hosts: Sequence[str]) -> dict[str, dict[int, range]]:
    """Return, for each node, how its ranks divide the bucket."""
    ranks_by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks_by_host.setdefault(host, []).append(rank)
    return {host: _divide(bucket, ranks) for host, ranks in ranks_by_host.items()}


def _divide(span: range, ranks: Sequence[int]) -> dict[int, range]:
    """Divide a span evenly between these ranks."""
    cuts = [span.start + len(span) * number // len(ranks) for number in range(len(ranks) + 1)]
    return {rank: range(start, stop) for rank, (start, stop) in zip(ranks, pairwise(cuts), strict=True)}


def _common_spans(part: range, all_parts: Iterable[range]) -> list[range]:
    """Cut a part wherever another ends, as nodes with unequal numbers of ranks divide the bucket differently."""
    cuts = {other.stop for other in all_parts if part.start < other.stop < part.stop}
    return [range(start, stop) for start, stop in pairwise(sorted({part.start, *cuts, part.stop}))]


def _add(stage: Stage, left: Place, right: Place) -> Place:
    """Plan an addition, and return where its result will be."""
    # a + b is b + a to the bit, so each sum can land where the total is wanted.
    target = right if right.level == 0 else left
    source = left if right.level == 0 else right
    if target.span:
        stage.adds.append((target, source))
    return target


class _Planner:
    """Adds one rank's transfers to stages, and counts the inbox that they need."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.inbox = 0

    def scatter(
        self,
        stage: Stage,
        covered: range,
        parts: Mapping[int, range],
        held: Mapping[int, list[range]],
        sums: Mapping[range, Place],
    ) -> dict[range, Place]:
        """Give each rank its part of all the subtrees that the ranks hold. Return where this rank then has its part.

        Args:
            covered: The span of the bucket that each of the `sums` stands for.
            parts: The span that each rank is to get.
            held: The subtrees whose sums each rank has.
            sums: Where this rank has the sums of its subtrees.
        """

        def cut(place: Place, span: range) -> Place:
            return Place(place.level, place.span[span.start - covered.start : span.stop - covered.start])

        part = parts[self._rank]
        known = {subtree: cut(place, part) for subtree, place in sums.items()}
        for peer in self._peers(parts):
            if parts[peer]:
                stage.sends += [(cut(sums[subtree], parts[peer]), peer) for subtree in held[self._rank]]
            for subtree in held[peer]:
                known[subtree] = Place(INBOX, range(self.inbox, self.inbox + len(part)))
                self.inbox += len(part)
                if part:
                    stage.receives.append((known[subtree], peer))
        return known

    def gather(self, stage: Stage, parts: Mapping[int, range]) -> None:
        """Have each rank send its part of the total to the others."""
        for peer in self._peers(parts):
            if parts[self._rank]:
                stage.sends.append((Place(0, parts[self._rank]), peer))
            if parts[peer]:
                stage.receives.append((Place(0, parts[peer]), peer))

    def _peers(self, parts: Mapping[int, range]) -> list[int]:
        """Return the other ranks, starting after this one, so that they do not all send to the same rank first."""
        return sorted(parts.keys() - {self._rank}, key=lambda peer: (peer < self._rank, peer))
