"""The trainer of either stage."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import ConcatDataset

import lockstep
from lockstep import InputError
from lockstep.datasets import Mix
from lockstep.recipes.motion import batches, leaks, lengths, points, released, representations, statistics, text
from lockstep.recipes.motion.blueprint import Blueprint, describe_data
from lockstep.recipes.motion.caching import digest
from lockstep.recipes.motion.clips import Clips, Source
from lockstep.recipes.motion.layouts import HumanML3D, Layout
from lockstep.recipes.motion.models import step
from lockstep.recipes.motion.pipeline import Trained, check_features, check_pair
from lockstep.recipes.motion.predicted import predicted_maps
from lockstep.recipes.motion.settings import Settings
from lockstep.recipes.motion.sizes import FRAMES, SIZES
from lockstep.recipes.motion.text import CaptionVectors

_TINY_WARM_UP = 100


@dataclass
class Parts:
    """What a training loop needs besides `models.step`. `notes` are lines for the user."""

    blueprint: Blueprint
    model: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    train: Any  # a lockstep.Tensors for one data folder
    val: Any
    notes: list[str]


class Split(NamedTuple):
    """One split of one data folder."""

    source: Source
    clips: Clips
    captions: CaptionVectors


def build(recipe: Settings, config: lockstep.Config) -> lockstep.Trainer:
    if recipe.schedule == "linear" and config.steps is None and config.epochs is None:
        raise InputError("The linear schedule needs the run's length. Give --steps, or use --schedule constant.")
    recipe, config = _with_checkpoint(recipe, config)
    made = parts(recipe, config)

    def scheduler(optimizer: torch.optim.Optimizer) -> Any:
        return _scheduler(optimizer, recipe, config, len(made.train))

    trainer = lockstep.Trainer(
        config,
        recipe=recipe,
        model=made.model,
        optimizer=made.optimizer,
        scheduler=None if recipe.lr == 0 else scheduler,
        step=step,
        train=made.train,
        val=made.val,
        info=vars(made.blueprint),
    )
    for note in made.notes:
        trainer.print(note)
    return trainer


def _with_checkpoint(recipe: Settings, config: lockstep.Config) -> tuple[Settings, lockstep.Config]:
    """Move an `init_from` that names one of afford-motion's checkpoints into the recipe's `weights`.

    The trainer loads only weights that have the model's own names, so the recipe takes over afford-motion's.
    """
    source = config.init_from and os.path.abspath(config.init_from)
    if source and recipe.weights:
        raise InputError("Both --weights and --init-from name weights to start from. Give one of them.")
    earlier = _earlier(config)
    is_known = recipe.mean_std or (earlier and earlier.settings.get("weights") == source)
    if source and (is_known or released.is_checkpoint(Path(source))):
        recipe = replace(recipe, weights=Path(source))
        config = replace(config, init_from=None)
    if recipe.weights:
        return released.settings_for(recipe), config
    if recipe.mean_std:
        raise InputError(
            "--mean-std is for one of afford-motion's checkpoints. Give one to --init-from, or leave it out."
        )
    if recipe.lr == 0 and not (source or earlier):
        raise InputError("lr is 0, so the run would keep random weights. Give a number above 0, or add --init-from.")
    return recipe, config


def parts(recipe: Settings, config: lockstep.Config) -> Parts:
    settings: Any = recipe._resolved()
    map_run = Trained.open(settings.map_run) if settings.map_run else None
    sources = [
        Source.open(folder, SIZES[settings.size], settings.representation, settings.sigma, settings.up, settings.fps)
        for folder in settings.folders
    ]
    if map_run:
        check_pair(map_run, vars(settings) | {"floor_only": not any(source.layout.has_scenes for source in sources)})
    mixed = map_run if settings.mix_ratio else None
    earlier_run = _earlier(config)
    earlier = Blueprint(**earlier_run.info) if earlier_run else None
    if earlier:
        _check_same_maps(earlier, mixed, config)
    if settings.check_data:
        _check_folders(sources)
    train, val = _load(settings, sources)
    probe = train[0].captions.table[0]
    if earlier:
        earlier.check_encoder(settings.text_encoder, probe, Path(config.run_dir))
    if map_run:
        map_run.blueprint.check_encoder(settings.text_encoder, probe, map_run.run.path)
    blueprint = _blueprint(settings, train, mixed)
    if settings.check_data:
        blueprint = _with_record_of_data(blueprint, train)
        _check_validation(val, blueprint, mixed)
    checkpoint = released.Checkpoint(settings, blueprint, sources[0].layout) if settings.weights else None
    if checkpoint and settings.lr == 0 and blueprint.floor_only and settings.check_data:
        raise InputError(
            f"{checkpoint.path} learnt on stored scenes, and {sources[0].layout.root} has none, so its samples would "
            "be wrong. Use afford-motion's data, which has contacts/, or leave --lr 0 out to train it on this data."
        )
    given = _given_statistics(blueprint, sources[0].layout)
    text_statistics = text.mean_and_std([split.captions.table for split in train])

    def dataset(split: Split) -> lockstep.Tensors:
        source, clips, captions = split
        check_features(blueprint, clips.scene_features, f"the {clips.split} split of {source.layout.root}")
        # The encoder's vectors are left out: they round differently on another kind of CPU.
        content: list[object] = [clips.fingerprint, [values.tolist() for values in given], blueprint.map_weights]
        if blueprint.text_tokens:
            content.append(blueprint.text_tokens)
        return batches.dataset(
            clips,
            captions,
            stage=blueprint.stage,
            frame_multiple=source.layout.frame_multiple,
            scene_features=blueprint.scene_features,
            scene_network=blueprint.has_scene_network,
            augment=clips.split == "train",
            rotate=blueprint.rotate and clips.split == "train",
            predicted=predicted_maps(mixed, clips, captions, config) if mixed else None,
            mix_ratio=settings.mix_ratio,
            fingerprint=digest(*content),
        )

    def model() -> nn.Module:
        made: Any = blueprint.model()
        if checkpoint:
            checkpoint.load_into(made)
        else:
            made.text_scale.set(*text_statistics)
            made.scale.set(*given or _statistics(blueprint, train))
        if settings.scene_network:
            released.load_scene_network(made.scene_network, settings.scene_network)
        if settings.lr == 0:
            for layer in made.modules():
                if isinstance(layer, nn.BatchNorm1d):
                    layer.momentum = 0.0  # else the running statistics would still change
        return made

    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        betas = (0.9, 0.99 if settings.size == "tiny" else 0.999)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, settings.lr, betas, weight_decay=0, fused=True)

    notes = _reports(train, val) + ([checkpoint.describe()] if checkpoint else [])
    if mixed and (mixed.run.summary or {}).get("status") != "finished":
        notes.append(f"{mixed.run.location} has not finished. If it trains on, this run cannot resume with it.")
    training, validation = ([dataset(split) for split in splits] for splits in (train, val))
    return Parts(blueprint, model, optimizer, _mixed(training), _joined(validation) if val else None, notes)


def _check_folders(sources: list[Source]) -> None:
    for source in sources:
        source.layout.check_captions()
        for split in ("val", "test"):
            leaks.check_lists(source.layout, split)


def _with_record_of_data(blueprint: Blueprint, train: list[Split]) -> Blueprint:
    """Add what `lockstep eval` checks its data against. The folder itself may have changed or gone by then."""
    layouts = [split.source.layout for split in train]
    contents = {content for split in train for content in split.clips.content_ids}
    return replace(
        blueprint,
        kinds_of_data=[describe_data(layout.has_scenes, layout.fps) for layout in layouts],
        trained_clips=" ".join(sorted(contents)),
    )


def _check_validation(val: list[Split], blueprint: Blueprint, mixed: Trained | None) -> None:
    trained = blueprint.trained_content() | (mixed.blueprint.trained_content() if mixed else set())
    for source, clips, _ in val:
        leaks.check_content(source.layout, clips.split, clips.names, clips.content_ids, trained)


def _load(settings: Settings, sources: list[Source]) -> tuple[list[Split], list[Split]]:
    """Return the training splits and the validation splits. A run that changes no weights needs none of the latter."""
    train = [(source, source.load("train")) for source in sources]
    val = []
    for source in sources:
        # HUMANISE comes with no val.txt.
        name = next(filter(source.has, ("val", "test")), None) if settings.lr != 0 else None
        if name:
            val.append((source, source.load(name)))
    for source, clips in train:
        if settings.scene_network and clips.scene_features != 3:
            raise InputError(
                f"The scene network reads xyz and colours, but the points in {source.layout.root} have "
                f"{3 + clips.scene_features} columns. Give data whose scenes have those 6."
            )
        if settings.scene_features and not clips.scene_features:
            raise InputError(f"The points in {source.layout.root} have only xyz. Leave --scene-features out.")
    splits = [
        Split(source, clips, CaptionVectors(settings.text_encoder, clips.captions, settings.text_tokens))
        for source, clips in train + val
    ]
    return splits[: len(train)], splits[len(train) :]


def _mixed(datasets: list[lockstep.Tensors]) -> Any:
    """Join the sets into one dataset. Each set's share of a step is its share of the clips."""
    return datasets[0] if len(datasets) == 1 else Mix([(dataset, len(dataset)) for dataset in datasets])


def _joined(datasets: list[lockstep.Tensors]) -> Any:
    if len(datasets) == 1:
        return datasets[0]
    joined: Any = ConcatDataset(datasets)
    joined.fingerprint = digest(*(dataset.fingerprint for dataset in datasets))
    return joined


def _reports(train: list[Split], val: list[Split]) -> list[str]:
    notes = []
    for source, clips, _ in train + val:
        folder = f"{source.layout.root.name}, " if len(train) > 1 else ""
        notes.append(folder + clips.report())
        if clips.split == "test":
            notes.append("There is no val.txt, so validation uses test.txt.")
    return notes


def _earlier(config: lockstep.Config) -> lockstep.Run | None:
    """Return the run that this launch resumes."""
    try:
        run = lockstep.Run(config.run_dir)
    except InputError:
        return None
    return run if run.recipe == "motion" and run.saved_steps() and not config.fresh else None


def _check_same_maps(earlier: Blueprint, mixed: Trained | None, config: lockstep.Config) -> None:
    """Refuse a resume whose map run has changed.

    The fingerprint would refuse this resume too, but only after predicting every map, and without the cause.
    """
    branch = f"To go on with the change, use another --run-dir with --branch-from {shlex.quote(str(config.run_dir))}"
    if bool(earlier.map_weights) != bool(mixed):
        how, fix = ("with", "Give the same --map-run") if earlier.map_weights else ("without", "Leave --map-run out")
        raise InputError(
            f"The run in {config.run_dir} cannot resume: it was trained {how} predicted maps. "
            f"{fix}, or start again with --fresh.\n{branch}"
        )
    if mixed and earlier.map_weights != mixed.weights_digest:
        raise InputError(
            f"The run in {config.run_dir} cannot resume: the map run {mixed.run.location} has other weights than those "
            f"it was trained with. Give --map-run the earlier run, or start again with --fresh.\n{branch}"
        )


def _blueprint(settings: Settings, train: list[Split], mixed: Trained | None) -> Blueprint:
    """Return the description of the model to train.

    Where the sets differ, the first gives the axes and the frame rate, and the first with scenes their form.
    """
    first = train[0]
    frames = np.concatenate([split.clips.lengths for split in train])
    furnished = next((split for split in train if split.source.layout.has_scenes), first)
    has_scenes = furnished.source.layout.has_scenes
    some = slice(None, None, len(frames) // 2000 + 1)
    values: dict[str, Any] = vars(settings)
    values = values | {
        "up": first.source.layout.up,
        "fps": first.source.layout.fps,
        "text_width": first.captions.table.shape[1],
        "text_probe": first.captions.table[0, :8].tolist(),
        "scene_features": furnished.clips.scene_features if settings.scene_features else 0,
        "has_scene_network": bool(settings.scene_network),
        "colours": furnished.clips.colours(),
        "floor_only": not has_scenes,
        "flat_scenes": has_scenes and all(points.are_flat(split.clips.some_scenes()) for split in train),
        "side": _side(furnished.source.layout, furnished.clips.some_scenes()),
        "bones": _pooled(train, "bones")[0].tolist(),
        "frames": [int(min(length, FRAMES)) for length in (frames.min(), frames.max())],
        "length_model": lengths.fit(
            np.concatenate([split.captions.of_clips(some) for split in train]),
            np.concatenate([split.clips.lengths[some] for split in train]),
        ),
        "map_weights": mixed and mixed.weights_digest,
        "kinds_of_data": None,
        "trained_clips": None,
    }
    return Blueprint(**{field.name: values[field.name] for field in fields(Blueprint)})


def _side(layout: Layout, scenes: np.ndarray) -> float:
    """Return the side of a set's square scenes, in metres.

    The scenes that are stored with HumanML3D have no set size.
    """
    if isinstance(layout, HumanML3D) and layout.has_scenes:
        return round(float(np.median(np.ptp(scenes[..., [0, 2]], axis=1))), 1)
    return layout.side


def _pooled(train: list[Split], name: str) -> np.ndarray:
    """Return one of `Clips.moments` over all sets. Maps have equally many rows, and a motion has one for each frame."""
    rows = [len(split.clips) if name == "affordance" else split.clips.lengths.sum() for split in train]
    return np.sum(
        [split.clips.moments[name] * (count / sum(rows)) for split, count in zip(train, rows, strict=True)], 0
    )


def _statistics(blueprint: Blueprint, train: list[Split]) -> tuple[np.ndarray, ...]:
    if blueprint.stage == "map":
        return representations.mean_and_std(_pooled(train, "affordance"))
    return representations.mean_and_std(_pooled(train, "motion"), blueprint.representation, blueprint.rotate)


def _given_statistics(blueprint: Blueprint, layout: Layout) -> tuple[np.ndarray, ...]:
    """Return HumanML3D's own Mean.npy and Std.npy, where they apply and are there."""
    applies = (blueprint.stage, blueprint.representation) == ("motion", "h3d")
    return statistics.of_humanml3d(layout.root) if applies else ()


def _scheduler(optimizer: torch.optim.Optimizer, recipe: Settings, config: lockstep.Config, examples: int) -> Any:
    per_epoch = max(1, examples // config.batch_size if config.drop_last else -(-examples // config.batch_size))
    total = config.steps or (config.epochs or 0) * per_epoch
    warm_up = _TINY_WARM_UP if recipe.size == "tiny" else 1
    stride = per_epoch if config.scheduler_interval == "epoch" else 1

    def factor(count: int) -> float:
        done = count * stride
        return min(1.0, (done + stride) / warm_up) * (max(0.0, 1 - done / total) if recipe.schedule == "linear" else 1)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
