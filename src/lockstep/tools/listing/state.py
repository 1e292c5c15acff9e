"""Whether a job is still at work on a run that has no summary."""

from typing import NamedTuple


class State(NamedTuple):
    name: str
    note: str = ""
    certain: bool = True


def without_summary(locked: bool | None, host: str | None, here: str, silent: float, hang_timeout: float) -> State:
    """Return the state of a run that has written no summary.

    `host` is the leader's, and `silent` the seconds since its last write.

    A free lock proves something only on that host, as Lustre and NFS may keep locks local to each. Elsewhere the
    time decides: a job that is stuck for `hang_timeout` ends itself, and writes a summary.
    """
    where = "" if host in (here, None) else f"on {host}"
    if locked:
        return State("running", where)
    if locked is False and not where:
        return State("killed")
    note = f"{where or 'no locks here'}, going by its last write"
    return State("running" if silent < hang_timeout else "killed", note, certain=False)
