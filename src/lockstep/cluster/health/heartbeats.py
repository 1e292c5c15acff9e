"""What the ranks tell each other through the store: their reports, the first failure, and calls to meet or to part.

Nothing here uses a collective, as those are what hangs. No call blocks for long, as the store may be frozen too.
"""

import dataclasses
import itertools
import json
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from lockstep.cluster.failures import Failure
from lockstep.cluster.health.diagnosis import Report
from lockstep.cluster.rendezvous import Meeting, within

T = TypeVar("T")
# How long a rank that has failed waits for the others: in all, and for those that are stuck in a collective.
_MEETING_SECONDS = 60.0
_STUCK_SECONDS = 3.0
SAVING = "saving"
"""A rank that has outlived another keeps raising this counter in the store, and writing this file in the mailbox."""


class Heartbeats:
    """One rank's connection to the store. A background thread sends its reports and reads those of the others.

    Ages are measured on a clock that only `post` advances, so time for which this process was suspended is left out.
    """

    def __init__(self, meeting: Meeting, rank: int) -> None:
        self.rank = rank
        self.size = len(meeting.hosts)
        self.first_failure: Failure | None = None
        """The first failure of any rank, once this rank has read it."""
        self.has_loss = False
        """Whether any rank has called `announce_loss`, as far as this one has read."""
        self._store = meeting.store.clone()  # a separate connection, as a call that waits holds up its connection
        self._unprefixed_store = getattr(self._store, "_underlying_non_prefix_store", self._store)
        # torch prints a C++ stack for every call to a dead store. This idle connection closes when the store does.
        self._idle_connection = socket.create_connection(meeting.server) if meeting.server else None

        self._keys = [f"report {rank}" for rank in range(self.size)]
        self._reports = [Report(rank, host) for rank, host in enumerate(meeting.hosts)]
        self._outgoing = self._reports[rank]
        self._clock = 0.0
        self._last_answer = 0.0
        self._last_heard = [0.0] * self.size
        self._meetings_over = 0
        self._last_meeting_called = -1  # as far as this rank has read

        if rank == 0:
            for report in self._reports:  # a rank may freeze before its first report
                self._store.compare_set(self._keys[report.rank], "", _dumps(report))
        self._report_is_due = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._exchange_reports, name="lockstep-heartbeats", daemon=True)
        self._thread.start()

    def post(self, report: Report, seconds: float) -> None:
        """Send this rank's report in the background, `seconds` after the last one."""
        self._clock += seconds
        self._outgoing = report
        self._report_is_due.set()

    def reports(self) -> list[Report]:
        """Return every rank's latest report, with its age."""
        aged = [replace(report, silent=self._clock - self._last_heard[report.rank]) for report in self._reports]
        aged[self.rank] = self._outgoing
        return aged

    @property
    def unanswered(self) -> float:
        """Seconds since the store last answered."""
        return self._clock - self._last_answer

    @property
    def is_meeting_called(self) -> bool:
        """Whether another rank is waiting in `meet`."""
        return self._last_meeting_called == self._meetings_over

    def meet(self, on_each_look: Callable[[], None]) -> bool:
        """Wait until every rank has called this, or until the rest cannot come. Return whether all have come.

        All that have come get the same answer.
        """
        name = f"meeting {self._meetings_over}"
        began = time.monotonic()

        def is_decided() -> bool:
            on_each_look()
            if self.first_failure is not None or self.has_loss:
                return True
            # A rank that has long been waiting comes as soon as it hears of the call, so at first none counts as stuck.
            is_overdue = time.monotonic() - began > _STUCK_SECONDS
            stuck = sum(map(_is_stuck, self.reports())) if is_overdue else 0
            return self._count(name) + stuck >= self.size

        def outcome() -> bytes:
            all_came = self._count(name) >= self.size
            return self._store.compare_set(f"outcome of {name}", "", "met" if all_came else "failed")

        self.mark(name)
        self._poll(is_decided, _MEETING_SECONDS)
        self._meetings_over += 1
        return self._ask(3, outcome) == b"met"

    def announce_loss(self) -> None:
        """Tell the other ranks that one has gone, as they may be waiting where they would never notice."""
        self.mark("loss")

    def announce_saving(self) -> None:
        """Tell the launcher that serves the store, which may be on another node, not to start the job again yet."""
        self._ask(1, lambda: self._unprefixed_store.add(SAVING, 1))

    def are_silent(self, host: str) -> bool:
        """Return whether no rank on that host has been heard of for some seconds."""
        overdue = _STUCK_SECONDS + self.size / 32  # large jobs read each other's reports less often
        return all(report.silent > overdue for report in self.reports() if report.host == host)

    def refresh(self) -> bool:
        """Read the store now, and return whether it has answered."""
        return bool(self._ask(2, lambda: self._read(with_reports=True)))

    def claim(self, failure: Failure) -> Failure | None:
        """Offer a failure as the first, and return the one that is, or None if that cannot be learned."""
        text = self._ask(3, lambda: self._store.compare_set("failure", "", failure.dumps()))
        return Failure.loads(text) if text else self.first_failure

    def close(self, last: Report) -> None:
        """Send a last report, and be counted among the ranks that have left."""
        self._is_closed = True
        self._report_is_due.set()
        self._thread.join(1)
        self._ask(1, lambda: self._store.set(self._keys[self.rank], _dumps(last)))
        self.mark("left")

    def mark(self, name: str) -> None:
        """Count this rank under a name, for `wait_for`."""
        self._ask(1, lambda: self._store.add(name, 1))

    def wait_for(self, name: str, count: int, seconds: float) -> bool:
        """Wait until `count` ranks have set a mark, and return whether they did in time."""
        return self._poll(lambda: self._count(name) >= count, seconds)

    def wait_for_failure(self, seconds: float) -> bool:
        """Wait until a rank has reported a failure, and return whether one did in time."""
        return self._poll(lambda: self._store.check(["failure"]), seconds)

    def wait_for_cause(self, seconds: float) -> None:
        """Wait until a rank has reported a failure, or has left."""
        self._poll(lambda: self._store.check(["failure"]) or self._store.check(["left"]), seconds)

    def _count(self, name: str) -> int:
        return self._store.add(name, 0)

    def _ask(self, seconds: float, call: Callable[[], T]) -> T | None:
        """Return the result of a call to the store, or None if it is gone or does not answer in time."""
        return None if self._store_is_gone() else within(seconds, call)

    def _store_is_gone(self) -> bool:
        if self._idle_connection is None:
            return False
        poller = select.poll()
        poller.register(self._idle_connection, select.POLLIN)
        return bool(poller.poll(0))

    def _poll(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Ask the store until the condition holds. Return False if the time runs out, or the store does not answer."""
        deadline = time.monotonic() + seconds
        pause = 0.002
        while True:
            answer = self._ask(2, condition)
            if answer is None or answer or time.monotonic() >= deadline:
                return bool(answer)
            time.sleep(pause)
            pause = min(2 * pause, 0.1)

    def _exchange_reports(self) -> None:
        """Be the background thread."""
        # All ranks reading all reports each time would swamp the store of a large job.
        turns_per_reading = 1 if self.rank == 0 else 1 + self.size // 32
        try:
            for turn in itertools.count(1):
                self._report_is_due.wait()
                if self._is_closed or self._store_is_gone():
                    return
                self._report_is_due.clear()
                self._store.set(self._keys[self.rank], _dumps(self._outgoing))
                self._read(with_reports=turn % turns_per_reading == 0)
        except RuntimeError:
            return  # the store's host is gone

    def _read(self, *, with_reports: bool) -> bool:
        """Read what the other ranks have posted. Return True, which `_ask` turns into None if there is no answer."""
        if self._store.check(["failure"]):
            self.first_failure = Failure.loads(self._store.get("failure"))
        self.has_loss = self._store.check(["loss"])
        meeting = self._meetings_over
        if self._store.check([f"meeting {meeting}"]):
            self._last_meeting_called = meeting
        if with_reports and self._store.check(self._keys):
            latest = [Report(**json.loads(text)) for text in self._store.multi_get(self._keys)]
            for old, new in zip(self._reports, latest, strict=True):
                if new.tick != old.tick:
                    self._last_heard[new.rank] = self._clock
            self._reports = latest
        self._last_answer = self._clock
        return True


def _is_stuck(report: Report) -> bool:
    """Return whether a rank has for some time been in a collective, or sent no report."""
    return (report.waiting and report.idle > _STUCK_SECONDS) or report.silent > _STUCK_SECONDS


def _dumps(report: Report) -> str:
    return json.dumps(dataclasses.asdict(report))
