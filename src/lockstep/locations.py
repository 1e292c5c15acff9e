"""Where a run is: a `Path` for a folder on a disk, and a `str` for a URL. This module only handles their text."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from lockstep.errors import InputError

Location = Path | str

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""Lockstep's extra for each protocol that it has one for."""

# One slash is enough, as a URL that has been through `Path` has lost its second one.
_URL = re.compile(r"([A-Za-z][\w+.:-]*\w):/+(.*)", re.DOTALL)
# A secret key may have slashes in it, and `host:22/run@40` is a port and a step.
_CREDENTIALS = re.compile(r"[^/]*@|[^/:]*:(?!\d+/).*@|.*\?", re.DOTALL)


def is_url(value: object) -> bool:
    return _URL.fullmatch(str(value)) is not None


def parse(value: str | os.PathLike[str], name: str = "The run") -> Location:
    """Return a URL as text without a last slash, and anything else as a path. `name` is what an error calls it."""
    text = os.fspath(value)
    match = _URL.fullmatch(text)
    if match is None:
        return Path(os.path.expanduser(text))
    protocol = match[1].lower()
    parts = [part for part in match[2].split("/") if part]
    if protocol == "file":
        return Path("/", unquote(match[2]))
    # These messages do not repeat the URL, as they may end up in a job's log.
    if _CREDENTIALS.match(match[2]):
        raise InputError(
            f"{name} is a URL with credentials or a query in it, and Lockstep records and prints its URLs. "
            "Leave them out, and give them in the environment, as with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if protocol in ("http", "https"):
        raise InputError(f"{name} is a web address. Download that first, or give a URL such as s3://bucket/runs/a.")
    if ":" in protocol or not parts or {".", ".."} & set(parts):
        raise InputError(f"{name} is not a plain URL. Give one protocol and a whole path, as in s3://bucket/runs/a.")
    return f"{protocol}://{'/'.join(parts)}"


def protocol_of(url: str) -> str:
    return url.partition("://")[0]


def may_follow(location: Location) -> bool:
    """Return whether to open a location that only a run folder names. Others' protocols could reach any host."""
    return isinstance(location, Path) or protocol_of(location) in EXTRAS


def absolute(location: Location) -> Location:
    """Return the location in a form that holds from any current folder."""
    return location.absolute() if isinstance(location, Path) else location


def resolved(location: Location) -> Location:
    """Return the location in a form that is the same however it was written."""
    return location.resolve() if isinstance(location, Path) else location


def join(location: Location, name: str) -> Location:
    """Return the location of a file or a folder inside another."""
    return location / name if isinstance(location, Path) else f"{location}/{name}"


def name_of(location: Location) -> str:
    """Return the last part of the location."""
    return Path(resolved(location)).name
