"""Warn of an MLflow store that concurrent jobs can break. This module does not import MLflow, which is slow to."""

import os
import re
from pathlib import Path

_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "dvs", "panfs", "wekafs")


def warning(mounts_file: Path = Path("/proc/self/mounts")) -> str | None:
    """Return a warning if the store is SQLite on a network file system, as those often get its file locks wrong."""
    address = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"  # MLflow's default
    if not address.startswith("sqlite:///") or not mounts_file.exists():
        return None
    database = Path(address.removeprefix("sqlite:///")).resolve()
    kind = _file_system_of(database, os.fsdecode(mounts_file.read_bytes()))
    if kind not in _NETWORK_FILE_SYSTEMS:
        return None
    return (
        f"MLflow's store {database} is SQLite on a network file system ({kind}), where jobs that run at the same time "
        "can fail to write to it, or damage it. For a sweep, set MLFLOW_TRACKING_URI to an `mlflow server`."
    )


def _file_system_of(path: Path, mounts: str) -> str:
    """Return the type of the innermost mount that holds the path."""
    kinds = {}
    for line in mounts.splitlines():
        _, folder, kind, *_ = line.split(" ")
        unescaped = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), folder)  # a space is \040
        kinds[unescaped] = kind
    return next((kinds[str(folder)] for folder in path.parents if str(folder) in kinds), "")
