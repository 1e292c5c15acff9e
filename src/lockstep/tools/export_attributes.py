"""What a run has changed in its model besides the weights, such as a temperature. An export must not drop it unsaid."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from lockstep.run import codec, manifest
from lockstep.run.reader import Run
from lockstep.run.tensors import checkpoints
from lockstep.text import listed

Changed = dict[str, dict[str, Any]]
"""The values of attributes, and of buffers that are not persistent, by their layer's name and their own."""


def of_run(run: Run, step: int | None = None) -> Changed:
    """Return those of this step's checkpoint, or else of the newest."""
    for saved_step in reversed(run.saved_steps()) if step is None else [step]:
        folder = manifest.folder_for(run.path, saved_step)
        try:
            content = manifest.read(folder)
        except (OSError, ValueError):
            continue
        saved = content["state"]["attributes"]
        if codec.tensor_entries(saved) and manifest.damage(run.checkpoint(saved_step)):
            continue
        return _decoded(saved, folder, content)
    return {}


def _decoded(saved: Any, folder: Path, content: manifest.Manifest) -> Changed:
    decoded = codec.decode(saved, lambda entry: checkpoints.Stored(folder, content).tensor(entry["key"]))
    return {
        layer: {name: value for name, value in values.items() if name.isidentifier()}
        for layer, values in decoded.items()
    }


def lines(changed: Changed) -> list[str]:
    """Return what to tell the user of a format that holds only weights."""
    names = [f"{layer}.{name}".lstrip(".") for layer, values in changed.items() for name in values]
    if not names:
        return []
    return [f"Besides the weights, the run has changed {listed(names, 3)}. The description has the last values."]


def set_each(model: nn.Module, changed: Changed) -> Iterator[tuple[str, Any]]:
    """Set the attributes one by one, and yield each name and value. The model may wrap the run's, or be part of it."""
    for layer_name, values in changed.items():
        for name, layer in model.named_modules():
            longer, shorter = sorted((f".{name}", f".{layer_name}"), key=len, reverse=True)
            if shorter != "." and not longer.endswith(shorter):
                continue
            for attribute, value in values.items():
                if hasattr(layer, attribute):
                    setattr(layer, attribute, value)
                    yield f"{layer_name}.{attribute}".lstrip("."), value
