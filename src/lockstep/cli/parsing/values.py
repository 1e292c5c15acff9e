"""Turns what was typed, in a flag or a config file, into a value of a setting's type.

The setting's type decides what the text means, never the text's look: `010` is ten for a number and "010" for a
name, and `no` is false only for a switch.
"""

import enum
import math
import os
import re
import types
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from lockstep.errors import InputError, suggest

SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NOTHING = ("none", "null", "")
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")


def convert(given: Any, kind: Any, name: str) -> Any:
    """Convert `given`, which is text, a list of texts or None, to a `kind`.

    `name` is what an error calls the setting.
    """
    try:
        return _convert(given, kind)
    except ValueError:
        if given is None or given == "":
            raise InputError(f"{name} has no value. {_advice('', kind)}") from None
        shown = " ".join(map(str, given)) if isinstance(given, list) and is_sequence(kind) else given
        raise InputError(f"{name} cannot be {_shortened(repr(shown))}. {_advice(str(shown), kind)}") from None


def restore(stored: Any, kind: Any, name: str) -> Any:
    """Return a value from a run's JSON as a `kind`.

    Unlike typed text, a stored "none" or "10" is known to be a string.
    """
    if isinstance(stored, str) and str in alternatives(kind):
        return stored
    return convert(as_text(stored), kind, name)


def as_text(value: Any) -> Any:
    """Return a stored value in the form that `convert` takes."""
    if isinstance(value, tuple | list):
        return [as_text(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)


def alternatives(kind: Any) -> list[Any]:
    """Return the members of a union, or the type alone."""
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, types.UnionType):
        return [member for part in get_args(kind) for member in alternatives(part)]
    return [kind]


def is_switch(kind: Any) -> bool:
    return _without_none(kind) == [bool]


def is_sequence(kind: Any) -> bool:
    return any((get_origin(member) or member) in (list, tuple, Sequence) for member in alternatives(kind))


def is_mapping(kind: Any) -> bool:
    """Return whether this is the type of `Config.params`, which cli/parsing/params.py reads."""
    return kind == Mapping[str, Any]


def has_fixed_length(kind: Any) -> bool:
    return any(is_sequence(member) and _item_types(member)[-1] is not ... for member in alternatives(kind))


def is_supported(kind: Any) -> bool:
    return all(_is_scalar(member) or _is_flat_sequence(member) for member in alternatives(kind))


def placeholder(kind: Any) -> str:
    """Return what stands for the value on a help page."""
    members = _without_none(kind)
    if is_mapping(kind):
        return "NAME=VALUE ..."
    if is_sequence(kind):
        items = _item_types(next(filter(is_sequence, members)))
        return " ".join("..." if item is ... else placeholder(item) for item in items)
    choices = [choice for member in members for choice in _choices(member)]
    if choices:
        return "|".join(choices)
    if any(map(_is_path, members)):
        return "PATH"
    return {int: "N", float: "X", str: "TEXT"}.get(members[0], "VALUE") if len(members) == 1 else "VALUE"


def _convert(given: Any, kind: Any) -> Any:
    members = alternatives(kind)
    word = given[0] if isinstance(given, list) and len(given) == 1 else given
    if types.NoneType in members:
        is_choice = any(word in list(_choices(member)) for member in members)
        if word is None or (isinstance(word, str) and word.strip().lower() in _NOTHING and not is_choice):
            return None
    # Any text is a valid string, so strings go last.
    for member in sorted(_without_none(kind), key=lambda member: (member is str, member is float)):
        try:
            return _sequence(given, member) if is_sequence(member) else _scalar(given, member)
        except ValueError:
            continue
    raise ValueError(given)


def _sequence(given: Any, kind: Any) -> Any:
    items = _item_types(kind)
    if given is None:
        given = []
    words = given if isinstance(given, list) else [given]
    members = [member for item in items for member in alternatives(item)]
    holds_text = any(member is str or _is_path(member) for member in members)
    if not holds_text:  # so a word such as "[1, 2]" or "1,2" can be split
        words = [part for word in words for part in re.split(r"[,\s]+", str(word).strip("[]() ")) if part]
    if items[-1] is ...:
        items = items[:1] * len(words)
    values = [_convert(word, item) for word, item in zip(words, items, strict=True)]
    return values if (get_origin(kind) or kind) is list else tuple(values)


def _scalar(given: Any, kind: Any) -> Any:
    if not isinstance(given, str):
        raise ValueError(given)
    if kind is str:
        return given
    word = given.strip()
    if _is_path(kind) and word:
        return Path(os.path.expanduser(given))
    if kind is float and re.fullmatch(r"[+-]?\.?inf", word, re.IGNORECASE):
        return float(word.replace(".", ""))
    if kind in (int, float) and _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        number = Decimal(word)
        if kind is float or number == int(number):
            return kind(number)
    choices = SWITCH_WORDS if kind is bool else _choices(kind)
    for spelling in (word, word.lower()):
        if spelling in choices:
            return choices[spelling]
    raise ValueError(given)


def _advice(given: str, kind: Any) -> str:
    members = _without_none(kind)
    choices = [choice for member in members for choice in _choices(member)]
    if choices:
        return suggest(given, choices)
    if is_sequence(kind):
        return f"Give values of the form: {placeholder(kind)}"
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    wanted = " or ".join(dict.fromkeys(names.get(member, "a path") for member in members))
    has_comma = re.fullmatch(r"[\d.]+,[\d,.]+", given) and {int, float} & set(members)
    return f"Give {wanted}{', with no commas (0.001, 10000)' if has_comma else ''}."


def _choices(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is Literal:
        return {as_text(choice) or "none": choice for choice in get_args(kind)}
    if isinstance(kind, enum.EnumMeta):
        members: dict[str, Any] = dict(kind.__members__)
        return {name.lower(): member for name, member in members.items()}
    return {}


def _item_types(kind: Any) -> tuple[Any, ...]:
    items = get_args(kind)
    return items if items and get_origin(kind) is tuple else (*(items or (str,)), ...)


def _without_none(kind: Any) -> list[Any]:
    return [member for member in alternatives(kind) if member is not types.NoneType]


def _is_path(kind: Any) -> bool:
    return kind is os.PathLike or (isinstance(kind, type) and issubclass(kind, PurePath))


def _is_scalar(kind: Any) -> bool:
    return kind in (bool, int, float, str, types.NoneType) or _is_path(kind) or bool(_choices(kind))


def _is_flat_sequence(kind: Any) -> bool:
    return is_sequence(kind) and all(
        _is_scalar(member) for item in _item_types(kind) if item is not ... for member in alternatives(item)
    )


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."
