"""Finding checkpoints and checking that they are whole. This module does not import torch."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.run import files, upgrade
from lockstep.run.upgrade import FORMAT

NAME = "manifest.json"


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise InputError(
            f"{path} has the format version {version!r}, and this Lockstep reads up to {FORMAT}. Upgrade Lockstep."
        )


def folder_for(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def parse_place(place: str | Path) -> tuple[Path, int | None]:
    """`runs/a@4000`, `runs/a` or `runs/a/checkpoints/step-00004000` as a folder and a step."""
    text = str(place)
    found = re.fullmatch(r"(.+)/checkpoints/step-(\d+)/?", text) or re.fullmatch(r"(.+)@(\d+)", text)
    return (Path(found[1]), int(found[2])) if found and not Path(text, "run.json").exists() else (Path(text), None)


def checkpoints(run_dir: Path) -> list[Path]:
    """Oldest first."""
    found = (run_dir / "checkpoints").glob("step-*")
    return sorted((path for path in found if re.fullmatch(r"step-\d+", path.name)), key=step_of)


def describe_file(path: Path) -> dict[str, Any]:
    return {"size": path.stat().st_size, "sha256": files.sha256(path)}


def write(checkpoint: Path, content: dict[str, Any]) -> None:
    content = {"format": FORMAT, **content}
    (checkpoint / NAME).write_text(json.dumps(content | {"sha256": _checksum(content)}, allow_nan=False) + "\n")
    files.sync(checkpoint / NAME)


def read(checkpoint: Path) -> dict[str, Any]:
    """The manifest. Raises OSError or ValueError if it is damaged, and InputError if it is from a newer format."""
    content = json.loads((checkpoint / NAME).read_bytes())
    if not isinstance(content, dict) or content.pop("sha256", None) != _checksum(content):
        raise ValueError("its checksum is wrong")
    check_format(content["format"], checkpoint)
    return upgrade.manifest(content)


def damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, or None if every file has its size and checksum."""
    name = NAME
    try:
        content = read(checkpoint)
        for name, expected in content["files"].items():
            if Path(name).name != name:
                return f"{NAME} names a file outside the checkpoint"
            if (size := (checkpoint / name).stat().st_size) != expected["size"]:
                return f"{name} has {size} bytes instead of {expected['size']}"
            if files.sha256(checkpoint / name) != expected["sha256"]:
                return f"{name} does not match its checksum"
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    except PermissionError:
        raise InputError(f"{checkpoint / name} may not be read. Give this user permission to read it.") from None
    except (OSError, ValueError) as error:
        return f"{name} cannot be read: {error}"
    return None


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
