"""Lengths of time, as people write and read them."""

import math
import re

from lockstep.errors import InputError

_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


def to_seconds(value: float | str, name: str = "duration") -> float:
    """Return the seconds in a duration such as `90`, `"90s"`, `"10m"`, `"1h30m"`, `"01:30:00"` or `"2-00:00:00"`."""
    text = str(value).strip().lower()
    clock = _CLOCK.fullmatch(text)
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    elif re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif clock:
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif not _PART.sub("", text):
        seconds = sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in _PART.findall(text))
    if not 0 < seconds < math.inf:
        raise InputError(f"{name} {value!r} is not a length of time above zero. Write it like 90s, 10m or 1h30m.")
    return seconds


def describe(seconds: float) -> str:
    """Return a duration as text, such as `42s`, `3m05s` or `2h07m`."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
