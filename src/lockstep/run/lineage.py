"""Where a branch comes from. Its own files begin at the fork, and the steps before that are in its parent's."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from lockstep import locations
from lockstep.errors import InputError
from lockstep.locations import Location
from lockstep.run import layout, manifest
from lockstep.run.reader import Checksums, Run, read_checksums, read_header
from lockstep.run.remote import download

T = TypeVar("T")


class Fork(NamedTuple):
    """Where a run has branched from its parent."""

    parent: str  # its folder or URL, when the branch began
    parent_id: str
    step: int
    changes: list[str]


def fork_of(run: Run) -> Fork | None:
    """Return where the run has branched, or None if it is no branch."""
    header = read_header(run.path)
    with suppress(TypeError, KeyError, ValueError):
        branch = header["branch"]
        if not branch:
            return None
        return Fork(str(branch["parent"]), branch["parent_id"], int(branch["step"]), list(map(str, branch["changes"])))
    raise InputError(f"The entry for the branch in {run.path / layout.HEADER} is not complete. Restore it from a copy.")


def start_of(run: Run) -> int:
    """Return the number of steps that the run's ancestors have done for it."""
    fork = fork_of(run)
    return fork.step if fork else 0


def parent_of(run: Run) -> Run | None:
    """Return the run that has the parent's id, if it can be found."""
    fork = fork_of(run)
    if fork is None:
        return None
    with suppress(InputError):  # the store that it was in cannot be reached
        for place in _places_to_look(run, locations.parse(fork.parent)):
            if isinstance(place, Path) and place.is_relative_to(Path.cwd()):
                place = place.relative_to(Path.cwd())
            with suppress(InputError, OSError):
                candidate = Run(place)
                if candidate.id == fork.parent_id:
                    return candidate
    return None


def parents_checkpoint(run: Run) -> Path | None:
    """Return the checkpoint that the branch began from, if the parent is at hand and still has it whole."""
    parent = parent_of(run)
    if parent is None:
        return None
    checkpoint = parent.checkpoint(start_of(run))
    return checkpoint if manifest.damage(checkpoint) is None else None


def ancestry(run: Run) -> list[Run]:
    """Return the run, its parent, and so on, as far as they are at hand."""
    runs = [run]
    while True:
        parent = parent_of(runs[-1])
        if parent is None or any(parent.id == earlier.id for earlier in runs):
            return runs
        runs.append(parent)


def owner(run: Run, step: int) -> Run | None:
    """Return the run that trained this step, which is this one or an ancestor. None if that is not at hand."""
    return next((ancestor for ancestor in ancestry(run) if start_of(ancestor) < step), None)


def losses(run: Run) -> dict[int, float]:
    """Return the run's losses, after those of its ancestors that lead up to them."""
    return _with_inherited(run, Run.losses)


def checksums(run: Run) -> dict[int, Checksums]:
    """Return the checksums of the run's steps, after those of its ancestors that lead up to them."""
    return _with_inherited(run, lambda each: read_checksums(each.path))


def _with_inherited(run: Run, read: Callable[[Run], dict[int, T]]) -> dict[int, T]:
    by_step = read(run)
    last_inherited = start_of(run)
    for ancestor in ancestry(run)[1:]:
        inherited = {step: value for step, value in read(ancestor).items() if step <= last_inherited}
        by_step = inherited | by_step
        last_inherited = min(last_inherited, start_of(ancestor))
    return by_step


def _places_to_look(branch: Run, recorded: Location) -> Iterator[Location]:
    """Yield where the parent was. After a move or a --fresh, it may be beside the branch or beside that place."""
    if isinstance(recorded, Path):
        yield recorded
    homes = [place.resolve().parent for place in (branch.location, recorded) if isinstance(place, Path)]
    for home in homes:
        for header in home.glob(f"*/{layout.HEADER}"):
            yield header.parent
    if isinstance(recorded, str) and locations.may_follow(recorded):
        yield recorded
        yield from itertools.takewhile(download.has_run, (f"{recorded}.old-{number}" for number in itertools.count(1)))
