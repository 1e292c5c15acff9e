"""Read a file of weights without running anything in it."""

import argparse
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import lockstep

# Where a checkpoint has several state dicts, the first of these names is the model itself.
MODEL_KEYS = ("['state_dict']", "['model_state_dict']", "['model']", "['net']", "")
_FILES_OF_A_RUN: dict[str, Any] = {"model.safetensors": "last", "ema.safetensors": "ema", "best.safetensors": "best"}
_PREFIXES = ("module.", "_orig_mod.", "model.")


def read(path: Path) -> dict[str, dict[str, Tensor]]:
    """Return each state dict in a safetensors or `torch.save` file, under its index, such as `['model']`."""
    if path.name in _FILES_OF_A_RUN and (path.parent / "run.json").exists():
        content: object = lockstep.Run(path.parent).weights(_FILES_OF_A_RUN[path.name])  # which checks their hash
    else:
        content = _load(path)
    found = dict(_state_dicts(content, ""))
    if not found:
        raise lockstep.InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    return found


def _state_dicts(content: object, index: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or "param_groups" in content:  # An optimizer's state has tensors too.
        return
    weights = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if weights:
        yield index, _without_prefixes(weights)
    for key, value in content.items():
        yield from _state_dicts(value, f"{index}[{key!r}]")


def _without_prefixes(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the prefixes that wrappers such as DDP have added to every key."""
    for prefix in _PREFIXES:
        if all(key.startswith(prefix) for key in weights):
            return _without_prefixes({key.removeprefix(prefix): value for key, value in weights.items()})
    return weights


def mismatch(weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], ignored: tuple[str, ...]) -> str | None:
    """Return the first difference. Spare keys count too: all of ResNet-18's are also in ResNet-34's file."""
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
        # Many scripts save their parsed flags beside the weights. A Namespace only holds attributes.
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise lockstep.InputError(
            f"{path} is not a file of plain tensors, and other pickled objects could run code. "
            "Give a safetensors file, or one saved with torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:  # Each reader reports a cut file in its own way.
        cause = str(error).partition("\n")[0].partition(". ")[0] or "it ends early"
        raise lockstep.InputError(f"{path} is damaged or holds no weights ({cause}). Get a whole copy.") from None
