"""Finding where two descriptions of a job differ, such as those of two ranks or of two launches. Pure."""

from collections.abc import Iterator, Sequence
from typing import Any

from lockstep.errors import InputError
from lockstep.text import listed

# These may differ between the ranks of one job, because only the leader's count, or because they change no bit.
PER_RANK = ("run_dir", "workers", "trackers", "init_from", "branch_from", "hang_timeout")


def differences(old: Any, new: Any, path: str = "", shared: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """Where two pieces of JSON data differ. With `shared`, keys that only one of them has do not count."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and any(map(_is_table, old)):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, path if len(old) == 1 else f"{path}[{number}]", shared)
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if not shared or (key in old and key in new):
                yield from differences(old.get(key), new.get(key), f"{path} {key}".strip(), shared)
    elif old != new:
        yield path, old, new


def check_ranks(values: Sequence[Any], hosts: Sequence[str], what: str) -> None:
    for rank, own in enumerate(values):
        found = [f"{name} is {show(a)} on rank 0 and {show(b)} there" for name, a, b in differences(values[0], own)]
        if found:
            raise InputError(
                f"Rank {rank} on {hosts[rank]} started with different {what} from rank 0: {listed(found, 4, '; ')}. "
                "Give every rank the same command, code and data, and seed any random split."
            )


def _is_table(value: Any) -> bool:
    return isinstance(value, dict)


def show(value: Any) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= 60 else text[:57] + "..."
