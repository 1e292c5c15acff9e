"""Clips as a `lockstep.Tensors`. Every random choice is made on the device, in fixed shapes, so a graph can hold it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

import lockstep
from lockstep.recipes.motion.clips import Clips
from lockstep.recipes.motion.sizes import FRAMES
from lockstep.recipes.motion.text import CaptionVectors


def turned(vectors: Tensor, angle: Tensor) -> Tensor:
    """Return each example's vectors (batch, ..., 3) turned about the vertical by its angle (batch,)."""
    x, y, z = vectors.unbind(-1)
    angle = angle.view(-1, *[1] * (x.ndim - 1))
    cos = angle.cos()
    sin = angle.sin()
    return torch.stack([x * cos - z * sin, y, x * sin + z * cos], -1)


@dataclass
class Assemble:
    """Rows -> (text, points, affordance), then any neighbours, and for the motion stage (motion, padding)."""

    names: list[str]
    shared: dict[str, np.ndarray]  # what no clip has a row of: the caption table, and perhaps the floor
    point_columns: int
    frame_multiple: int
    augment: bool
    rotate: bool
    mix_ratio: float
    _copies: dict[torch.device, dict[str, Tensor]] = field(default_factory=dict)

    def __call__(self, *columns: Tensor) -> tuple[Tensor, ...]:
        rows = dict(zip(self.names, columns, strict=True))
        batch = len(columns[0])
        device = columns[0].device
        if device not in self._copies:  # the eager warm-up gets here before any capture
            self._copies[device] = {name: torch.tensor(array, device=device) for name, array in self.shared.items()}
        shared = self._copies[device]
        rows |= {
            name: shared[name].expand(batch, *shared[name].shape) for name in ("points", "neighbours") if name in shared
        }
        pick, shift, turn, mix = torch.rand(4, batch, device=device)

        caption = rows["first"] + (_below(rows["count"], pick) if self.augment else 0)
        text = shared["table"][shared["order"][caption]]
        points = rows["points"][..., : self.point_columns]
        if self.rotate:
            points = torch.cat([turned(points[..., :3], turn * math.tau), points[..., 3:]], -1)
        affordance = rows["affordance"]
        if "predicted" in rows:
            affordance = torch.where((mix < self.mix_ratio)[:, None, None], rows["predicted"], affordance)
        if "neighbours" not in rows:
            return text, points, affordance.float()
        if "motion" not in rows:
            return text, points, affordance.float(), rows["neighbours"]

        motion, padding = self._crop(rows["motion"], rows["length"], shift)
        if self.rotate:
            motion = turned(motion.unflatten(-1, (-1, 3)), turn * math.tau).flatten(2)
        return text, points, affordance.float(), rows["neighbours"], motion, padding

    def _crop(self, motion: Tensor, length: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        spare = length % self.frame_multiple
        frames = torch.arange(FRAMES, device=motion.device)
        start = _below(spare + 1, shift) if self.augment else torch.zeros_like(spare)
        motion = motion[torch.arange(len(motion), device=motion.device)[:, None], start[:, None] + frames]
        padding = frames >= (length - spare)[:, None]
        return motion.masked_fill(padding[..., None], 0), padding


def _below(limit: Tensor, uniform: Tensor) -> Tensor:
    return torch.minimum((uniform * limit).long(), limit - 1)


def dataset(
    clips: Clips,
    captions: CaptionVectors,
    *,
    stage: str,
    frame_multiple: int,
    scene_features: int = 0,
    scene_network: bool = False,
    augment: bool = False,
    rotate: bool = False,
    predicted: np.ndarray | None = None,
    mix_ratio: float = 0.0,
    fingerprint: str | None = None,
) -> lockstep.Tensors:
    """Return the clips as a dataset of tensors.

    `augment` draws a caption and a first frame. Without it, each clip has its first of both.
    """
    wanted = ["affordance", "points"]
    if stage == "motion" or scene_network:
        wanted.append("neighbours")
    if stage == "motion":
        wanted.append("motion")
    rows = {"first": captions.first, "count": captions.count, "length": clips.lengths}
    rows |= {name: clips.arrays[name] for name in wanted if name in clips.arrays}
    rows |= {} if predicted is None else {"predicted": predicted}
    shared = {"table": captions.table, "order": captions.order}
    shared |= {name: array for name, array in clips.floor.items() if name in wanted}
    transform = Assemble(list(rows), shared, 3 + scene_features, frame_multiple, augment, rotate, mix_ratio)
    return lockstep.Tensors(*rows.values(), transform=transform, fingerprint=fingerprint or clips.fingerprint)
