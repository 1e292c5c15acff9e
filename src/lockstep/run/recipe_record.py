"""How a run folder records the recipe that built its trainer."""

import dataclasses
import enum
import inspect
import os
from typing import Any

from lockstep.run import secrets


def name_of(recipe: Any) -> str:
    """Return what `lockstep train` calls this recipe: a built-in name, or `file.py:Name`."""
    kind = type(recipe)
    if kind.__module__.startswith("lockstep.recipes."):
        return kind.__name__.lower()
    try:
        return f"{os.path.abspath(inspect.getfile(kind))}:{kind.__name__}"
    except (TypeError, OSError):
        return kind.__name__


def settings_of(recipe: Any) -> dict[str, Any]:
    """Return the recipe's fields as plain values, without secrets. Paths are made absolute, to hold from anywhere."""
    names = [field.name for field in dataclasses.fields(recipe) if field.init]
    return secrets.leave_out({name: _plain(getattr(recipe, name)) for name in names})


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value
