"""The files of one checkpoint: filling a new one, finding the newest whole one, and reading its tensors."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lockstep.errors import InputError
from lockstep.run import files, manifest
from lockstep.run.layout import BEST, KEEP, MODEL, STATE
from lockstep.run.manifest import Manifest, StateEntries
from lockstep.run.tensors import frozen, pieces, weights
from lockstep.run.tensors.pieces import Pieces, Sources
from lockstep.run.tensors.shards import SHARD
from lockstep.run.tensors.weights import Weights


class Payload(NamedTuple):
    """All ranks' tensors of one save, as the leader gets them."""

    weights: Sources
    state: Sources
    shards: dict[Path, Any]  # the files that ranks have written themselves, each with its entry for the manifest
    release: Callable[[], None]  # call it once the tensors have been read, as training may be waiting for that


class Draft:
    """A checkpoint that is being written, under a temporary name. `RunStore.draft` makes it.

    The weights with the `frozen_keys` go into a file that all checkpoints share.
    """

    def __init__(self, folder: Path, frozen_keys: Collection[str]) -> None:
        self.folder = folder
        self._frozen_keys = frozen_keys
        self._frozen_files: dict[str, Any] = {}
        self._shards: dict[Path, Any] = {}

    def write(self, payload: Payload, extra_state: str | None) -> None:
        """Write the weights and the state, and release them. Hashing waits for `finish`, so that training need not."""
        self._write_weights(MODEL, payload.weights, extra_state, weights.UNSEALED)
        weights.write(self.folder / STATE, payload.state)
        payload.release()
        self._shards = payload.shards

    def first_nan_weight(self, names: Iterable[str]) -> str | None:
        """Return the first of these weights that has a NaN."""
        tensors = weights.in_pieces(self.folder / MODEL)
        for name in names:
            # The sum is the quick test. Infinities of both signs fail it too, so look closer.
            if any(piece.sum().isnan() and piece.isnan().any() for piece in _float_pieces(tensors[name])):
                return name
        return None

    def first_nonfinite_optimizer_state(self) -> str | None:
        """Return the key of the first of the optimizers' tensors that is not finite."""
        for path in (self.folder / STATE, *self._shards):
            for key, tensor in pieces.read(path).items():
                if "optimizer" in key and not all(map(_is_finite, _float_pieces(tensor))):
                    return key
        return None

    def add_best(self, source: Path) -> None:
        """Copy the best weights in. Through a hard link, one fault would damage every checkpoint."""
        if self._frozen_keys:
            tensors = weights.in_pieces(source)
            notes = weights.notes(source)
            self._write_weights(BEST, tensors, notes.extra_state, notes.digest)
        else:
            shutil.copyfile(source, self.folder / BEST)

    def finish(self, entries: StateEntries, keep: bool) -> None:
        """Hash the files and flush them to the disk, move the shards in, and then write the manifest."""
        weights_sha256 = weights.seal(self.folder / MODEL)
        described = {}
        for name in (MODEL, STATE, BEST):
            path = self.folder / name
            if path.exists():
                files.sync(path)
                described[name] = manifest.describe_file(path)
        for path, entry in self._shards.items():
            path.rename(self.folder / path.name)
            described[path.name] = entry
        if keep:
            (self.folder / KEEP).touch()

        content: Manifest = {
            "format": manifest.FORMAT,
            **entries,
            "weights_sha256": weights_sha256,
            "files": described,
            "frozen": self._frozen_files,
        }
        manifest.write(self.folder, content)
        files.sync(self.folder)

    def _write_weights(self, name: str, tensors: Sources, extra_state: str | None, digest: str | None) -> None:
        self._frozen_files |= frozen.write(self.folder / name, tensors, extra_state, self._frozen_keys, digest)


def _float_pieces(tensor: Pieces) -> Iterator[torch.Tensor]:
    if tensor.dtype.is_floating_point:
        for piece in tensor.read():
            yield piece.view(tensor.dtype)


def _is_finite(piece: torch.Tensor) -> bool:
    return bool(piece.sum().isfinite() or piece.isfinite().all())  # the sum is the quick test, but it may overflow


def damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint or with its frozen weights, or None if both are whole."""
    return manifest.damage(checkpoint) or frozen.damage(checkpoint, manifest.read(checkpoint))


def newest_whole(run_dir: Path, say: Callable[[str], None], fetch: Callable[[Path], None]) -> Path | None:
    """Return the checkpoint to resume from, or None if the run has never saved. One that has is never started again.

    `fetch` is called with each checkpoint before that is read.
    """
    faults: list[str] = []
    candidates = manifest.checkpoints(run_dir)
    while candidates:
        checkpoint = candidates.pop()
        fetch(checkpoint)
        fault = manifest.damage(checkpoint) or _damage_to_frozen(checkpoint, earlier=candidates)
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
    if not earlier:
        return None
    content = manifest.read(checkpoint)
    fault = frozen.damage(checkpoint, content)
    if fault is None:
        return None
    for other in reversed(earlier):
        with suppress(OSError, ValueError):
            if manifest.read(other)["frozen"] != content["frozen"] and damage(other) is None:
                return fault
    return None


class Stored:
    """A checkpoint's tensors. The files are memory-mapped, so only what is asked for is read.

    Attributes:
        model: The model's weights.
    """

    def __init__(self, checkpoint: Path, content: Manifest) -> None:
        self.model = weights.read(checkpoint / MODEL)
        self._content = content
        shards = sorted(name for name in content["files"] if name.startswith(f"{SHARD}-"))
        self._state_files = [weights.read(checkpoint / name) for name in (STATE, *shards)]

    def averaged(self) -> Weights:
        """Return the weights, with the moving average in place of each one that has it."""
        average = {name: self.tensor(entry["key"]) for name, entry in self._content["state"]["average"].items()}
        aliases = self._content["aliases"]
        if aliases is None:
            aliases = self._find_aliases(average.keys())
        return {name: average.get(aliases.get(name, name), last).to(last.dtype) for name, last in self.model.items()}

    def state(self) -> Weights:
        """Return all tensors of the state, by their keys."""
        keys = dict.fromkeys(key for file in self._state_files for key in file)
        return {key: self.tensor(key) for key in keys}

    def tensor(self, key: str, rows: slice | None = None) -> torch.Tensor:
        """Return one tensor of the state, or some of its rows, from however many ranks have written it."""
        blocks = [file[key] for file in self._state_files if key in file]
        if rows is not None:
            first_row = 0
            for number, block in enumerate(blocks):
                blocks[number] = block[max(0, rows.start - first_row) : max(0, rows.stop - first_row)]
                first_row += len(block)
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)

    def _find_aliases(self, first_names: Collection[str]) -> dict[str, str]:
        """Return the first name of each tied weight by its other names, going by their equal values."""
        digests = {name: weights.sha256({"": tensor}) for name, tensor in self.model.items()}
        by_digest = {digests[name]: name for name in first_names}
        other_names = self.model.keys() - first_names
        return {name: by_digest[digests[name]] for name in other_names if digests[name] in by_digest}
