"""The first stage's map for each clip, made once for the second stage to train on."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lockstep
from lockstep.recipes.motion.caching import build_once, cache_path, one_thread
from lockstep.recipes.motion.clips import Clips
from lockstep.recipes.motion.diffusion import Sampler
from lockstep.recipes.motion.pipeline import Trained, check_features, inference
from lockstep.recipes.motion.text import CaptionVectors

_PIECE = 32
_SAMPLER = Sampler(ddim_steps=50)


def predicted_maps(map_run: Trained, clips: Clips, captions: CaptionVectors, config: lockstep.Config) -> np.ndarray:
    """Return the maps (clips, points, 6) that a run predicts from each clip's first caption.

    The clips are cut into fixed pieces with a seed each, so the bits do not depend on who makes which. Ranks meet only
    through the cache: one that shares it with nobody makes every piece, and a killed job keeps the pieces it made.
    """
    check_features(map_run.blueprint, clips.scene_features, f"the {clips.split} split")
    trainer = inference(map_run.model, config)
    device = torch.cuda.get_device_name(trainer.device) if trainer.device.type == "cuda" else "cpu"
    folder = cache_path("maps", clips.key, captions.key, map_run.weights_digest, device, torch.__version__)
    whole = folder / "maps.bin"
    starts = range(0, len(clips), _PIECE)

    def piece(start: int) -> Path:
        return build_once(folder / f"{start}.bin", partial(_predict, trainer.model, map_run, clips, captions, start))

    def join(path: Path) -> None:
        with path.open("wb") as file:
            for start in starts:
                file.write(piece(start).read_bytes())

    for start in starts[trainer.rank :: trainer.world_size]:
        if whole.exists():
            break
        if trainer.is_leader and start % (50 * _PIECE) == 0:
            print(f"Predicting maps for {clips.split}, once: {start / len(clips):.0%}", file=sys.stderr, flush=True)
        piece(start)
    build_once(whole, join)
    for leftover in folder.glob("[0-9]*.bin"):
        leftover.unlink(missing_ok=True)
    return np.memmap(whole, np.float16, "r", shape=clips.arrays["affordance"].shape)


def _predict(model: Any, map_run: Trained, clips: Clips, captions: CaptionVectors, start: int, path: Path) -> None:
    rows = slice(start, start + _PIECE)
    device = model.scale.mean.device
    text = torch.tensor(captions.of_clips(rows), device=device)
    xyz, neighbours = (
        torch.tensor(clips.floor[name] if clips.floor else clips.arrays[name][rows], device=device)
        for name in ("points", "neighbours")
    )
    points = xyz[..., : 3 + map_run.blueprint.scene_features].contiguous().expand(len(text), -1, -1)
    generator = torch.Generator(device).manual_seed(start)
    with one_thread():
        maps = model.eval().generate(text, points, _SAMPLER, generator, neighbours.expand(len(text), -1))
    path.write_bytes(maps.half().cpu().numpy().tobytes())
