"""The 22-joint body, and moves of a whole clip. Everything in this package is in metres with Y up."""

from itertools import pairwise

import numpy as np

JOINTS = 22
CHAINS = ((0, 2, 5, 8, 11), (0, 1, 4, 7, 10), (0, 3, 6, 9, 12, 15), (9, 14, 17, 19, 21), (9, 13, 16, 18, 20))
BONES = [bone for chain in CHAINS for bone in pairwise(chain)]
FEET = [10, 11]
MAP_JOINTS = {"pelvis": 0, "left foot": 10, "right foot": 11, "neck": 12, "left wrist": 20, "right wrist": 21}
_OTHER_SIDE = [0, 2, 1, 3, 5, 4, 6, 8, 7, 9, 11, 10, 12, 14, 13, 15, 17, 16, 19, 18, 21, 20]


def mirrored(joints: np.ndarray) -> np.ndarray:
    return joints[:, _OTHER_SIDE] * np.array([-1, 1, 1], joints.dtype)


def turned(vectors: np.ndarray, angle: np.ndarray | float) -> np.ndarray:
    """Return vectors (..., 3) turned about the vertical, from +X towards +Z."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.stack([x * cos - z * sin, y, x * sin + z * cos], -1)


def facing_forward(joints: np.ndarray) -> np.ndarray:
    """Return the clip started over the origin and facing +Z, as HumanML3D stores its own."""
    first = joints[0].astype(np.float64)
    forward = np.cross([0, 1, 0], first[2] - first[1] + first[17] - first[16])
    return turned(joints - first[0] * [1, 0, 1], np.arctan2(forward[0], forward[2])).astype(np.float32)


def to_y_up(points: np.ndarray, up: str) -> np.ndarray:
    # A quarter turn about X. Swapping two axes instead would swap left and right too.
    return points if up == "y" else np.stack([points[..., 0], points[..., 2], -points[..., 1]], -1)


def from_y_up(points: np.ndarray, up: str) -> np.ndarray:
    return points if up == "y" else np.stack([points[..., 0], -points[..., 2], points[..., 1]], -1)
