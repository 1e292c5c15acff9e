"""Decide from the ranks' reports who hangs, who is gone and who is slow. This module does not import torch."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.cluster.failures import Failure
from lockstep.text import listed

LONG_SILENCE = 30.0
"""A save or a library's start-up may keep the interpreter from reporting for some seconds."""
_WINDOWS_KEPT = 30


@dataclass(frozen=True)
class Report:
    """What a rank says about itself, about once a second."""

    rank: int
    host: str
    process: str = ""
    """Identifies the process to others on its machine."""
    tick: int = 0
    """Changes with each report, so that a reader can tell a new one."""
    step: int = 0
    beats: int = 0
    """The micro-batches that it has finished."""
    busy: float = 0.0
    """Seconds that it has spent on computing and reading, without its waits."""
    idle: float = 0.0
    """Seconds since it last made progress."""
    watched: bool = False
    """Whether a Watchdog is entered, so that standing still can be a hang."""
    patient: str = ""
    """What it is doing, if that may rightly take long."""
    place: str = ""
    """This and the next three are a `stacks.Location`, which is known only once the rank has stood still."""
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
    """Return the failure to report if no rank has made progress for `timeout` seconds.

    `reader` is the rank that asks, and `unanswered` is for how long the store has not answered it.
    """
    local = reports[reader]
    present = [report for report in reports if report.left is None]
    if not (local.watched or local.waiting):
        return None
    if any(report.idle + report.silent <= timeout for report in present):
        return None

    overdue = 1.5 + len(reports) / 32  # seconds; large jobs read each other's reports less often
    silent = [report for report in present if report.silent > overdue]
    if silent:
        if unanswered > overdue:
            # With no store every rank looks silent. The fault lies with the leader's host, which runs it.
            silent = [report for report in silent if report.rank == 0] or silent
        should_report = local.watched and not any(report.patient for report in silent)
        limit = max(timeout, 2 * overdue if should_report else LONG_SILENCE)
        return _frozen(silent, reports) if max(report.silent for report in silent) > limit else None

    if not local.watched or all(report.patient for report in present):
        return None
    culprit = behind(reports)
    lines = [f"No rank has made progress for {timeout:g} s. {describe(culprit)}", *_others(reports, [culprit])]
    lines.append("If this work rightly takes so long, raise --hang-timeout.")
    if culprit.outside and culprit.watched:
        lines.append("If that line comes after a break, the script still holds its steps() loop. Use trainer.stop().")
    return Failure(culprit.rank, culprit.host, "\n".join(lines))


def behind(reports: Sequence[Report]) -> Report:
    """Return the report of the rank that the others wait for."""

    def how_far_ahead(report: Report) -> tuple[int, ...]:
        return report.left is None, report.waiting, not report.in_user_code, report.step, report.beats

    return min(reports, key=how_far_ahead)


def describe(report: Report) -> str:
    """Return a sentence on the rank that is behind."""
    if report.left is not None:
        return early_exit(report)
    source = f":\n    {report.source}" if report.source else "."
    return f"Rank {report.rank} on {report.host} is behind, after step {report.step}{at(report)}{source}"


def early_exit(report: Report) -> str:
    """Return the message for a rank that has left while the others still train."""
    how = f"exited with status {report.left}" if report.left else "returned from its main function"
    return (
        f"Rank {report.rank} on {report.host} {how} while other ranks still needed it. "
        "All ranks must make the same Trainer calls."
    )


def at(report: Report) -> str:
    """Return a clause with the rank's place in the code, if that is known."""
    return f", at {report.place}" if report.place else ""


def _frozen(frozen: Sequence[Report], reports: Sequence[Report]) -> Failure:
    """Return the failure for ranks that no longer send reports."""
    lines = [
        f"Rank {report.rank} on {report.host} has given no sign of life for {report.silent:.0f} s: it is frozen, "
        f"or cut off from the network. It was last seen after step {report.step}{at(report)}."
        for report in frozen[:8]
    ]
    message = "\n".join(lines + _others(reports, frozen))
    return Failure(frozen[0].rank, frozen[0].host, message, frozen=[report.rank for report in frozen])


def _others(reports: Sequence[Report], named: Sequence[Report]) -> list[str]:
    """Return lines that say where the ranks are that have not been named."""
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
        self._window_start: Sequence[Report] = ()
        self._ratios: dict[int, list[float]] = {}  # of a rank's time to the usual one, in each of the latest windows
        self._named: set[int] = set()

    def update(self, reports: Sequence[Report]) -> list[str]:
        """Take the latest reports, and return a line for each rank that is now seen to be slow, once for each."""
        costs = self._end_window(reports)
        if len(costs) < 2:
            return []
        usual = statistics.median_low(costs.values())
        lines = []
        for rank in costs.keys() - self._named:
            ratios = [*self._ratios.get(rank, []), costs[rank] / usual][-_WINDOWS_KEPT:]
            self._ratios[rank] = ratios
            is_much_slower = len(ratios) >= 3 and min(ratios[-3:]) >= 2
            is_always_slower = len(ratios) == _WINDOWS_KEPT and min(ratios) >= 1.25
            if is_much_slower or is_always_slower:
                self._named.add(rank)
                lines.append(
                    f"Rank {rank} on {reports[rank].host} is steadily slow: {costs[rank] * 1e3:.1f} ms of its "
                    f"own work for a micro-batch, against {usual * 1e3:.1f} ms on the others, which wait for it."
                )
        return lines

    def _end_window(self, reports: Sequence[Report]) -> dict[int, float]:
        """If enough work has been done since the last window, return each rank's seconds for one micro-batch in it.

        Ranks may have different numbers of micro-batches, so their whole times could not be compared.
        """
        pairs = list(zip(self._window_start or reports, reports, strict=True))
        is_new_run = any(now.busy < then.busy for then, now in pairs)
        if not self._window_start or is_new_run:
            self._window_start = reports
            return {}
        steps = reports[0].step - self._window_start[0].step
        if steps < 3 or max(now.busy - then.busy for then, now in pairs) < 0.5:
            return {}
        self._window_start = reports
        costs = {}
        for then, now in pairs:
            if now.beats > then.beats and now.busy > then.busy:
                costs[now.rank] = (now.busy - then.busy) / (now.beats - then.beats)
        return costs
