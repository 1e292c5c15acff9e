"""A motion's length from its caption. The model fills any length it is given, but a jump is shorter than a dance."""

import numpy as np

_RIDGE = 0.05


def fit(vectors: np.ndarray, lengths: np.ndarray) -> list[float]:
    """Fit a ridge regression from caption vectors to the log of the length. Return the weights, then the intercept."""
    x = vectors.astype(np.float64)
    y = np.log(lengths)
    centred = x - x.mean(0)
    penalty = _RIDGE * np.square(centred).sum(1).mean() + 1e-6
    weights = centred.T @ np.linalg.solve(centred @ centred.T + penalty * np.eye(len(x)), y - y.mean())
    return [round(float(value), 6) for value in (*weights, y.mean() - x.mean(0) @ weights)]


def estimate(model: list[float], vector: np.ndarray, shortest: int, longest: int) -> int:
    frames = np.exp(np.clip(vector @ np.array(model[:-1]) + model[-1], np.log(shortest), np.log(longest)))
    return 4 * round(frames / 4)
