"""Shuffling a range of any length without holding it: where each position goes follows from a key. Pure."""

import numpy as np
from numpy.typing import ArrayLike

_ROUNDS = 10
_STRIDE = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio


def permute(positions: ArrayLike, length: ArrayLike, key: ArrayLike) -> np.ndarray:
    """What stands at these positions in `range(length)`, shuffled under a key. Each may have its own length and key.

    It is a Feistel network on a square that just holds the range. A value that lands outside the range goes through the
    network again, which keeps it a permutation (Black and Rogaway's cycle walking). Runs depend on its exact values.
    """
    given = np.broadcast_arrays(*(np.asarray(own, np.uint64) for own in (positions, length, key)))
    values, lengths, keys = given[0].copy(), given[1], _scramble(given[2])
    sides = np.maximum(np.sqrt(lengths).astype(np.uint64) + np.uint64(1), np.uint64(4))  # a tiny square mixes slowly
    todo = np.arange(len(values))
    while len(todo):
        side, own = sides[todo], keys[todo]
        left, right = np.divmod(values[todo], side)
        for _ in range(_ROUNDS):
            own = own + np.uint64(_STRIDE)
            left, right = right, (left + (_scramble(own ^ right) >> np.uint64(1))) % side
        values[todo] = left * side + right
        todo = todo[values[todo] >= lengths[todo]]
    return values.astype(np.int64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
