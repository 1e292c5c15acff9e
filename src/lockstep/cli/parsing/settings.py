"""Merges the sources of a run's settings: the recipe's defaults, then the file, then flags."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lockstep import params
from lockstep.cli.parsing.arguments import warn
from lockstep.config import Config
from lockstep.errors import InputError, suggest

CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(Config))


def layered(defaults: Mapping[str, Any], *layers: Mapping[str, Any]) -> Config:
    """Return the config from a recipe's defaults and the user's layers, of which the last wins."""
    for name in defaults:
        if name not in CONFIG_FIELDS:
            raise InputError(
                f"The recipe's defaults set {name!r}, which is not in Config. {suggest(name, CONFIG_FIELDS)}"
            )
    values = dict(defaults)
    for layer in layers:
        if layer.get("steps") is not None or layer.get("epochs") is not None:
            values |= {"steps": None, "epochs": None}
        if "params" in layer:
            layer = {**layer, "params": params.updated(values.get("params", {}), layer["params"])}
        values |= {name: value for name, value in layer.items() if name in CONFIG_FIELDS}
    given = {name for layer in layers for name in layer}
    if "batch_size" in given and "micro_batch_size" not in given and values.get("micro_batch_size"):
        values["micro_batch_size"] = _fitted(values["micro_batch_size"], values["batch_size"])
    return Config(**values)


def warn_of_bare_seconds(limit: object) -> None:
    """Warn if a time limit has no unit. Slurm reads a bare number as minutes, and many scripts read it as hours."""
    if isinstance(limit, int | float) and limit < 60:
        warn(f"--time-limit {limit:g} means {limit:g} seconds. Give it a unit: {limit:g}s, {limit:g}m or {limit:g}h.")


def _fitted(micro: int, batch: int) -> int:
    """Return a default micro-batch size that divides the user's batch.

    It decides the bits, so it ignores the launch.
    """
    if 0 < batch < micro:
        return batch
    # Below half, BatchNorm and speed would suffer unnoticed. Config then refuses, and names sizes that work.
    return next((size for size in range(micro, (micro - 1) // 2, -1) if batch % size == 0), micro)
