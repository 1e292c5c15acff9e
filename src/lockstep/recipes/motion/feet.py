"""Taking the slide out of a generated motion's feet. Only the legs move, and no foot changes its height."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

_LEGS = ((1, 4, 7, 10), (2, 5, 8, 11))  # hip, knee, ankle and foot
_DOWN = 0.05  # metres
_NEARLY_DOWN = 0.08  # a foot between the two is down only if it is slow, as it may be swinging
_SLOW = 0.6  # metres a second
_HOLD = 1.0  # seconds over which a foot is held still
_SMOOTH = 0.06  # seconds over which its path is smoothed
_GROUND = [0, 2]


def planted(joints: np.ndarray, fps: float) -> np.ndarray:
    """Return joints (frames, 22, 3) with each foot held still while it is down, as far as its leg reaches."""
    result = joints.astype(np.float64)
    for leg in _LEGS:
        hip, knee, ankle, foot = result[:, leg].swapaxes(0, 1)
        thigh = _length(knee - hip)
        shin = _length(ankle - knee)
        wanted = ankle.copy()
        wanted[:, _GROUND] += _held(foot, fps) - foot[:, _GROUND]
        moved = _within_reach(hip, wanted, thigh, shin)
        result[:, leg[1:]] = np.stack([_knee(hip, knee, ankle, foot, moved), moved, foot + moved - ankle], 1)
    return result.astype(np.float32)


def _held(foot: np.ndarray, fps: float) -> np.ndarray:
    """Return the ground path (frames, 2) that best stays near the foot's, is still while it is down, and is smooth."""
    path = foot[:, _GROUND]
    frames = sparse.eye_array(len(foot), format="csr")
    height = np.maximum(foot[1:, 1], foot[:-1, 1])
    speed = _length(np.diff(path, axis=0))[:, 0] * fps
    down = (height < _DOWN) | ((height < _NEARLY_DOWN) & (speed < _SLOW))
    steps = frames[1:] - frames[:-1]
    slide = steps[down] * (_HOLD * fps)
    acceleration = (steps[1:] - steps[:-1]) * (_SMOOTH * fps) ** 2
    # A dense solver would round differently on another number of threads.
    return spsolve((frames + slide.T @ slide + acceleration.T @ acceleration).tocsc(), path)


def _within_reach(hip: np.ndarray, ankle: np.ndarray, thigh: np.ndarray, shin: np.ndarray) -> np.ndarray:
    """Move an ankle that is too far from its hip, or too near, along the ground, so that no bone stretches."""
    offset = ankle - hip
    least, most = (np.sqrt(np.maximum(span**2 - offset[:, 1:2] ** 2, 0)) for span in (thigh - shin, thigh + shin))
    away = _length(offset[:, _GROUND])
    offset[:, _GROUND] *= away.clip(least, most) / away
    return hip + offset


def _knee(hip: np.ndarray, knee: np.ndarray, ankle: np.ndarray, foot: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Return where the knee is once the ankle has moved, with the same thigh and shin, bent the same way."""
    thigh = _length(knee - hip)
    shin = _length(ankle - knee)
    span = _length(moved - hip)
    axis = (moved - hip) / span
    before = (ankle - hip) / _length(ankle - hip)
    bend = _across(_across(knee - hip + 0.1 * (foot - ankle), before), axis)  # a straight leg bends over its toes
    along = (thigh**2 - shin**2 + span**2) / (2 * span)
    return hip + along * axis + np.sqrt(np.maximum(thigh**2 - along**2, 0)) * bend / _length(bend)


def _across(vectors: np.ndarray, axis: np.ndarray) -> np.ndarray:
    return vectors - (vectors * axis).sum(1, keepdims=True) * axis


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
