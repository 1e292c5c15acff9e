"""Files of tensors: reading them without running code, writing them, and hashing them."""

import base64
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save, save_file

from lockstep.errors import InputError
from lockstep.pytree import raw_bytes
from lockstep.run import codec

Weights = dict[str, torch.Tensor]


def sha256(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}\0{tensor.dtype}\0{list(tensor.shape)}\0".encode())
        digest.update(raw_bytes(tensor.cpu()).numpy().data)
    return digest.hexdigest()


def write(path: Path, tensors: Weights, extra: str | None = None, frozen: str | None = None) -> None:
    """`extra` is from `encode_extra`. `frozen` names a file, beside a checkpoint's folder, that has more weights."""
    path.touch()  # gives the permissions that any other file gets here; safetensors' own are private
    mode = path.stat().st_mode
    # Only one key, as the library writes several in a random order.
    metadata = {"lockstep": json.dumps({"extra": extra, "frozen": frozen})} if extra or frozen else {"format": "pt"}
    try:
        save_file(tensors, path, metadata=metadata)
    except SafetensorError as error:
        number = re.search(r"os error (\d+)|code: (\d+)", str(error))
        code = int(number[1] or number[2]) if number else errno.EIO
        raise OSError(code, os.strerror(code) if number else str(error)) from None
    if path.stat().st_mode != mode:
        path.chmod(mode)


def read(path: Path) -> Weights:
    """The tensors, memory-mapped."""
    try:
        frozen = notes(path).get("frozen")
        return (load_file(path.absolute().parent.parent / Path(frozen).name) if frozen else {}) | load_file(path)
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
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("lockstep", "{}"))


def copy(source: Path, target: Path) -> None:
    """As a file that is whole in itself."""
    if (noted := notes(source)).get("frozen"):
        write(target, read(source), noted["extra"])
    else:
        shutil.copyfile(source, target)
