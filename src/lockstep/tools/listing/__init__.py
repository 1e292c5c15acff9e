"""The runs below a folder, each from a few small reads. Nothing here imports torch or changes a file."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.run import manifest
from lockstep.run.remote import download
from lockstep.run.remote.bucket import Bucket, StoreError, in_parallel
from lockstep.tools.listing.entry import Entry, read_entry
from lockstep.tools.listing.state import State
from lockstep.tools.provenance import shown

_FILLED_BY_A_RUN = ("checkpoints", "images", "tensorboard", "wandb", "mlflow")


def list_runs(folder: Path | str) -> list[Entry]:
    """Return the runs below a folder or a URL, the oldest first, so that the newest is next to the prompt."""
    found = map(read_entry, _candidates(folder, folder)) if isinstance(folder, Path) else _read_below_url(folder)
    return sorted(filter(None, found), key=lambda entry: (entry.updated, entry.path))


def differing_settings(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """Return each run's settings for which another run has another value, and its params that another run lacks."""
    no_params = dict.fromkeys(name for entry in entries for name in entry.params)
    values = defaultdict(set)
    for entry in entries:
        for name, value in (no_params | entry.settings).items():
            values[name].add(comparable(value))
    return [{name: value for name, value in entry.settings.items() if len(values[name]) > 1} for entry in entries]


def comparable(value: Any) -> Hashable:
    """Return a setting's value in a form that can be hashed, and that equals itself even if it is NaN."""
    return shown(value) if isinstance(value, list | dict) or value != value else value


def _read_below_url(url: str) -> list[Entry | None]:
    bucket = Bucket(url)
    bucket.check_exists()

    def read(run_url: str) -> Entry | None:
        try:
            copy = download.copy_of(run_url)
        except StoreError:
            raise
        except InputError as error:
            return Entry(run_url, 0.0, State("damaged", str(error)))
        return None if copy is None else read_entry(copy.folder, run_url)

    return in_parallel(read, list(download.runs_below(bucket)))


def _candidates(folder: Path, root: Path) -> Iterator[Path]:
    """Yield the folders that may be runs.

    A link may be a run, but it is not searched: it may lead in a circle, or to a data set.
    """
    try:
        with os.scandir(folder) as found:
            children = {child.name: child for child in found}
    except OSError:
        if folder == root:
            raise
        return
    is_run = "run.json" in children or (
        "checkpoints" in children and any(folder.glob(f"checkpoints/step-*/{manifest.NAME}"))
    )
    if is_run:
        yield folder
    for name, child in children.items():
        if name.startswith(".") or (is_run and name in _FILLED_BY_A_RUN):
            continue
        if child.is_dir(follow_symlinks=False):
            yield from _candidates(folder / name, root)
        elif child.is_symlink():
            with suppress(OSError):
                if (folder / name / "run.json").exists() and root.resolve() not in (folder / name).resolve().parents:
                    yield folder / name
