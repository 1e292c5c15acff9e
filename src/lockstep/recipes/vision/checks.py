"""Turn a bad setting or a path that cannot be written into a message with the fix."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import lockstep

_RULES: dict[str, Callable[[float], bool]] = {
    "above 0": lambda value: 0 < value < math.inf,
    "0 or more": lambda value: 0 <= value < math.inf,
    "from 0 up to 1": lambda value: 0 <= value < 1,
}


def require(holder: object, rule: str, *names: str) -> None:
    """Refuse any of these fields, or keys, that is set and breaks the rule."""
    for name in names:
        value = holder[name] if isinstance(holder, Mapping) else getattr(holder, name)
        if value is not None and not _RULES[rule](value):
            raise lockstep.InputError(f"--{name.replace('_', '-')} is {value}. Give a number that is {rule}.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise lockstep.InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from None
