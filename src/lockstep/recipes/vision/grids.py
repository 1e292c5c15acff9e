"""Lay small grey pictures side by side, large enough to see."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

_GAP = 2
_GAP_SHADE = 64
_ZOOM = 3
_FONT_SIZE = 18
_MARGIN = 12


def square(pictures: Tensor) -> Image.Image:
    return _grid(pictures, math.ceil(math.sqrt(len(pictures))))


def labelled_rows(rows: Mapping[str, Tensor]) -> Image.Image:
    """Return each row of pictures, with its name on the left."""
    pictures = torch.cat(list(rows.values()))
    grid = _grid(pictures, len(pictures) // len(rows))
    font = ImageFont.load_default(_FONT_SIZE)
    left = math.ceil(max(map(font.getlength, rows))) + 2 * _MARGIN
    page = Image.new("L", (left + grid.width, grid.height), _GAP_SHADE)
    page.paste(grid, (left, 0))
    for number, name in enumerate(rows):
        middle = grid.height * (number + 0.5) / len(rows)
        ImageDraw.Draw(page).text((_MARGIN, middle), name, fill=255, font=font, anchor="lm")
    return page


def _grid(pictures: Tensor, columns: int) -> Image.Image:
    # torchvision has make_grid, but importing it would add seconds to a recipe that needs nothing else from it.
    cells = F.pad(pictures, (_GAP, 0, _GAP, 0, 0, -len(pictures) % columns), value=_GAP_SHADE)
    _, height, width = cells.shape
    grid = cells.view(-1, columns, height, width).transpose(1, 2).reshape(-1, columns * width)
    image = Image.fromarray(F.pad(grid, (0, _GAP, 0, _GAP), value=_GAP_SHADE).numpy())
    return image.resize((_ZOOM * image.width, _ZOOM * image.height), Image.Resampling.NEAREST)
