"""Run a job whose ranks are all on this machine."""

import contextlib
import signal
from collections.abc import Callable
from typing import Any

from lockstep.cluster import network, signals
from lockstep.cluster.environment import LOOPBACK
from lockstep.cluster.launch import start_method
from lockstep.cluster.launch.local_group import GroupResult, LocalGroup


def spawn(main: Callable[[], Any], nproc: int, reraise: bool = False) -> Any:
    """Run `main` on `nproc` new processes, and return the leader's result."""
    method = start_method.prepare()
    caught = signals.Caught()

    def forward(number: int) -> None:
        caught.note(number)
        group.send(signal.SIGKILL if caught.insistent else number)

    with contextlib.closing(LocalGroup(range(nproc), nproc, reraise)) as group, signals.handling(forward):
        with network.listen(0, local=True) as listener:
            port = listener.getsockname()[1]
            group.start(main, method, {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}, listener)
        if caught.signal:
            group.send(caught.signal)  # it came before the last rank was there
        group.wait()
        outcome = group.result(caught.signal)
    return conclude(outcome, nproc)


def conclude(outcome: GroupResult, size: int) -> Any:
    """Return the result, raise the error, or print the failure and exit. The ranks are gone by now."""
    if outcome.error is not None:
        raise outcome.error
    if outcome.failure is not None:
        outcome.failure.show(size)
    if outcome.status:
        raise SystemExit(outcome.status)
    return outcome.result
