"""The ranks' notice heartbeats: their reports and the first failure, kept in the store.

It does not use collectives, as they are what hangs. No call here blocks for long, as the store may be frozen too.
"""

import dataclasses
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


class Heartbeats:
    def __init__(self, meeting: Meeting, rank: int) -> None:
        store, hosts = meeting.store, meeting.hosts
        self.rank, self.size = rank, len(hosts)
        self.first: Failure | None = None
        """The first failure of any rank, once this rank has read it."""
        self._meetings = 0  # that are over
        self._last_called = -1  # the number of the latest meeting that a rank is known to have called
        self._store = store.clone()  # a connection of its own, as a call that waits holds up its connection
        # torch prints a C++ stack for every call to a dead store. This idle connection closes when the store does.
        self._line = socket.create_connection(meeting.server) if meeting.server else None
        self._keys = [f"report {rank}" for rank in range(self.size)]
        self._reports = [Report(rank, host) for rank, host in enumerate(hosts)]
        self._clock = self._answered = 0.0
        self._heard = [0.0] * self.size
        self._outgoing = self._reports[rank]
        self._due, self._closed = threading.Event(), False
        for report in self._reports if rank == 0 else ():  # a rank may freeze before its first report
            self._store.compare_set(self._keys[report.rank], "", _dumps(report))
        self._courier = threading.Thread(target=self._carry, name="lockstep-heartbeats", daemon=True)
        self._courier.start()

    def post(self, report: Report, seconds: float) -> None:
        """Send this rank's report in the background, `seconds` after the last one."""
        self._clock += seconds
        self._outgoing = report
        self._due.set()

    def reports(self) -> list[Report]:
        """Every rank's latest report, with its age."""
        aged = [replace(report, silent=self._clock - self._heard[report.rank]) for report in self._reports]
        aged[self.rank] = self._outgoing
        return aged

    @property
    def unanswered(self) -> float:
        """Seconds since the store last answered."""
        return self._clock - self._answered

    @property
    def is_called(self) -> bool:
        """Whether another rank is waiting in `call_together`."""
        return self._last_called == self._meetings

    def call_together(self, on_each_look: Callable[[], None]) -> bool:
        """Wait until every rank has called this, or until the rest cannot come. All that came get the same answer."""
        name = f"meeting {self._meetings}"

        def is_decided() -> bool:
            on_each_look()
            stuck = sum(max(report.idle * report.waiting, report.silent) > _STUCK_SECONDS for report in self.reports())
            return self.first is not None or self._store.add(name, 0) + stuck * is_overdue() >= self.size

        def is_overdue() -> bool:  # a rank that has been waiting for long comes as soon as it hears of the call
            return time.monotonic() - began > _STUCK_SECONDS

        def outcome() -> bytes:
            all_came = self._store.add(name, 0) >= self.size
            return self._store.compare_set(f"outcome of {name}", "", "met" if all_came else "failed")

        began = time.monotonic()
        self.mark(name)
        self._poll(is_decided, _MEETING_SECONDS)
        self._meetings += 1
        return self._ask(3, outcome) == b"met"

    def refresh(self) -> bool:
        """Read the heartbeats now. False if the store does not answer."""
        return bool(self._ask(2, lambda: self._read(reports=True)))

    def claim(self, failure: Failure) -> Failure | None:
        """Offer a failure as the first, and return the one that is. None if the store does not answer."""
        text = self._ask(3, lambda: self._store.compare_set("failure", "", failure.dumps()))
        return Failure.loads(text) if text else self.first

    def close(self, last: Report) -> None:
        """Stop reporting, and be counted among the ranks that have left."""
        self._closed = True
        self._due.set()
        self._courier.join(1)
        self._ask(1, lambda: self._store.set(self._keys[self.rank], _dumps(last)))
        self.mark("left")

    def mark(self, name: str) -> None:
        self._ask(1, lambda: self._store.add(name, 1))

    def wait_for(self, name: str, count: int, seconds: float) -> bool:
        """Whether `count` ranks set the mark in time."""
        return self._poll(lambda: self._store.add(name, 0) >= count, seconds)

    def wait_for_failure(self, seconds: float) -> bool:
        return self._poll(lambda: self._store.check(["failure"]), seconds)

    def wait_for_cause(self, seconds: float) -> None:
        """Wait until a rank has reported a failure, or has left."""
        self._poll(lambda: self._store.check(["failure"]) or self._store.check(["left"]), seconds)

    def _ask(self, seconds: float, call: Callable[[], T]) -> T | None:
        return None if self._is_gone() else within(seconds, call)

    def _is_gone(self) -> bool:
        if self._line is None:
            return False
        line = select.poll()
        line.register(self._line, select.POLLIN)
        return bool(line.poll(0))

    def _poll(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.002
        while (met := self._ask(2, condition)) is False and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
        return bool(met)

    def _carry(self) -> None:
        turn = 0
        try:
            while self._due.wait() and not self._closed and not self._is_gone():
                self._due.clear()
                self._store.set(self._keys[self.rank], _dumps(self._outgoing))
                turn += 1
                # All ranks reading all reports each time would swamp the store of a large job.
                self._read(reports=self.rank == 0 or turn % (1 + self.size // 32) == 0)
        except RuntimeError:
            return  # the store's host is gone

    def _read(self, *, reports: bool) -> bool:
        if self._store.check(["failure"]):
            self.first = Failure.loads(self._store.get("failure"))
        meeting = self._meetings
        if self._store.check([f"meeting {meeting}"]):
            self._last_called = meeting
        if reports and self._store.check(self._keys):
            latest = [Report(**json.loads(text)) for text in self._store.multi_get(self._keys)]
            for old, new in zip(self._reports, latest, strict=True):
                if new.tick != old.tick:
                    self._heard[new.rank] = self._clock
            self._reports = latest
        self._answered = self._clock
        return True


def _dumps(report: Report) -> str:
    return json.dumps(dataclasses.asdict(report))
