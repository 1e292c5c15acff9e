"""How a run folder records its settings: the Config, and the recipe that built its trainer."""

import dataclasses
import enum
import inspect
import os
from typing import Any

import yaml

from lockstep import locations, params
from lockstep.config import Config
from lockstep.run import secrets


def config_of(config: Config) -> dict[str, Any]:
    """Return the config's fields as plain values, without the secrets among its params."""
    values = config.to_dict()
    return values | {"params": secrets.leave_out(values["params"])}


def as_config_file(settings: dict[str, Any]) -> str:
    """Return YAML from which `--config` reads these settings back."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as "1e-3", which PyYAML does not take for a number, but params do."""

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str) and params.from_text(data) != data:
            return self.represent_scalar("tag:yaml.org,2002:str", data, style="'")
        if isinstance(data, str) and not data.isprintable():
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')  # only this style has escapes
        return super().represent_data(data)

    def ignore_aliases(self, data: Any) -> bool:
        return True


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
        return str(value).replace(":/", "://", 1) if locations.is_url(value) else os.path.abspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value
