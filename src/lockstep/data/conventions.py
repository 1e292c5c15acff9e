"""The versions of the rules that turn a seed into samples. A run keeps those that it began with, and so its bits."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Conventions(NamedTuple):
    order: int = 2
    """From 2, a set of more than 2^24 samples is shuffled by a keyed permutation, in constant memory."""
    seeding: int = 2
    """From 2, the generators that a dataset keeps are seeded, and its `__getitems__` is called."""

    @classmethod
    def of(cls, record: Mapping[str, Any] | None) -> "Conventions":
        """Those in a checkpoint's manifest or a launch's row. Without either, those of a new run."""
        return cls() if record is None else cls(**record.get("conventions", {"order": 1, "seeding": 1}))
