"""Judging what the ranks gave for one and the same micro-batch. Pure."""

import enum
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Cause(enum.Enum):
    NONE = enum.auto()
    FAULTY_DEVICE = enum.auto()  # of the ranks that are named
    ONE_OF_TWO = enum.auto()  # each repeats itself, and there is no third to ask
    NOT_REPEATABLE = enum.auto()  # no rank repeats itself
    DEPENDS_ON_RANK = enum.auto()  # each repeats itself, and none has a majority


class Judgement(NamedTuple):
    cause: Cause
    ranks: list[int]


def judge(results: Sequence[Sequence[Hashable]]) -> Judgement:
    """`results[rank]` are the checksums of that rank's repeats."""
    steady = {rank: own[0] for rank, own in enumerate(results) if len(set(own)) == 1}
    if not steady:
        return Judgement(Cause.NOT_REPEATABLE, [])
    common, votes = Counter(steady.values()).most_common(1)[0]
    others = [rank for rank in range(len(results)) if rank not in steady or steady[rank] != common]
    if not others:
        return Judgement(Cause.NONE, [])
    if 2 * votes > len(results) or (len(results) == 2 and len(steady) == 1):
        return Judgement(Cause.FAULTY_DEVICE, others)
    if len(steady) < len(results):
        return Judgement(Cause.NOT_REPEATABLE, [])
    return Judgement(Cause.ONE_OF_TWO if len(results) == 2 else Cause.DEPENDS_ON_RANK, list(steady))
