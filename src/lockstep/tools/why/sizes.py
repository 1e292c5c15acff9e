"""How far apart two tensors are, judged by their digests. Pure."""

import math
from typing import NamedTuple

from lockstep.replay.trace import SKETCH_LENGTH, Digest

# The share of a tensor's norm by which two kernels may differ. They add 16-bit numbers in float32, and round once.
_ROUNDING = {
    "float64": 1e-13,
    "complex128": 1e-13,
    "float32": 1e-5,
    "complex64": 1e-5,
    "float16": 2e-3,
    "bfloat16": 2e-2,
}
_SKETCH_ERROR = 1e-14  # of the norm
_FEWEST_VALUES_TO_TELL_ONE = 64


class Size(NamedTuple):
    text: str
    is_rounding: bool  # whether it is small enough for that
    is_one_value: bool = False


def between(first: Digest, second: Digest) -> Size:
    if first.dtype == "text" or second.dtype == "text":
        return Size("", False)
    if first.shape != second.shape or len(first.sketch) != len(second.sketch):
        return Size(f"another shape: {_kind(first)} against {_kind(second)}", False)
    kind = _kind(first) if first.dtype == second.dtype else f"{_kind(first)} against {second.dtype}"
    if first.nonfinite != second.nonfinite:
        return Size(f"{first.nonfinite:,} against {second.nonfinite:,} values are not finite, in {kind}", False)

    changes = [ours - theirs for ours, theirs in zip(first.sketch, second.sketch, strict=True)]
    distance = math.hypot(*changes)
    norm = max(first.norm, second.norm)
    allowed = max(_ROUNDING.get(first.dtype, 0), _ROUNDING.get(second.dtype, 0))
    is_rounding = allowed > 0 and distance <= allowed * norm
    if len(changes) == 1:
        return Size(f"{first.sketch[0]:.9g} against {second.sketch[0]:.9g}, in {kind}", is_rounding)
    if distance <= _SKETCH_ERROR * norm or not norm > 0:
        return Size(f"too small to measure, in {kind}", allowed > 0)
    share = f"about {distance / norm:.1e} of the norm of {kind}"
    if first.size < _FEWEST_VALUES_TO_TELL_ONE or len(changes) != SKETCH_LENGTH:
        return Size(share, is_rounding)

    columns = [math.hypot(*pair) for pair in zip(changes[::2], changes[1::2], strict=True)]
    if sum(column > _SKETCH_ERROR * norm for column in columns) != 1:
        return Size(share, is_rounding)
    usual = norm / math.sqrt(first.size)
    text = f"{distance:.1e} in what seems a single value of {kind}, whose values are about {usual:.1e}"
    return Size(text, distance <= allowed * usual, is_one_value=True)


def overall(pairs: list[tuple[Digest, Digest]]) -> float:
    """Return the distance between two lists of tensors, as a share of their norm."""
    alike = [(first, second) for first, second in pairs if len(first.sketch) == len(second.sketch)]
    distance = math.hypot(*(math.dist(first.sketch, second.sketch) for first, second in alike))
    norm = math.hypot(*(max(first.norm, second.norm) for first, second in alike))
    return distance / norm if norm > 0 else 0.0


def _kind(digest: Digest) -> str:
    return f"{digest.dtype} {digest.shape}" if digest.shape else digest.dtype
