"""Turn a bad setting or a path that cannot be written into a message with the fix."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import lockstep

_RULES: dict[str, Callable[[float], bool]] = {
    "above 0": lambda value: value > 0,
    "0 or more": lambda value: value >= 0,
    "from 0 up to 1": lambda value: 0 <= value < 1,
    "above 0 and at most 2": lambda value: 0 < value <= 2,
}
# float32 ends near 1e38 at both sides, and an optimizer multiplies by a little more.
_SMALLEST = 1e-37
_LARGEST = 1e36


def require(holder: object, rule: str, *names: str) -> None:
    """Refuse any of these fields, or keys, that is set and breaks the rule, or that float32 cannot hold."""
    for name in names:
        value = holder[name] if isinstance(holder, Mapping) else getattr(holder, name)
        if value is None:
            continue
        given = f"--{name.replace('_', '-')} is {value:g}"
        if not _RULES[rule](value):
            raise lockstep.InputError(f"{given}. Give a number that is {rule}.")
        if value > _LARGEST or (value < _SMALLEST and not _RULES[rule](0)):
            usual = getattr(type(holder), name, None)
            fix = f"Give a number nearer to {usual:g}." if usual else "Give a less extreme number."
            raise lockstep.InputError(f"{given}, which is beyond what 32-bit floats can compute with. {fix}")


def require_memory(floats: float, flags: str) -> None:
    """Refuse a size that could never be allocated. The allocator's own failure would not name the flag."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if 4 * floats > memory:
        raise lockstep.InputError(
            f"{flags} would need at least {4 * floats / 1e9:.3g} GB of memory, and this machine has "
            f"{memory / 1e9:.3g} GB. Give a smaller value."
        )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise lockstep.InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from None
