"""Checkpoints on disk: writing one atomically, pruning, finding the newest whole one, and reading its tensors."""

import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError, RunError
from lockstep.run import files, frozen, logs, manifest, weights
from lockstep.run.weights import Weights

MODEL, STATE, BEST = "model.safetensors", "state.safetensors", "best.safetensors"
KEEP = "keep"  # an empty file, in a checkpoint that is never pruned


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


def write(
    run_dir: Path,
    content: dict[str, Any],
    model: Weights,
    state: Weights,
    extra: str | None,
    constant: Collection[str],
    keep: bool,
) -> None:
    """`content` is the manifest so far. Its `files` are the shards, which are already there.

    `extra` goes with the model's weights. Those with the `constant` keys are stored once for all checkpoints.
    """
    temporary, final = unfinished(run_dir, content["step"]), manifest.folder_for(run_dir, content["step"])
    try:
        with files.writing(final):
            temporary.mkdir(parents=True, exist_ok=True)
            shared = frozen.write(temporary / MODEL, model, extra, constant)
            weights.write(temporary / STATE, state)
            if (best := run_dir / BEST).exists() and constant:
                shared |= frozen.write(temporary / BEST, weights.read(best), weights.notes(best).get("extra"), constant)
            elif best.exists():  # a copy: through a hard link, one fault would damage every checkpoint
                shutil.copyfile(best, temporary / BEST)
            written = [path for name in (MODEL, STATE, BEST) if (path := temporary / name).exists()]
            for path in (*written, *(run_dir / name for name in logs.sizes(run_dir))):
                files.sync(path)
            listed = {path.name: manifest.describe_file(path) for path in written} | content["files"]
            manifest.write(
                temporary, content | {"weights_sha256": weights.sha256(model), "files": listed, "frozen": shared}
            )
            if keep:
                (temporary / KEEP).touch()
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
                f"{name} is NaN after step {step}, although the loss and the gradients were finite, so nothing was "
                "saved. Look at the optimizer's settings, such as an eps of 0, and at what else changes the weights."
            )


def infinite(state: Weights) -> list[str]:
    """The optimizers' tensors that are not finite. Once Adam's second moment is, that weight never moves again."""
    tensors = ((key, tensor) for key, tensor in state.items() if "optimizer" in key and tensor.is_floating_point())
    return [key for key, tensor in tensors if not tensor.sum().isfinite() and not tensor.isfinite().all()]


def prune(run_dir: Path, keep: int, trusted: int | None = None) -> None:
    """Keep the newest, those that `keep_every` has written, and the newest that is not after the `trusted` step."""
    found = manifest.checkpoints(run_dir)
    spared = [path for path in found if trusted is not None and manifest.step_of(path) <= trusted][-1:]
    for old in found[:-keep]:
        if old in spared or (old / KEEP).exists():
            continue
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        doomed = old.with_name(f".tmp-old-{old.name}")
        with suppress(OSError):
            old.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)
    frozen.prune(run_dir)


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


def set_aside_after(run_dir: Path, step: int, why: str = "damaged") -> None:
    """Rename the checkpoints past a step, such as the one that a run resumes from. Their names will be needed again."""
    for checkpoint in manifest.checkpoints(run_dir):
        if manifest.step_of(checkpoint) > step:
            names = (f"{checkpoint.name}.{why}" + (f"-{n}" if n else "") for n in itertools.count())
            with files.writing(checkpoint):
                checkpoint.rename(next(path for name in names if not (path := checkpoint.with_name(name)).exists()))


class Stored:
    """A checkpoint's tensors. The files are memory-mapped, so only what is asked for is read."""

    def __init__(self, checkpoint: Path, content: dict[str, Any]) -> None:
        self.model, self._content = weights.read(checkpoint / MODEL), content
        names = [STATE, *sorted(name for name in content["files"] if name.startswith("shard-"))]
        self._parts = [weights.read(checkpoint / name) for name in names]

    def averaged(self) -> Weights:
        """The weights, with the moving average in place of each one that has it."""
        model, aliases = self.model, self._content.get("aliases")
        average = {name: self.tensor(entry["key"]) for name, entry in self._content["state"]["average"].items()}
        if aliases is None:  # the first release did not list the other names of a tied weight, but they are equal
            by_content = {weights.sha256({"": model[name]}): name for name in average}
            aliases = {
                name: by_content.get(weights.sha256({"": model[name]})) for name in model.keys() - average.keys()
            }
        return {name: average.get(aliases.get(name, name), value).to(value.dtype) for name, value in model.items()}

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
