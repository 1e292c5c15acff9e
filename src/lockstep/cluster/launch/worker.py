"""The life of a rank that Lockstep itself started."""

import os
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep import compat
from lockstep.cluster import environment, failures, forking, open_loops, signals, world
from lockstep.cluster.launch.replies import Sender
from lockstep.errors import RunError, exit_status


def run(
    main: Callable[[], Any], mailbox: Path, reply: Sender, parent: int, env: dict[str, str], held: signal.Signals | None
) -> None:
    """Join the job, run `main`, and tell the launcher the outcome. `held` is a signal for the first run."""
    signals.pass_on(held)
    status = _run(main, mailbox, reply, parent, env)
    if status:
        failures.exit_now(status)  # threads that wait for a dead peer would keep the process


def _run(main: Callable[[], Any], mailbox: Path, reply: Sender, parent: int, env: dict[str, str]) -> int:
    """Do all of `run` but the exit, and return the exit status."""
    compat.mend_thread_pool()
    os.environ.update(env)
    failures.mailbox = mailbox
    failures.run_dir = None
    placement = replace(environment.detect(os.environ), launcher_serves=True)
    try:
        forking.set_up_child(parent, forking.OnStopSignal.EXIT)
        with signals.holding_warning():
            world.enter(placement)
            result = main()
            open_loops.close_loops()  # a forked process runs no exit handlers
        if placement.rank == 0:
            reply.send_result(result)
        status = 0
    except (SystemExit, KeyboardInterrupt) as stop:
        status = exit_status(stop)
        if status:
            reply.send_error(stop)
        if isinstance(stop, SystemExit) and not isinstance(stop.code, int | None):
            return world.current().monitor.fail(RunError(str(stop.code)))
    except BaseException as error:
        open_loops.close_loops(after_a_crash=True)
        _ignore_signals()
        reply.send_error(error)
        return world.current().monitor.fail(error)
    _ignore_signals()
    failures.post(f"held-{placement.rank}", str(signals.take_held() or 0).encode())
    world.current().leave(status)
    return status


def _ignore_signals() -> None:
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
