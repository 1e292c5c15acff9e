"""The columns that the motion model works on, and the way from them back to joints."""

import numpy as np

from lockstep.recipes.motion.skeleton import JOINTS, turned

WIDTHS = {"pos": 66, "local": 69, "h3d": 263}
_H3D_BLOCKS = (1, 3, 4, 67, 193, 259)
_GROUND = np.array([1, 0, 1], np.float32)
_LEAST_STD = 1e-3


def encode(joints: np.ndarray, representation: str) -> np.ndarray:
    """Return joints (frames, 22, 3) as `pos` or `local` rows. Both are lists of vectors, so they turn with the scene.

    `local` is the pelvis, the other joints with its ground position taken off, and its step to the next frame.
    In `pos` a limb is a small difference of two large numbers, which a small model cannot afford to learn.
    """
    if representation == "local":
        pelvis = joints[:, :1]
        steps = np.diff(pelvis, axis=0)
        joints = np.concatenate([pelvis, joints[:, 1:] - pelvis * _GROUND, np.concatenate([steps, steps[-1:]])], 1)
    return joints.reshape(len(joints), -1)


def decode(rows: np.ndarray, representation: str) -> np.ndarray:
    """Return joints (frames, 22, 3) from rows that are not normalised."""
    rows = rows.astype(np.float64)
    if representation == "h3d":
        return _from_h3d(rows).astype(np.float32)
    vectors = rows.reshape(len(rows), -1, 3)
    return (_from_local(vectors) if representation == "local" else vectors).astype(np.float32)


def _from_local(vectors: np.ndarray) -> np.ndarray:
    pelvis = vectors[:, :1]
    steps = vectors[:, JOINTS:]
    # The steps give a smooth path, and the positions say where in the scene it lies.
    path = np.cumsum(steps, 0) - steps
    path += (pelvis - path).mean(0)
    return np.concatenate([pelvis * (1 - _GROUND), vectors[:, 1:JOINTS]], 1) + path * _GROUND


def _from_h3d(rows: np.ndarray) -> np.ndarray:
    heading = 2 * (np.cumsum(rows[:, 0]) - rows[:, 0])
    steps = np.zeros((len(rows), 3))
    steps[1:, [0, 2]] = rows[:-1, 1:3]
    body = np.zeros((len(rows), JOINTS, 3))
    body[:, 0, 1] = rows[:, 3]
    body[:, 1:] = rows[:, 4:67].reshape(len(rows), JOINTS - 1, 3)
    return turned(body, heading[:, None]) + np.cumsum(turned(steps, heading), 0)[:, None]


class Moments:
    """The mean and the mean square of each column, over all the rows added."""

    def __init__(self) -> None:
        self.count = 0
        self.sums = np.zeros(())

    def add(self, block: np.ndarray) -> None:
        rows = block.astype(np.float64)
        self.count += len(rows)
        self.sums = self.sums + np.stack([rows.sum(0), np.square(rows).sum(0)])

    def result(self) -> np.ndarray:
        return self.sums / self.count


def mean_and_std(
    measured: np.ndarray, representation: str | None = None, rotate: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return what to normalise by, from `Moments`.

    With `rotate`, they are those of the data once it is turned at random.
    """
    mean, square = measured.copy()
    if rotate:
        horizontal_square = (square[0::3] + square[2::3]) / 2
        for axis in (0, 2):  # turning mixes X and Z evenly
            mean[axis::3] = 0
            square[axis::3] = horizontal_square
    std = np.sqrt(np.maximum(square - mean**2, 0))
    if representation == "h3d":
        std = np.concatenate([np.full_like(block, block.mean()) for block in np.split(std, _H3D_BLOCKS)])
    return mean, np.maximum(std, _LEAST_STD)
