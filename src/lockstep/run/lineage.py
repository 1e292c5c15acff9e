"""Where a branch comes from. Its own files begin at the fork, and the steps before that are in its parent's."""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lockstep.errors import InputError
from lockstep.run import manifest
from lockstep.run.reader import Run, read_header


class Fork(NamedTuple):
    parent: str  # its folder, when the branch began
    parent_id: str
    step: int
    changes: list[str]


def fork_of(run: Run) -> Fork | None:
    if not (branch := read_header(run.path).get("branch")):
        return None
    with suppress(TypeError, KeyError, ValueError):
        return Fork(str(branch["parent"]), branch["parent_id"], int(branch["step"]), list(map(str, branch["changes"])))
    raise InputError(f"The entry for the branch in {run.path / 'run.json'} is not complete. Restore it from a copy.")


def start_of(run: Run) -> int:
    """The steps that were done before the run's own."""
    return fork.step if (fork := fork_of(run)) else 0


def parent_of(run: Run) -> Run | None:
    """The run that has the parent's id: where that was, or, after a move or a --fresh, beside it or the branch."""
    if (fork := fork_of(run)) is None:
        return None
    was = Path(fork.parent)
    neighbours = (found.parent for home in (run.path.resolve().parent, was.parent) for found in home.glob("*/run.json"))
    for path in itertools.chain([was], neighbours):
        with suppress(InputError, OSError):
            if read_header(path)["id"] == fork.parent_id:
                return Run(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return None


def parents_checkpoint(run: Run) -> Path | None:
    """The one that the branch began from, if the parent is at hand and still has it whole."""
    parent = parent_of(run)
    folder = parent and manifest.folder_for(parent.path, start_of(run))
    return folder if folder and manifest.damage(folder) is None else None


def ancestry(run: Run) -> list[Run]:
    """The run, its parent, and so on, as far as they are at hand."""
    runs = [run]
    while (parent := parent_of(runs[-1])) and parent.id not in [own.id for own in runs]:
        runs.append(parent)
    return runs


def owner(run: Run, step: int) -> Run | None:
    """The run that trained this step: this one or an ancestor. None if that is not at hand."""
    return next((own for own in ancestry(run) if start_of(own) < step), None)


def losses(run: Run) -> dict[int, float]:
    """The run's own losses, and those of its ancestors that lead up to them."""
    found, end = run.losses(), start_of(run)
    for ancestor in ancestry(run)[1:]:
        found = {step: loss for step, loss in ancestor.losses().items() if step <= end} | found
        end = min(end, start_of(ancestor))
    return found
