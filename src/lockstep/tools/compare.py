"""Where two runs, or a run and its replay, differ in their bits. This module imports torch only to read tensors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lockstep.run import files
from lockstep.run.reader import Checksums
from lockstep.tools.provenance import differing, shown

if TYPE_CHECKING:
    import torch


class Parting(NamedTuple):
    step: int
    what: str  # a clause, with the first side's value before the second's


def in_losses(first: Mapping[int, float], second: Mapping[int, float], steps: Iterable[int]) -> Iterator[Parting]:
    for step in steps:
        # As text, because 0.0 equals -0.0 and NaN does not equal itself.
        one, other = (_loss(losses.get(step)) for losses in (first, second))
        if one != other:
            yield Parting(step, f"the loss is {one} against {other}")
            return


def in_checksums(
    first: Mapping[int, Checksums], second: Mapping[int, Checksums], steps: Iterable[int]
) -> Iterator[Parting]:
    """Yield the first step whose gradient or weights differ. A step counts only if both sides have its checksums."""
    for step in steps:
        if step not in first or step not in second or first[step] == second[step]:
            continue
        if first[step].gradient != second[step].gradient:
            yield Parting(step, "the gradient differs")
        else:
            yield Parting(step, "the gradient is the same, but the weights differ after the update")
        return


def _loss(value: float | None) -> str:
    if value is None:
        return "missing"
    return "none (the step was skipped)" if math.isnan(value) else repr(value)


def in_scores(first: list[dict[str, Any]], second: list[dict[str, Any]], after: int = 0) -> Iterator[Parting]:
    """Yield the differences between the evaluations that both runs have.

    Other rows depend on log_every, or may hold a script's own timings.
    """
    ours = _scores(first)
    theirs = _scores(second)
    for step, split in sorted(key for key in ours.keys() & theirs.keys() if key[0] > after):
        one = ours[step, split]
        other = theirs[step, split]
        for name, values in differing([one, other]).items():
            if name in one and name in other:
                yield Parting(step, f"{split} {name} is {shown(values[0])} against {shown(values[1])}")
                return


def _scores(rows: list[dict[str, Any]]) -> dict[tuple[int, str], dict[str, Any]]:
    return {(row["step"], row["split"]): row for row in reversed(rows) if row["split"] != "train" and _is_score(row)}


def _is_score(row: dict[str, Any]) -> bool:
    return "epoch" in row or any(name.rpartition("/")[2] == "count" for name in row)


def in_weights(first: Path, second: Path, step: int, what: str = "the weights") -> Iterator[Parting]:
    if files.sha256(first) != files.sha256(second):
        from lockstep.run.tensors import weights

        names = unequal(weights.read(first), weights.read(second))
        if names:
            yield Parting(step, f"{what} differ in {listed(names)}")


def unequal(first: "Mapping[str, torch.Tensor]", second: "Mapping[str, torch.Tensor]") -> list[str]:
    """Return the names of the tensors that one side lacks, or whose type, shape or bits differ."""
    from lockstep.run.tensors.weights import sha256

    return [
        name
        for name in sorted({*first, *second})
        if name not in first or name not in second or sha256({name: first[name]}) != sha256({name: second[name]})
    ]


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def earliest(*found: Iterable[Parting]) -> Parting | None:
    """Return the difference at the earliest step. Of two at the same step, return the one given first."""
    return min((parting for each in found for parting in each), key=lambda parting: parting.step, default=None)
