"""The commands of `motion`. This module does not import torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lockstep import Config, InputError
from lockstep.recipes.motion.settings import Settings, located

if TYPE_CHECKING:
    from lockstep import Run, Trainer


@dataclass
class Motion(Settings):
    """Human motion from text and a scene. Train --stage map, then --stage motion."""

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
        step: int | None = None,
        map_step: int | None = None,
        plant_feet: bool = True,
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
            step: Use the weights of this step's checkpoint. Unset, the newest.
            map_step: The same for the map run.
            plant_feet: Hold each foot still while it is on the floor, and bend the legs to fit.
        """
        _need_extra()
        from lockstep.recipes.motion.pipeline import Pipeline
        from lockstep.recipes.motion.sampling import Request, sample

        request = Request(text, scene, up, centre, frames, samples, seed)
        plant_feet = plant_feet and self.stage == "motion"  # a map has no feet
        encoder = text_encoder and located(text_encoder)
        pipeline = Pipeline(run, map_run, weights, sampler, ddim_steps, guidance, encoder, step, map_step, plant_feet)
        return sample(pipeline, request, Path(out))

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
        step: int | None = None,
        map_step: int | None = None,
        plant_feet: bool = False,
        out: Path | None = None,
    ) -> dict[str, Any]:
        """Sample for the captions of a split, and measure the samples beside the real clips.

        Args:
            data: A data folder, or afford-motion's custom set. Unset, all that the run was trained on.
            map_run: The run of the map stage. Unset, the one that this run was trained with.
            split: The name of a split file. Unset, test, or else val. Only train may hold training clips.
            clips: The most clips to use from each folder, evenly spaced through the split.
            samples: How many to make for each clip. APD needs two or more.
            seed: Decides the noise.
            sampler: ddpm takes every timestep, as published. ddim takes fewer.
            ddim_steps: The most steps that ddim takes.
            guidance: Above 1, the motion follows the text more closely. Unset, 1 at full size and 1.5 at tiny.
            weights: Unset, ema if the run has it, else last.
            text_encoder: Where the run's text encoder is now, if it has moved.
            step: Use the weights of this step's checkpoint. Unset, the newest.
            map_step: The same for the map run.
            plant_feet: Hold each foot still while it is on the floor, and bend the legs to fit.
            out: A folder for the samples, in the files that afford-motion's evaluation reads.
        """
        _need_extra()
        from lockstep.recipes.motion.evaluation import evaluate
        from lockstep.recipes.motion.pipeline import Pipeline

        encoder = text_encoder and located(text_encoder)
        pipeline = Pipeline(run, map_run, weights, sampler, ddim_steps, guidance, encoder, step, map_step, plant_feet)
        return evaluate(pipeline, [data] if data else self.folders, split, clips, samples, seed, out and Path(out))


def _need_extra() -> None:
    packages = ("diffusers", "transformers", "plyfile", "scipy")
    missing = [name for name in packages if find_spec(name) is None]
    if missing:
        raise InputError(
            f"The motion recipe needs {', '.join(missing)}. "
            f"Run pip install '.[motion]' in a clone of Lockstep, or pip install {' '.join(missing)}."
        )
