"""A training job that the `lockstep` command can run. This module does not import torch."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from lockstep.config import Config

if TYPE_CHECKING:
    from lockstep.trainer import Trainer


@dataclass
class Recipe:
    """A dataclass whose fields become flags, and that builds a `Trainer`.

    Example:
        @dataclass
        class Mine(lockstep.Recipe):
            width: int = 64
            defaults = {"epochs": 10, "batch_size": 64, "micro_batch_size": 16}

            def build(self, config):
                return lockstep.Trainer(config, recipe=self, model=..., optimizer=..., step=..., train=...)

    A recipe serves `lockstep eval`, `predict` and `sample` by having a method named `evaluate`, `predict` or
    `sample`. The method's first parameter takes the `Run`; the others become the command's arguments. It serves
    `lockstep export` with `export(run)`, which returns the trained module and a tuple of example inputs.
    """

    data: Path | None = None
    """Where the data is."""
    lr: float = 1e-3
    """The learning rate."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Values of `Config` fields that a config file or a flag may replace."""
    may_change: ClassVar[tuple[str, ...]] = ()
    """Fields that may differ on a resume. `data` always may, as its content is checked instead."""

    def config_defaults(self) -> Mapping[str, Any]:
        """`defaults`. Override this where they depend on the recipe's own fields."""
        return self.defaults

    def build(self, config: Config) -> "Trainer":
        """Load the data and return `Trainer(config, recipe=self, ...)`. It runs on every rank."""
        raise NotImplementedError

    def train(self, trainer: "Trainer") -> None:
        """Run the trainer. Override this to act between steps, or to test at the end."""
        trainer.fit()


def name_of(recipe: Recipe) -> str:
    """What `lockstep train` calls this recipe: a built-in name, or `file.py:Name`."""
    import inspect

    from lockstep.recipes import BUILT_IN

    kind = type(recipe)
    for name, home in BUILT_IN.items():
        if home == f"{kind.__module__}:{kind.__name__}":
            return name
    try:
        return f"{os.path.abspath(inspect.getfile(kind))}:{kind.__name__}"
    except (TypeError, OSError):
        return kind.__name__


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """The recipe's fields as plain values. Paths are absolute, so that they hold from any folder."""
    return {field.name: _plain(getattr(recipe, field.name)) for field in dataclasses.fields(recipe) if field.init}


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value
