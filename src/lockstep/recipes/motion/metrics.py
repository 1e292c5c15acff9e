"""Measures of a motion (frames, 22, 3) and of a map that need no pretrained evaluator and no body mesh."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from lockstep.recipes.motion.skeleton import BONES, FEET

_CONTACT_HEIGHT = 0.05
_PARENTS, _CHILDREN = np.array(BONES).T
_TOUCHING = 0.05  # metres from the body, as in the published contact score
# The body is a capsule around each bone. Radii in metres, by the joint that the bone leads to.
_RADIUS = {
    0.12: (3, 6, 9),
    0.09: (1, 2, 15),
    0.07: (4, 5, 12, 13, 14),
    0.05: (7, 8, 16, 17),
    0.04: (18, 19),
    0.03: (10, 11, 20, 21),
}
_RADII = np.array([next(radius for radius, ends in _RADIUS.items() if end in ends) for end in _CHILDREN])
WITHIN = (0.1, 0.3, 0.5)
TARGET_MEASURES = ("target_mean", "target_pelvis", "target_nearest", *(f"target_within_{limit}" for limit in WITHIN))


def bone_lengths(joints: np.ndarray) -> np.ndarray:
    """Return the length of each bone in each frame, (frames, 21), in metres."""
    return np.linalg.norm(joints[:, _PARENTS] - joints[:, _CHILDREN], axis=-1)


def of_motion(joints: np.ndarray, fps: float, real_bones: np.ndarray) -> dict[str, float]:
    """Return the measures of a motion that need no scene.

    `real_bones` holds the 21 mean lengths in the training clips.
    """
    steps = np.linalg.norm(np.diff(joints[..., [0, 2]], axis=0), axis=-1) * fps  # (frames - 1, 22), over the ground
    low = joints[:, FEET, 1] < _CONTACT_HEIGHT
    planted = low[1:] & low[:-1]
    bones = bone_lengths(joints)
    return {
        "speed": float(steps[:, 0].mean()),
        "lift": float(joints[..., 1].min(1).max()),
        "foot_skating": float(steps[:, FEET][planted].mean()) if planted.any() else np.nan,
        "bone_drift": float(np.abs(bones - bones.mean(0)).sum(1).mean() / max(bones.mean(0).sum(), 1e-9)),
        "bone_error": float(np.abs(bones - real_bones).sum(1).mean() / max(real_bones.sum(), 1e-9)),
    }


def in_scene(joints: np.ndarray, xyz: np.ndarray) -> dict[str, float]:
    """Return the published contact and non-collision scores, with capsules in place of the body's mesh."""
    nearby = _near(joints.reshape(-1, 3), xyz)
    gaps = [_to_body(pose, _near(pose, nearby)) for pose in joints]
    return {
        "contact": float(np.mean([(gap < _TOUCHING).any() for gap in gaps])),
        "non_collision": float(1 - np.mean([(gap < 0).sum() for gap in gaps]) / len(xyz)),
    }


def goal_distance(joints: np.ndarray, target: np.ndarray, caption: str) -> float:
    """Return the distance from the capsules to the nearest of the target's points.

    It is taken in the frame where the published score measures it.
    """
    pose = joints[0 if caption.lower().startswith("stand up") else -1]
    return max(float(_to_body(pose, target).min()), 0.0)


def _near(joints: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Return the points that could touch the body."""
    reach = _RADII.max() + _TOUCHING
    return xyz[((xyz > joints.min(0) - reach) & (xyz < joints.max(0) + reach)).all(1)]


def _to_body(pose: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Return each point's distance from the nearest capsule. It is negative inside."""
    start = pose[_PARENTS]
    end = pose[_CHILDREN]
    offsets = xyz[:, None] - start  # (points, 21, 3)
    bones = end - start  # (21, 3)
    along = ((offsets * bones).sum(-1) / np.maximum(np.square(bones).sum(-1), 1e-12)).clip(0, 1)
    return (np.linalg.norm(offsets - along[..., None] * bones, axis=-1) - _RADII).min(1)


def apd(motions: Sequence[np.ndarray]) -> float:
    """Return the average pairwise distance between 66-wide poses, over the frames that both motions of a pair have."""
    pairs = [(a[: len(b)] - b[: len(a)]).reshape(-1, 66) for a, b in combinations(motions, 2)]
    return float(np.mean([np.linalg.norm(pair, axis=1).mean() for pair in pairs])) if pairs else np.nan


def map_error(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a.astype(np.float64) - b).mean())


def to_target(distance: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return `TARGET_MEASURES`: how near a map (points, 6), in metres, comes to the object that the caption names."""
    if not target.any():
        return np.full(len(TARGET_MEASURES), np.nan)
    near = distance[target].astype(np.float64)
    is_within = [near.min() < limit for limit in WITHIN]
    return np.array([near.mean(), near[:, 0].mean(), near.min(1).mean(), *is_within])
