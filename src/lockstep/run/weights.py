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
from lockstep.run import codec, pieces
from lockstep.run.pieces import Pieces, Sources

T = TypeVar("T")
Weights = dict[str, torch.Tensor]


def sha256(weights: Sources) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = pieces.of(weights[name])
        digest.update(f"{name}\0{tensor.dtype}\0{list(tensor.shape)}\0".encode())
        for piece in tensor.read():
            digest.update(piece.numpy().data)
    return digest.hexdigest()


def write(path: Path, tensors: Sources, extra: str | None = None, frozen: str | None = None) -> None:
    """`extra` is from `encode_extra`. `frozen` names a file, beside a checkpoint's folder, that has more weights."""
    metadata = {"lockstep": json.dumps({"extra": extra, "frozen": frozen})} if extra or frozen else {"format": "pt"}
    pieces.write(path, tensors, metadata)


def read(path: Path) -> Weights:
    """The tensors, memory-mapped."""
    return _read(path, load_file)


def in_pieces(path: Path) -> dict[str, Pieces]:
    return _read(path, pieces.read)


def _read(path: Path, reader: Callable[[Path], dict[str, T]]) -> dict[str, T]:
    try:
        frozen = notes(path).get("frozen")
        return (reader(path.absolute().parent.parent / Path(frozen).name) if frozen else {}) | reader(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}. Copy or download it again.") from None


def read_entries(path: Path) -> dict[str, Any]:
    """A whole state dict, with what a module's `get_extra_state` gave."""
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
    # NumPy, as torch would map the file as writable, which fails for one that is larger than the memory.
    with safe_open(path, "np") as file:
        return json.loads((file.metadata() or {}).get("lockstep", "{}"))


def copy(source: Path, target: Path) -> None:
    """As a file that is whole in itself."""
    if (noted := notes(source)).get("frozen"):
        write(target, in_pieces(source), noted["extra"])
    else:
        shutil.copyfile(source, target)
