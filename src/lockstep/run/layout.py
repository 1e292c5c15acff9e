"""The names of a run folder's files, and which of a folder's files are Lockstep's. This module only reads."""

import re
from pathlib import Path

# These are replaced whole.
HEADER = "run.json"
CONFIG = "config.yaml"
LAUNCHES = "launches.jsonl"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
EMA = "ema.safetensors"
BEST = "best.safetensors"
PROFILE = "profile.json"
TOKENIZER = "tokenizer_files.zip"

# These grow. A resume cuts the `STEP_LOGS` back to its checkpoint.
METRICS = "metrics.jsonl"
LOSSES = "losses.csv"
CHECKSUMS = "step_checksums.csv"
TIMING = "timing.jsonl"
STEP_LOGS = (METRICS, LOSSES, CHECKSUMS, TIMING)
CONSOLE_LOG = "train.log"

LOCK = ".lock"
CHECKPOINTS = "checkpoints"
IMAGES = "images"

# A checkpoint has these beside its manifest, its `MODEL` and its `BEST`.
STATE = "state.safetensors"
KEEP = "keep"  # an empty file, in a checkpoint that is never pruned

OVERWRITTEN = (CONFIG, METRICS, LOSSES, CHECKSUMS, SUMMARY, MODEL, BEST, EMA, TIMING, LAUNCHES, TOKENIZER)
"""A new run would destroy another program's files of these names."""
ADDED_TO = (LOCK, CHECKPOINTS, CONSOLE_LOG, "tensorboard", "wandb", "mlflow")
"""A new run would only add to these."""


def picture_path(run_dir: Path, name: str, step: int) -> Path:
    """Return where `log_image` keeps the picture of this name and step."""
    folder = re.sub(r"[^\w.-]+", "_", name).strip(".")[:60] or "image"
    return run_dir / IMAGES / folder / f"step-{step:08}.png"


def pictures(run_dir: Path) -> list[tuple[int, Path]]:
    """Return the step and the path of each picture that `log_image` has written, in step order."""
    found = []
    for path in run_dir.glob(f"{IMAGES}/*/step-*.png"):
        match = re.fullmatch(r"step-(\d{8,})", path.stem)
        if match and not path.is_symlink():  # a link leads to someone else's file
            found.append((int(match[1]), path))
    return sorted(found)


def leftovers(run_dir: Path) -> list[Path]:
    """Return what killed writes have left behind. Names must match exactly, as the user may keep files here too."""
    replaced = "|".join(map(re.escape, (HEADER, *OVERWRITTEN)))
    found = _temporary_files(run_dir, rf"\.tmp-(\d+-({replaced})|probe-[0-9a-f]{{32}})")

    # The safetensors library writes under a random name of its own, beside our temporary file and after it.
    write_times = [path.stat().st_mtime for path in found if path.suffix == ".safetensors"]
    if write_times:
        randomly_named = _temporary_files(run_dir, r"\.tmp[A-Za-z0-9]{6}")
        found += [path for path in randomly_named if path.is_file() and path.stat().st_mtime >= min(write_times)]

    for folder in run_dir.glob(f"{IMAGES}/*"):
        found += _temporary_files(folder, r"\.tmp-\d+-step-\d{8,}\.png")

    in_checkpoints = r"\.tmp-((old-)?step-\d+|shards-\w+(-old)?|\d+-frozen-\w+\.safetensors)"
    return found + _temporary_files(run_dir / CHECKPOINTS, in_checkpoints)


def _temporary_files(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob(".tmp*") if re.fullmatch(pattern, path.name)]
