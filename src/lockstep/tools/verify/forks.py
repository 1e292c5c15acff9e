"""Checking that a branch has begun where its parent stood."""

from collections.abc import Iterator

from lockstep.run import lineage, manifest
from lockstep.run.reader import Run
from lockstep.run.tensors import checkpoints
from lockstep.tools import compare
from lockstep.tools.findings import Finding, Verdict, span_name
from lockstep.tools.verify.spans import Mark


def check(run: Run, oldest: Mark, full: bool) -> Iterator[Finding]:
    """Check that a branch began with its parent's state.

    Without the parent's checkpoint, the branch's own copy is taken on trust, unless the check is to be `full`.
    """
    fork = lineage.fork_of(run)
    if fork is None:
        return
    parent = lineage.parent_of(run)
    theirs = lineage.parents_checkpoint(run)
    where = f"`lockstep verify {parent.location}` checks that run" if parent else f"that is no longer at {fork.parent}"
    yield Finding(Verdict.SKIPPED, span_name(0, fork.step), f"the parent trained them, and {where}")
    if oldest.step != fork.step or not (oldest.folder and oldest.content):
        return  # a replay from the start reads the parent's
    subject = f"the fork at step {fork.step}"
    if parent is None or theirs is None:
        reason = (
            f"{parent.location} no longer has that checkpoint" if parent else "there is no parent to compare it with"
        )
        yield Finding(Verdict.NOT_VERIFIABLE if full else Verdict.SKIPPED, subject, reason)
        return
    ours = checkpoints.Stored(oldest.folder, oldest.content)
    stored = checkpoints.Stored(theirs, manifest.read(theirs))
    # The rates, the schedule and the average are the branch's to change.
    moments = [{key: value for key, value in side.state().items() if _is_moment(key)} for side in (ours, stored)]
    names = compare.unequal(ours.model, stored.model) + compare.unequal(*moments)
    if names:
        yield Finding(Verdict.FAILED, subject, f"it differs from {theirs} in {compare.listed(names)}")
    else:
        yield Finding(Verdict.PASSED, subject, f"it has the weights and the optimizer state of {theirs}")


def _is_moment(key: str) -> bool:
    return "/state/" in key.partition("optimizer")[2]
