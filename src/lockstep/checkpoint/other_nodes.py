"""Refusing a job whose nodes share no file system, if that would lose steps or if its strategy needs one."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from lockstep.cluster.world import World
from lockstep.errors import InputError
from lockstep.job.advice import Advice
from lockstep.locations import Location
from lockstep.run import files, manifest
from lockstep.run.reader import read_header
from lockstep.run.store import RunStore


class LocalRun(NamedTuple):
    """The run that a node finds in the run folder."""

    id: str
    step: int  # of its newest checkpoint, or 0


def check(world: World, run_dir: Location, advice: Advice) -> None:
    """Refuse to repeat steps that another node has saved on its own disk. Every rank must call this."""
    if len(set(world.hosts)) == 1 or world.broadcast(isinstance(run_dir, str)):  # at a URL, every node finds the run
        return
    is_first_on_node = world.hosts.index(world.host) == world.rank
    runs_by_rank = world.all_gather(_local_run(Path(run_dir)) if is_first_on_node else None)
    rank = ahead_of_leader(runs_by_rank)
    if rank is None:
        return
    newest = runs_by_rank[rank]
    assert newest is not None
    host = world.hosts[rank]
    leaders_host = world.hosts[0]
    raise InputError(
        f"The run in {run_dir} is saved up to step {newest.step} on {host}, but rank 0 is now on {leaders_host}, which "
        f"does not have that checkpoint. Put rank 0 on {host}, copy the folder to {leaders_host}, or start again with "
        f"--fresh: {advice.again(fresh=True)}"
    )


def require_shared(world: World, store: RunStore) -> None:
    """Refuse a run folder that a rank cannot see, as under fsdp each reads its own rows of a checkpoint."""
    with ExitStack() as stack:
        run_dir, probe = world.on_leader(lambda: (store.path, stack.enter_context(store.probe_file())))
        sees_folder = world.all_gather(files.appears(probe))
    if not all(sees_folder):
        rank = sees_folder.index(False)
        raise InputError(
            f"fsdp needs a run folder that all ranks share, but rank {rank} on {world.hosts[rank]} "
            f"cannot see {run_dir}. Put it on a shared file system or at a URL, or use --strategy exact or ddp."
        )


def ahead_of_leader(runs_by_rank: Sequence[LocalRun | None]) -> int | None:
    """Return the rank with the newest checkpoint, unless the leader has it too, or has another run."""
    leaders = runs_by_rank[0]
    newest_step = leaders.step if leaders else 0
    newest_rank = None
    for rank, run in enumerate(runs_by_rank):
        if run is None or (leaders is not None and run.id != leaders.id):
            continue
        if run.step > newest_step:
            newest_step = run.step
            newest_rank = rank
    return newest_rank


def _local_run(run_dir: Path) -> LocalRun | None:
    try:
        run_id = read_header(run_dir)["id"]
        steps = [manifest.step_of(path) for path in manifest.checkpoints(run_dir)]
    except (InputError, OSError):
        return None
    return LocalRun(run_id, max(steps, default=0))
