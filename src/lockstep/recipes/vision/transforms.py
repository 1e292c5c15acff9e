"""Transforms of whole micro-batches, on the device. Each sample gets its own random draws.

Nothing here copies from the host, so a CUDA graph can replay it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.recipes.vision.preprocessing import Preprocessing


@dataclass(frozen=True)
class Prepare:
    """uint8 (n, height, width, 3) to normalised float32 (n, 3, height, width). Other columns pass through."""

    preprocessing: Preprocessing
    augment: Callable[[Tensor], Tensor] | None = None

    def __call__(self, pixels: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        mean = self.preprocessing.mean
        std = self.preprocessing.std
        scale = _constant([1 / (255 * s) for s in std], pixels.device)
        shift = _constant([-m / s for m, s in zip(mean, std, strict=True)], pixels.device)
        x = torch.addcmul(shift, self.augment(pixels) if self.augment else pixels, scale)
        return x.permute(0, 3, 1, 2), *rest  # The memory stays channels-last, which convolutions like.


def shift_and_flip(pixels: Tensor, padding: int = 4) -> Tensor:
    """Pad with black, crop back to size at a random place, and mirror half of the samples: one gather."""
    n, height, width, _ = pixels.shape
    device = pixels.device
    top, left = torch.randint(2 * padding + 1, (2, n, 1), device=device)
    across = torch.arange(width, device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.where(torch.rand(n, 1, device=device) < 0.5, across, width - 1 - across)
    padded = F.pad(pixels, (0, 0, padding, padding, padding, padding))
    return padded[torch.arange(n, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def zoom_and_flip(pixels: Tensor, least_area: float = 0.4) -> Tensor:
    """Enlarge a random box, with sides in a ratio of 3:4 to 4:3, and mirror half of the samples."""
    n, size, _, _ = pixels.shape
    area, ratio, x, y, flip = torch.rand(5, n, 1, 1, device=pixels.device)
    area = least_area + (1 - least_area) * area
    ratio = ((2 * ratio - 1) * math.log(4 / 3)).exp()
    width = (area * ratio).sqrt().clamp(max=1)
    height = (area / ratio).sqrt().clamp(max=1)
    centres = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1  # the picture spans -1 to 1
    across = (2 * x - 1) * (1 - width) + torch.where(flip < 0.5, width, -width) * centres
    down = (2 * y - 1) * (1 - height) + height * centres[:, None]
    grid = torch.stack(torch.broadcast_tensors(across, down), 3)
    # Only grid_sample's backward is not deterministic, and no gradient reaches the pixels.
    zoomed = F.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    return zoomed.permute(0, 2, 3, 1).contiguous()


def _constant(values: Sequence[float], device: torch.device) -> Tensor:
    # torch.tensor(values, device=device) would copy from the host.
    return torch.stack([torch.full((), value, device=device) for value in values])
