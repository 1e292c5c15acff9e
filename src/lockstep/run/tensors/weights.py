"""Files of tensors: reading them without running code, writing them, and hashing them."""

import base64
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save

from lockstep.errors import InputError
from lockstep.run import codec
from lockstep.run.tensors import pieces
from lockstep.run.tensors.pieces import Pieces, Sources

T = TypeVar("T")
Weights = dict[str, torch.Tensor]
UNSEALED = "0" * 64
_DIGEST = "lockstep_sha256"


def sha256(weights: Sources) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = pieces.of(weights[name])
        digest.update(f"{name}\0{tensor.dtype}\0{list(tensor.shape)}\0".encode())
        for piece in tensor.read():
            digest.update(piece.numpy().data)
    return digest.hexdigest()


def write(
    path: Path, tensors: Sources, extra: str | None = None, frozen: str | None = None, digest: str | None = None
) -> None:
    """Write a safetensors file.

    Args:
        extra: What `encode_extra` has given.
        frozen: The name of a file, beside a checkpoint's folder, that has more of the weights.
        digest: The hash of all the weights, which the file then carries. `UNSEALED` leaves room for `seal` to add it.
    """
    metadata = {"format": "pt"}
    if digest is not None:
        metadata[_DIGEST] = digest
    if extra or frozen:
        metadata["lockstep"] = json.dumps({"extra": extra, "frozen": frozen, "extra_sha256": _text_sha256(extra)})
    pieces.write(path, tensors, metadata)


def write_entries(path: Path, entries: Mapping[str, Any]) -> str:
    """Write a whole state dict with its hash, and return that."""
    tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    digest = sha256(tensors)
    write(path, tensors, encode_extra(entries), None, digest)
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
    """The tensors, memory-mapped."""
    return _read(path, load_file)


def in_pieces(path: Path) -> dict[str, Pieces]:
    return _read(path, pieces.read)


def _read(path: Path, reader: Callable[[Path], dict[str, T]]) -> dict[str, T]:
    try:
        frozen = notes(path).get("frozen")
        return (reader(path.absolute().parent.parent / Path(frozen).name) if frozen else {}) | reader(path)
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}. Copy or download it again.") from None


def read_entries(path: Path) -> dict[str, Any]:
    """A whole state dict, with what a module's `get_extra_state` gave. `integrity.read_checked` also checks it."""
    entries: dict[str, Any] = read(path)
    if extra := notes(path).get("extra"):
        tree, packed = json.loads(extra)
        tensors = load(base64.b64decode(packed))
        entries |= codec.decode(tree, lambda entry: tensors[entry["key"]])
    return entries


def encode_extra(entries: Mapping[str, Any]) -> str | None:
    """The entries of a state dict that are not tensors, as text for a file's metadata."""
    extra = {key: value for key, value in entries.items() if not isinstance(value, torch.Tensor)}
    if not extra:
        return None
    tree = codec.encode(extra, tensors := dict[str, torch.Tensor]())
    packed = save({key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()})
    return json.dumps([tree, base64.b64encode(packed).decode()])


def notes(path: Path) -> dict[str, Any]:
    """Return what `write` has put into a file's metadata: its `extra`, `frozen` and `digest`, if any."""
    # NumPy, as torch would map the file as writable, which fails for one that is larger than the memory.
    with safe_open(path, "np") as file:
        metadata = file.metadata() or {}
    noted = json.loads(metadata.get("lockstep", "{}"))
    if "extra_sha256" in noted and noted["extra_sha256"] != _text_sha256(noted.get("extra")):
        raise ValueError("its extra state does not match its hash")
    return noted | {"digest": metadata.get(_DIGEST)}


def copy(source: Path, target: Path) -> None:
    """Copy it as a file that is whole in itself. It keeps the source's hash, so damage to that still shows."""
    noted = notes(source)
    if noted.get("frozen"):
        write(target, in_pieces(source), noted["extra"], digest=noted["digest"])
    else:
        shutil.copyfile(source, target)


def _text_sha256(text: str | None) -> str:
    return hashlib.sha256((text or "").encode()).hexdigest()
