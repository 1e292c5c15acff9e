"""Reading the weights that a new run starts from."""

from collections.abc import Mapping
from pathlib import Path

import torch

from lockstep.errors import InputError
from lockstep.run.reader import Run
from lockstep.run.weights import Weights, read


def read_any(path: Path) -> Weights:
    """Weights from a run folder (its last ones), a checkpoint, a safetensors file or a torch state dict."""
    if (path / "run.json").exists():
        return Run(path).weights("last")
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a safetensors file, a torch state dict or a run folder.")
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            return read(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        raise InputError(
            f"{path} is damaged, or holds more than tensors, and Lockstep never runs pickled code. "
            "Save only the weights: torch.save(model.state_dict(), path)."
        ) from None
    inner = ("state_dict", "model_state_dict", "model") if isinstance(content, Mapping) else ()
    for found in (content, *(content.get(key) for key in inner)):
        if isinstance(found, Mapping) and found and all(isinstance(value, torch.Tensor) for value in found.values()):
            return dict(found)
    raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
