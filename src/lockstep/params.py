"""`Config.params`, a script's own hyperparameters: which values they may have, and how they are typed and named."""

import enum
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lockstep.errors import InputError

_WORDS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("null", "Null", "NULL", "None", "~", ""), None),
}
_WHOLE_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,99})")  # 007 is a name, so it stays text
_FRACTION = re.compile(r"[+-]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]{1,2})")
DEEPEST = 20


def plain(params: Any) -> dict[str, Any]:
    """Return a copy that comes back from JSON as it is, or refuse a value that would not."""
    if not isinstance(params, Mapping):
        raise InputError(
            f"params is a {type(params).__name__}. Give a dict, as in params={{'width': 64}}. "
            "vars() makes one from an object's attributes."
        )
    copy: dict[str, Any] = _plain(params, "params", 0)
    for name, count in Counter(name for name, _ in flattened(copy)).items():
        if count > 1:
            raise InputError(f"params has {name} twice: as a name with a dot, and inside a dict. Keep one of them.")
    return copy


def flattened(params: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each name and value. An entry of a dict inside has a name such as `model.width`."""
    for name, value in params.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def spread(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings as people see them: with each of the params as a setting of its own.

    One whose name is taken, as `seed` is, becomes `params.seed`.
    """
    others = {name: value for name, value in settings.items() if name != "params"}
    params = settings.get("params", {})
    if not isinstance(params, Mapping):
        return dict(settings)
    taken = {"recipe", "run_dir", *others}
    return others | {f"params.{name}" if name in taken else name: value for name, value in flattened(params)}


def updated(params: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the params with some replaced or added. `model.width` changes that entry of a dict named `model`."""
    result = dict(params)
    for name, value in changes.items():
        outer, dot, inner = name.partition(".")
        if dot and name not in params and isinstance(params.get(outer), Mapping) and outer not in changes:
            result[outer] = updated(result[outer], {inner: value})
        else:
            result[name] = value
    return result


def from_text(text: str) -> Any:
    """Return the value of a word that was typed without quotes. Params have no declared types, so its look decides."""
    if text in _WORDS:
        return _WORDS[text]
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    return float(text) if _FRACTION.fullmatch(text) else text


def _plain(value: Any, name: str, depth: int) -> Any:
    if depth > DEEPEST:
        raise InputError(f"{name} is nested too deeply, or contains itself. Give plain values.")
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not math.isfinite(value):
            raise InputError(f"{name} is {value}, which JSON cannot record. Give None, or the text '{value}'.")
        return float(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str) or not key:
                raise InputError(f"{name} has the key {key!r}. Give each value a name, as text.")
        return {str(key): _plain(item, f"{name}[{key!r}]", depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [_plain(item, f"{name}[{number}]", depth + 1) for number, item in enumerate(value)]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _plain(value.tolist(), name, depth + 1)
    raise InputError(
        f"{name} is a {type(value).__name__}, which is no plain value. Give a number, text, True, False or None, "
        "or a list or dict of those. For an object, give its name or its settings."
    )
