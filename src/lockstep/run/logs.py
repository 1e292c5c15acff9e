"""The run's growing files, which a resume cuts back to its checkpoint. The leader alone uses this."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError
from lockstep.run import files, layout

METRICS, LOSSES, TIMING = NAMES = ("metrics.jsonl", "losses.csv", "timing.jsonl")


def sizes(run_dir: Path) -> dict[str, int]:
    return {name: (run_dir / name).stat().st_size for name in NAMES if (run_dir / name).exists()}


def shortened(run_dir: Path, kept: dict[str, int]) -> list[str]:
    """The logs that are shorter than they have been."""
    now = sizes(run_dir)
    return [name for name in (METRICS, LOSSES) if now.get(name, 0) < kept.get(name, 0)]


def cut_back(run_dir: Path, step: int, kept: dict[str, int]) -> None:
    """Remove all that was logged after a checkpoint, given the sizes that the logs had then."""
    for name in NAMES:
        with files.writing(run_dir / name), (run_dir / name).open("a+b") as log:
            log.seek(0)
            size = log.read(kept.get(name, 0)).rfind(b"\n") + 1
            log.seek(size)
            # The row that closed the last launch came after its checkpoint, and its times cannot be taken again.
            if name == TIMING and (row := log.readline()).startswith(b'{"step": %d,' % step) and row.endswith(b"\n"):
                size += len(row)
            log.truncate(size)
    if not (run_dir / LOSSES).stat().st_size:
        append(run_dir / LOSSES, ["step,loss"])
    for taken, picture in layout.pictures(run_dir):
        if taken > step:
            picture.unlink()


def append(path: Path, lines: Sequence[str]) -> None:
    if lines:
        with files.writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write("".join(f"{line}\n" for line in lines))


def append_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    append(path, [json.dumps(row, allow_nan=False) for row in rows])


def as_picture(image: Any) -> Any:
    """A PIL image from one, or from a (C, H, W) or (H, W) tensor or array of bytes, or of floats from 0 to 1."""
    from PIL import Image

    if isinstance(image, Image.Image):
        return image.copy() if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")
    pixels = torch.as_tensor(image).detach().cpu()
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num() * 255).round()
    if pixels.dim() == 3 and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.permute(1, 2, 0)
    if pixels.dim() != 2 and (pixels.dim() != 3 or pixels.shape[2] not in (1, 3, 4)):
        raise InputError(
            f"log_image got the shape {tuple(pixels.shape)}. Give one (C, H, W) or (H, W) image; "
            "torchvision.utils.make_grid makes one from a batch."
        )
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return Image.fromarray(pixels.clamp(0, 255).to(torch.uint8).contiguous().numpy())


def write_picture(run_dir: Path, name: str, step: int, picture: Any) -> Path:
    folder = re.sub(r"[^\w.-]+", "_", name).strip(".")[:60] or "image"
    path = run_dir / "images" / folder / f"step-{step:08}.png"
    with files.writing(path):
        os.makedirs(path.parent, exist_ok=True)
    with files.replacing(path) as temporary:
        picture.save(temporary, format="PNG")
    return path
