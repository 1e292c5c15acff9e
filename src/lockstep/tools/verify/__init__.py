"""Checks a run's files against their checksums, and its steps against a replay. It only reads the run."""

from collections.abc import Iterator

from lockstep.run.reader import Run
from lockstep.tools.verify import checksums, spans
from lockstep.tools.verify.findings import Finding, Verdict, span_name
from lockstep.tools.verify.replay import Replayer


def verify(run: Run, replayer: Replayer, full: bool) -> Iterator[Finding]:
    """The findings, as they come."""
    summary = run.summary
    marks = yield from checksums.check(run, summary)
    if not marks:
        yield Finding(Verdict.NOT_VERIFIABLE, "steps", "the run has no whole checkpoint to compare a replay with")
        return
    # With a single checkpoint, as most short runs have, the only place to start from is the beginning.
    if full or len(marks) == 1:
        marks = [spans.Mark(0, None, None), *marks]
    else:
        yield Finding(Verdict.SKIPPED, span_name(0, marks[0].step), "before the oldest checkpoint; --full replays them")
    yield from spans.check(run, marks, replayer)
    if (last := max(run.losses(), default=0)) > marks[-1].step:
        yield Finding(Verdict.SKIPPED, span_name(marks[-1].step, last), "after the newest checkpoint")
