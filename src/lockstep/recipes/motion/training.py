"""The trainer of either stage."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

import lockstep
from lockstep import InputError
from lockstep.recipes.motion import batches, lengths, representations
from lockstep.recipes.motion.blueprint import Blueprint
from lockstep.recipes.motion.caching import digest
from lockstep.recipes.motion.clips import Clips, Source
from lockstep.recipes.motion.layouts import UNREADABLE, HumanML3D, Layout
from lockstep.recipes.motion.models import step
from lockstep.recipes.motion.pipeline import Trained, check_features, check_pair
from lockstep.recipes.motion.predicted import predicted_maps
from lockstep.recipes.motion.sizes import FRAMES, SIZES
from lockstep.recipes.motion.text import CaptionVectors

if TYPE_CHECKING:
    from lockstep.recipes.motion.recipe import Motion

_TINY_WARM_UP = 100


@dataclass
class Parts:
    """What a training loop needs besides `models.step`. `notes` are lines for the user."""

    blueprint: Blueprint
    model: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    train: lockstep.Tensors
    val: lockstep.Tensors | None
    notes: list[str]


def build(recipe: "Motion", config: lockstep.Config) -> lockstep.Trainer:
    if recipe.schedule == "linear" and config.steps is None and config.epochs is None:
        raise InputError("The linear schedule needs the run's length. Give --steps, or use --schedule constant.")
    made = parts(recipe, config)
    trainer = lockstep.Trainer(
        config,
        recipe=recipe,
        model=made.model,
        optimizer=made.optimizer,
        scheduler=lambda optimizer: _scheduler(optimizer, recipe, config, len(made.train)),
        step=step,
        train=made.train,
        val=made.val,
        info=vars(made.blueprint),
    )
    for note in made.notes:
        trainer.print(note)
    return trainer


def parts(recipe: "Motion", config: lockstep.Config) -> Parts:
    settings: Any = recipe._resolved()
    map_run = Trained.open(settings.map_run) if settings.map_run else None
    source = Source.open(
        settings.data, SIZES[settings.size], settings.representation, settings.sigma, settings.up, settings.fps
    )
    if map_run:
        check_pair(map_run, vars(settings) | {"floor_only": not source.layout.has_scenes})
    mixed = map_run if settings.mix_ratio else None
    if earlier := _earlier(config):
        _check_same_maps(earlier, mixed, config)
    # HUMANISE comes with no val.txt.
    splits = ["train", *[split for split in ("val", "test") if source.has(split)][:1]]
    loaded = [source.load(split) for split in splits]
    if settings.scene_features and not loaded[0].scene_features:
        raise InputError(f"The points in {source.layout.root} have only xyz. Leave --scene-features out.")
    captions = [CaptionVectors(settings.text_encoder, clips.captions) for clips in loaded]
    if earlier:
        earlier.check_encoder(settings.text_encoder, captions[0].table[0], Path(config.run_dir))
    if map_run:
        map_run.blueprint.check_encoder(settings.text_encoder, captions[0].table[0], map_run.run.path)
    blueprint = _blueprint(settings, source, loaded[0], captions[0], mixed)
    text_statistics, statistics = captions[0].mean_and_std(), _statistics(blueprint, source, loaded[0])

    def dataset(clips: Clips, vectors: CaptionVectors) -> lockstep.Tensors:
        check_features(blueprint, clips.scene_features, f"the {clips.split} split")
        # The encoder's vectors are left out: they round differently on another kind of CPU.
        scale = [values.tolist() for values in _given_statistics(blueprint, source)]
        return batches.dataset(
            clips,
            vectors,
            stage=blueprint.stage,
            frame_multiple=source.layout.frame_multiple,
            scene_features=blueprint.scene_features,
            augment=clips.split == "train",
            rotate=blueprint.rotate and clips.split == "train",
            predicted=predicted_maps(mixed, clips, vectors, config) if mixed else None,
            mix_ratio=settings.mix_ratio,
            fingerprint=digest(clips.fingerprint, scale, blueprint.map_weights),
        )

    def model() -> nn.Module:
        made = blueprint.model()
        made.text_scale.set(*text_statistics)
        made.scale.set(*statistics)
        return made

    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        betas = (0.9, 0.99 if settings.size == "tiny" else 0.999)
        return torch.optim.AdamW(model.parameters(), settings.lr, betas, weight_decay=0, fused=True)

    train, *val = map(dataset, loaded, captions)
    notes = [clips.report() for clips in loaded]
    if splits[-1] == "test":
        notes.append("There is no val.txt, so validation uses test.txt.")
    if mixed and (mixed.run.summary or {}).get("status") != "finished":
        notes.append(f"{mixed.run.path} has not finished. If it trains on, this run cannot resume with it.")
    return Parts(blueprint, model, optimizer, train, val[0] if val else None, notes)


def _earlier(config: lockstep.Config) -> Blueprint | None:
    """That of the run which this launch resumes."""
    try:
        run = lockstep.Run(config.run_dir)
    except InputError:
        return None
    return Blueprint(**run.info) if run.recipe == "motion" and run.checkpoints() and not config.fresh else None


def _check_same_maps(earlier: Blueprint, mixed: Trained | None, config: lockstep.Config) -> None:
    """The fingerprint would refuse this resume too, but only after predicting every map, and without the cause."""
    if bool(earlier.map_weights) != bool(mixed):
        how, fix = ("with", "Give the same --map-run") if earlier.map_weights else ("without", "Leave --map-run out")
        raise InputError(
            f"The run in {config.run_dir} cannot resume: it was trained {how} predicted maps. "
            f"{fix}, or start again with --fresh."
        )
    if mixed and earlier.map_weights != mixed.weights_digest:
        raise InputError(
            f"The run in {config.run_dir} cannot resume: the map run {mixed.run.path} has other weights than those "
            "it was trained with. Give --map-run the earlier run, or start again with --fresh."
        )


def _blueprint(
    settings: "Motion", source: Source, clips: Clips, captions: CaptionVectors, mixed: Trained | None
) -> Blueprint:
    some = slice(None, None, len(clips) // 2000 + 1)
    scenes = clips.floor["points"][None] if clips.floor else clips.arrays["points"][:: len(clips) // 64 + 1]
    values: dict[str, Any] = vars(settings)
    values = values | {
        "up": source.layout.up,
        "fps": source.layout.fps,
        "text_width": captions.table.shape[1],
        "text_probe": captions.table[0, :8].tolist(),
        "scene_features": clips.scene_features if settings.scene_features else 0,
        "colours": _colours(scenes[..., 3:]),
        "floor_only": not source.layout.has_scenes,
        "side": _side(source.layout, scenes),
        "bones": clips.moments["bones"][0].tolist(),
        "frames": [int(min(length, FRAMES)) for length in (clips.lengths.min(), clips.lengths.max())],
        "length_model": lengths.fit(captions.of_clips(some), clips.lengths[some]),
        "map_weights": mixed and mixed.weights_digest,
    }
    return Blueprint(**{field.name: values[field.name] for field in fields(Blueprint)})


def _colours(features: np.ndarray) -> list[float]:
    if not features.size or features.min() < 0:
        return [-1.0, 1.0]
    return [0.0, next((white for white in (1.0, 255.0) if features.max() <= white), 65535.0)]


def _side(layout: Layout, scenes: np.ndarray) -> float:
    """The scenes that are stored with HumanML3D have no set size."""
    if isinstance(layout, HumanML3D) and layout.has_scenes:
        return round(float(np.median(np.ptp(scenes[..., [0, 2]], axis=1))), 1)
    return layout.side


def _statistics(blueprint: Blueprint, source: Source, clips: Clips) -> tuple[np.ndarray, ...]:
    if blueprint.stage == "map":
        return representations.mean_and_std(clips.moments["affordance"])
    return _given_statistics(blueprint, source) or representations.mean_and_std(
        clips.moments["motion"], blueprint.representation, blueprint.rotate
    )


def _given_statistics(blueprint: Blueprint, source: Source) -> tuple[np.ndarray, ...]:
    """HumanML3D's own Mean.npy and Std.npy, where they apply and are there."""
    paths = [source.layout.root / name for name in ("Mean.npy", "Std.npy")]
    if (blueprint.stage, blueprint.representation) != ("motion", "h3d") or not all(path.exists() for path in paths):
        return ()
    try:
        mean, std = (np.asarray(np.load(path, allow_pickle=False), np.float32).reshape(263) for path in paths)
        if np.isfinite([mean, std]).all() and (std > 0).all():
            return mean, std
    except (*UNREADABLE, TypeError):
        pass
    raise InputError(
        f"{paths[0]} and Std.npy must each hold 263 finite numbers, those of Std above 0. "
        "Move them away, and they are computed from the training clips."
    )


def _scheduler(optimizer: torch.optim.Optimizer, recipe: "Motion", config: lockstep.Config, examples: int) -> Any:
    per_epoch = max(1, examples // config.batch_size if config.drop_last else -(-examples // config.batch_size))
    total = config.steps or (config.epochs or 0) * per_epoch
    warm_up = _TINY_WARM_UP if recipe.size == "tiny" else 1
    stride = per_epoch if config.scheduler_interval == "epoch" else 1

    def factor(count: int) -> float:
        done = count * stride
        return min(1.0, (done + stride) / warm_up) * (max(0.0, 1 - done / total) if recipe.schedule == "linear" else 1)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
