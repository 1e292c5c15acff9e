"""Finding the floor of a scan, to check that a person could stand on it."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

LEVEL = 3
"""Degrees. At this slope, the ground 2 m away is 10 cm too high or too low."""
_WALL = 80  # degrees
_VOXEL = 0.08  # metres
_CELL = 0.25  # metres
_THICKNESS = 0.05  # metres
_LEAST_AREA = 1.0  # square metres
_MOST_BELOW = 0.1  # of the points. Scans have stray ones under the floor, but a table has its legs there.
_CANDIDATES = 200


class Floor(NamedTuple):
    height: float  # at the middle of its points
    tilt: float  # in degrees from level


def find_floor(xyz: np.ndarray) -> Floor | None:
    """Return the widest level plane with little beneath it, or else the widest sloping one that is not a wall.

    Y is up.
    """
    # One point in each voxel, so that a dense part counts by its area and its noise does not decide the normals.
    xyz = xyz[np.unique(np.floor(xyz / _VOXEL), axis=0, return_index=True)[1]]
    if len(xyz) < 12:
        return None
    normals = _normal(xyz[KDTree(xyz).query(xyz, 12)[1]])
    upward = np.flatnonzero(normals[:, 1] > np.cos(np.radians(_WALL)))
    level = []
    sloping = []
    for start in upward[:: len(upward) // _CANDIDATES + 1]:
        point = xyz[start]
        normal = normals[start]
        for _ in range(3):  # one point's normal is rough, so fit the plane to its points again
            on = xyz[(np.abs((xyz - point) @ normal) < _THICKNESS) & (normals @ normal > 0.9)]
            if len(on) >= 3:
                point = on.mean(0)
                normal = _normal(on)
        area = len(np.unique(np.floor(on[:, [0, 2]] / _CELL), axis=0)) * _CELL**2
        plane = Floor(float(point[1]), float(np.degrees(np.arccos(min(normal[1], 1)))))
        if area >= _LEAST_AREA and LEVEL < plane.tilt < _WALL:
            sloping.append((area, plane))
        elif area >= _LEAST_AREA and plane.tilt <= LEVEL and np.mean(xyz[:, 1] < plane.height - 0.15) <= _MOST_BELOW:
            level.append((area, plane))
    return max(level or sloping)[1] if level or sloping else None


def _normal(patches: np.ndarray) -> np.ndarray:
    """Return the upward unit normal of the plane that best fits each patch (..., points, 3)."""
    centred = patches - patches.mean(-2, keepdims=True)
    normal = np.linalg.eigh(centred.swapaxes(-1, -2) @ centred)[1][..., 0]
    return np.where(normal[..., 1:2] < 0, -normal, normal)
