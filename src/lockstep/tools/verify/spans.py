"""Replaying the steps between a run's checkpoints, and comparing the bits."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from lockstep.checkpoint.identity import FIXED
from lockstep.run import manifest
from lockstep.run.layout import BEST, MODEL
from lockstep.run.reader import Run, read_checksums
from lockstep.run.tensors import checkpoints
from lockstep.text import counted
from lockstep.tools import compare
from lockstep.tools.compare import Parting
from lockstep.tools.findings import Finding, Verdict, span_name
from lockstep.tools.provenance import ANY_VERSION, Launch, covering, differing, facts, obstacle, shown
from lockstep.tools.rerun import Replay, Replayer


class Mark(NamedTuple):
    """A state that the run has kept. Its start has no folder, and the run's own weights have no manifest."""

    step: int
    folder: Path | None
    content: manifest.Manifest | None


class Span(NamedTuple):
    start: Mark
    end: Mark
    launches: list[Launch]

    @property
    def name(self) -> str:
        return span_name(self.start.step, self.end.step)


def check(run: Run, marks: list[Mark], replayer: Replayer) -> Iterator[Finding]:
    """Replay the steps between the marks, and yield one finding for each span.

    Neighbouring spans share a replay, so most runs need one launch.
    """
    launches = run.launches()
    todo = [Span(start, end, covering(launches, start.step, end.step)) for start, end in itertools.pairwise(marks)]
    here: Launch | None = None
    while todo:
        reason = obstacle(todo[0].launches, here) or replayer.obstacle
        if reason:
            yield Finding(Verdict.NOT_VERIFIABLE, todo.pop(0).name, reason)
            continue
        chain = _chain(todo, here)
        with replayer.replay(chain[0].start.folder, [span.end.step for span in chain], chain[0].launches[0]) as replay:
            if here is None:
                here = replay.first_launch()
                if here and len(_chain(todo, here)) != len(chain):
                    continue  # only the replay can tell its device and versions, and they change the plan
            replay.wait()
            for span in chain:
                finding = _judge(run, span, replay, replayer)
                if finding.output:  # the same command would end the same way for the rest
                    yield finding._replace(subject=span_name(span.start.step, chain[-1].end.step))
                    del todo[: todo.index(chain[-1]) + 1]
                    break
                yield finding
                todo.pop(0)
                if finding.verdict is not Verdict.PASSED:
                    break  # the next span starts again from the run's own checkpoint


def _chain(spans: list[Span], here: Launch | None) -> list[Span]:
    return list(itertools.takewhile(lambda span: obstacle(span.launches, here) is None, spans))


def _judge(run: Run, span: Span, replay: Replay, replayer: Replayer) -> Finding:
    if not all(mark.folder is None or mark.folder.exists() for mark in (span.start, span.end)):
        return Finding(Verdict.NOT_VERIFIABLE, span.name, "the run has since removed their checkpoint")
    here = replay.first_launch()
    folder = manifest.folder_for(replay.folder, span.end.step)
    if here is None or not folder.exists():
        if str(span.launches[0].get("device")).startswith("cuda") and not here and not torch.cuda.device_count():
            reason = f"they ran on {span.launches[0]['device']}, and this machine has no GPU"
            return Finding(Verdict.NOT_VERIFIABLE, span.name, reason, replay.output())
        if not here and replayer.lost_input:
            return Finding(Verdict.NOT_VERIFIABLE, span.name, replayer.lost_input, replay.output())
        reason = f"the replay ended with status {replay.status} before step {span.end.step}"
        return Finding(Verdict.FAILED, span.name, reason, replay.output())
    late = obstacle(span.launches, here)
    if late:  # an op with no deterministic kernel may show only now
        return Finding(Verdict.NOT_VERIFIABLE, span.name, late)

    again = Run(replay.folder)
    changes = _changes(span.launches[-1], here)
    scores = [row for row in again.metrics() if row["step"] <= span.end.step]
    losses = run.losses()
    steps = range(span.start.step + 1, span.end.step + 1)
    parting = compare.earliest(
        compare.in_losses(losses, again.losses(), steps),
        _in_checkpoint(span.end, folder, same_validations=_same_validations(run, here)),
        compare.in_checksums(read_checksums(run.path), read_checksums(again.path), steps),
        compare.in_scores(run.metrics(), scores, after=span.start.step),
    )
    hint = f" Changed since the run: {compare.listed(changes)}." if changes else ""
    if parting:
        return Finding(
            Verdict.FAILED, span.name, f"the run and its replay part at step {parting.step}: {parting.what}.{hint}"
        )
    if facts(span.launches[-1])["data"] != facts(here)["data"]:
        return Finding(Verdict.FAILED, span.name, f"the bits match, but the data is not the run's.{hint}")
    names = list(differing([run.info, again.info]))
    if names:
        other = f"run.json's info differs from the replay's in {compare.listed(names)}"
        if not replayer.command:  # a script may keep anything there, such as the date
            return Finding(Verdict.FAILED, span.name, f"the bits match, but {other}.{hint}")
        hint += f" But {other}."
    same = f"the same bits on {counted(here['world_size'], 'process')}"
    skipped = [str(step) for step in steps if math.isnan(losses[step])]
    if skipped:
        same += f", leaving out {'step' if len(skipped) == 1 else 'steps'} {compare.listed(skipped)} as the run did"
    return Finding(Verdict.PASSED, span.name, f"{same}.{hint}")


def _in_checkpoint(mark: Mark, replayed: Path, same_validations: bool) -> Iterator[Parting]:
    assert mark.folder
    yield from compare.in_weights(mark.folder / MODEL, replayed / MODEL, mark.step)
    if mark.content is None:
        return
    ours = checkpoints.Stored(mark.folder, mark.content).state()
    theirs = checkpoints.Stored(replayed, manifest.read(replayed)).state()
    names = [name for name in compare.unequal(ours, theirs) if name in ours or not mark.content["lacks_some_state"]]
    # If a signal cut this step's validation short, the schedule, the best weights and the loop's body are behind.
    is_behind = mark.content["state"]["unfinished"]
    names = [name for name in names if not (is_behind and name.startswith(("state/scheduler", "state/user")))]
    if names:
        yield Parting(mark.step, f"the saved state differs in {compare.listed(names)}")
    if same_validations and not is_behind and (mark.folder / BEST).exists() and (replayed / BEST).exists():
        yield from compare.in_weights(mark.folder / BEST, replayed / BEST, mark.step, "the best weights")


def _same_validations(run: Run, here: Launch) -> bool:
    """Return whether the replay validates at the same steps as the run did.

    eval_every may change between launches, and with it which weights were the best.
    """
    return all(facts(launch)["settings"].get("eval_every") == here["config"]["eval_every"] for launch in run.launches())


def _changes(then: Launch, now: Launch) -> list[str]:
    """Return the differences between two launches that might explain a mismatch."""
    before = facts(then)
    after = facts(now)
    changes = [f"the {name}" for name in differing([before["data"], after["data"]])]
    changes += differing([before["code"], after["code"]])
    for topic in ("settings", "versions"):
        for name, (old, new) in differing([before[topic], after[topic]]).items():
            if name in (*FIXED, *now["settings"], *ANY_VERSION):
                changes.append(f"{name} from {shown(old)} to {shown(new)}")
    return changes
