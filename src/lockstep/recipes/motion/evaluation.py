"""`lockstep eval`: samples for a split's captions, measured beside its real clips."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

import lockstep
from lockstep import InputError
from lockstep.recipes.motion import batches, leaks, metrics, points, representations
from lockstep.recipes.motion.blueprint import Blueprint, describe_data
from lockstep.recipes.motion.clips import Clips, Source
from lockstep.recipes.motion.pipeline import Pipeline, Trained, check_features, inference
from lockstep.recipes.motion.results import Results, Samples
from lockstep.recipes.motion.sizes import SIZES
from lockstep.recipes.motion.text import CaptionVectors

_LABELS = {
    "map_error": "map error",
    "target_mean": "map to target, mean (m)",
    "target_pelvis": "map to target, pelvis (m)",
    "target_nearest": "map to target, nearest joint (m)",
    **{f"target_within_{limit}": f"share within {limit} m of target" for limit in metrics.WITHIN},
    "goal_distance": "goal distance (m) *",
    "contact": "contact *",
    "non_collision": "non-collision *",
    "apd": "APD (m)",
    "foot_skating": "foot skating (m/s)",
    "bone_drift": "bone-length drift",
    "bone_error": "bone-length error",
    "speed": "speed (m/s)",
    "lift": "lift (m)",
}
_FOOTNOTE = "* From capsules around the bones, so not comparable with the published scores, which use a body mesh."
_MOST_ALIKE = 32  # real clips compared for one caption, as the pairs grow with the square

Measures = dict[str, list[float]]


def evaluate(
    pipeline: Pipeline,
    folders: Sequence[Path],
    split: str | None,
    most: int,
    samples: int,
    seed: int,
    out: Path | None = None,
) -> dict:
    """Return each measure by name, and the real clips' as real_NAME. One that the data cannot give is None."""
    if most < 1 or samples < 1:
        raise InputError(f"clips is {most} and samples is {samples}. Give 1 or more of each.")
    config = pipeline.last.run.config
    sets = [_open(pipeline, folder, split) for folder in folders]
    results = Results(out, pipeline, sets) if out else None
    captions = [
        CaptionVectors(pipeline.text_encoder, clips.captions, pipeline.blueprint.text_tokens) for _, clips in sets
    ]
    pipeline.check_encoder(captions[0].table[0])
    trainer = inference(pipeline.model, config, config.micro_batch_size or config.batch_size, seed)

    generated: Measures = defaultdict(list)
    real: Measures = defaultdict(list)
    count = 0
    for (source, clips), vectors in zip(sets, captions, strict=True):
        chosen = np.linspace(0, len(clips) - 1, min(most, len(clips))).round().astype(int).tolist()
        trainer.print(f"{source.layout.root.name}, {clips.report()}" if len(sets) > 1 else clips.report())
        for note in _caveats(pipeline, source, clips, chosen):
            trainer.print(note)
        made = _generate(pipeline, trainer, source, clips, vectors, chosen, samples)
        _measure_samples(generated, pipeline.blueprint, source, clips, made)
        if source.layout.has_motions:
            _measure_real(real, pipeline.blueprint, source, clips, made)
        if results and trainer.is_leader:
            trainer.print(*results.write(source, clips, made), sep="\n")
        count += len(chosen)
    names = [name for name in _LABELS if name in generated]
    result = {name: _mean(generated[name]) for name in names} | {f"real_{name}": _mean(real[name]) for name in names}
    trainer.print(_table(result, names, f"{count} clips x {samples}"))
    return result | {"count": count}


def _open(pipeline: Pipeline, folder: Path, split: str | None) -> tuple[Source, Clips]:
    blueprint = pipeline.blueprint
    settings = pipeline.last.run.settings
    size = SIZES[blueprint.size]
    source = Source.open(folder, size, blueprint.representation, blueprint.sigma, settings["up"], settings["fps"])
    layout = source.layout
    if not layout.has_motions:
        black, white = pipeline.first.blueprint.colours
        layout.colours = (black, white)
        layout.fps = blueprint.fps
    split = split or next(filter(source.has, ("test", "val")), None)
    if split is None:
        raise InputError(
            f"{layout.root} has no test.txt or val.txt. List clips that the run did not train on in one of them, "
            "or give --split train to score the training clips."
        )
    layout.check_captions()
    clips = source.load(split)
    if split != "train":
        for trained in (pipeline.last, pipeline.first):
            _check_held_out(trained, source, clips)
    if not _is_training_folder(pipeline.last, layout.root):
        _check_kind(pipeline, source, clips)
    check_features(pipeline.first.blueprint, clips.scene_features, f"the {clips.split} split")
    return source, clips


def _is_training_folder(trained: Trained, folder: Path) -> bool:
    data = trained.run.settings["data"]
    return os.path.realpath(folder) in map(os.path.realpath, data if isinstance(data, list) else [data])


def _check_held_out(trained: Trained, source: Source, clips: Clips) -> None:
    layout = source.layout
    # Where the run did not record its clips, the folder's train.txt is all that tells of them.
    if trained.blueprint.trained_clips is None or _is_training_folder(trained, layout.root):
        leaks.check_lists(layout, clips.split)
    leaks.check_content(layout, clips.split, clips.names, clips.content_ids, trained.blueprint.trained_content())


def _check_kind(pipeline: Pipeline, source: Source, clips: Clips) -> None:
    """Refuse data that the model would misread, or whose frame rate would give its motions a wrong speed."""
    blueprint = pipeline.blueprint
    layout = source.layout
    learnt = blueprint.kinds_of_data or [describe_data(not blueprint.floor_only, blueprint.fps)]
    given = describe_data(layout.has_scenes, layout.fps)
    is_known = blueprint.kinds_of_data or not isinstance(pipeline.last.run.settings["data"], list)
    if is_known and given not in learnt:
        raise InputError(
            f"The run learnt on {' and '.join(dict.fromkeys(learnt))}, and {layout.root} has {given}. "
            "Give --data a folder of the run's kind, or train with this folder as a further --data."
        )
    first = pipeline.first.blueprint
    colours = clips.colours()
    if first.scene_features == clips.scene_features == 3 and layout.has_motions and colours != first.colours:
        raise InputError(
            f"The run's scenes have colours from {first.colours[0]:g} to {first.colours[1]:g}, and those of "
            f"{layout.root} from {colours[0]:g} to {colours[1]:g}. Bring them to the run's range."
        )


def _caveats(pipeline: Pipeline, source: Source, clips: Clips, chosen: list[int]) -> Iterator[str]:
    if clips.floor:
        return
    if pipeline.blueprint.flat_scenes and not points.are_flat(clips.some_scenes()):
        yield "The run learnt on empty floors, so these scores are of a model that has never seen furniture."
    aimed = int(clips.arrays["target"][chosen].any(1).sum())
    if 0 < aimed < len(chosen):
        yield (
            f"The target measures are over {aimed} of {len(chosen)} clips. "
            f"The others have no target among the {source.size.points} points that the model sees."
        )


def _generate(
    pipeline: Pipeline,
    trainer: lockstep.Trainer,
    source: Source,
    clips: Clips,
    captions: CaptionVectors,
    chosen: list[int],
    samples: int,
) -> list[Samples]:
    def generate(model: Any, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        text, xyz, _, neighbours, _, padding = batch
        return pipeline.generate(model, text, xyz, neighbours, padding)

    multiple = source.layout.frame_multiple
    features = pipeline.first.blueprint.scene_features
    dataset = batches.dataset(clips, captions, stage="motion", frame_multiple=multiple, scene_features=features)
    outputs = trainer.predict(Subset(dataset, np.repeat(chosen, samples).tolist()), generate)
    by_clip = {name: values.unflatten(0, (len(chosen), samples)).numpy() for name, values in outputs.items()}
    made = []
    for number, clip in enumerate(chosen):
        frames = int(clips.lengths[clip]) // multiple * multiple
        rows: np.ndarray = by_clip["motion"][number] if pipeline.has_motion else np.zeros((0, 0, 0))
        joints = [pipeline.joints(motion[:frames], source.layout.fps) for motion in rows]
        made.append(Samples(clip, frames, by_clip["map"][number], rows, joints))
    return made


def _measure_samples(into: Measures, blueprint: Blueprint, source: Source, clips: Clips, made: list[Samples]) -> None:
    for clip, _, maps, _, motions in made:
        scored_maps = list(maps) if source.layout.has_motions else []  # without a real motion, there is no real map
        for affordance in scored_maps:
            _add(into, {"map_error": metrics.map_error(affordance, clips.arrays["affordance"][clip])})
            if not clips.floor and clips.arrays["target"][clip].any():
                target = clips.arrays["target"][clip]
                _add(into, _named(metrics.to_target(points.to_distance(affordance, blueprint.sigma), target)))
        for joints in motions:
            _add(into, _of_motion(joints, blueprint, source, clips, clip))
        if motions:
            _add(into, {"apd": metrics.apd(motions)})


def _measure_real(into: Measures, blueprint: Blueprint, source: Source, clips: Clips, made: list[Samples]) -> None:
    alike = defaultdict(list)
    for clip, frames, *_ in made:
        joints = representations.decode(clips.arrays["motion"][clip, :frames], blueprint.representation)
        alike[clips.captions[clip][0]].append((joints, clips.arrays["affordance"][clip]))
        _add(into, _of_motion(joints, blueprint, source, clips, clip))
        if not clips.floor and clips.arrays["target"][clip].any():
            _add(into, _named(clips.arrays["to_target"][clip]))
    # Real clips that share a caption stand in for several samples of it, unless each has a room of its own.
    for group in (group[:_MOST_ALIKE] for group in alike.values() if clips.floor):
        motions, maps = zip(*group, strict=True)
        into["apd"] += [metrics.apd(motions)] * len(group)
        errors = [metrics.map_error(a, b) for a, b in combinations(maps, 2)]
        if errors:
            into["map_error"] += [float(np.mean(errors))] * len(group)


def _of_motion(joints: np.ndarray, blueprint: Blueprint, source: Source, clips: Clips, clip: int) -> dict[str, float]:
    values = metrics.of_motion(joints, source.layout.fps, np.array(blueprint.bones))
    if not clips.floor:
        xyz = np.array(clips.arrays["points"][clip, :, :3])
        target = clips.arrays["target"][clip]
        values |= metrics.in_scene(joints, xyz)
        if target.any():
            values["goal_distance"] = metrics.goal_distance(joints, xyz[target], clips.captions[clip][0])
    return values


def _named(to_target: np.ndarray) -> dict[str, float]:
    return dict(zip(metrics.TARGET_MEASURES, to_target.tolist(), strict=True))


def _add(into: Measures, values: dict[str, float]) -> None:
    for name, value in values.items():
        into[name].append(value)


def _mean(values: Iterable[float]) -> float | None:
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else None


def _table(result: dict[str, float | None], names: list[str], title: str) -> str:
    def cell(value: float | None) -> str:
        return f"{'-' if value is None else f'{value:.3f}':>11}"

    rows = [f"{_LABELS[name]:<34}{cell(result[name])}{cell(result[f'real_{name}'])}" for name in names]
    if "contact" in names:
        rows.append(_FOOTNOTE)
    return "\n".join([f"{title:<34}{'generated':>11}{'real':>11}", *rows])
