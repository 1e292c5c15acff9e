"""Lay small grey pictures side by side."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

_GAP, _GAP_SHADE = 2, 64


def square(pictures: Tensor) -> Tensor:
    return _grid(pictures, math.ceil(math.sqrt(len(pictures))))


def rows(pictures: list[Tensor]) -> Tensor:
    return _grid(torch.cat(pictures), len(pictures[0]))


def save(picture: Tensor, path: Path) -> None:
    from PIL import Image

    Image.fromarray(picture.numpy()).save(path)


def _grid(pictures: Tensor, columns: int) -> Tensor:
    # torchvision has make_grid, but importing it would add seconds to a recipe that needs nothing else from it.
    cells = F.pad(pictures, (_GAP, 0, _GAP, 0, 0, -len(pictures) % columns), value=_GAP_SHADE)
    _, height, width = cells.shape
    grid = cells.view(-1, columns, height, width).transpose(1, 2).reshape(-1, columns * width)
    return F.pad(grid, (0, _GAP, 0, _GAP), value=_GAP_SHADE)
