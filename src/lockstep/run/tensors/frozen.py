"""Storing a model's frozen weights once, beside the checkpoints, and not in each of them."""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lockstep.run import files, layout, manifest, upgrade
from lockstep.run.manifest import Manifest
from lockstep.run.tensors import weights
from lockstep.run.tensors.pieces import Sources
from lockstep.run.tensors.weights import Weights

_LEAST_BYTES = 2**20


def worth_sharing(entries: Mapping[str, torch.Tensor], frozen_keys: Collection[str]) -> Collection[str]:
    """Return `frozen_keys` if those weights are at least a quarter of the model, and otherwise no keys."""
    frozen_bytes = sum(entries[key].nbytes for key in frozen_keys)
    all_bytes = sum(tensor.nbytes for tensor in entries.values())
    return frozen_keys if frozen_bytes >= max(_LEAST_BYTES, all_bytes / 4) else ()


def write(
    path: Path, tensors: Sources, extra_state: str | None, frozen_keys: Collection[str], digest: str | None
) -> dict[str, Any]:
    """Write weights into a checkpoint's folder, and the frozen ones beside it. Return the manifest's entry for those.

    Their file is named for its content, so a teacher that a script updates gets a new one.
    """
    if not frozen_keys:
        weights.write(path, tensors, extra_state, digest=digest)
        return {}
    frozen = {key: tensors[key] for key in frozen_keys}
    frozen_digest = weights.sha256(frozen)
    frozen_path = path.parent.parent / f"frozen-{frozen_digest[:32]}.safetensors"
    if not _holds(frozen_path, frozen_digest):
        _replace(frozen_path, frozen)
    trained = {key: tensor for key, tensor in tensors.items() if key not in frozen}
    weights.write(path, trained, extra_state, frozen_file=frozen_path.name, digest=digest)
    return {frozen_path.name: {"keys": sorted(frozen), "weights_sha256": frozen_digest}}


def damage(checkpoint: Path, content: Manifest) -> str | None:
    """Return what is wrong with the checkpoint's frozen weights, if anything."""
    damaged = _damaged_files(checkpoint, content)
    return f"{damaged[0].name} is missing or damaged" if damaged else None


def repair(checkpoint: Path, content: Manifest, sources: Iterable[Weights]) -> list[Path]:
    """Write damaged files again, from a source that has the same weights. Return the files that no source has."""
    damaged = _damaged_files(checkpoint, content)
    if not damaged:
        return []  # without reading a source
    for source in sources:
        for path in list(damaged):
            entry = content["frozen"][path.name]
            candidates = {key: source[key] for key in entry["keys"] if key in source}
            if weights.sha256(candidates) == entry["weights_sha256"]:
                _replace(path, candidates)
                damaged.remove(path)
    return damaged


def prune(run_dir: Path) -> None:
    """Remove the files that no checkpoint needs. A checkpoint that has been set aside still needs its own."""
    folder = run_dir / layout.CHECKPOINTS
    unused = {path.name for path in folder.glob("frozen-*.safetensors")}
    if not unused:
        return
    for path in folder.glob(f"step-*/{manifest.NAME}"):
        with suppress(OSError, ValueError):
            unused -= _needed_by(path, path.stat().st_ctime_ns)
    for name in unused:
        with suppress(OSError):
            (folder / name).unlink()


@cache
def _needed_by(manifest_file: Path, changed_at: int) -> frozenset[str]:
    """Return the files that a manifest names, even if its checksum is wrong, as the user may yet repair it.

    A run may keep thousands of checkpoints, so each is read once. `changed_at` is only part of the cache's key.
    """
    return frozenset(upgrade.frozen_files(json.loads(manifest_file.read_bytes())))


def _damaged_files(checkpoint: Path, content: Manifest) -> list[Path]:
    digests = {
        checkpoint.parent / Path(name).name: entry["weights_sha256"] for name, entry in content["frozen"].items()
    }
    return [path for path, digest in digests.items() if not _holds(path, digest)]


def _holds(path: Path, digest: str) -> bool:
    try:
        return weights.sha256(weights.in_pieces(path)) == digest
    except (ValueError, OSError):
        return False


def _replace(path: Path, tensors: Sources) -> None:
    with files.replacing(path) as temporary:
        weights.write(temporary, tensors)
