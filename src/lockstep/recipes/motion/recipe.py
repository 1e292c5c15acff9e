"""The settings and the commands of `motion`. This module does not import torch."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lockstep import Config, InputError, Recipe

if TYPE_CHECKING:
    from lockstep import Run, Trainer

_SHARED = {"scheduler_interval": "step", "clip_grad_norm": 1.0}
_FULL = {"batch_size": 128, "ema": 0.9999, "eval_every": 5000, "log_every": 100, "precision": "auto"}
_TINY = {"batch_size": 16, "micro_batch_size": 8, "ema": 0.99, "eval_every": 500, "log_every": 250}
_CONFIGS: dict[tuple[str, str], dict[str, Any]] = {
    ("full", "map"): _FULL | {"steps": 300_000, "micro_batch_size": 32},
    ("full", "motion"): _FULL | {"steps": 600_000, "micro_batch_size": 32},
    ("tiny", "map"): _TINY | {"steps": 2000},
    ("tiny", "motion"): _TINY | {"steps": 3000},
}
_TIMESTEPS = {("full", "map"): 500, ("full", "motion"): 1000, ("tiny", "map"): 100, ("tiny", "motion"): 100}
_CHOICES = {
    "stage": ("map", "motion"),
    "size": ("full", "tiny"),
    "representation": (None, "pos", "local", "h3d"),
    "up": (None, "y", "z"),
    "drop_by": ("erase", "mask"),
    "schedule": ("linear", "constant"),
}


@dataclass
class Motion(Recipe):
    """Human motion from text and a scene. Train --stage map, then --stage motion."""

    data: Path | None = None
    """A folder in the HumanML3D or the HUMANISE contact-motion layout."""
    lr: float | None = None  # type: ignore[assignment]
    """AdamW's learning rate. Unset, 1e-4 at full size and 2e-3 at tiny."""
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
    drop_by: Literal["erase", "mask"] = "erase"
    """erase zeroes a dropped condition. mask hides it from attention."""
    up: Literal["y", "z"] | None = None
    """The data's vertical axis. Unset, y for the HumanML3D layout and z for contact-motion."""
    fps: float | None = None
    """The data's frames a second. Unset, 20 for HumanML3D and 30 for HUMANISE and PROX."""

    may_change = ("map_run", "text_encoder")  # they may move: a resume checks their content

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}. Choose from: {', '.join(filter(None, choices))}.")
        for name in ("lr", "sigma", "fps", "timesteps"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}. Give a number above 0.")
        for name in ("mix_ratio", "drop_text", "drop_map"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise InputError(f"{name} is {value}. Give a chance from 0 to 1.")
        if self.stage == "map" and (self.map_run or self.mix_ratio):
            raise InputError("--map-run and --mix-ratio are for the second stage. Add --stage motion.")
        if self.stage == "motion" and self.scene_features:
            raise InputError("Only the map model reads scene features. Leave --scene-features out of --stage motion.")
        if self.mix_ratio and not self.map_run:
            raise InputError(
                f"mix_ratio is {self.mix_ratio}, but there are no predicted maps to mix in. "
                "Give --map-run a run of --stage map, or use --mix-ratio 0."
            )
        self.text_encoder = _located(self.text_encoder)

    def config_defaults(self) -> Mapping[str, Any]:
        return _SHARED | _CONFIGS[self.size, self.stage] | {"run_dir": f"runs/motion-{self.stage}"}

    def _resolved(self) -> "Motion":
        """A copy in which no setting is left to a default that depends on another, or on the data."""
        from lockstep.recipes.motion.layouts import ContactMotion, open_layout

        layout, tiny = open_layout(self.data, self.up, self.fps), self.size == "tiny"
        rotate = isinstance(layout, ContactMotion) if self.rotate is None else self.rotate
        representation = self.representation or ("h3d" if layout.has_vectors else "local" if tiny else "pos")
        if rotate and representation == "h3d":
            raise InputError("An h3d motion always starts facing +Z, so it cannot turn. Add --representation pos.")
        return dataclasses.replace(
            self,
            lr=self.lr or (2e-3 if tiny else 1e-4),
            mix_ratio=(0.5 if self.map_run else 0.0) if self.mix_ratio is None else self.mix_ratio,
            timesteps=self.timesteps or _TIMESTEPS[self.size, self.stage],
            representation=representation,
            rotate=rotate,
        )

    def build(self, config: Config) -> "Trainer":
        _need_extra()
        self._resolved()  # bad input is refused before the slow imports
        from lockstep.recipes.motion.training import build

        return build(self, config)

    def sample(
        self,
        run: "Run",
        out: Path,
        text: str,
        map_run: Path | None = None,
        scene: Path | None = None,
        up: Literal["y", "z"] | None = None,
        centre: tuple[float, float] | None = None,
        frames: int | None = None,
        samples: int = 1,
        seed: int = 0,
        sampler: Literal["ddpm", "ddim"] = "ddpm",
        ddim_steps: int = 50,
        guidance: float | None = None,
        weights: Literal["ema", "last", "best"] | None = None,
        text_encoder: str | None = None,
    ) -> list[Path]:
        """Make a map and then a motion for a caption. A run of the map stage makes the map alone.

        Args:
            out: The folder for the joints, the GIF and the map.
            text: What the person does.
            map_run: The run of the map stage. Unset, the one that this run was trained with.
            scene: A PLY or NPY file of points or a mesh, in metres. Unset, an empty floor.
            up: The vertical axis of the scene and of the results. Unset, it is told from the scene's floor.
            centre: The middle of the part of the scene to move in, on its two ground axes. Unset, the scene's middle.
            frames: The motion's length. Unset, that of training clips with like captions.
            samples: How many to make.
            seed: Decides the noise.
            sampler: ddpm takes every timestep, as published. ddim takes fewer.
            ddim_steps: The most steps that ddim takes.
            guidance: Above 1, the motion follows the text more closely. Unset, 1 at full size and 1.5 at tiny.
            weights: Unset, ema if the run has it, else last.
            text_encoder: Where the run's text encoder is now, if it has moved.
        """
        _need_extra()
        from lockstep.recipes.motion.pipeline import Pipeline
        from lockstep.recipes.motion.sampling import Request, sample

        request = Request(text, scene, up, centre, frames, samples, seed)
        encoder = text_encoder and _located(text_encoder)
        return sample(Pipeline(run, map_run, weights, sampler, ddim_steps, guidance, encoder), request, Path(out))

    def evaluate(
        self,
        run: "Run",
        data: Path | None = None,
        map_run: Path | None = None,
        split: str | None = None,
        clips: int = 1024,
        samples: int = 4,
        seed: int = 0,
        sampler: Literal["ddpm", "ddim"] = "ddpm",
        ddim_steps: int = 50,
        guidance: float | None = None,
        weights: Literal["ema", "last", "best"] | None = None,
        text_encoder: str | None = None,
    ) -> dict[str, Any]:
        """Sample for the captions of a split, and measure the samples beside the real clips.

        Args:
            data: The data folder. Unset, the one that the run was trained on.
            map_run: The run of the map stage. Unset, the one that this run was trained with.
            split: The name of a split file. Unset, the first of test, val and train that the data has.
            clips: The most clips to use, evenly spaced through the split.
            samples: How many to make for each clip. APD needs two or more.
            seed: Decides the noise.
            sampler: ddpm takes every timestep, as published. ddim takes fewer.
            ddim_steps: The most steps that ddim takes.
            guidance: Above 1, the motion follows the text more closely. Unset, 1 at full size and 1.5 at tiny.
            weights: Unset, ema if the run has it, else last.
            text_encoder: Where the run's text encoder is now, if it has moved.
        """
        _need_extra()
        from lockstep.recipes.motion.evaluation import evaluate
        from lockstep.recipes.motion.pipeline import Pipeline

        encoder = text_encoder and _located(text_encoder)
        pipeline = Pipeline(run, map_run, weights, sampler, ddim_steps, guidance, encoder)
        return evaluate(pipeline, data or self.data, split, clips, samples, seed)


def _located(encoder: str) -> str:
    """A folder's full path, as later commands may run in another."""
    folder = os.path.expanduser(encoder)
    return os.path.abspath(folder) if os.path.isdir(folder) else str(encoder)


def _need_extra() -> None:
    packages = ("chardetng_py", "diffusers", "transformers", "plyfile", "scipy")
    if missing := [name for name in packages if find_spec(name) is None]:
        raise InputError(
            f"The motion recipe needs {', '.join(missing)}. "
            f"Run pip install '.[motion]' in a clone of Lockstep, or pip install {' '.join(missing)}."
        )
