"""Files of tensors: reading them without running code, writing them, and hashing them."""

import base64
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save

from lockstep.errors import InputError
from lockstep.run import codec, upgrade
from lockstep.run.tensors import pieces
from lockstep.run.tensors.pieces import Pieces, Sources

T = TypeVar("T")
Weights = dict[str, torch.Tensor]
UNSEALED = "0" * 64  # it holds the place of a hash that `seal` adds later
_DIGEST = "lockstep_sha256"


class Notes(NamedTuple):
    """What `write` puts into a file's metadata. Another program's file has none of it."""

    extra_state: str | None
    frozen_file: str | None
    digest: str | None


def sha256(weights: Sources) -> str:
    """Return the hash of each tensor's name, type, shape and bytes, in name order."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = pieces.of(weights[name])
        digest.update(f"{name}\0{tensor.dtype}\0{list(tensor.shape)}\0".encode())
        for piece in tensor.read():
            digest.update(piece.numpy().data)
    return digest.hexdigest()


def write(
    path: Path,
    tensors: Sources,
    extra_state: str | None = None,
    frozen_file: str | None = None,
    digest: str | None = None,
) -> None:
    """Write a safetensors file.

    Args:
        extra_state: What `encode_extra_state` has returned.
        frozen_file: The name of a file, beside a checkpoint's folder, that has more of the weights.
        digest: The hash of all the weights, which the file then carries. `UNSEALED` leaves room for `seal` to add it.
    """
    metadata = {"format": "pt"}
    if digest is not None:
        metadata[_DIGEST] = digest
    if extra_state or frozen_file:
        recorded = {"extra": extra_state, "frozen": frozen_file, "extra_sha256": _text_sha256(extra_state)}
        metadata["lockstep"] = json.dumps(recorded)
    pieces.write(path, tensors, metadata)


def write_entries(path: Path, entries: Mapping[str, Any]) -> str:
    """Write a whole state dict with its hash, and return that."""
    tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    digest = sha256(tensors)
    write(path, tensors, encode_extra_state(entries), digest=digest)
    return digest


def seal(path: Path) -> str:
    """Put the weights' hash into a file that was written as `UNSEALED`, and return it.

    It is a step of its own, so that training need not wait for it.
    """
    digest = sha256(in_pieces(path))
    with path.open("r+b") as file:
        file.seek(file.read(256).index(UNSEALED.encode()))
        file.write(digest.encode())
    return digest


def read(path: Path) -> Weights:
    """Return the tensors, memory-mapped."""
    return _read(path, load_file)


def in_pieces(path: Path) -> dict[str, Pieces]:
    """Return the tensors, to be read a piece at a time."""
    return _read(path, pieces.read)


def _read(path: Path, reader: Callable[[Path], dict[str, T]]) -> dict[str, T]:
    try:
        frozen_file = notes(path).frozen_file
        frozen = reader(path.absolute().parent.parent / Path(frozen_file).name) if frozen_file else {}
        return frozen | reader(path)
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}. Copy or download it again.") from None


def read_entries(path: Path) -> dict[str, Any]:
    """Return a whole state dict, with the modules' extra state. `integrity.read_checked` also checks its hash."""
    entries: dict[str, Any] = read(path)
    extra_state = notes(path).extra_state
    if extra_state:
        tree, packed = json.loads(extra_state)
        tensors = load(base64.b64decode(packed))
        entries |= codec.decode(tree, lambda entry: tensors[entry["key"]])
    return entries


def encode_extra_state(entries: Mapping[str, Any]) -> str | None:
    """Return the entries of a state dict that are not tensors, as text for a file's metadata."""
    extra_state = {key: value for key, value in entries.items() if not isinstance(value, torch.Tensor)}
    if not extra_state:
        return None
    tensors: dict[str, torch.Tensor] = {}
    tree = codec.encode(extra_state, tensors)
    packed = save({key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()})
    return json.dumps([tree, base64.b64encode(packed).decode()])


def notes(path: Path) -> Notes:
    """Return what `write` has put into a file's metadata."""
    # NumPy, as torch would map the file as writable, which fails for one that is larger than the memory.
    with safe_open(path, "np") as file:
        metadata = file.metadata() or {}
    if "lockstep" not in metadata:
        return Notes(None, None, metadata.get(_DIGEST))
    recorded = upgrade.weight_notes(json.loads(metadata["lockstep"]))
    if recorded["extra_sha256"] not in (None, _text_sha256(recorded["extra"])):
        raise ValueError("its extra state does not match its hash")
    return Notes(recorded["extra"], recorded["frozen"], metadata.get(_DIGEST))


def copy(source: Path, target: Path) -> None:
    """Copy weights into a file that needs no other. It keeps the source's hash, so damage to that still shows."""
    noted = notes(source)
    if noted.frozen_file:
        write(target, in_pieces(source), noted.extra_state, digest=noted.digest)
    else:
        shutil.copyfile(source, target)


def _text_sha256(text: str | None) -> str:
    return hashlib.sha256((text or "").encode()).hexdigest()
