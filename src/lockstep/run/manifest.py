"""A checkpoint's manifest.json: what it holds, where it is, and whether the files that it lists are whole.

`Facts` is what a resume compares, and `Manifest` is the whole file. This module does not import torch.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from lockstep import locations
from lockstep.errors import InputError
from lockstep.locations import Location
from lockstep.run import files, layout, upgrade
from lockstep.run.upgrade import FORMAT

NAME = "manifest.json"


class Facts(TypedDict):
    """What a resume must have in common with its run. checkpoint/comparison.py compares two of these."""

    recipe: str | None
    """The recipe's name, without its file. None for a script."""
    settings: dict[str, Any]
    """The fields of Config that decide the bits, and the settings of the recipe and the adapter."""
    params: NotRequired[dict[str, Any]]
    """`Config.params`, without secrets. A run that has none has no entry."""
    data: dict[str, Any]
    """The length and the fingerprint of each dataset, and under "order" those of a sampler or a Mix."""
    step: NotRequired[str]
    """The phases or the batch_loss, in words. A step with one loss has no entry."""
    weights: dict[str, str]
    """The shape of each entry of the state dict, and whether it is frozen."""
    layers: str
    """A hash of the model's layers and their settings. It is only compared under the same version of torch."""
    optimizer: dict[str, Any]
    """Its class and each group's first hyperparameters. Several optimizers are listed by name."""
    state: list[str]
    """The names in the Trainer's `state`."""
    scheduler: Any
    """The schedule as it was before the first step. Several are listed by name."""
    length: int | None
    """The run's steps. A resume may change them, unless the schedule depends on them."""
    torch: str
    """The version of torch. Options that only one of two versions has are not compared."""


class Branch(TypedDict):
    """Where a run has branched from another."""

    parent: str
    """The parent's folder or URL, when the branch began."""
    parent_id: str
    step: int
    changes: list[str]
    """What the branch has changed, in words."""


class JobEntries(TypedDict):
    """The entries of a manifest that describe the job. checkpoint/identity.py fills them."""

    identity: Facts
    holdings: dict[str, dict[str, list[str]]]
    """Hashes of the lists, arrays and tables that the datasets hold. A resume compares these too."""
    step_fingerprint: Any
    """Checksums of what the step computes on these weights, or None. A resume computes them again."""
    machine: dict[str, Any]
    """The device, versions and switches that decide the bits. A change takes a resume outside the promise."""
    cwd: str | None
    """The launch's current folder. Paths in the settings may move along with it."""
    lockstep: str | None
    """The version that wrote the checkpoint."""
    config: dict[str, Any]
    conventions: dict[str, Any]
    """The rules that the run began under. data/conventions.py says what they mean."""
    defaults: dict[str, Any]
    """The defaults that have changed since the run began, as they were then."""
    higher_is_better: bool | None
    """The direction of `best_metric`, if it is known."""
    branch: Branch | None
    origin: list[int]
    """The place in the data that the batches are counted from. Only a branch moves it."""
    order: dict[str, Any]
    """The place in the data at this step."""


class StateEntries(JobEntries):
    """Those, and the entries that describe the training state. checkpoint/checkpointer.py adds them."""

    step: int
    state: dict[str, Any]
    """`TrainState.state_dict()` and the model's extra state, as run/codec.py encodes them."""
    lacks_some_state: bool
    """Whether a replay may give the optimizers state that this checkpoint does not hold."""
    aliases: dict[str, str] | None
    """The first name of each tied weight, by its other names. None if they are not known."""
    logs: dict[str, int]
    """The size of each log. A resume cuts the logs back to it."""


class Manifest(StateEntries):
    """Those, and the entries that describe the files. The file also has its own `sha256`, which `read` checks."""

    format: int
    weights_sha256: str
    files: dict[str, Any]
    """The `size` and the `sha256` of each file in the checkpoint's folder."""
    frozen: dict[str, Any]
    """The `keys` and the `weights_sha256` of each file of frozen weights beside that folder."""


def check_format(version: Any, path: Location) -> None:
    """Refuse a file that a later release has written."""
    if not isinstance(version, int) or version > FORMAT:
        raise InputError(
            f"{path} has the format version {version!r}, and this Lockstep reads up to {FORMAT}. Upgrade Lockstep."
        )


def folder_for(run_dir: Path, step: int) -> Path:
    """Return the folder of that step's checkpoint, whether or not it exists."""
    return run_dir / layout.CHECKPOINTS / f"step-{step:08}"


def location_for(run: Location, step: int) -> Location:
    """Return how the user would name that step's checkpoint."""
    return locations.join(run, folder_for(Path(), step).as_posix())


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def parse_place(place: str | Path) -> tuple[Location, int | None]:
    """Return the run and the step in `runs/a@4000`, `runs/a/checkpoints/step-00004000` or `runs/a`."""
    text = str(place)
    match = re.fullmatch(r"(.+)/checkpoints/step-(\d+)/?", text) or re.fullmatch(r"(.+)@(\d+)", text)
    if match is None or Path(text, layout.HEADER).exists():
        return locations.parse(text), None
    return locations.parse(match[1]), int(match[2])


def checkpoints(run_dir: Path) -> list[Path]:
    """Return the folders of a run's checkpoints, oldest first."""
    candidates = (run_dir / layout.CHECKPOINTS).glob("step-*")
    return sorted((path for path in candidates if re.fullmatch(r"step-\d+", path.name)), key=step_of)


def describe_file(path: Path) -> dict[str, Any]:
    """Return the file's entry for a manifest's `files`."""
    return {"size": path.stat().st_size, "sha256": files.sha256(path)}


def write(checkpoint: Path, content: Manifest) -> None:
    """Write the manifest with its checksum, and flush it to disk."""
    text = json.dumps({**content, "sha256": _checksum(content)}, allow_nan=False)
    (checkpoint / NAME).write_text(text + "\n")
    files.sync(checkpoint / NAME)


def read(checkpoint: Path) -> Manifest:
    """Return the manifest, in the current format.

    Raises:
        OSError, ValueError: It is damaged.
        InputError: A later release has written it.
    """
    content = json.loads((checkpoint / NAME).read_bytes())
    if not isinstance(content, dict):
        raise ValueError("its checksum is wrong")
    recorded = content.pop("sha256", None)
    if recorded != _checksum(content):
        raise ValueError("its checksum is wrong")
    check_format(content["format"], checkpoint)
    return cast(Manifest, upgrade.manifest(content))


def damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint, or None if every file has its size and checksum."""
    name = NAME
    try:
        content = read(checkpoint)
        for name, expected in content["files"].items():
            if Path(name).name != name:
                return f"{NAME} names a file outside the checkpoint"
            size = (checkpoint / name).stat().st_size
            if size != expected["size"]:
                return f"{name} has {size} bytes instead of {expected['size']}"
            if files.sha256(checkpoint / name) != expected["sha256"]:
                return f"{name} does not match its checksum"
    except InputError:
        raise  # it is a ValueError too, but says that the format is too new
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    except PermissionError:
        raise InputError(f"{checkpoint / name} may not be read. Give this user permission to read it.") from None
    except (OSError, ValueError) as error:
        return f"{name} cannot be read: {error}"
    return None


def _checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
