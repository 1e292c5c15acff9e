"""What a verification finds."""

from enum import Enum
from typing import NamedTuple


class Verdict(Enum):
    PASSED = "ok"
    FAILED = "FAILED"
    NOT_VERIFIABLE = "not verifiable"
    SKIPPED = "skipped"  # it was not asked for, so it has no say in the verdict


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    detail: str
    output: str = ""  # of a replay that ended badly


def span_name(start: int, end: int) -> str:
    return f"step {end}" if end == start + 1 else f"steps {start + 1} to {end}"
