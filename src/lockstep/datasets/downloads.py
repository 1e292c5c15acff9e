"""Fetch a file once for each file system, and check it."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from lockstep.datasets.cache import cannot_write, once
from lockstep.datasets.display import progress
from lockstep.errors import InputError

_TIMEOUT_SECONDS = 20
_BLOCK = 1 << 20


class _TransferError(Exception):
    """One address did not give the file."""


def download(urls: str | Sequence[str], path: str | Path, *, checksum: str) -> Path:
    """Return `path`. If it is missing, fetch it from the first of `urls` that gives the right bytes.

    `checksum` is a hashlib name and the digest, or its first digits: `"sha256:dcbb9e9d"`. If $LOCKSTEP_MIRROR is set,
    the file is fetched by its name from that address, and from nowhere else.
    """
    path = Path(path)
    sources = [urls] if isinstance(urls, str) else list(urls)
    mirror = os.environ.get("LOCKSTEP_MIRROR")
    tried = [f"{mirror.rstrip('/')}/{sources[0].rpartition('/')[2]}"] if mirror else sources

    def make(temporary: Path) -> None:
        failures = []
        for url in tried:
            try:
                return _fetch(url, temporary, checksum)
            except _TransferError as error:
                failures.append(f"  {url}: {error}\n")
            except OSError as error:
                raise cannot_write(path, error) from None
        raise InputError(
            f"Could not download {path.name}:\n{''.join(failures)}"
            f"On a machine with a network, fetch {sources[0]} and copy it to {path}."
        )

    return once(path, make)


def _fetch(url: str, path: Path, checksum: str) -> None:
    algorithm, _, expected = checksum.partition(":")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    try:
        response = urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _TransferError(error) from None
    length = response.headers.get("Content-Length", "")
    total = int(length) if length.isdecimal() else None
    with response, path.open("wb") as file, progress(f"Downloading {url}", total) as advance:
        for block in iter(lambda: _receive(response), b""):
            file.write(block)
            digest.update(block)
            advance(len(block))
    if not digest.hexdigest().startswith(expected.lower()):
        raise _TransferError(f"its {algorithm} checksum is {digest.hexdigest()}, not {expected}")


def _receive(response: http.client.HTTPResponse) -> bytes:
    # A broken connection and a full disk are both OSErrors, but they have different fixes.
    try:
        return response.read(_BLOCK)
    except (OSError, http.client.HTTPException) as error:
        raise _TransferError(error) from None
