"""What a run records about its model and its data, so that later commands can rebuild the model without the data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep import InputError
from lockstep.recipes.motion.models import MapModel, MotionModel
from lockstep.recipes.motion.representations import WIDTHS
from lockstep.recipes.motion.scene_network import SceneNetwork
from lockstep.recipes.motion.sizes import SIZES


def describe_data(has_scenes: bool, fps: float) -> str:
    return f"{'scenes' if has_scenes else 'an empty floor'} at {fps:g} frames a second"


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """A run's `info`. The first fields are the recipe's."""

    stage: str
    size: str
    text_encoder: str
    representation: str
    timesteps: int
    sigma: float
    rotate: bool
    drop_text: float
    drop_map: float
    drop_by: str
    up: str
    fps: float
    text_tokens: int | None
    time_width: int | None

    text_width: int
    text_probe: list[float]
    scene_features: int
    colours: list[float]  # black and white, on the scale of the training scenes' features
    has_scene_network: bool
    floor_only: bool  # the data has no scene files
    flat_scenes: bool  # it has them, but nothing stands on their floors
    side: float  # of the floor, or of the window cut from a scene, in metres
    bones: list[float]  # mean lengths in the training clips
    frames: list[int]  # the shortest and the longest training clip
    length_model: list[float]  # see lengths.py
    map_weights: str | None  # the digest of the map run whose predictions were mixed in
    kinds_of_data: list[str] | None  # each training folder's `describe_data`
    trained_clips: str | None  # the training clips' `leaks.content_id`, with spaces between

    def trained_content(self) -> set[str]:
        return set((self.trained_clips or "").split())

    def check_encoder(self, encoder: str, probe: np.ndarray, run_dir: Path) -> None:
        """Refuse a text encoder that is not the run's.

        An encoder is known by the vector that it gives for `text.PROBE`, so it may move or have another name.
        """
        if len(probe) != self.text_width or not np.allclose(probe[:8], self.text_probe, atol=1e-3):
            fault = "has changed since" if encoder == self.text_encoder else f"is not {self.text_encoder}, with which"
            raise InputError(
                f"The text encoder {encoder} {fault} {run_dir} was trained. "
                "Give --text-encoder the earlier one, or train a new run."
            )

    def model(self) -> MapModel | MotionModel:
        size = SIZES[self.size]
        if self.stage == "map":
            return MapModel(
                size,
                timesteps=self.timesteps,
                text_width=self.text_width,
                scene_features=self.scene_features,
                scene_network=SceneNetwork(size, *self.colours) if self.has_scene_network else None,
            )
        return MotionModel(
            size,
            timesteps=self.timesteps,
            text_width=self.text_width,
            motion_width=WIDTHS[self.representation],
            drop_text=self.drop_text,
            drop_map=self.drop_map,
            drop_by=self.drop_by,
            time_width=self.time_width,
        )
