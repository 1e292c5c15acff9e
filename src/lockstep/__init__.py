"""Train a PyTorch model on any number of processes, and get the same weights bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.version import __version__ as __version__

if TYPE_CHECKING:
    from lockstep import datasets
    from lockstep.adapters.lightning import from_lightning
    from lockstep.adapters.transformers import from_transformers
    from lockstep.cluster.launch.entry import launch
    from lockstep.compute.metrics import Weighted
    from lockstep.config import Config
    from lockstep.data.tensors import Tensors
    from lockstep.errors import InputError
    from lockstep.phase import Phase
    from lockstep.recipe import Recipe
    from lockstep.run.reader import Run
    from lockstep.trainer import Trainer
    from lockstep.training.loop import Progress

__all__ = [
    "Config",
    "InputError",
    "Phase",
    "Progress",
    "Recipe",
    "Run",
    "Tensors",
    "Trainer",
    "Weighted",
    "datasets",
    "from_lightning",
    "from_transformers",
    "launch",
]

_HOMES = {
    "Config": "config",
    "InputError": "errors",
    "Phase": "phase",
    "Progress": "training.loop",
    "Recipe": "recipe",
    "Run": "run.reader",
    "Tensors": "data.tensors",
    "Trainer": "trainer",
    "Weighted": "compute.metrics",
    "from_lightning": "adapters.lightning",
    "from_transformers": "adapters.transformers",
    "launch": "cluster.launch.entry",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `lockstep --help` does not wait for torch.
    if name == "datasets":
        return import_module("lockstep.datasets")
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"lockstep.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
