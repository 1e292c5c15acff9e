"""Checkpoints on disk: writing one atomically, pruning, finding the newest whole one, and reading its tensors."""

import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError, RunError
from lockstep.run import files, logs, manifest
from lockstep.run.layout import BEST, KEEP, MODEL, STATE
from lockstep.run.manifest import Manifest
from lockstep.run.tensors import frozen, pieces, weights
from lockstep.run.tensors.pieces import Pieces
from lockstep.run.tensors.weights import Weights


@contextmanager
def unfinished(run_dir: Path, step: int) -> Iterator[Path]:
    """A folder to write a checkpoint's files in. Unless it is committed, it is removed."""
    folder = run_dir / "checkpoints" / f".tmp-step-{step:08}"
    try:
        with files.writing(manifest.folder_for(run_dir, step)):
            folder.mkdir(parents=True, exist_ok=True)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def commit(folder: Path, content: Any, shards: Mapping[Path, Any], constant: Collection[str], keep: bool) -> None:
    """Complete an `unfinished` folder that has the weights and the state. `content` is the manifest so far.

    The `shards` are moved in. Weights with the `constant` keys are stored once for all checkpoints.
    """
    run_dir, stores = folder.parent.parent, content["frozen"]
    if (best := run_dir / BEST).exists() and constant:
        tensors = weights.in_pieces(best)
        noted = weights.notes(best)
        stores = stores | frozen.write(folder / BEST, tensors, noted.get("extra"), constant, noted["digest"])
    elif best.exists():  # a copy: through a hard link, one fault would damage every checkpoint
        shutil.copyfile(best, folder / BEST)
    whole = weights.seal(folder / MODEL)
    written = [path for name in (MODEL, STATE, BEST) if (path := folder / name).exists()]
    for path in (*written, *(run_dir / name for name in logs.sizes(run_dir))):
        files.sync(path)
    listed = {path.name: manifest.describe_file(path) for path in written}
    for path, entry in shards.items():
        listed[path.rename(folder / path.name).name] = entry
    manifest.write(
        folder, content | {"format": manifest.FORMAT, "weights_sha256": whole, "files": listed, "frozen": stores}
    )
    if keep:
        (folder / KEEP).touch()
    files.sync(folder)
    final = manifest.folder_for(run_dir, content["step"])
    replaced = final.with_suffix(".replaced")
    if final.exists():  # no call replaces a folder in one go
        shutil.rmtree(replaced, ignore_errors=True)
        os.rename(final, replaced)
    os.rename(folder, final)
    files.sync(final.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def refuse_nan(path: Path, names: Iterable[str], step: int) -> None:
    tensors = weights.in_pieces(path)
    for name in names:
        # The sum is the quick test. Infinities of both signs fail it too, so look closer.
        if any(piece.sum().isnan() and piece.isnan().any() for piece in _floats(tensors[name])):
            raise RunError(
                f"{name} is NaN after step {step}, although the loss and the gradients were finite, so nothing was "
                "saved. Look at the optimizer's settings, such as an eps of 0, and at what else changes the weights."
            )


def infinite(paths: Iterable[Path]) -> list[str]:
    """The optimizers' tensors that are not finite. Once Adam's second moment is, that weight never moves again."""
    return [
        key
        for path in paths
        for key, tensor in pieces.read(path).items()
        if "optimizer" in key and any(not (own.sum().isfinite() or own.isfinite().all()) for own in _floats(tensor))
    ]


def _floats(tensor: Pieces) -> Iterator[torch.Tensor]:
    return (piece.view(tensor.dtype) for piece in (tensor.read() if tensor.dtype.is_floating_point else ()))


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
    found = manifest.checkpoints(run_dir)
    while found:
        checkpoint = found.pop()
        fault = manifest.damage(checkpoint) or _damage_to_frozen(checkpoint, earlier=found)
        if fault is None:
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


def _damage_to_frozen(checkpoint: Path, earlier: list[Path]) -> str | None:
    """Return what is wrong with its frozen weights, but only if an earlier checkpoint can take its place.

    Otherwise the resume repairs them, from the weights that the model function has loaded.
    """
    content = manifest.read(checkpoint)
    fault = frozen.damage(checkpoint, content) if earlier else None
    for other in reversed(earlier) if fault else ():
        with suppress(OSError, ValueError):
            theirs = manifest.read(other)
            if theirs["frozen"] != content["frozen"] and not (manifest.damage(other) or frozen.damage(other, theirs)):
                return fault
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

    def __init__(self, checkpoint: Path, content: Manifest) -> None:
        self.model, self._content = weights.read(checkpoint / MODEL), content
        names = [STATE, *sorted(name for name in content["files"] if name.startswith("shard-"))]
        self._parts = [weights.read(checkpoint / name) for name in names]

    def averaged(self) -> Weights:
        """The weights, with the moving average in place of each one that has it."""
        model = self.model
        aliases: Any = self._content["aliases"]
        average = {name: self.tensor(entry["key"]) for name, entry in self._content["state"]["average"].items()}
        if aliases is None:  # the other names of a tied weight are not listed, but their values are equal
            by_content = {weights.sha256({"": model[name]}): name for name in average}
            aliases = {
                name: by_content.get(weights.sha256({"": model[name]})) for name in model.keys() - average.keys()
            }
        return {name: average.get(aliases.get(name, name), value).to(value.dtype) for name, value in model.items()}

    def state(self) -> Weights:
        return {key: self.tensor(key) for key in dict.fromkeys(key for part in self._parts for key in part)}

    def tensor(self, key: str, rows: slice | None = None) -> torch.Tensor:
        blocks = [part[key] for part in self._parts if key in part]
        if rows is not None:
            starts = itertools.accumulate((len(block) for block in blocks), initial=0)
            blocks = [
                p[max(0, rows.start - at) : max(0, rows.stop - at)] for p, at in zip(blocks, starts, strict=False)
            ]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)
