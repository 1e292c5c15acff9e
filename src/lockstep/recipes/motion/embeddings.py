"""Small layers that both stages use."""

import numpy as np
import torch
from torch import Tensor, nn


def sinusoids(rows: int, width: int) -> Tensor:
    angles = np.arange(rows)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return torch.from_numpy(np.stack([np.sin(angles), np.cos(angles)], -1).reshape(rows, width)).float()


class TimeEmbedding(nn.Module):
    table: Tensor

    def __init__(self, timesteps: int, width: int, sinusoid_width: int | None = None) -> None:
        super().__init__()
        self.register_buffer("table", sinusoids(timesteps, sinusoid_width or width), persistent=False)
        self.layers = nn.Sequential(nn.Linear(sinusoid_width or width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, time: Tensor) -> Tensor:
        return self.layers(self.table[time])


class Normaliser(nn.Module):
    """(x - mean) / std. The statistics are saved with the weights, which mean nothing without them."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def set(self, mean: np.ndarray, std: np.ndarray) -> None:
        self.mean.copy_(torch.tensor(mean))
        self.std.copy_(torch.tensor(std))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def undo(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean
