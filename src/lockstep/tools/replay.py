"""Rebuilding one step of a run in a scratch folder. replay/inspection.py is the other end. It only reads the run."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.cluster.replay_request import Inspection
from lockstep.errors import InputError, RunError
from lockstep.run import lineage, manifest
from lockstep.run.reader import Run
from lockstep.tools import compare
from lockstep.tools.findings import Verdict
from lockstep.tools.provenance import covering, obstacle
from lockstep.tools.rerun import Replay, Replayer

_POLL_SECONDS = 0.05
_ROUNDING = 1e-3  # of a loss that was summed in another order, or on another device


class Plan(NamedTuple):
    run: Run  # the one that trained the step, which may be a parent
    step: int
    start: int
    checkpoint: Path | None  # unset, it starts as the run did


def plan(run: Run, step: int) -> Plan:
    last = _last_step(run)
    if not 1 <= step <= last:
        have = f"Its steps are 1 to {last}." if last else "It has not finished one yet."
        raise InputError(f"{run.location} has no step {step}. {have}")
    owner = lineage.owner(run, step)
    if owner is None:
        fork = lineage.fork_of(lineage.ancestry(run)[-1])
        assert fork
        raise InputError(
            f"Step {step} was trained before {run.location} branched, by a run that is no longer at {fork.parent}. "
            f"Put that beside it, or replay a step after {fork.step}."
        )
    for saved in reversed(owner.saved_steps()):
        if saved < step and manifest.damage(owner.checkpoint(saved)) is None:
            return Plan(owner, step, saved, owner.checkpoint(saved))
    start = lineage.start_of(owner)
    if start and not lineage.parents_checkpoint(owner):
        raise InputError(
            f"{owner.location} has no whole checkpoint before step {step}, and no parent at hand has that of its fork, "
            f"step {start}. Restore one from a copy."
        )
    return Plan(owner, step, start, None)


def _last_step(run: Run) -> int:
    """Return the last step that can be replayed.

    The step that a run has failed in counts. After an exception, the last few losses before it are not written.
    """
    last = max([lineage.start_of(run), *run.losses()])
    summary = run.summary or {}
    if summary.get("status") != "failed":
        return last
    return 1 + max(last, summary.get("step", 0) if summary.get("error", {}).get("traceback") else 0)


class Phase(NamedTuple):
    """What the step holds for one phase. The first has the comparison with the run."""

    found: dict[str, Any]
    verdict: Verdict | None = None
    comparison: str = ""


def replay(planned: Plan, replayer: Replayer, top: int, seconds: float, pdb: bool) -> Iterator[Phase]:
    """Replay a step, and yield the findings of each of its phases.

    The script waits while the caller has a phase in hand.
    """
    run = planned.run
    step = planned.step
    launch = (covering(run.launches(), planned.start, step) or [{}])[0]
    wanted = Inspection(step, top, seconds, pdb)
    with replayer.replay(planned.checkpoint, [step], launch, wanted) as started:
        file = started.folder.with_name(wanted.file)
        count = 0
        while True:
            status = started.status
            if status is not None:
                break
            if file.exists():
                found = json.loads(file.read_bytes())
                yield Phase(found) if count else Phase(found, *_compare(planned, started, found))
                file.unlink()
                count += 1
            elif not count:
                started.show_progress()
            time.sleep(_POLL_SECONDS)
        if status or not count:
            raise _failure(planned, replayer, started)


def _failure(planned: Plan, replayer: Replayer, started: Replay) -> Exception:
    if started.status == 0:
        return InputError(
            f"The command ended before a lockstep.Trainer had come to step {planned.step}. Give the one that trained "
            "the run, with its full length."
        )
    if started.first_launch() is None and replayer.lost_input:
        return InputError(f"Step {planned.step} cannot be replayed: {replayer.lost_input}.")
    text = f"The replay of step {planned.step} ended with status {started.status}."
    output = started.output().replace(str(started.folder), str(planned.run.location))
    if started.status != 2:
        return RunError(f"{text}\n{output}".strip())
    cause = output.rpartition("error: ")[2].partition(" Put that back")[0]
    return InputError(f"{text} It needs the command and the data that trained {planned.run.location}.\n{cause}".strip())


def _compare(planned: Plan, started: Replay, found: dict[str, Any]) -> tuple[Verdict, str]:
    """Compare the replay's losses with the run's, and return a verdict with its explanation.

    A step that was skipped, or that ended the run, has no loss on record. The steps before it vouch for it.
    """
    run = planned.run
    step = planned.step
    loss = found["loss"]
    recorded = run.losses()
    replayed = (Run(started.folder).losses() if (started.folder / "losses.csv").exists() else {}) | {step: loss}
    has_loss = not math.isnan(recorded.get(step, math.nan))
    steps = [number for number in range(planned.start + 1, step + has_loss) if number in recorded]
    parting = next(compare.in_losses(recorded, replayed, steps), None)
    if has_loss:
        text = f"The loss is {loss!r}"
    elif step in recorded:
        text = f"The run skipped this step. Its loss would have been {loss!r}"
    else:
        text = f"The run failed in this step. Its loss is {loss!r}"
    if parting is None:
        if has_loss:
            return Verdict.PASSED, f"{text}, bit for bit the run's."
        return (
            Verdict.PASSED,
            f"{text}{', and the losses before it are bit for bit those of the run' if steps else ''}.",
        )
    reason = obstacle(covering(run.launches(), planned.start, step), found["launch"])
    parted = f"the run and its replay part at step {parting.step}, where {parting.what}"
    if reason is None:
        return Verdict.FAILED, f"{text}, but {parted}. The code or the data has changed, so this is not the run's step."
    last = max((number for number in steps if not math.isnan(recorded[number])), default=parting.step)
    if math.isclose(recorded[last], replayed.get(last, math.nan), rel_tol=_ROUNDING):
        close = (
            f"and the run's is {recorded[step]!r}" if has_loss else "and the losses before it are close to the run's"
        )
        return Verdict.PASSED, f"{text}, {close}. These steps need not give equal bits, as {reason}."
    return Verdict.NOT_VERIFIABLE, f"{text}, but {parted}. These steps need not repeat, as {reason}."
