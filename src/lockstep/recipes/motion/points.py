"""Geometry of scene points: a floor, farthest-point order, neighbours, and distances to a motion."""

import numpy as np
from scipy.spatial import KDTree

from lockstep.recipes.motion.sizes import STRIDE, Size, neighbour_tables
from lockstep.recipes.motion.skeleton import MAP_JOINTS

SCENE_POINTS = 8192
"""The points in a scene as it is stored or cut out, before a size takes its share."""


def floor(side: float, count: int) -> np.ndarray:
    """Return a square floor about the origin, (count, 3), in the order of `spread`."""
    # Steps by the plastic number's powers cover a square evenly, with no two points equally far from a third.
    unit = (0.5 + np.arange(SCENE_POINTS)[:, None] / 1.324717957244746 ** np.array([1, 2])) % 1
    points = np.insert((unit - 0.5) * side, 1, 0, axis=1).astype(np.float32)
    return points[spread(points, count)]


def are_flat(scenes: np.ndarray) -> bool:
    """Return whether nothing as high as 10 cm stands in any of the scenes (scenes, points, 3 or more)."""
    return bool(np.ptp(scenes[..., 1], axis=1).max() < 0.1)


def spread(points: np.ndarray, count: int) -> np.ndarray:
    """Return indices of `count` points, of which the first quarter or more is in farthest-point order.

    The farthest-point sample of such a list is its own start, so each level of the map encoder is a slice.
    """
    sampled = count if count < len(points) else min(count // STRIDE, len(points))
    x, y, z = np.ascontiguousarray(points[:, :3].T)
    nearest = np.full(len(points), np.inf, x.dtype)
    order = []
    for _ in range(sampled):
        at = int(nearest.argmax())
        order.append(at)
        np.minimum(nearest, (x - x[at]) ** 2 + (y - y[at]) ** 2 + (z - z[at]) ** 2, out=nearest)
        nearest[at] = -1
    return np.resize(np.concatenate([order, np.flatnonzero(nearest >= 0)]), count)


def neighbours(points: np.ndarray, size: Size) -> np.ndarray:
    """Return every table of nearest neighbours that the map encoder needs, end to end.

    They do not change under rotation.
    """
    xyz = points[:, :3]
    tables = [KDTree(xyz[:among]).query(xyz[:count], k)[1].ravel() for count, among, k in neighbour_tables(size)]
    return np.concatenate(tables).astype(np.int16)


def distances(points: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """Return how near each of the six map joints ever comes to each point, (points, 6)."""
    return np.stack([KDTree(joints[:, joint]).query(points[:, :3])[0] for joint in MAP_JOINTS.values()], 1)


def closeness(distance: np.ndarray, sigma: float) -> np.ndarray:
    """Return the affordance map: 1 at a joint's path, and falling to 0 away from it."""
    return np.exp(np.square(distance, dtype=np.float32) / (-2 * sigma**2))


def to_distance(affordance: np.ndarray, sigma: float) -> np.ndarray:
    return sigma * np.sqrt(-2 * np.log(np.clip(affordance.astype(np.float64), 1e-20, 1)))
