"""The end of a failed job: one rank prints the first real failure, the summary gets it, and nobody stays behind."""

import time
from dataclasses import replace

from lockstep.cluster import failures, processes, slurm
from lockstep.cluster.environment import Placement
from lockstep.cluster.failures import Failure
from lockstep.cluster.health import diagnosis
from lockstep.cluster.health.heartbeats import Heartbeats


def settle_alone(failure: Failure, placement: Placement) -> int:
    """Report the failure of a rank that has no others to ask, and return its exit status."""
    if not failures.post(f"failure-{placement.rank}", failure.dumps().encode()):
        failure.record(failures.run_dir)
        failure.show(placement.size)
    return failure.status


def settle(failure: Failure, placement: Placement, heartbeats: Heartbeats) -> Failure:
    """Agree with the other ranks on the first failure, which may not be this one, and return it."""
    if failure.secondary and not placement.launcher_serves:
        time.sleep(0.3)  # if it is the leader that died, let its store finish dying
    store_answers = heartbeats.refresh()
    if failure.secondary and heartbeats.first_failure is None:
        failure = _explain(failure, placement, heartbeats, store_answers)
    first, prints = _choose_first(failure, placement, heartbeats, store_answers)
    # Another rank may have seen only its connection break, when this one ended the leader that it had found frozen.
    for_launcher = failure if failure.frozen and first.secondary else first
    if failures.post(f"failure-{placement.rank}", for_launcher.dumps().encode()):
        return first  # Lockstep's launcher does the rest
    if prints:
        first.show(placement.size)
    _record(first, heartbeats, prints)
    heartbeats.close(heartbeats.reports()[placement.rank])
    if placement.serves_store:
        # The others must read the failure before the store goes, or each would report a different one.
        lost_ranks = len(first.frozen) + int(first.secondary)
        heartbeats.wait_for("left", placement.size - lost_ranks, 2)
    killed = [processes.kill(heartbeats.reports()[rank].process) for rank in first.frozen]
    if prints and not all(killed):
        slurm.end_step()  # a frozen rank is on another host
    return first


def _choose_first(
    failure: Failure, placement: Placement, heartbeats: Heartbeats, store_answers: bool
) -> tuple[Failure, bool]:
    """Return the job's first failure, and whether this rank is the one to print it."""
    known = heartbeats.first_failure
    if known is not None:
        return known, False
    first = heartbeats.claim(failure) if store_answers else None
    if first is not None:
        return first, first == failure
    # With the leader gone or frozen, every other rank has the same to say, so only the next one does.
    return failure, placement.rank <= 1 or not failure.is_loss


def _explain(failure: Failure, placement: Placement, heartbeats: Heartbeats, store_answers: bool) -> Failure:
    """Turn a lost connection into a failure that names the rank which has gone."""
    for report in heartbeats.reports():
        if report.left is not None:
            message = diagnosis.early_exit(report)
            return replace(failure, rank=report.rank, host=report.host, message=message, status=report.left or 1)
    launcher_knows = failures.mailbox is not None and placement.size == placement.local_size
    if store_answers and not launcher_knows:
        heartbeats.wait_for_failure(2)  # the dead now stand out by their silence
        store_answers = heartbeats.refresh()
    others = [report for report in heartbeats.reports() if report.rank != placement.rank]
    gone = max(others, key=lambda report: report.silent) if store_answers else others[0]
    message = (
        f"Lost contact with rank {gone.rank} on {gone.host}. "
        "It was killed, perhaps for want of memory, or its host or network went down."
    )
    return replace(failure, rank=gone.rank, host=gone.host, message=message)


def _record(first: Failure, heartbeats: Heartbeats, prints: bool) -> None:
    """Have the leader put the failure into the run's summary. If it does not, the rank that prints does."""
    if heartbeats.rank == 0:
        first.record(failures.run_dir)
        heartbeats.mark("recorded")
        return
    # A launcher may kill the leader as soon as any rank exits.
    leader_is_lost = first.rank == 0 and first.is_loss
    is_recorded = not leader_is_lost and heartbeats.wait_for("recorded", 1, 3)
    if prints and not is_recorded:
        first.record(heartbeats.reports()[0].run_dir)
