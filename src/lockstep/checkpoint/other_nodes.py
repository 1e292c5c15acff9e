"""On nodes with no shared file system: noticing that, and that the run is on another disk than the leader's."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lockstep.cluster.world import World
from lockstep.errors import InputError
from lockstep.job.advice import Advice
from lockstep.run import files, manifest
from lockstep.run.reader import read_header


class Holding(NamedTuple):
    """The run that a node has in the run folder."""

    id: str
    step: int  # of its newest checkpoint, or 0


def check(world: World, run_dir: Path, advice: Advice) -> None:
    """Refuse to repeat steps that another node has saved. Every rank must call this."""
    if len(set(world.hosts)) == 1:
        return
    held = world.all_gather(_holding(run_dir) if world.hosts.index(world.host) == world.rank else None)
    if (rank := ahead_of_leader(held)) is not None:
        there, here, holding = world.hosts[rank], world.hosts[0], held[rank]
        assert holding is not None
        raise InputError(
            f"The run in {run_dir} is saved up to step {holding.step} on {there}, but rank 0 is now on {here}, which "
            f"does not have that checkpoint. Put rank 0 on {there}, copy the folder to {here}, or start again with "
            f"--fresh: {advice.again(fresh=True)}"
        )


def require_shared(world: World, run_dir: Path) -> None:
    """Under fsdp each rank reads its own rows of a checkpoint, so all must see the leader's folder."""
    home = world.on_leader(lambda: next(path for path in (run_dir, *run_dir.parents) if path.exists()))
    probe = home / f".tmp-probe-{world.broadcast(uuid.uuid4().hex)}"
    try:
        world.on_leader(lambda: files.write_text(probe, ""))
        blind = [rank for rank, sees in enumerate(world.all_gather(files.appears(probe))) if not sees]
    finally:
        if world.is_leader:
            probe.unlink(missing_ok=True)
    if blind:
        raise InputError(
            f"fsdp needs a run folder that all ranks share, but rank {blind[0]} on {world.hosts[blind[0]]} "
            f"cannot see {run_dir}. Put it on a shared file system, or use --strategy exact or ddp."
        )


def ahead_of_leader(held: Sequence[Holding | None]) -> int | None:
    """The rank with the newest checkpoint, unless the leader has it too, or has a run of its own."""
    own = held[0]
    ahead = {
        rank: other.step
        for rank, other in enumerate(held)
        if other and (other.step > 0 if own is None else other.id == own.id and other.step > own.step)
    }
    return max(ahead, key=ahead.__getitem__, default=None)


def _holding(run_dir: Path) -> Holding | None:
    try:
        return Holding(read_header(run_dir)["id"], max(map(manifest.step_of, manifest.checkpoints(run_dir)), default=0))
    except (InputError, OSError):
        return None
