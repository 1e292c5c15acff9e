"""`lockstep eval`: samples for a split's captions, measured beside its real clips."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from lockstep import InputError
from lockstep.recipes.motion import batches, metrics, points, representations
from lockstep.recipes.motion.blueprint import Blueprint
from lockstep.recipes.motion.clips import Clips, Source
from lockstep.recipes.motion.pipeline import Pipeline, check_features, inference
from lockstep.recipes.motion.sizes import SIZES
from lockstep.recipes.motion.text import CaptionVectors

_LABELS = {
    "map_error": "map error",
    "target_mean": "map to target, mean (m)",
    "target_pelvis": "map to target, pelvis (m)",
    "target_nearest": "map to target, nearest joint (m)",
    **{f"target_within_{limit}": f"share within {limit} m of target" for limit in metrics.WITHIN},
    "apd": "APD (m)",
    "foot_skating": "foot skating (m/s)",
    "bone_drift": "bone-length drift",
    "bone_error": "bone-length error",
    "speed": "speed (m/s)",
    "lift": "lift (m)",
}
_MOST_ALIKE = 32  # real clips compared for one caption, as the pairs grow with the square


def evaluate(pipeline: Pipeline, data: Path | None, split: str | None, most: int, samples: int, seed: int) -> dict:
    """Each measure by name, and the real clips' as real_NAME. One that the data cannot give is None."""
    if most < 1 or samples < 1:
        raise InputError(f"clips is {most} and samples is {samples}. Give 1 or more of each.")
    blueprint, run = pipeline.blueprint, pipeline.last.run
    up, fps = run.settings["up"], run.settings["fps"]
    source = Source.open(data, SIZES[blueprint.size], blueprint.representation, blueprint.sigma, up, fps)
    clips = source.load(split or next((name for name in ("test", "val") if source.has(name)), "train"))
    check_features(pipeline.first.blueprint, clips.scene_features, f"the {clips.split} split")
    captions = CaptionVectors(pipeline.text_encoder, clips.captions)
    pipeline.check_encoder(captions.table[0])
    multiple, features = source.layout.frame_multiple, pipeline.first.blueprint.scene_features
    dataset = batches.dataset(clips, captions, stage="motion", frame_multiple=multiple, scene_features=features)
    chosen = np.linspace(0, len(clips) - 1, min(most, len(clips))).round().astype(int).tolist()

    def generate(model: Any, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        text, xyz, _, neighbours, _, padding = batch
        return pipeline.generate(model, text, xyz, neighbours, padding)

    trainer = inference(pipeline.model, run.config, run.config.micro_batch_size or run.config.batch_size, seed)
    for note in (clips.report(), *_caveats(blueprint, source, clips, chosen)):
        trainer.print(note)
    made = trainer.predict(Subset(dataset, np.repeat(chosen, samples).tolist()), generate)
    outputs = {name: values.unflatten(0, (len(chosen), samples)).numpy() for name, values in made.items()}
    lengths = clips.lengths - clips.lengths % multiple
    generated, real = _measure(blueprint, source.layout.fps, clips, lengths, chosen, outputs)
    names = [name for name in _LABELS if name in generated]
    result = {name: _mean(generated[name]) for name in names} | {f"real_{name}": _mean(real[name]) for name in names}
    trainer.print(_table(result, names, f"{len(chosen)} clips x {samples}"))
    return result | {"count": len(chosen)}


def _caveats(blueprint: Blueprint, source: Source, clips: Clips, chosen: list[int]) -> Iterator[str]:
    def kind(has_scenes: bool, fps: float) -> str:
        return f"{'scenes' if has_scenes else 'an empty floor'} at {fps:g} frames a second"

    learnt, given = kind(not blueprint.floor_only, blueprint.fps), kind(source.layout.has_scenes, source.layout.fps)
    if learnt != given:
        yield f"Warning: the run learnt on {learnt}, and this data has {given}."
    if not clips.floor and 0 < (aimed := int(clips.arrays["target"][chosen].any(1).sum())) < len(chosen):
        yield (
            f"The target measures are over {aimed} of {len(chosen)} clips. "
            f"The others have no target among the {source.size.points} points that the model sees."
        )


def _measure(
    blueprint: Blueprint, fps: float, clips: Clips, lengths: np.ndarray, chosen: list[int], made: dict[str, np.ndarray]
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    generated: dict[str, list[float]] = defaultdict(list)
    real: dict[str, list[float]] = defaultdict(list)
    true_maps = clips.arrays["affordance"]

    def joints(rows: np.ndarray, clip: int) -> np.ndarray:
        return representations.decode(rows[: lengths[clip]], blueprint.representation)

    def add(into: dict[str, list[float]], clip: int, affordance: np.ndarray | None, motion: np.ndarray | None) -> None:
        """`affordance` is None for the true map."""
        values = {} if motion is None else metrics.of_motion(motion, fps, np.array(blueprint.bones))
        if not clips.floor and (target := clips.arrays["target"][clip]).any():
            near = clips.arrays["to_target"][clip]
            if affordance is not None:
                near = metrics.to_target(points.to_distance(affordance, blueprint.sigma), target)
            values |= dict(zip(metrics.TARGET_MEASURES, near.tolist(), strict=True))
        for name, value in values.items():
            into[name].append(value)

    alike = defaultdict(list)
    for row, clip in enumerate(chosen):
        alike[clips.captions[clip][0]].append(clip)
        motions = [joints(rows, clip) for rows in made["motion"][row]] if "motion" in made else []
        for number, affordance in enumerate(made["map"][row]):
            generated["map_error"].append(metrics.map_error(affordance, true_maps[clip]))
            add(generated, clip, affordance, motions[number] if motions else None)
        add(real, clip, None, joints(clips.arrays["motion"][clip], clip))
        if motions:
            generated["apd"].append(metrics.apd(motions))
    # Real clips that share a caption stand in for several samples of it, unless each has a room of its own.
    for group in (group[:_MOST_ALIKE] for group in alike.values() if clips.floor):
        real["apd"] += [metrics.apd([joints(clips.arrays["motion"][clip], clip) for clip in group])] * len(group)
        errors = [metrics.map_error(true_maps[a], true_maps[b]) for a, b in combinations(group, 2)]
        real["map_error"] += [float(np.mean(errors))] * len(group) if errors else []
    return generated, real


def _mean(values: Iterable[float]) -> float | None:
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else None


def _table(result: dict[str, float | None], names: list[str], title: str) -> str:
    def cell(value: float | None) -> str:
        return f"{'-' if value is None else f'{value:.3f}':>11}"

    rows = [f"{_LABELS[name]:<34}{cell(result[name])}{cell(result[f'real_{name}'])}" for name in names]
    return "\n".join([f"{title:<34}{'generated':>11}{'real':>11}", *rows])
