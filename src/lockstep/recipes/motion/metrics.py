"""Measures of a motion (frames, 22, 3) and of a map that need no pretrained evaluator and no body mesh."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from lockstep.recipes.motion.skeleton import BONES, FEET

_CONTACT_HEIGHT = 0.05
WITHIN = (0.1, 0.3, 0.5)
TARGET_MEASURES = ("target_mean", "target_pelvis", "target_nearest", *(f"target_within_{limit}" for limit in WITHIN))


def bone_lengths(joints: np.ndarray) -> np.ndarray:
    """(frames, 21), in metres."""
    parents, children = np.array(BONES).T
    return np.linalg.norm(joints[:, parents] - joints[:, children], axis=-1)


def of_motion(joints: np.ndarray, fps: float, real_bones: np.ndarray) -> dict[str, float]:
    """`real_bones` holds the 21 mean lengths in the training clips."""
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


def apd(motions: Sequence[np.ndarray]) -> float:
    """The average pairwise distance between 66-wide poses, over the frames that both motions of a pair have."""
    pairs = [(a[: len(b)] - b[: len(a)]).reshape(-1, 66) for a, b in combinations(motions, 2)]
    return float(np.mean([np.linalg.norm(pair, axis=1).mean() for pair in pairs])) if pairs else np.nan


def map_error(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a.astype(np.float64) - b).mean())


def to_target(distance: np.ndarray, target: np.ndarray) -> np.ndarray:
    """`TARGET_MEASURES`: how near a map (points, 6), in metres, comes to the object that the caption names."""
    if not target.any():
        return np.full(len(TARGET_MEASURES), np.nan)
    near = distance[target].astype(np.float64)
    return np.array([near.mean(), near[:, 0].mean(), near.min(1).mean(), *(near.min() < limit for limit in WITHIN)])
