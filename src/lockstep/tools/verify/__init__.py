"""Checks a run's files against their checksums, and its steps against a replay. It only reads the run."""

from collections.abc import Iterator

from lockstep.run import lineage
from lockstep.run.reader import Run
from lockstep.tools.findings import Finding, Verdict, span_name
from lockstep.tools.rerun import Replayer
from lockstep.tools.verify import checksums, forks, spans


def verify(run: Run, replayer: Replayer, full: bool) -> Iterator[Finding]:
    """Verify a run, and yield the findings as they come."""
    run.fetch()
    summary = run.summary
    marks = yield from checksums.check(run, summary)
    if not marks:
        yield Finding(Verdict.NOT_VERIFIABLE, "steps", "the run has no whole checkpoint to compare a replay with")
        return
    yield from forks.check(run, marks[0], full)
    start = lineage.start_of(run)
    oldest = marks[0].step
    # With a single checkpoint, as most short runs have, the only place to start from is the beginning.
    if start < oldest and not (full or len(marks) == 1):
        yield Finding(Verdict.SKIPPED, span_name(start, oldest), "before the oldest checkpoint; --full replays them")
    elif start < oldest and start and not lineage.parents_checkpoint(run):
        reason = f"neither the branch nor a parent at hand has the checkpoint of step {start}"
        yield Finding(Verdict.NOT_VERIFIABLE, span_name(start, oldest), reason)
    elif start < oldest:
        marks = [spans.Mark(start, None, None), *marks]
    yield from spans.check(run, marks, replayer)
    last = max(run.losses(), default=0)
    if last > marks[-1].step:
        yield Finding(Verdict.SKIPPED, span_name(marks[-1].step, last), "after the newest checkpoint")
