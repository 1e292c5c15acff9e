"""Choosing the step to look into, tracing it for each side, and gathering what is found. It only reads the runs."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lockstep.errors import InputError
from lockstep.replay.trace import Trace
from lockstep.run import lineage
from lockstep.run.reader import Run
from lockstep.tools import diff, replay
from lockstep.tools.why.explanation import Explanation, Side, first_difference


class Subject(NamedTuple):
    """A run, or a trace that was made of one."""

    name: str
    source: Run | Trace
    check: Callable[[replay.Plan], object]  # it raises if a run's step cannot be replayed for want of a command
    make_trace: Callable[[replay.Plan, int], Trace]  # of a run's step, with its passes run so many times

    def side(self, step: int, repeats: int = 1) -> Side:
        if isinstance(self.source, Trace):
            return Side(self.name, self.source)
        return Side(self.name, self.make_trace(replay.plan(self.source, step), repeats))


class Answer(NamedTuple):
    differs: bool
    explanation: Explanation | None
    sentences: list[str]


def between(first: Subject, second: Subject, step: int | None, say: Callable[[str], None]) -> Answer:
    """Return the first difference between two runs or traces."""
    subjects = (first, second)
    if not isinstance(first.source, Run) or not isinstance(second.source, Run):
        return _compare(*_sides(subjects, _step_of_traces(subjects, step)))
    if step is not None:
        return _compare(*_sides(subjects, step))

    runs = (first.source, second.source)
    found = diff.diff(*runs)
    verdict = found.verdict([first.name, second.name])
    if found.parting is None:
        return Answer(False, None, [verdict])
    if not found.parts_in_training:
        cause = "They have trained to the same bits, so look at the validation's data and code, and at `ema`."
        return Answer(True, None, [verdict, cause])
    say(verdict)
    step = found.parting.step
    for subject, run in zip(subjects, runs, strict=True):
        if step in (lineage.owner(run, step) or run).config.skip_steps:
            return Answer(True, None, [f"Only {subject.name} has that step in its skip_steps."])

    sides = _sides(subjects, step)
    earlier = _earlier_parting(sides[0].trace, sides[1].trace)
    if earlier is not None and not all(earlier in lineage.checksums(run) for run in runs):
        say(f"The runs have no checksums of step {earlier}, but their replays part there already.")
        sides = _sides(subjects, earlier)
    answer = _compare(*sides)
    if not answer.differs and step < min(found.steps):
        say(f"Step {step} itself is the same, so the weights were changed after its update.")
        answer = _compare(*_sides(subjects, step + 1))
    if not answer.differs:
        return Answer(True, None, [f"Step {step} itself is the same. Look at the code that runs after its update."])
    return answer


def within(subject: Subject, step: int | None) -> Answer:
    """Run one step of a run twice, and return the first thing that does not repeat."""
    if not isinstance(subject.source, Run):
        raise InputError(f"{subject.name} is a trace, which needs something to be compared with. Give a second one.")
    step = _cheapest_step(subject.source) if step is None else step
    trace = subject.side(step, repeats=2).trace
    explanation = first_difference(Side("the first try", trace), Side("the second try", trace, repeat=1))
    assert trace.record is not None
    if explanation is None and trace.record.mismatch:
        # What a script draws once, as it starts, is the same within a process.
        again = subject.side(step).trace
        explanation = first_difference(Side("the first process", trace), Side("a second process", again))
    if explanation is not None:
        return Answer(True, explanation, [])
    if not trace.record.mismatch:
        return Answer(False, None, [f"Step {step} repeats bit for bit, and is the run's. --step tries another."])
    cause = (
        f"It need not be, as {trace.record.obstacle}."
        if trace.record.obstacle
        else "So the code or the data has changed since, or the run had a fault that does not come again."
    )
    sentences = [f"Step {step} repeats here, but is not the run's: {trace.record.mismatch}.", cause]
    return Answer(not trace.record.obstacle, None, sentences)


def _sides(subjects: tuple[Subject, Subject], step: int) -> list[Side]:
    for subject in subjects:  # first, as a replay may take long
        if isinstance(subject.source, Run):
            subject.check(replay.plan(subject.source, step))
    return [subject.side(step) for subject in subjects]


def _cheapest_step(run: Run) -> int:
    """Return the latest step that needs no training before it."""
    last = replay.last_step(run)
    return 1 + max([lineage.start_of(run), *(step for step in run.saved_steps() if step < last)])


def _step_of_traces(subjects: tuple[Subject, Subject], asked: int | None) -> int:
    steps = {subject.name: subject.source.step for subject in subjects if isinstance(subject.source, Trace)}
    if asked is not None:
        steps["--step"] = asked
    if len(set(steps.values())) > 1:
        told = " and ".join(f"{name} is of step {step}" for name, step in steps.items())
        raise InputError(f"{told}. Trace the same step of both runs: the one that `lockstep diff` names.")
    return next(iter(steps.values()))


def _earlier_parting(first: Trace, second: Trace) -> int | None:
    """Return a step before the traced one at which the two replays have other checksums."""
    common = [step for step in first.checksums if step in second.checksums and step != str(first.step)]
    return next((int(step) for step in common if first.checksums[step] != second.checksums[step]), None)


def _compare(first: Side, second: Side) -> Answer:
    explanation = first_difference(first, second)
    sentences = []
    for side, other in ((first, second), (second, first)):
        sentences += _about_replay(side, other, replays_agree=explanation is None)
    if explanation is None and not _records_differ(first.trace, second.trace):
        agreement = f"Step {first.trace.step} agrees bit for bit: the samples, the operators' results and the update."
        return Answer(False, None, [agreement, *sentences])
    if explanation is None:
        sentences.insert(0, f"The replays of step {first.trace.step} agree with each other, though the runs do not.")
    return Answer(True, explanation, sentences)


def _records_differ(first: Trace, second: Trace) -> bool:
    if first.record is None or second.record is None:
        return False
    ours = first.record
    theirs = second.record
    if ours.checksums and theirs.checksums and ours.checksums != theirs.checksums:
        return True
    return ours.loss is not None and theirs.loss is not None and repr(ours.loss) != repr(theirs.loss)


def _about_replay(side: Side, other: Side, replays_agree: bool) -> list[str]:
    """Return what follows if a side's replay has not given the bits that its run has recorded."""
    record = side.trace.record
    if record is None or not record.mismatch:
        if record and record.loss is not None and math.isnan(record.loss):
            return [f"{record.run} has skipped this step."]
        return []
    opening = f"The replay of {record.run} is not that run's step: {record.mismatch}."
    if not record.is_in_promise:
        return [
            f"The replay of {record.run} has other bits than that run, which ran outside the promise of equal bits."
        ]
    if record.obstacle:
        return [
            opening,
            f"It need not be, as {record.obstacle}.",
            f"For a run of another machine, make its trace there, and give that file in its place: "
            f"lockstep replay RUN --step {side.trace.step} --trace FILE",
        ]
    other_is_faithful = other.trace.record is not None and not other.trace.record.mismatch
    if not (replays_agree and other_is_faithful):
        return [opening, "So that step does not repeat, or its command, code or data is no longer the run's."]
    ranks = f" on one of its {record.processes} ranks" if record.processes > 1 else ""
    return [
        opening,
        f"If its command, code and data are still the run's, then {record.run} had a fault that does not come again, "
        f"such as a flipped bit{ranks}. Check its devices with audit_every, and branch from before that step.",
    ]
