"""Storing a model's frozen weights once, beside the checkpoints, and not in each of them."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lockstep.run import files, manifest
from lockstep.run.tensors import weights
from lockstep.run.tensors.pieces import Sources
from lockstep.run.tensors.weights import Weights

_LEAST_BYTES = 2**20


def worth_sharing(entries: Mapping[str, torch.Tensor], frozen: Collection[str]) -> Collection[str]:
    """`frozen`, if those weights are at least a quarter of the model. Otherwise nothing."""
    size = sum(entries[key].nbytes for key in frozen)
    return frozen if size >= max(_LEAST_BYTES, sum(tensor.nbytes for tensor in entries.values()) / 4) else ()


def write(
    path: Path, tensors: Sources, extra: str | None, frozen: Collection[str], digest: str | None
) -> dict[str, Any]:
    """Write weights into a checkpoint's folder. Returns the manifest's entry for the file that has the frozen ones.

    That file is named for its content, so a teacher that a script moves gets a new one.
    """
    if not frozen:
        weights.write(path, tensors, extra, None, digest)
        return {}
    shared = {key: tensors[key] for key in frozen}
    store = path.parent.parent / f"frozen-{(content := weights.sha256(shared))[:32]}.safetensors"
    if not _holds(store, content):
        with files.replacing(store) as temporary:
            weights.write(temporary, shared)
    trained = {key: tensor for key, tensor in tensors.items() if key not in shared}
    weights.write(path, trained, extra, store.name, digest)
    return {store.name: {"keys": sorted(shared), "weights_sha256": content}}


def repair(checkpoint: Path, content: manifest.Manifest, sources: Iterable[Weights]) -> list[str]:
    """Write damaged files of frozen weights again, from a source that has the same. Returns those that none has."""
    store, lost = checkpoint.parent, dict(content.get("frozen", {}))
    lost = {name: entry for name, entry in lost.items() if not _holds(store / name, entry["weights_sha256"])}
    for source in sources if lost else ():
        for name, entry in list(lost.items()):
            shared = {key: source[key] for key in entry["keys"] if key in source}
            if weights.sha256(shared) == entry["weights_sha256"]:
                with files.replacing(store / name) as temporary:
                    weights.write(temporary, shared)
                del lost[name]
    return list(lost)


def damage(checkpoint: Path, content: manifest.Manifest) -> str | None:
    return next((f"{name} is missing or damaged" for name in repair(checkpoint, content, ())), None)


def prune(run_dir: Path) -> None:
    """Remove the files that no checkpoint needs, counting those that have been set aside."""
    stores = {path.name: path for path in run_dir.glob("checkpoints/frozen-*.safetensors")}
    for path in run_dir.glob(f"checkpoints/step-*/{manifest.NAME}") if stores else ():
        with suppress(OSError, ValueError):
            for name in _needed_by(path, path.stat().st_ctime_ns):
                stores.pop(name, None)
    for path in stores.values():
        with suppress(OSError):
            os.unlink(path)


@cache
def _needed_by(manifest_file: Path, changed: int) -> tuple[str, ...]:
    """The time of change is only part of the cache's key. A run may keep thousands of checkpoints."""
    return tuple(json.loads(manifest_file.read_bytes()).get("frozen", ()))


def _holds(path: Path, content: str) -> bool:
    try:
        return weights.sha256(weights.in_pieces(path)) == content
    except (ValueError, OSError):
        return False
