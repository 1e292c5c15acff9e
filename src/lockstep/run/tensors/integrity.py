"""Reading a file of weights only if they are the ones that were saved."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from lockstep.errors import InputError
from lockstep.run import layout, manifest, summary
from lockstep.run.layout import BEST, EMA, MODEL, STATE
from lockstep.run.tensors import checkpoints, weights


def read_checked(path: Path) -> dict[str, Any]:
    """Return a whole state dict, checked against the hash that the file carries and those that its folder records."""
    for _ in range(3):
        inode = path.stat().st_ino
        entries = weights.read_entries(path)
        fault = _fault(path, entries)
        if fault is None:
            return entries
        if path.stat().st_ino == inode:  # else a run in progress has just put newer weights in its place
            break
    raise InputError(f"{path} is damaged: {fault}. {_fix_for(path)}")


def last_weights_file(run_dir: Path) -> Path:
    """Return the file that has the weights with which the run has ended.

    That is model.safetensors, unless the script has called transformers' `save_pretrained` on the run folder. That
    writes a file of the same name in its own layout, so the run's weights are then read where they came from.
    """
    published = run_dir / MODEL
    ended = summary.read(run_dir)
    if not ended or "weights_sha256" not in ended or not (run_dir / "config.json").exists():
        return published
    with suppress(OSError, ValueError, SafetensorError):  # whoever reads the file reports that
        if weights.notes(published).digest is None:
            for source in (manifest.folder_for(run_dir, ended["step"]) / MODEL, run_dir / BEST):
                if source.exists() and weights.notes(source).digest == ended["weights_sha256"]:
                    return source
    return published


def _fault(path: Path, entries: dict[str, Any]) -> str | None:
    """Return what is wrong with the weights that have been read from `path`, if anything."""
    if _is_in_a_checkpoint(path):
        return checkpoints.damage(path.parent)
    ended = summary.read(path.parent) if _is_in_a_run(path) else None
    hash_in_summary = ended.get("weights_sha256") if ended else None
    hash_in_file = weights.notes(path).digest
    if hash_in_file is None and hash_in_summary is None:
        return None  # another program has written it

    digest = weights.sha256({key: value for key, value in entries.items() if isinstance(value, torch.Tensor)})
    if hash_in_file not in (None, digest):
        return "its weights do not match the hash in its metadata"
    if path.name == MODEL:
        if hash_in_summary not in (None, digest):
            return "its weights do not match the hash in summary.json"
    elif hash_in_file is None and ended and not _follows_from_checkpoint(path, ended["step"], digest):
        return "its weights are not those of the run's last checkpoint"
    return None


def _follows_from_checkpoint(path: Path, step: int, digest: str) -> bool:
    """Return whether best or averaged weights that carry no hash may be those of that step's checkpoint."""
    checkpoint = manifest.folder_for(path.parent, step)
    if checkpoints.damage(checkpoint):
        return True  # there is nothing to compare them with
    best = checkpoint / BEST
    if path.name == BEST and best.exists() and weights.sha256(weights.read(best)) == digest:
        return True
    # A closing validation comes after the checkpoint, and may make its averaged weights the best ones.
    return weights.sha256(checkpoints.Stored(checkpoint, manifest.read(checkpoint)).averaged()) == digest


def _fix_for(path: Path) -> str:
    if _is_in_a_checkpoint(path):
        return "Restore it from a copy, or choose another checkpoint."
    if _is_in_a_run(path):
        return "Run the training command again, which writes it anew from the last checkpoint."
    return "Copy or download it again. If you have changed the weights on purpose, save them without that metadata."


def _is_in_a_checkpoint(path: Path) -> bool:
    return path.name in (MODEL, BEST) and all((path.parent / name).exists() for name in (manifest.NAME, STATE))


def _is_in_a_run(path: Path) -> bool:
    return path.name in (MODEL, EMA, BEST) and (path.parent / layout.HEADER).exists()
