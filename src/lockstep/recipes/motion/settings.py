"""The settings of `motion`. This module does not import torch."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from lockstep import InputError, Recipe

_SHARED = {"scheduler_interval": "step", "drop_last": True, "sync_batchnorm": False, "clip_grad_norm": 1.0}
_FULL = {"batch_size": 128, "ema": 0.9999, "eval_every": 5000, "log_every": 100, "precision": "auto"}
_TINY = {"batch_size": 16, "micro_batch_size": 8, "ema": 0.99, "eval_every": 500, "log_every": 250}
_CONFIGS: dict[tuple[str, str], dict[str, Any]] = {
    ("full", "map"): _FULL | {"steps": 300_000, "micro_batch_size": 32},
    ("full", "motion"): _FULL | {"steps": 600_000, "micro_batch_size": 32},
    ("tiny", "map"): _TINY | {"steps": 2000},
    ("tiny", "motion"): _TINY | {"steps": 3000},
}
_UNCHANGED = {"steps": 1, "batch_size": 8, "micro_batch_size": 8, "drop_last": False, "ema": None}
_TIMESTEPS = {("full", "map"): 500, ("full", "motion"): 1000, ("tiny", "map"): 100, ("tiny", "motion"): 100}
_CHOICES = {
    "stage": ("map", "motion"),
    "size": ("full", "tiny"),
    "representation": (None, "pos", "local", "h3d"),
    "up": (None, "y", "z"),
    "drop_by": (None, "erase", "mask"),
    "schedule": ("linear", "constant"),
}


@dataclass
class Settings(Recipe):
    """The fields of `Motion`, with their checks and defaults."""

    data: Path | tuple[Path, ...] | None = None  # type: ignore[assignment]
    """A folder in the HumanML3D or the HUMANISE contact-motion layout. Give several to train on all their clips."""
    lr: float | None = None  # type: ignore[assignment]
    """AdamW's learning rate. Unset, 1e-4 at full size and 2e-3 at tiny. 0 keeps the weights as they are."""
    stage: Literal["map", "motion"] = "map"
    """map learns an affordance map from points and text. motion learns a motion from all three."""
    size: Literal["full", "tiny"] = "full"
    """full is the published model. tiny trains on a CPU."""
    text_encoder: str = "distilbert/distilbert-base-uncased"
    """A model on Hugging Face, such as openai/clip-vit-base-patch32, or a folder that holds one."""
    map_run: Path | None = None
    """For the motion stage: a run of the map stage, whose predicted maps are mixed into training."""
    mix_ratio: float | None = None
    """The chance that an example has its predicted map, not its true one. Unset, 0.5 with --map-run."""
    representation: Literal["pos", "local", "h3d"] | None = None
    """A frame's columns. Unset, h3d if the data has new_joint_vecs/, else pos at full size and local at tiny."""
    timesteps: int | None = None
    """Diffusion steps. Unset, 500 for the map and 1000 for the motion, or 100 at tiny."""
    schedule: Literal["linear", "constant"] = "linear"
    """linear takes the learning rate down to 0 over the run. A run with constant can be extended."""
    sigma: float = 0.8
    """How far the map reaches from a joint's path, in metres."""
    rotate: bool | None = None
    """Turn each scene and its motion about the vertical at random. Unset, on for the contact-motion layout."""
    scene_features: bool = False
    """For the map stage: also read the columns after xyz in each scene's points, such as colours."""
    drop_text: float = 0.1
    """For the motion stage: the chance of training without the text. Guidance needs it above 0."""
    drop_map: float = 0.1
    """For the motion stage: the chance of training without the map."""
    drop_by: Literal["erase", "mask"] | None = None
    """erase zeroes a dropped condition, and mask hides it from attention. Unset, erase, or a checkpoint's own."""
    up: Literal["y", "z"] | None = None
    """The data's vertical axis. Unset, y for the HumanML3D layout and z for contact-motion."""
    fps: float | None = None
    """The data's frames a second. Unset, 20 for HumanML3D and 30 for HUMANISE and PROX."""
    text_tokens: int | None = None
    """Cut each caption at this many tokens. Unset, 32 for CLIP and 126 for BERT."""
    time_width: int | None = None
    """For the motion stage: the width of the timestep's sinusoids. Unset, the model's."""
    scene_network: Path | None = None
    """For the map stage: afford-motion's POINTTRANS_C_N8192_E300/model.pth, which gives the points features."""
    weights: Path | None = None
    """One of afford-motion's checkpoints to start from. --init-from takes one too, and the run records it here."""
    mean_std: Path | None = None
    """The Mean_Std_*.npz that such a checkpoint was trained with. Unset, the one beside the data."""
    check_data: bool = True
    """Refuse data that would mislead, such as a training clip in val.txt, or shifted rows in anno.csv."""

    may_change = ("map_run", "text_encoder")  # they may move: a resume checks their content

    def __post_init__(self) -> None:
        if isinstance(self.data, tuple | list):
            folders = tuple(dict.fromkeys(map(Path, self.data)))
            self.data = folders if len(folders) > 1 else next(iter(folders), None)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}. Choose from: {', '.join(filter(None, choices))}.")
        if self.lr is not None and not 0 <= self.lr < math.inf:
            raise InputError(f"lr is {self.lr}. Give a number above 0.")
        if self.time_width is not None and self.time_width % 2:
            raise InputError(f"time_width is {self.time_width}. Give an even number: half are sines and half cosines.")
        for name in ("sigma", "fps", "timesteps", "text_tokens", "time_width"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}. Give a number above 0.")
        for name in ("mix_ratio", "drop_text", "drop_map"):
            value = getattr(self, name)
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"{name} is {value}. Give a chance from 0 to 1.")
        if self.stage == "map" and (self.map_run or self.mix_ratio):
            raise InputError("--map-run and --mix-ratio are for the second stage. Add --stage motion.")
        if self.stage == "map" and self.time_width:
            raise InputError("--time-width is for the second stage. Leave it out of --stage map.")
        if self.stage == "motion" and (self.scene_features or self.scene_network):
            flag = "--scene-features" if self.scene_features else "--scene-network"
            raise InputError(f"Only the map model reads scene features. Leave {flag} out of --stage motion.")
        if self.scene_network and self.size != "full":
            raise InputError("The scene network needs all 8192 points. Use --size full, or leave --scene-network out.")
        if self.mix_ratio and not self.map_run:
            raise InputError(
                f"mix_ratio is {self.mix_ratio}, but there are no predicted maps to mix in. "
                "Give --map-run a run of --stage map, or use --mix-ratio 0."
            )
        self.text_encoder = located(self.text_encoder)

    @property
    def folders(self) -> tuple[Path, ...]:
        if self.data is None:
            return ()
        return self.data if isinstance(self.data, tuple) else (self.data,)

    def config_defaults(self) -> Mapping[str, Any]:
        defaults = _SHARED | _CONFIGS[self.size, self.stage] | {"run_dir": f"runs/motion-{self.stage}"}
        return defaults | _UNCHANGED if self.lr == 0 else defaults

    def _resolved(self) -> Self:
        """Return a copy in which no setting is left to a default that depends on another, or on the data."""
        from lockstep.recipes.motion.layouts import ContactMotion, open_layout

        layouts = [open_layout(data, self.up, self.fps) for data in self.folders or [None]]
        tiny = self.size == "tiny"
        rotate = any(isinstance(layout, ContactMotion) for layout in layouts) if self.rotate is None else self.rotate
        has_vectors = all(layout.has_vectors for layout in layouts)
        without_vectors: Literal["local", "pos"] = "local" if tiny else "pos"
        representation = self.representation or ("h3d" if has_vectors else without_vectors)
        if rotate and representation == "h3d":
            raise InputError("An h3d motion always starts facing +Z, so it cannot turn. Add --representation pos.")
        default_lr = 2e-3 if tiny else 1e-4
        default_mix_ratio = 0.5 if self.map_run and self.lr != 0 else 0.0
        return dataclasses.replace(
            self,
            lr=default_lr if self.lr is None else self.lr,
            mix_ratio=default_mix_ratio if self.mix_ratio is None else self.mix_ratio,
            timesteps=self.timesteps or _TIMESTEPS[self.size, self.stage],
            representation=representation,
            rotate=rotate,
            drop_by=self.drop_by or "erase",
            scene_features=self.scene_features or bool(self.scene_network),
        )


def located(encoder: str) -> str:
    """Return a folder's full path, as later commands may run in another."""
    folder = os.path.expanduser(encoder)
    return os.path.abspath(folder) if os.path.isdir(folder) else str(encoder)
