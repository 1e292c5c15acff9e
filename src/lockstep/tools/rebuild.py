"""The weights of any step of a run: from its checkpoint, or from a replay that is checked against the run's record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lockstep.errors import InputError, RunError
from lockstep.run import lineage, manifest
from lockstep.run.reader import Run, read_checksums
from lockstep.text import listed
from lockstep.tools import compare, replay
from lockstep.tools.provenance import covering, obstacle
from lockstep.tools.rerun import Replayer


class SavedStep(NamedTuple):
    """A step, and a run that has its checkpoint."""

    run: Run
    step: int
    origin: str  # a sentence on where that comes from


@contextmanager
def saved_step(run: Run, step: int, replayer_for: Callable[[replay.Plan], Replayer]) -> Iterator[SavedStep]:
    """Give a checkpoint of the step. One that had to be rebuilt is removed when the block ends."""
    for holder in (run, lineage.owner(run, step)):
        if holder and step in holder.saved_steps() and manifest.damage(holder.checkpoint(step)) is None:
            yield SavedStep(holder, step, f"Step {step} is from the run's own checkpoint.")
            return

    plan = replay.plan(run, step)
    losses = plan.run.losses()
    checksums = read_checksums(plan.run.path)
    if step not in losses:
        raise InputError(
            f"{run.location} has failed in step {step}, so that step has no weights. Give an earlier step."
        )
    # A step's loss comes before its update. Without a checksum of that, the next loss has to vouch for it.
    last = step + 1 if step not in checksums and step + 1 in losses else step
    launches = covering(plan.run.launches(), plan.start, last)
    replayer = replayer_for(plan)
    with replayer.replay(plan.checkpoint, sorted({step, last}), (launches or [{}])[0]) as started:
        started.wait()
        if started.status or not manifest.folder_for(started.folder, last).exists():
            raise replay.failure(plan, replayer, started)
        again = Run(started.folder)
        steps = range(plan.start + 1, last + 1)
        parting = compare.earliest(
            compare.in_losses(losses, again.losses(), steps),
            compare.in_checksums(checksums, read_checksums(again.path), steps),
        )
        if parting is not None:
            reason = obstacle(launches, started.first_launch())
            cause = f"They need not agree, as {reason}." if reason else "The code or the data has changed."
            saved = listed(plan.run.saved_steps(), 40) or "there are none"
            raise RunError(
                f"Nothing was written: the run and its replay part at step {parting.step}, where {parting.what}. "
                f"{cause} The steps that have a checkpoint need no replay: {saved}."
            )
        record = "losses and checksums" if step in checksums else "losses"
        yield SavedStep(again, step, f"Step {step} was rebuilt from {plan.origin}, with the {record} of the run.")
