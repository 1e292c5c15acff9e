"""A training job that the `lockstep` command can run. This module does not import torch."""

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
        """Return `defaults`. Override this where they depend on the recipe's own fields."""
        return self.defaults

    def build(self, config: Config) -> "Trainer":
        """Load the data and return `Trainer(config, recipe=self, ...)`. It runs on every rank."""
        raise NotImplementedError

    def train(self, trainer: "Trainer") -> None:
        """Run the trainer. Override this to act between steps, or to test at the end."""
        trainer.fit()
