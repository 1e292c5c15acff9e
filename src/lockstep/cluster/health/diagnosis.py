"""Decide from the ranks' reports who hangs, who is gone and who is slow. Pure, and free of torch."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.cluster.failures import Failure
from lockstep.text import listed

LONG_SILENCE = 30.0
"""A save or a library's start-up may keep the interpreter from reporting for some seconds."""


@dataclass(frozen=True)
class Report:
    """What a rank says about itself, about once a second."""

    rank: int
    host: str
    process: str = ""
    """Identifies the process to others on its machine."""
    tick: int = 0
    step: int = 0
    beats: int = 0
    busy: float = 0.0
    idle: float = 0.0
    """Seconds since it last made progress."""
    watched: bool = False
    patient: str = ""
    place: str = ""
    """Known only once the rank has stood still for a moment."""
    source: str = ""
    waiting: bool = False
    in_user_code: bool = False
    outside: bool = False
    """In the body of a steps() loop, or after a break from it."""
    left: int | None = None
    """Its exit status, once its main function is over."""
    run_dir: str | None = None
    silent: float = 0.0
    """Seconds for which the reader has seen no newer report."""


def find_hang(reports: Sequence[Report], reader: int, timeout: float, unanswered: float = 0.0) -> Failure | None:
    """The failure to report if no rank has made progress for `timeout`. The store has been silent for `unanswered`."""
    own, present = reports[reader], [report for report in reports if report.left is None]
    if not (own.watched or own.waiting) or any(report.idle + report.silent <= timeout for report in present):
        return None
    late = 1.5 + len(reports) / 32  # large jobs read each other's reports less often
    if silent := [report for report in present if report.silent > late]:
        if unanswered > late:
            # With no store every rank looks silent. The fault lies with the leader's host, which runs it.
            silent = [report for report in silent if report.rank == 0] or silent
        expected = own.watched and not any(report.patient for report in silent)
        limit = max(timeout, 2 * late if expected else LONG_SILENCE)
        return _frozen(silent, reports) if max(report.silent for report in silent) > limit else None
    if not own.watched or all(report.patient for report in present):
        return None
    culprit = behind(reports)
    lines = [f"No rank has made progress for {timeout:g} s. {describe(culprit)}", *_others(reports, [culprit])]
    lines.append("If this work rightly takes so long, raise --hang-timeout.")
    if culprit.outside and culprit.watched:
        lines.append("If that line comes after a break, the script still holds its steps() loop. Use trainer.stop().")
    return Failure(culprit.rank, culprit.host, "\n".join(lines))


def behind(reports: Sequence[Report]) -> Report:
    """The rank that the others wait for."""
    return min(reports, key=lambda r: (r.left is None, r.waiting, not r.in_user_code, r.step, r.beats))


def describe(report: Report) -> str:
    if report.left is not None:
        return early_exit(report)
    source = f":\n    {report.source}" if report.source else "."
    return f"Rank {report.rank} on {report.host} is behind, after step {report.step}{at(report)}{source}"


def early_exit(report: Report) -> str:
    how = f"exited with status {report.left}" if report.left else "returned from its main function"
    return (
        f"Rank {report.rank} on {report.host} {how} while other ranks still needed it. "
        "All ranks must make the same Trainer calls."
    )


def at(report: Report) -> str:
    return f", at {report.place}" if report.place else ""


def _frozen(frozen: Sequence[Report], reports: Sequence[Report]) -> Failure:
    lines = [
        f"Rank {report.rank} on {report.host} has given no sign of life for {report.silent:.0f} s: it is frozen, "
        f"or cut off from the network. It was last seen after step {report.step}{at(report)}."
        for report in frozen[:8]
    ]
    message = "\n".join(lines + _others(reports, frozen))
    return Failure(frozen[0].rank, frozen[0].host, message, frozen=[report.rank for report in frozen])


def _others(reports: Sequence[Report], named: Sequence[Report]) -> list[str]:
    rest = [report for report in reports if report not in named and report.left is None and report.place]
    places = Counter(report.place for report in rest)
    lines = []
    for place, _ in places.most_common(4):
        ranks = [str(report.rank) for report in rest if report.place == place]
        lines.append(f"Other ranks ({listed(ranks, 8)}) are at {place}.")
    return lines


class Pace:
    """Names a rank whose micro-batches steadily take longer than the others'."""

    def __init__(self) -> None:
        self._start: Sequence[Report] = ()
        self._ratios: dict[int, list[float]] = {}
        self._named: set[int] = set()

    def update(self, reports: Sequence[Report]) -> list[str]:
        """Lines to say. Each rank is named once."""
        if not self._start or any(now.busy < then.busy for then, now in zip(self._start, reports, strict=True)):
            self._start = reports
        pairs = list(zip(self._start, reports, strict=True))
        if reports[0].step - self._start[0].step < 3 or max(now.busy - then.busy for then, now in pairs) < 0.5:
            return []
        self._start = reports
        # Ranks may own different numbers of micro-batches, so compare the time of one.
        cost = {
            b.rank: (b.busy - a.busy) / (b.beats - a.beats) for a, b in pairs if b.beats > a.beats and b.busy > a.busy
        }
        if len(cost) < 2:
            return []
        usual = statistics.median_low(cost.values())
        lines = []
        for rank in cost.keys() - self._named:
            ratios = self._ratios[rank] = [*self._ratios.get(rank, [])[-29:], cost[rank] / usual]
            if (len(ratios) >= 3 and min(ratios[-3:]) >= 2) or (len(ratios) == 30 and min(ratios) >= 1.25):
                self._named.add(rank)
                lines.append(
                    f"Rank {rank} on {reports[rank].host} is steadily slow: {cost[rank] * 1e3:.1f} ms of its "
                    f"own work for a micro-batch, against {usual * 1e3:.1f} ms on the others, which wait for it."
                )
        return lines
