"""Read a file of weights without running anything in it."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

import lockstep

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def read(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a state dict from `torch.save`, bare or inside a checkpoint."""
    loaded = _load(path)
    if isinstance(loaded, Mapping):
        loaded = next((loaded[key] for key in _WRAPPERS if isinstance(loaded.get(key), Mapping)), loaded)
    items = loaded.items() if isinstance(loaded, Mapping) else ()
    weights = {str(key): value for key, value in items if isinstance(value, Tensor)}
    if not weights:
        raise lockstep.InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    while prefix := next((prefix for prefix in _PREFIXES if all(key.startswith(prefix) for key in weights)), None):
        weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    return weights


def mismatch(weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], ignored: tuple[str, ...]) -> str | None:
    """The first difference. Spare keys count too: all of ResNet-18's are also in ResNet-34's file."""
    for key, value in wanted.items():
        if key not in weights and not key.endswith("num_batches_tracked"):
            return f"it lacks {key}"
        if key in weights and weights[key].shape != value.shape:
            return f"its {key} has shape {tuple(weights[key].shape)}, not {tuple(value.shape)}"
    spare = next((key for key in weights if key not in wanted and not key.startswith(ignored)), None)
    return spare and f"the model has no {spare}"


def _load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise lockstep.InputError(f"Cannot read {path}: {error.strerror}. Give a file of weights.") from None
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise lockstep.InputError(
            f"{path} is not a file of plain tensors, and other pickled objects could run code. "
            "Give a safetensors file, or one saved with torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:  # Each reader reports a cut file in its own way.
        cause = str(error).partition("\n")[0].partition(". ")[0] or "it ends early"
        raise lockstep.InputError(f"{path} is damaged or holds no weights ({cause}). Get a whole copy.") from None
