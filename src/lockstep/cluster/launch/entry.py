"""Run a function on every rank, whoever starts the ranks."""

import numbers
import os
import sys
from collections.abc import Callable
from typing import Any

from lockstep.cluster import environment, failures, processes, signals
from lockstep.cluster.environment import Placement
from lockstep.cluster.failures import Failure
from lockstep.cluster.replay_request import needs_one_process, unless_replayed
from lockstep.errors import InputError, exit_status

_MPI_GRACE = "OMPI_MCA_odls_base_sigkill_timeout"
_MPI_NOTE = "After Ctrl-C or TERM, mpirun allows 1 s to save. For more, give it --mca odls_base_sigkill_timeout 20."


def launch(main: Callable[[], Any], nproc: int | None = None, *, max_restarts: int = 0, reraise: bool = False) -> Any:
    """Run `main()` on every rank, and return the leader's result.

    If torchrun, srun or mpirun started this process, it joins their job as one rank, and gets its own result.
    Otherwise it starts `nproc` processes. Without `nproc`, `main` runs in this process, or once for each task of a
    Slurm batch job. With `max_restarts`, torch elastic starts the ranks again that many times after a failure.

    A failure is printed once and ends in `SystemExit`: status 2 for bad input, else another that is not 0.
    With `reraise`, the exception that `main` has raised first on any rank is raised here instead, so the script can
    catch it and launch again.

    Example:
        if __name__ == "__main__":
            lockstep.launch(main, nproc=4)
    """
    try:
        _check_arguments(main, nproc, max_restarts)
        placement = environment.here()
        processes.allow_open_files()
        failures.follow_launcher(placement)  # before the slow import of torch
        if not placement.launched and not needs_one_process():  # as `lockstep replay` does
            count = _count_processes(placement, nproc)
            if max_restarts:
                from lockstep.cluster.launch.elastic import launch_elastic

                return unless_replayed(launch_elastic(main, count, max_restarts=max_restarts, reraise=reraise))
            if count > 1:
                from lockstep.cluster.launch.spawn import spawn

                return unless_replayed(spawn(main, count, reraise))
    except InputError as error:
        if reraise:
            raise
        Failure.of(error, 0).show(1)
        raise SystemExit(2) from error
    if placement.size > 1 and placement.rank == 0 and placement.launcher != "spawn":
        _say_what_is_unused(placement, nproc, max_restarts)
    if placement.rank == 0 and "OMPI_MCA_orte_hnp_uri" in os.environ and _MPI_GRACE not in os.environ:
        print(_MPI_NOTE, file=sys.stderr)
    with signals.holding_warning():
        return _run_here(main, placement, reraise)


def _check_arguments(main: Any, nproc: Any, max_restarts: Any) -> None:
    if not callable(main):
        raise InputError(f"launch() needs a function, and got {type(main).__name__}. Pass main, not main().")
    if nproc is not None:
        _check_whole_number("nproc", nproc, least=1)
    _check_whole_number("max_restarts", max_restarts, least=0)


def _check_whole_number(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}. Give a whole number of {least} or more.")


def _count_processes(placement: Placement, nproc: int | None) -> int:
    """Return how many ranks to start, where no other launcher has settled that."""
    if nproc is None:
        return environment.default_nproc(placement) or 1
    if placement.batch_nodes > 1:
        print(f"warning: {environment.unused_allocation(placement)}", file=sys.stderr, flush=True)
    return int(nproc)


def _say_what_is_unused(placement: Placement, nproc: int | None, max_restarts: int) -> None:
    # One task a node with nproc=8 is a common slip under srun, and leaves seven GPUs idle.
    if placement.launcher != "torchrun" and (nproc or 0) > placement.size:
        print(f"warning: The launcher started {placement.size} ranks, so nproc={nproc} is not used.", file=sys.stderr)
    if max_restarts and "TORCHELASTIC_RUN_ID" not in os.environ:
        print("warning: max_restarts is not used, as another launcher started the ranks.", file=sys.stderr)


def _run_here(main: Callable[[], Any], placement: Placement, reraise: bool) -> Any:
    """Run `main` in this process, as the only rank or as one that another launcher has started."""
    from lockstep.cluster import open_loops, world

    try:
        world.current()
        result = main()
        if reraise and placement.size > 1:
            open_loops.close_loops()
            world.current().barrier()  # another rank may yet raise
        return result
    except (SystemExit, KeyboardInterrupt) as stop:
        status = exit_status(stop)
        if placement.size > 1 and failures.mailbox is None:
            world.current().leave(status)
        if isinstance(stop, KeyboardInterrupt) and not reraise:
            raise SystemExit(status) from None
        raise
    except Exception as error:
        open_loops.close_loops(after_a_crash=True)
        first = _agree_on_error(error) if reraise else None
        if first is None:
            raise SystemExit(world.current().monitor.fail(error)) from error
        if first is error:
            raise
        raise first from first.__cause__  # this rank's own error only follows from that one
    finally:
        failures.attach(None)


def _agree_on_error(error: Exception) -> BaseException | None:
    """Record the job's first exception and return it, on every rank. Return None if the ranks cannot all go on."""
    from lockstep.cluster import world
    from lockstep.cluster.launch import replies

    ranks = world.current()
    failure = Failure.of(error, ranks.rank)
    if ranks.size == 1:
        failure.record(failures.run_dir)
        return error
    if not ranks.start_over():
        return None
    failure = min(ranks.all_gather(failure), key=lambda failure: (failure.secondary, failure.time))
    failure.record(failures.run_dir)
    is_mine = failure.rank == ranks.rank
    content = ranks.broadcast(replies.dump_error(error, {}) if is_mine else None, source=failure.rank)
    return error if is_mine else replies.to_raise(replies.load_error(content, {}), failure)
