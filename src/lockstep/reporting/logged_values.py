"""Turning what a script gives to `log` and `log_image` into what the run folder can hold."""

import numbers
from typing import Any

import torch

from lockstep.errors import InputError

_CHANNELS = (1, 3, 4)


def as_loggable(name: Any, value: Any) -> Any:
    """Return the value as a plain number, text or None, and refuse any other."""
    if not isinstance(name, str) or name in ("step", "split"):
        raise InputError(f"log cannot take a value named {name!r}. Use a text name other than step and split.")
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise InputError(f"log got a {type(value).__name__} for {name!r}. Give one number, or use log_image for a picture.")


def as_picture(image: Any) -> Any:
    """Return a new PIL image, from one or from a (C, H, W) or (H, W) array of bytes or of floats from 0 to 1."""
    from PIL import Image

    if isinstance(image, Image.Image):
        return image.copy() if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")
    pixels = torch.as_tensor(image).detach().cpu()
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num() * 255).round()
    if pixels.dim() == 3 and pixels.shape[0] in _CHANNELS:
        pixels = pixels.permute(1, 2, 0)  # (H, W, C)

    has_channels = pixels.dim() == 3 and pixels.shape[2] in _CHANNELS
    if pixels.dim() != 2 and not has_channels:
        raise InputError(
            f"log_image got the shape {tuple(pixels.shape)}. Give one (C, H, W) or (H, W) image; "
            "torchvision.utils.make_grid makes one from a batch."
        )
    if has_channels:
        pixels = pixels.squeeze(2)  # PIL takes a grey image as (H, W)
    return Image.fromarray(pixels.clamp(0, 255).to(torch.uint8).contiguous().numpy())
