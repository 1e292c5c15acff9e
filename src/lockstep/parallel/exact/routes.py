"""Who sends what to whom, to finish the fixed sum of one bucket. Pure.

The ranks of a node divide the bucket between them, and each sums its part over the node, as far as the tree allows.
The ranks that have the same part on different nodes divide that again, and finish the tree. The totals go back the same
way. If each node and each rank holds one subtree, a rank sends the bytes of a ring all-reduce, and a node no more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import groupby, pairwise
from typing import NamedTuple

from lockstep.parallel import tree

INBOX = -1


class Place(NamedTuple):
    """Memory on a rank: some of the bucket at a level of its stack of sums, or some of its inbox."""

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
    """For a step of `count` micro-batches. `hosts` has each rank's node."""
    nodes: dict[str, list[int]] = {}
    for other, host in enumerate(hosts):
        nodes.setdefault(host, []).append(other)
    pieces, bucket, planner = tree.pieces(count, len(hosts)), range(length), _Planner(rank)
    joined = _joined(count, hosts)
    parts = {host: _divide(bucket, ranks) for host, ranks in nodes.items()}
    near, own = parts[hosts[rank]], parts[hosts[rank]][rank]
    inward, across, back, outward = stages = [Stage() for _ in range(4)]

    sums = {subtree: Place(level, bucket) for level, subtree in enumerate(pieces[rank])}
    sums = planner.scatter(inward, bucket, near, {other: pieces[other] for other in near}, sums)
    sums = {subtree: tree.fold(subtree, sums, partial(_add, inward)) for subtree in joined[hosts[rank]]}
    # Nodes of unequal size cut the bucket at different points.
    cuts = {part.stop for theirs in parts.values() for part in theirs.values() if part.stop in own[1:]}
    for start, stop in pairwise(sorted({own.start, *cuts, own.stop})):
        group = [other for theirs in parts.values() for other, part in theirs.items() if start in part]
        far = _divide(range(start, stop), group)
        known = planner.scatter(across, own, far, {other: joined[hosts[other]] for other in far}, sums)
        total = tree.fold(range(count), known, partial(_add, across))
        if total.level != 0 and total.span:
            across.copies.append((Place(0, far[rank]), total))
        planner.gather(back, far)
    planner.gather(outward, near)
    return Route(stages, planner.inbox)


def _joined(count: int, hosts: Sequence[str]) -> dict[str, list[range]]:
    """For each node, the subtrees that its ranks can sum without the other nodes."""
    joined: dict[str, list[range]] = {host: [] for host in hosts}
    for host, neighbours in groupby(zip(hosts, tree.pieces(count, len(hosts)), strict=True), lambda pair: pair[0]):
        if held := [subtree for _, subtrees in neighbours for subtree in subtrees]:
            joined[host] += tree.subtrees(range(count), range(held[0].start, held[-1].stop))
    return joined


def _divide(span: range, ranks: Sequence[int]) -> dict[int, range]:
    cuts = [span.start + len(span) * number // len(ranks) for number in range(len(ranks) + 1)]
    return {rank: range(*ends) for rank, ends in zip(ranks, pairwise(cuts), strict=True)}


def _add(stage: Stage, left: Place, right: Place) -> Place:
    # a + b is b + a to the bit, so each sum can land where the total is wanted.
    target, source = (right, left) if right.level == 0 else (left, right)
    if target.span:
        stage.adds.append((target, source))
    return target


class _Planner:
    def __init__(self, rank: int) -> None:
        self._rank, self.inbox = rank, 0

    def scatter(
        self, stage: Stage, covered: range, parts: Mapping[int, range], held: Mapping[int, list[range]],
        sums: Mapping[range, Place],
    ) -> dict[range, Place]:  # fmt: skip
        """Give each rank its part of all the subtrees that are `held`. Returns where this rank has them.

        `sums` are this rank's, and each stands for the `covered` part of the bucket.
        """

        def cut(place: Place, part: range) -> Place:
            return Place(place.level, place.span[part.start - covered.start : part.stop - covered.start])

        own = parts[self._rank]
        known = {subtree: cut(place, own) for subtree, place in sums.items()}
        for peer in self._peers(parts):
            if parts[peer]:
                stage.sends += [(cut(sums[subtree], parts[peer]), peer) for subtree in held[self._rank]]
            for subtree in held[peer]:
                known[subtree] = Place(INBOX, range(self.inbox, self.inbox + len(own)))
                self.inbox += len(own)
                if own:
                    stage.receives.append((known[subtree], peer))
        return known

    def gather(self, stage: Stage, parts: Mapping[int, range]) -> None:
        """Each rank sends its part of the total to the others."""
        for peer in self._peers(parts):
            if parts[self._rank]:
                stage.sends.append((Place(0, parts[self._rank]), peer))
            if parts[peer]:
                stage.receives.append((Place(0, parts[peer]), peer))

    def _peers(self, parts: Mapping[int, range]) -> list[int]:
        """Each rank starts with the one after it, so that they do not all send to the same one first."""
        return sorted(parts.keys() - {self._rank}, key=lambda peer: (peer < self._rank, peer))
