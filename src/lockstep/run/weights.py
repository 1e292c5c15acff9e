"""Files of tensors: reading them without running code, writing them, and hashing them."""

import errno
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from lockstep.errors import InputError
from lockstep.pytree import raw_bytes

Weights = dict[str, torch.Tensor]


def sha256(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}\0{tensor.dtype}\0{list(tensor.shape)}\0".encode())
        digest.update(raw_bytes(tensor.cpu()).numpy().data)
    return digest.hexdigest()


def write(path: Path, tensors: Weights) -> None:
    path.touch()  # gives the permissions that any other file gets here; safetensors' own are private
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        number = re.search(r"os error (\d+)|code: (\d+)", str(error))
        code = int(number[1] or number[2]) if number else errno.EIO
        raise OSError(code, os.strerror(code) if number else str(error)) from None
    if path.stat().st_mode != mode:
        path.chmod(mode)


def read(path: Path) -> Weights:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}. Copy or download it again.") from None
