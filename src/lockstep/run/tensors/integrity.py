"""Reading a file of weights only if they are the ones that were saved."""

from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError
from lockstep.run import manifest, summary
from lockstep.run.layout import BEST, EMA, MODEL, STATE
from lockstep.run.tensors import checkpoints, frozen, weights


def read_checked(path: Path) -> dict[str, Any]:
    """Return a whole state dict, checked against the hash that the file carries and those that its folder records."""
    for _ in range(3):
        before = path.stat().st_ino
        entries = weights.read_entries(path)
        fault = _fault(path, entries)
        if fault is None:
            return entries
        if path.stat().st_ino == before:  # else a run in progress has just put newer weights in its place
            break
    raise InputError(f"{path} is damaged: {fault}. {_fix_for(path)}")


def _fault(path: Path, entries: dict[str, Any]) -> str | None:
    folder = path.parent
    if _is_in_a_checkpoint(path):
        return manifest.damage(folder) or frozen.damage(folder, manifest.read(folder))
    carried = weights.notes(path)["digest"]
    ended = (summary.read(folder) or {}) if _is_in_a_run(path) else {}
    recorded = ended.get("weights_sha256")
    if carried is None and recorded is None:
        return None  # another program has written it
    found = weights.sha256({key: value for key, value in entries.items() if isinstance(value, torch.Tensor)})
    if carried not in (None, found):
        return "its weights do not match the hash in its metadata"
    if path.name == MODEL and recorded not in (None, found):
        return "its weights do not match the hash in summary.json"
    if path.name != MODEL and carried is None and not _follows_from_checkpoint(path, ended["step"], found):
        return "its weights are not those of the run's last checkpoint"
    return None


def _follows_from_checkpoint(path: Path, step: int, found: str) -> bool:
    """For best or averaged weights that carry no hash. Without a whole checkpoint there is nothing against them."""
    checkpoint = manifest.folder_for(path.parent, step)
    if manifest.damage(checkpoint) or frozen.damage(checkpoint, manifest.read(checkpoint)):
        return True
    best = checkpoint / BEST
    if path.name == BEST and best.exists() and weights.sha256(weights.read(best)) == found:
        return True
    # A closing validation comes after the checkpoint, and may make these the best ones.
    return weights.sha256(checkpoints.Stored(checkpoint, manifest.read(checkpoint)).averaged()) == found


def _fix_for(path: Path) -> str:
    if _is_in_a_checkpoint(path):
        return "Restore it from a copy, or choose another checkpoint."
    if _is_in_a_run(path):
        return "Run the training command again, which writes it anew from the last checkpoint."
    return "Copy or download it again. If you have changed the weights on purpose, save them without that metadata."


def _is_in_a_checkpoint(path: Path) -> bool:
    return path.name in (MODEL, BEST) and all((path.parent / name).exists() for name in (manifest.NAME, STATE))


def _is_in_a_run(path: Path) -> bool:
    return path.name in (MODEL, EMA, BEST) and (path.parent / "run.json").exists()
