"""Trained runs: loading one, checking that two fit together, and sampling from both in turn."""

import hashlib
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import lockstep
from lockstep import InputError
from lockstep.recipes.motion import feet, representations
from lockstep.recipes.motion.blueprint import Blueprint
from lockstep.recipes.motion.diffusion import Sampler
from lockstep.recipes.motion.models import step as training_step


class Trained:
    """One run's blueprint and weights."""

    def __init__(self, run: lockstep.Run, which: Any = None, step: int | None = None) -> None:
        if run.recipe != "motion":
            raise InputError(
                f"{run.location} is a run of {run.recipe or 'a script'}, not of motion. "
                "Give a run of lockstep train motion --stage map."
            )
        self.run = run
        self.blueprint = Blueprint(**run.info)
        # Not "best": the loss on held-out clips turns up long before the samples stop getting better.
        self.weights = run.weights(which or ("ema" if run.config.ema else "last"), step=step)

    @classmethod
    def open(cls, path: Path, step: int | None = None) -> "Trained":
        try:
            return cls(lockstep.Run(path), step=step)
        except InputError as error:
            raise InputError(f"There are no predicted maps, as the run of --map-run cannot be used. {error}") from None

    @cached_property
    def weights_digest(self) -> str:
        content = hashlib.sha256()
        for name in sorted(self.weights):
            content.update(self.weights[name].numpy().tobytes())
        return content.hexdigest()

    def model(self) -> Any:
        model = self.blueprint.model()
        model.load_state_dict(self.weights)
        return model.eval()


def check_pair(map_run: Trained, motion: Mapping[str, Any]) -> None:
    """Refuse a map run that does not fit the motion stage.

    `motion` holds the second stage's settings, under the names of `Blueprint`.
    """
    path = map_run.run.location
    first = vars(map_run.blueprint)
    if first["stage"] != "map":
        raise InputError(f"{path} is a run of --stage motion. Give --map-run a run of --stage map.")
    if first["floor_only"] != motion["floor_only"]:
        kinds = ("scenes", "an empty floor")
        raise InputError(
            f"The map run {path} learnt on {kinds[first['floor_only']]} and the motion stage has "
            f"{kinds[motion['floor_only']]}. Train both stages on the same kind of data."
        )
    # On a bare floor, only rotation decides whether every motion sets out facing +Z.
    names = ("size", "sigma", "text_tokens", *(("rotate",) if first["floor_only"] else ()))
    differences = [
        f"{name} is {first[name]} there and {motion[name]} here" for name in names if first[name] != motion[name]
    ]
    if differences:
        raise InputError(
            f"The map run {path} does not fit the motion stage: {'; '.join(differences)}. "
            "Train both stages with the same values."
        )


def check_features(blueprint: Blueprint, given: int, where: str) -> None:
    if blueprint.scene_features not in (0, given):
        raise InputError(
            f"The map model reads {blueprint.scene_features} scene features after each point's xyz, but {where} has "
            f"{given}. Give points with the same columns, or train the map without --scene-features."
        )


def inference(model: Any, config: lockstep.Config, batch_size: int = 1, seed: int = 0) -> lockstep.Trainer:
    """Return a trainer with no data.

    It picks the device, turns deterministic kernels on and shares work among ranks.
    """
    plain = lockstep.Config(
        seed=seed,
        batch_size=batch_size,
        device=config.device,
        backend=config.backend,
        threads=config.threads,
        graphs=False,
        hang_timeout=None,  # one micro-batch is a whole chain of denoising steps
    )
    return lockstep.Trainer(plain, model=model, step=training_step)


class Pipeline:
    """A run and, if it is of the motion stage, the map run that feeds it."""

    def __init__(
        self,
        run: lockstep.Run,
        map_run: Path | None,
        weights: str | None,
        sampler: str,
        steps: int,
        guidance: float | None,
        text_encoder: str | None,
        step: int | None = None,
        map_step: int | None = None,
        plant_feet: bool = False,
    ) -> None:
        if steps < 1:
            raise InputError(f"ddim_steps is {steps}. Give 1 or more.")
        if guidance is not None and not 0 <= guidance < math.inf:
            raise InputError(f"guidance is {guidance}. Give 1 for none, or more, such as 2.5.")
        self.last = Trained(run, weights, step)
        self.first = self.last
        self.blueprint = self.last.blueprint
        self.text_encoder = text_encoder or self.blueprint.text_encoder
        self.has_motion = self.blueprint.stage == "motion"
        if self.has_motion:
            map_run = map_run or run.settings["map_run"]
            if not map_run:
                raise InputError(f"{run.location} needs a predicted map. Give --map-run a run of --stage map.")
            self.first = Trained.open(map_run, map_step)
            check_pair(self.first, vars(self.blueprint))
        elif map_run:
            raise InputError(
                f"{run.location} is itself a run of --stage map. Name the run of --stage motion, and give this one "
                "to --map-run."
            )
        elif map_step is not None or plant_feet:
            raise InputError(
                f"--map-step and --plant-feet are for a run of --stage motion, and {run.location} is of map."
            )
        self.plant_feet = plant_feet
        can_guide = self.has_motion and self.blueprint.drop_text > 0
        if guidance is None:
            # Unguided, the tiny model often settles for the motion without its rare part, such as a jump's flight.
            guidance = 1.5 if can_guide and self.blueprint.size == "tiny" else 1.0
        self.sampler = Sampler(steps if sampler == "ddim" else None, guidance)
        if guidance != 1 and not can_guide:
            raise InputError("Guidance needs a run of --stage motion with --drop-text above 0. Leave --guidance out.")

    def model(self) -> nn.ModuleList:
        return nn.ModuleList([self.first.model(), *([self.last.model()] if self.has_motion else [])]).eval()

    def check_encoder(self, probe: np.ndarray) -> None:
        for trained in (self.last, self.first):
            trained.blueprint.check_encoder(self.text_encoder, probe, trained.run.path)

    def joints(self, rows: np.ndarray, fps: float) -> np.ndarray:
        """Return one generated motion, without its padding, as (frames, 22, 3)."""
        joints = representations.decode(rows, self.blueprint.representation)
        return feet.planted(joints, fps) if self.plant_feet else joints

    def generate(
        self,
        model: Any,
        text: Tensor,
        points: Tensor,
        neighbours: Tensor,
        padding: Tensor,
        generator: torch.Generator | None = None,
    ) -> dict[str, Tensor]:
        """Return a "map" for each example and, with a motion stage, a "motion". `model` is what `model()` made."""
        affordance = model[0].generate(text, points, self.sampler, generator, neighbours)
        if not self.has_motion:
            return {"map": affordance}
        motion = model[1].generate(text, points, affordance, neighbours, padding, self.sampler, generator)
        return {"map": affordance, "motion": motion}
