"""Judging what the ranks gave for one and the same micro-batch. Pure."""

import enum
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Cause(enum.Enum):
    """Why the checksums differ."""

    NONE = enum.auto()
    FAULTY_DEVICE = enum.auto()  # of the ranks that are named
    ONE_OF_TWO = enum.auto()  # each repeats itself, and there is no third to ask
    NOT_REPEATABLE = enum.auto()  # no rank repeats itself
    DEPENDS_ON_RANK = enum.auto()  # each repeats itself, and none has a majority


class Judgement(NamedTuple):
    """A cause, and the ranks that it concerns."""

    cause: Cause
    ranks: list[int]

    @property
    def blames_a_device(self) -> bool:
        return self.cause in (Cause.FAULTY_DEVICE, Cause.ONE_OF_TWO)


def judge(checksums_by_rank: Sequence[Sequence[Hashable]]) -> Judgement:
    """Return why the ranks disagree, given the checksums of each rank's repeats."""
    ranks = len(checksums_by_rank)
    steady = {rank: checksums[0] for rank, checksums in enumerate(checksums_by_rank) if len(set(checksums)) == 1}
    if not steady:
        return Judgement(Cause.NOT_REPEATABLE, [])
    common, votes = Counter(steady.values()).most_common(1)[0]
    others = [rank for rank in range(ranks) if rank not in steady or steady[rank] != common]
    if not others:
        return Judgement(Cause.NONE, [])
    if 2 * votes > ranks or (ranks == 2 and len(steady) == 1):
        return Judgement(Cause.FAULTY_DEVICE, others)
    if len(steady) < ranks:
        return Judgement(Cause.NOT_REPEATABLE, [])
    return Judgement(Cause.ONE_OF_TWO if ranks == 2 else Cause.DEPENDS_ON_RANK, list(steady))
