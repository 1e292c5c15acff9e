"""Checkpoints on disk: writing one atomically, pruning, finding the newest whole one, and reading its tensors."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError, RunError
from lockstep.run import files, logs, manifest, weights
from lockstep.run.weights import Weights

MODEL, STATE, BEST = "model.safetensors", "state.safetensors", "best.safetensors"


def unfinished(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f".tmp-step-{step:08}"


def write_shard(run_dir: Path, step: int, rank: int, rows: Weights) -> dict[str, Any]:
    """One rank's rows of the sharded tensors. Returns its entry for the manifest."""
    path = unfinished(run_dir, step) / f"shard-{rank:05}.safetensors"
    with files.writing(manifest.folder_for(run_dir, step) / path.name):
        path.parent.mkdir(parents=True, exist_ok=True)
        weights.write(path, rows)
        files.sync(path)
        return {path.name: manifest.describe_file(path)}


def write(run_dir: Path, content: dict[str, Any], model: Weights, state: Weights) -> None:
    """`content` is the manifest so far. Its `files` are the shards, which are already there."""
    temporary, final = unfinished(run_dir, content["step"]), manifest.folder_for(run_dir, content["step"])
    try:
        with files.writing(final):
            temporary.mkdir(parents=True, exist_ok=True)
            weights.write(temporary / MODEL, model)
            weights.write(temporary / STATE, state)
            if (run_dir / BEST).exists():  # a copy: through a hard link, one fault would damage every checkpoint
                shutil.copyfile(run_dir / BEST, temporary / BEST)
            written = [path for name in (MODEL, STATE, BEST) if (path := temporary / name).exists()]
            for path in (*written, *(run_dir / name for name in logs.sizes(run_dir))):
                files.sync(path)
            listed = {path.name: manifest.describe_file(path) for path in written} | content["files"]
            manifest.write(temporary, content | {"weights_sha256": weights.sha256(model), "files": listed})
            files.sync(temporary)
            replaced = final.with_suffix(".replaced")
            if final.exists():  # no call replaces a folder in one go
                shutil.rmtree(replaced, ignore_errors=True)
                os.rename(final, replaced)
            os.rename(temporary, final)
            files.sync(final.parent)
            shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def refuse_nan(tensors: Iterable[tuple[str, torch.Tensor]], step: int) -> None:
    for name, tensor in tensors:
        # The sum is the quick test. Infinities of both signs fail it too, so look closer.
        if tensor.is_floating_point() and tensor.sum().isnan() and tensor.isnan().any():
            raise RunError(
                f"{name} is NaN after step {step}, although the loss was finite, so nothing was saved. A gradient was "
                "not finite: look for sqrt, log, pow or a division at 0 in the step, or lower the learning rate."
            )


def prune(run_dir: Path, keep: int) -> None:
    for old in manifest.checkpoints(run_dir)[:-keep]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        doomed = old.with_name(f".tmp-old-{old.name}")
        with suppress(OSError):
            old.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def newest(run_dir: Path, say: Callable[[str], None]) -> Path | None:
    """The newest whole checkpoint, or None if the run has never saved. A run that has is never started again."""
    for replaced in run_dir.glob("checkpoints/step-*.replaced"):
        with suppress(OSError):  # its replacement is there, unless a kill came between the two renames
            os.rename(replaced, replaced.with_suffix(""))
    faults: list[str] = []
    for checkpoint in reversed(manifest.checkpoints(run_dir)):
        if (fault := manifest.damage(checkpoint)) is None:
            for line in faults:
                say(f"Warning: {line}. Going back to {checkpoint.name}.")
            return checkpoint
        faults.append(f"the checkpoint {checkpoint} is damaged: {fault}")
    if faults or (run_dir / MODEL).exists():
        raise InputError(
            f"The run in {run_dir} cannot resume: {'; '.join(faults) or 'its checkpoints are gone'}. Restore one "
            "from a copy, or start again with --fresh, which moves this run aside."
        )
    return None


def set_aside_after(run_dir: Path, step: int) -> None:
    """Checkpoints past the one that a run resumed from are damaged. Their names will be needed again."""
    for checkpoint in manifest.checkpoints(run_dir):
        if manifest.step_of(checkpoint) > step:
            names = (f"{checkpoint.name}.damaged" + (f"-{n}" if n else "") for n in itertools.count())
            with files.writing(checkpoint):
                checkpoint.rename(next(path for name in names if not (path := checkpoint.with_name(name)).exists()))


class Stored:
    """A checkpoint's tensors. The files are memory-mapped, so only what is asked for is read."""

    def __init__(self, checkpoint: Path, content: dict[str, Any]) -> None:
        self.model = weights.read(checkpoint / MODEL)
        names = [STATE, *sorted(name for name in content["files"] if name.startswith("shard-"))]
        self._parts = [weights.read(checkpoint / name) for name in names]

    def state(self) -> Weights:
        return {key: self.tensor(key) for key in dict.fromkeys(key for part in self._parts for key in part)}

    def tensor(self, key: str, rows: slice | None = None) -> torch.Tensor:
        pieces = [part[key] for part in self._parts if key in part]
        if rows is not None:
            starts = itertools.accumulate((len(piece) for piece in pieces), initial=0)
            pieces = [
                p[max(0, rows.start - at) : max(0, rows.stop - at)] for p, at in zip(pieces, starts, strict=False)
            ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
