"""Reads a command's options off a dataclass's fields or a function's parameters."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.cli.parsing.values import is_mapping, is_supported
from lockstep.config import Config, flag
from lockstep.errors import InputError

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    name: str
    kind: Any
    default: Any = REQUIRED
    positional: bool = False
    help: str = ""

    @property
    def label(self) -> str:
        """Return what the user types, or sees on the usage line."""
        return self.name.upper() if self.positional else flag(self.name)


def options_of(target: Callable[..., Any], *, skip: int = 0) -> list[Option]:
    """Return one option for each field or parameter after the first `skip`.

    Positional-only parameters are positional.
    """
    if isinstance(target, type) and dataclasses.is_dataclass(target):
        return [_from_field(target, field) for field in dataclasses.fields(target) if field.init]
    parameters = list(inspect.signature(target).parameters.values())[skip:]
    return [
        Option(
            parameter.name,
            _kind(parameter.name, parameter.annotation, parameter.default, target),
            parameter.default,
            positional=parameter.kind is parameter.POSITIONAL_ONLY,
        )
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def documented(options: list[Option], target: Callable[..., Any]) -> list[Option]:
    """Return the options with their help: the string under a field, or a line of the docstring's `Args:`."""
    import docstring_parser

    texts: dict[str, str] = {}
    owners = list(reversed(target.__mro__[:-1])) if isinstance(target, type) else [target]  # a subclass's text wins
    for owner in owners:
        try:
            parameters = docstring_parser.parse_from_object(owner).params
        except (docstring_parser.ParseError, OSError, SyntaxError, TypeError):
            continue  # Help is still worth showing for a class whose source cannot be read.
        texts |= {entry.arg_name: " ".join(entry.description.split()) for entry in parameters if entry.description}
    return [dataclasses.replace(option, help=texts.get(option.name, option.help)) for option in options]


def description_of(target: Callable[..., Any]) -> str:
    """Return the docstring, without its `Args:` section."""
    text = inspect.cleandoc(target.__doc__ or "")
    if text.startswith(f"{getattr(target, '__name__', '')}("):
        return ""  # The signature, which @dataclass puts in place of a missing docstring.
    return "\n\n".join(part for part in text.split("\n\n") if not part.startswith(("Args:", "Returns:", "Raises:")))


def _from_field(target: type, field: dataclasses.Field[Any]) -> Option:
    default = REQUIRED if field.default is dataclasses.MISSING else field.default
    if field.default_factory is not dataclasses.MISSING:
        default = field.default_factory()
    owner = next((base for base in target.__mro__ if field.name in inspect.get_annotations(base)), target)
    return Option(field.name, _kind(field.name, field.type, default, owner), default)


def _kind(name: str, annotation: Any, default: Any, owner: Any) -> Any:
    if annotation in (inspect.Parameter.empty, Any):
        annotation = str if default is None or default is REQUIRED else type(default)
    # One annotation at a time, as the others may name types that are imported only for a type checker.
    holder = types.SimpleNamespace(__annotations__={name: annotation})
    names = {**vars(typing), "Path": Path, **getattr(sys.modules.get(owner.__module__), "__dict__", {})}
    try:
        kind = typing.get_type_hints(holder, names)[name]
    except NameError:
        kind = None
    if kind is None or not (is_supported(kind) or (owner is Config and is_mapping(kind))):
        raise InputError(
            f"{name} of {owner.__qualname__} has the type {getattr(annotation, '__name__', annotation)}, which cannot "
            "be a flag. Use bool, int, float, str, Path, Literal or Enum, or a list or tuple of one of them."
        )
    return kind | None if default is None else kind
