"""The end of a failed job: one rank prints the first real failure, the summary gets it, and nobody stays behind."""

import time
from dataclasses import replace

from lockstep.cluster import failures, processes, slurm
from lockstep.cluster.environment import Placement
from lockstep.cluster.failures import Failure
from lockstep.cluster.health import diagnosis
from lockstep.cluster.health.heartbeats import Heartbeats


def settle_alone(failure: Failure, placement: Placement) -> int:
    """For a rank with no others to ask. Returns the exit status."""
    if not failures.post(f"failure-{placement.rank}", failure.dumps().encode()):
        failure.record(failures.run_dir)
        failure.show(placement.size)
    return failure.status


def settle(failure: Failure, placement: Placement, heartbeats: Heartbeats) -> Failure:
    """Agree with the other ranks on the first failure, which may not be this one, and return it."""
    if failure.secondary and not placement.launcher_serves:
        time.sleep(0.3)  # if it is the leader that died, let its store finish dying
    reachable = heartbeats.refresh()
    if failure.secondary and heartbeats.first is None:
        failure = _explain(failure, placement, heartbeats, reachable)
    known = heartbeats.first
    first = known or (heartbeats.claim(failure) if reachable else None)
    if first is None:
        # With the leader gone or frozen, every other rank has the same to say.
        first, speaks = failure, not (failure.secondary or failure.frozen) or placement.rank <= 1
    else:
        speaks = known is None and first == failure
    if failures.post(f"failure-{placement.rank}", first.dumps().encode()):
        return first  # our own launcher does the rest
    if speaks:
        first.show(placement.size)
    _record(first, heartbeats, speaks)
    heartbeats.close(heartbeats.reports()[placement.rank])
    if placement.rank == 0 and not placement.launcher_serves:
        # The others must read the failure before the store goes, or each would report its own.
        heartbeats.wait_for("left", placement.size - len(first.frozen) - first.secondary, 2)
    out_of_reach = [rank for rank in first.frozen if not processes.kill(heartbeats.reports()[rank].process)]
    if out_of_reach and speaks:
        slurm.end_step()
    return first


def _explain(failure: Failure, placement: Placement, heartbeats: Heartbeats, reachable: bool) -> Failure:
    """Find the rank whose going broke this rank's connection."""
    for report in heartbeats.reports():
        if report.left is not None:
            message = diagnosis.early_exit(report)
            return replace(failure, rank=report.rank, host=report.host, message=message, status=report.left or 1)
    launcher_knows = failures.mailbox is not None and placement.size == placement.local_size
    if reachable and not launcher_knows:
        heartbeats.wait_for_failure(2)  # the dead now stand out by their silence
        reachable = heartbeats.refresh()
    others = [report for report in heartbeats.reports() if report.rank != placement.rank]
    gone = max(others, key=lambda report: report.silent) if reachable else others[0]
    message = (
        f"Lost contact with rank {gone.rank} on {gone.host}. "
        "It was killed, perhaps for want of memory, or its host or network went down."
    )
    return replace(failure, rank=gone.rank, host=gone.host, message=message)


def _record(first: Failure, heartbeats: Heartbeats, speaks: bool) -> None:
    if heartbeats.rank == 0:
        first.record(failures.run_dir)
        heartbeats.mark("recorded")
        return
    # A launcher may kill the leader as soon as any rank exits.
    leader_is_lost = first.rank == 0 and (first.secondary or first.frozen)
    if (leader_is_lost or not heartbeats.wait_for("recorded", 1, 3)) and speaks:
        first.record(heartbeats.reports()[0].run_dir)
