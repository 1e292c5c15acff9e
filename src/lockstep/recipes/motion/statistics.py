"""Files that hold the mean and the standard deviation to normalise by."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lockstep import InputError
from lockstep.recipes.motion.layouts import UNREADABLE
from lockstep.recipes.motion.representations import WIDTHS


def of_humanml3d(root: Path) -> tuple[np.ndarray, ...]:
    """Return Mean.npy and Std.npy, or nothing if they are not there."""
    paths = [root / name for name in ("Mean.npy", "Std.npy")]
    if not all(path.exists() for path in paths):
        return ()
    try:
        return _checked((np.load(path, allow_pickle=False) for path in paths), WIDTHS["h3d"])
    except (*UNREADABLE, TypeError):
        raise InputError(
            f"{paths[0]} and Std.npy must each hold 263 finite numbers, those of Std above 0. "
            "Move them away, and they are computed from the training clips."
        ) from None


def read(path: Path, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one of afford-motion's Mean_Std_*.npz files."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return _checked((file["mean"], file["std"]), width)
    except (*UNREADABLE, TypeError, KeyError) as error:
        raise InputError(
            f"Cannot use {path}: {getattr(error, 'strerror', None) or error}. Give --mean-std an .npz file whose "
            f"mean and std each hold {width} finite numbers, those of std above 0."
        ) from None


def _checked(arrays: Iterable[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray]:
    mean, std = (np.asarray(array, np.float32).reshape(width) for array in arrays)
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise ValueError("it has other values")
    return mean, std
