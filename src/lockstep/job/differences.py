"""Finding where two descriptions of a job differ, such as those of two ranks or of two launches. Pure."""

from collections.abc import Iterator, Sequence
from typing import Any

from lockstep.errors import InputError
from lockstep.text import listed

# These may differ between the ranks of one job, because only the leader's count, or because they change no bit.
PER_RANK = ("run_dir", "workers", "trackers", "init_from", "branch_from", "hang_timeout")


def differences(old: Any, new: Any, path: str = "", shared: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and both values, wherever two pieces of JSON data differ.

    With `shared`, a key that only one of them has does not count.
    """
    are_equally_long = isinstance(old, list) and isinstance(new, list) and len(old) == len(new)
    if are_equally_long and any(isinstance(item, dict) for item in old):
        for number, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from differences(old_item, new_item, path if len(old) == 1 else f"{path}[{number}]", shared)
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if not shared or (key in old and key in new):
                yield from differences(old.get(key), new.get(key), f"{path} {key}".strip(), shared)
    elif old != new:
        yield path, old, new


def check_ranks(values_by_rank: Sequence[Any], hosts: Sequence[str], what: str) -> None:
    """Raise an InputError that names the first rank whose values are not the leader's."""
    for rank, values in enumerate(values_by_rank):
        found = [
            f"{name} is {show(leaders)} on rank 0 and {show(value)} there"
            for name, leaders, value in differences(values_by_rank[0], values)
        ]
        if found:
            raise InputError(
                f"Rank {rank} on {hosts[rank]} started with different {what} from rank 0: {listed(found, 4, '; ')}. "
                "Give every rank the same command, code and data, and seed any random split."
            )


def show(value: Any) -> str:
    """Return a value as a message gives it, in at most 60 characters."""
    text = "not set" if value is None else str(value)
    return text if len(text) <= 60 else text[:57] + "..."
