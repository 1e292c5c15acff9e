"""A few numbers that stand in for a tensor: enough to tell whether another one differs from it, and by how much.

The size of a difference comes from a sketch, which is a fixed random projection of the values. It is linear, so the
distance between two sketches estimates the distance between the tensors, to within a factor of about two.
"""

import hashlib
import math
import zlib
from functools import cache
from typing import Any

import numpy as np
import torch

from lockstep.pytree import raw_bytes
from lockstep.replay.trace import SKETCH_LENGTH, Digest

_ROW = 4088  # a multiple of the sketch's columns that is out of step with the rows of any usual matrix
_ROWS_AT_ONCE = 16  # as float64, they fit a CPU's cache
_MOST_SHOWN_VALUES = 4
_MOST_SHOWN_LETTERS = 80


def of_tensor(tensor: torch.Tensor) -> Digest:
    """Return a tensor's digest. It does not depend on the device, or on the layout in memory."""
    dense = _dense(tensor)
    bits = f"{zlib.crc32(raw_bytes(dense).numpy().data):08x}"
    values = _as_numbers(dense)
    with np.errstate(all="ignore"):
        norm, sketch = _norm_and_sketch(values)
        nonfinite = 0
        if not math.isfinite(norm):
            is_finite = np.isfinite(values)
            nonfinite = len(values) - int(is_finite.sum())
            norm, sketch = _norm_and_sketch(np.where(is_finite, values, 0))
    return Digest(str(tensor.dtype).removeprefix("torch."), list(dense.shape), bits, norm, sketch, nonfinite)


def of_text(text: str) -> Digest:
    """Return the digest of something in a batch that is no tensor, such as a caption."""
    return Digest("text", [], f"{zlib.crc32(text.encode(errors='replace')):08x}", 0.0, [], 0)


def of_rows(tensor: torch.Tensor) -> list[str]:
    """Return a short text for each row: its values if they are few, as a label's are, and else # and a checksum."""
    dense = _dense(tensor)
    if dense.shape[1:].numel() <= _MOST_SHOWN_VALUES:
        return [repr(row) for row in dense.tolist()]
    return [f"#{zlib.crc32(raw_bytes(row).numpy().data):08x}" for row in dense]


def shortened(value: Any) -> str:
    text = value if isinstance(value, str) else repr(value)
    return text if len(text) <= _MOST_SHOWN_LETTERS else f"{text[:_MOST_SHOWN_LETTERS]}... #{of_text(text).bits}"


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach()
    if plain.is_nested:
        plain = torch.cat([part.flatten() for part in plain.unbind()])
    elif plain.is_quantized:
        plain = plain.dequantize()
    elif plain.layout != torch.strided:
        plain = plain.to_dense()
    return plain.resolve_conj().resolve_neg().contiguous().cpu()


def _as_numbers(dense: torch.Tensor) -> np.ndarray:
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    is_narrow_float = real.is_floating_point() and real.itemsize < 4  # NumPy lacks most of these
    return (real.float() if is_narrow_float else real).reshape(-1).numpy()


def _norm_and_sketch(values: np.ndarray) -> tuple[float, list[float]]:
    """Return the values' norm and their sketch. A few values are their own sketch.

    Each row of the values is turned by an angle of its own, and the rows are added. That leaves a pair of numbers for
    each place in a row, and those pairs are added, with random signs, into the sketch's columns.
    """
    if len(values) <= SKETCH_LENGTH:
        exact = values.astype(np.float64)
        return math.sqrt(exact @ exact), exact.tolist()
    turns, signs = _projection()
    squares = 0.0
    pairs = np.zeros((2, _ROW))
    for start in range(0, len(values), _ROWS_AT_ONCE * _ROW):
        part = values[start : start + _ROWS_AT_ONCE * _ROW].astype(np.float64)
        if len(part) % _ROW:
            part = np.concatenate([part, np.zeros(-len(part) % _ROW)])
        rows = part.reshape(-1, _ROW)
        first_row = start // _ROW % turns.shape[1]
        squares += np.einsum("i,i->", part, part)  # BLAS would start threads for this
        pairs += turns[:, first_row : first_row + len(rows)] @ rows
    sketch = (pairs * signs).reshape(2, -1, SKETCH_LENGTH // 2).sum(1)
    return math.sqrt(squares), sketch.T.flatten().tolist()


@cache
def _projection() -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cosine and sine, and each place's sign. They are part of a trace's format."""
    numbers = np.frombuffer(hashlib.shake_128(b"lockstep trace").digest(2 * (2**14 + _ROW)), "<u2")
    angles = numbers[_ROW:] * (2 * np.pi / 2**16)
    return np.stack([np.cos(angles), np.sin(angles)]), numbers[:_ROW] % 2 * 2.0 - 1
