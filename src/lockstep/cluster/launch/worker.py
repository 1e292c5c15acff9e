"""The life of a rank that Lockstep itself started."""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep import compat
from lockstep.cluster import environment, failures, forking, open_loops, signals, world
from lockstep.errors import RunError, exit_status


def run(main: Callable[[], Any], mailbox: Path, parent: int, env: dict[str, str], held: signal.Signals | None) -> None:
    """Join the job, run `main`, and leave the outcome in the mailbox. `held` is a signal for the first run."""
    signals.pass_on(held)
    status = _run(main, mailbox, parent, env)
    if status:
        failures.exit_now(status)  # threads that wait for a dead peer would keep the process


def _run(main: Callable[[], Any], mailbox: Path, parent: int, env: dict[str, str]) -> int:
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
            _post_result(result)
        status = 0
    except (SystemExit, KeyboardInterrupt) as stop:
        status = exit_status(stop)
        if isinstance(stop, SystemExit) and not isinstance(stop.code, int | None):
            return world.current().monitor.fail(RunError(str(stop.code)))
    except BaseException as error:
        open_loops.close_loops(after_a_crash=True)
        _ignore_signals()
        return world.current().monitor.fail(error)
    _ignore_signals()
    failures.post(f"held-{placement.rank}", str(signals.take_held() or 0).encode())
    world.current().leave(status)
    return status


def _post_result(result: Any) -> None:
    import cloudpickle

    try:
        content = cloudpickle.dumps(result)
    except Exception as error:
        # The work is done and saved, so this is no reason to fail.
        print(f"warning: launch() returns None, as the result cannot be pickled ({error}).", file=sys.stderr)
        return
    if not failures.post("result", content):
        print("warning: launch() returns None, as the temporary folder has no room for the result.", file=sys.stderr)


def _ignore_signals() -> None:
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
