"""Writing an exported safetensors file."""

from pathlib import Path
from typing import Any

from lockstep.errors import RunError
from lockstep.run.tensors import weights


def write_checked(path: Path, entries: dict[str, Any]) -> dict[str, Any]:
    """Write a weight file, and return the entries as they read back.

    A module's extra state goes into the file's metadata.
    """
    digest = weights.write_entries(path, entries)
    stored = weights.read_entries(path)
    if stored.keys() != entries.keys() or weights.sha256(weights.read(path)) != digest:
        raise RunError(f"{path.name} did not read back as it was written, so it was not kept. Check the disk.")
    return stored
