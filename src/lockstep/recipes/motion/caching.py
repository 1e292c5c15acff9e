"""Names for what the recipe keeps in Lockstep's cache, and the threads that build it."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from lockstep import InputError, datasets

Item = TypeVar("Item")
Result = TypeVar("Result")

_FORMAT = 4  # raise it whenever what is cached, or the way it is computed, changes
_SIZES = "sizes.json"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def cache_path(kind: str, *key: object) -> Path:
    return datasets.cache_dir() / "motion" / f"{kind}-{digest(_FORMAT, *key)[:24]}"


def build_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Build a cache entry unless it exists, and return its path.

    That is another path if the first has lost files, as to a scratch disk's cleaner.
    """

    def guarded(temporary: Path) -> None:
        try:
            make(temporary)
            if temporary.is_dir():
                (temporary / _SIZES).write_text(json.dumps(_sizes(temporary)))
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error}. Set LOCKSTEP_CACHE to a folder with room.") from None

    # Removing the damaged entry instead could remove the one that another rank has just made in its place.
    while not _is_whole(datasets.once(path, guarded)):
        path = path.with_name(f"{path.name}+")
    return path


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _SIZES}


def _is_whole(path: Path) -> bool:
    try:
        return not path.is_dir() or json.loads((path / _SIZES).read_text()).items() <= _sizes(path).items()
    except (FileNotFoundError, ValueError):
        return False


def stamps(paths: Iterable[Path]) -> str:
    """Return a digest that changes when one of the files changes, appears or goes."""

    def stamp(path: Path) -> tuple[object, ...]:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return ()
        return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return digest(*map(stamp, dict.fromkeys(paths)))


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread.

    On a CPU the thread count changes the bits, and a cache is shared by runs with any count.
    """
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def on_all_cores(work: Callable[[Item], Result], items: Sequence[Item], doing: str) -> Iterator[Result]:
    """Yield the results of `work` in order, as `map` does, with few of them held at a time.

    Long jobs report their progress.
    """
    cores = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    with ThreadPoolExecutor(cores) as pool:
        for start in range(0, len(items), 100):
            if len(items) > 500 and start % 500 == 0:
                print(f"{doing}, once: {start / len(items):.0%}", file=sys.stderr, flush=True)
            yield from pool.map(work, items[start : start + 100])
