"""`lockstep sample`: a caption and a scene in, files out."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lockstep import InputError
from lockstep.recipes.motion import drawing, lengths, metrics, points, scenes, text
from lockstep.recipes.motion.pipeline import Pipeline, check_features, inference
from lockstep.recipes.motion.sizes import FRAMES, SIZES
from lockstep.recipes.motion.textfiles import tidy

_SUFFIXES = (".npy", ".gif", "-map.npz", "-map.png")


@dataclass(frozen=True)
class Request:
    text: str
    scene: Path | None
    up: str | None
    centre: tuple[float, float] | None
    frames: int | None
    samples: int
    seed: int

    def __post_init__(self) -> None:
        if self.frames is not None and not 2 <= self.frames <= FRAMES:
            raise InputError(f"frames is {self.frames}. Give 2 to {FRAMES}, the most that the model is trained on.")
        if self.samples < 1:
            raise InputError(f"samples is {self.samples}. Give 1 or more.")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"seed is {self.seed}. Give 0 to {2**31 - 1}.")
        if self.centre is not None and self.scene is None:
            raise InputError("--centre picks a spot in a scene. Add --scene FILE, or leave it out.")


def sample(pipeline: Pipeline, request: Request, out: Path) -> list[Path]:
    """Generate what the request asks for, and return the files that were written."""
    blueprint = pipeline.blueprint
    caption = tidy(request.text)
    size = SIZES[blueprint.size]
    window = _window(pipeline, request)
    if request.scene is None:
        cloud = window.points
    elif blueprint.floor_only:  # walls would throw a model that has never seen any
        cloud = _floor(pipeline)
    else:
        cloud = window.points[points.spread(window.points, size.points)]
    probe, vector = text.encode(pipeline.text_encoder, [text.PROBE, caption], blueprint.text_tokens)
    pipeline.check_encoder(probe)
    frames = request.frames or lengths.estimate(blueprint.length_model, vector, *blueprint.frames)

    trainer = inference(pipeline.model, pipeline.last.run.config)
    columns = 3 + pipeline.first.blueprint.scene_features
    arrays = (vector, cloud[:, :columns], points.neighbours(cloud, size), np.zeros(frames, bool))
    vectors, xyz, neighbours, padding = (torch.tensor(array, device=trainer.device)[None] for array in arrays)
    written = []
    for seed in np.random.SeedSequence(request.seed).generate_state(request.samples).tolist():
        generator = torch.Generator(trainer.device).manual_seed(seed)
        try:
            out.mkdir(parents=True, exist_ok=True)
            made = pipeline.generate(trainer.model.eval(), vectors, xyz, neighbours, padding, generator)
            results = {name: tensor[0].cpu().numpy() for name, tensor in made.items()}
            written += _write(_free_paths(out, caption), pipeline, request, window, cloud, results)
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror or error}. Give --out another folder.") from None
    return written


def _floor(pipeline: Pipeline) -> np.ndarray:
    """Return an empty floor, grey if the map model reads features."""
    first = pipeline.first.blueprint
    floor = points.floor(pipeline.blueprint.side, SIZES[first.size].points)
    return np.concatenate([floor, np.full((len(floor), first.scene_features), np.mean(first.colours), np.float32)], 1)


def _window(pipeline: Pipeline, request: Request) -> scenes.Window:
    blueprint = pipeline.blueprint
    if request.scene is None:
        return scenes.Window(_floor(pipeline), np.zeros(3), request.up or blueprint.up)
    path = Path(request.scene)
    cloud = scenes.read_scene(path, *pipeline.first.blueprint.colours)
    window = scenes.cut(cloud, path, request.up, blueprint.side, request.centre)
    check_features(pipeline.first.blueprint, window.points.shape[1] - 3, str(path))
    x, y, z = window.to_scene(np.zeros(3))
    print(f"{path}: {window.up.upper()} is up; using {blueprint.side:g} m of it about ({x:.2f}, {y:.2f}, {z:.2f})")
    on_floors = any(run.flat_scenes for run in (blueprint, pipeline.first.blueprint))
    if blueprint.floor_only or (on_floors and not points.are_flat(window.points[None])):
        print("These runs learnt on an empty floor, so the motion will not heed what stands in the scene.")
    return window


def _free_paths(out: Path, caption: str) -> list[Path]:
    """Return names from the caption, numbered on from what the folder holds, so that no earlier sample is lost."""
    stem = "-".join(re.findall(r"\w+", caption.lower()))[:48].strip("-") or "sample"
    candidates = ([out / f"{stem}-{number}{suffix}" for suffix in _SUFFIXES] for number in itertools.count())
    return next(paths for paths in candidates if not any(path.exists() for path in paths))


def _write(
    paths: list[Path],
    pipeline: Pipeline,
    request: Request,
    window: scenes.Window,
    cloud: np.ndarray,
    results: dict[str, np.ndarray],
) -> list[Path]:
    blueprint = pipeline.blueprint
    caption = tidy(request.text)
    npy, gif, npz, png = paths
    if not all(np.isfinite(values).all() for values in results.values()):
        raise InputError("The sample is not finite. Lower --guidance, or check that the run's loss fell.")
    xyz = window.to_scene(cloud[:, :3])
    affordance = results["map"]
    distance = points.to_distance(affordance, blueprint.sigma).astype(np.float32)
    np.savez(npz, points=xyz, affordance=affordance, dist=distance)
    if not pipeline.has_motion:
        drawing.write_map(png, xyz, affordance, None, caption, window.up)
        print(png)
        return [npz, png]
    joints = pipeline.joints(results["motion"], blueprint.fps)
    np.save(npy, window.to_scene(joints))
    drawing.write_map(png, xyz, affordance, window.to_scene(joints), caption, window.up)
    drawing.write_gif(gif, joints, _to_draw(window, pipeline.first.blueprint.colours), caption, blueprint.fps)
    measured = metrics.of_motion(joints, blueprint.fps, np.array(blueprint.bones))
    print(
        f"{gif}: {len(joints)} frames at {blueprint.fps:g} a second, {window.up.upper()} up, "
        f"speed {measured['speed']:.2f} m/s, lift {measured['lift']:.2f} m, bone error {measured['bone_error']:.1%}"
    )
    if request.scene is not None:
        scores = metrics.in_scene(joints, window.points[:, :3])
        print(
            f"  contact {scores['contact']:.1%} and non-collision {scores['non_collision']:.2%}, from the joints alone"
        )
    return paths


def _to_draw(window: scenes.Window, colours: list[float]) -> np.ndarray | None:
    if window.detail is None:
        return None
    black, white = colours
    xyz, features = np.hsplit(window.detail, [3])
    return np.hstack([xyz, (features - black) / (white - black)])
