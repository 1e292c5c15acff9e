"""Rebuilding one step of a run in a scratch folder. replay/inspection.py is the other end. It only reads the run."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.cluster.replay_request import Inspection
from lockstep.errors import InputError, RunError
from lockstep.job.strategies import STRATEGIES
from lockstep.replay import trace as traces
from lockstep.run import lineage, manifest
from lockstep.run.reader import Checksums, Run, read_checksums
from lockstep.tools import compare
from lockstep.tools.findings import Verdict
from lockstep.tools.provenance import Launch, covering, obstacle
from lockstep.tools.rerun import Replay, Replayer

_POLL_SECONDS = 0.05
_ROUNDING = 1e-3  # of a loss that was summed in another order, or on another device
HAS_CHANGED = "The code or the data has changed, so this is not the run's step."


class Plan(NamedTuple):
    run: Run  # the one that trained the step, which may be a parent
    step: int
    start: int
    checkpoint: Path | None  # unset, it starts as the run did

    @property
    def origin(self) -> str:
        return f"the checkpoint of step {self.start}" if self.start else "the start"

    @property
    def launches(self) -> list[Launch]:
        """The launches that trained the steps which are to be replayed."""
        return covering(self.run.launches(), self.start, self.step)


def plan(run: Run, step: int) -> Plan:
    last = last_step(run)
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


def last_step(run: Run) -> int:
    """Return the last step that can be replayed.

    The step that a run has failed in counts. After an exception, the last few losses before it are not written.
    """
    last = max([lineage.start_of(run), *run.losses()])
    summary = run.summary or {}
    if summary.get("status") != "failed":
        return last
    return 1 + max(last, summary.get("step", 0) if summary.get("error", {}).get("traceback") else 0)


class Phase(NamedTuple):
    """What the step holds for one phase. The first has the comparison with the run.

    One without findings comes last, if only the step's own gradient or update has turned out not to be the run's.
    """

    found: dict[str, Any] | None
    verdict: Verdict | None = None
    comparison: str = ""


def replay(planned: Plan, replayer: Replayer, top: int, seconds: float, pdb: bool) -> Iterator[Phase]:
    """Replay a step, and yield the findings of each of its phases.

    The script waits while the caller has a phase in hand.
    """
    step = planned.step
    wanted = Inspection(step, top, seconds, pdb)
    with replayer.replay(planned.checkpoint, [step], (planned.launches or [{}])[0], wanted) as started:
        file = started.folder.with_name(wanted.file)
        count = 0
        must_repeat = False
        while True:
            status = started.status
            if status is not None:
                break
            if file.exists():
                found = json.loads(file.read_bytes())
                phase = Phase(found) if count else Phase(found, *_compare(planned, started, found))
                must_repeat |= phase.verdict is Verdict.PASSED and not obstacle(planned.launches, found["launch"])
                yield phase
                file.unlink()
                count += 1
            elif not count:
                started.show_progress()
            time.sleep(_POLL_SECONDS)
        if status or not count:
            raise failure(planned, replayer, started)
        outcome = started.folder.with_name(wanted.outcome_file.name)
        if must_repeat and outcome.exists():
            replayed = _by_step(json.loads(outcome.read_bytes()))
            for parting in compare.in_checksums(read_checksums(planned.run.path), replayed, [step]):
                yield Phase(None, Verdict.FAILED, f"But compared with the run, {parting.what}. {HAS_CHANGED}")


def trace(planned: Plan, replayer: Replayer, repeats: int = 1) -> traces.Trace:
    """Replay a step, and return its trace. That has a graph for each of so many runs of its passes."""
    run = planned.run
    step = planned.step
    launches = planned.launches or [{}]
    # A fault of one rank shows only if the ranks are there. But the model must be whole on each, and the operators of
    # sync_batchnorm depend on how many there are.
    configs = [launch.get("config", {}) for launch in run.launches()]
    strategies = [STRATEGIES.get(str(config.get("strategy"))) for config in configs]
    is_sharded = any(strategy is not None and strategy.shards_weights for strategy in strategies)
    wanted = Inspection(step, 0, 0, False, traces=repeats, one_process=is_sharded or bool(run.config.sync_batchnorm))
    with replayer.replay(planned.checkpoint, [step], launches[0], wanted) as started:
        while started.status is None:
            started.show_progress()
            time.sleep(_POLL_SECONDS)
        outcome = started.folder.with_name(wanted.outcome_file.name)
        if started.status or not outcome.exists():
            raise failure(planned, replayer, started)
        found = traces.read(outcome)
        checksums = read_checksums(started.folder) | _by_step(found.checksums)
        parting = _parting(planned, _losses(started) | {step: found.loss}, checksums)
    recorded = read_checksums(run.path).get(step)
    record = traces.Record(
        run=str(run.location),
        loss=run.losses().get(step),
        checksums=recorded and list(recorded),
        processes=launches[-1].get("world_size", 1),
        mismatch=f"they part at step {parting.step}, where {parting.what}" if parting else "",
        obstacle=obstacle(planned.launches, found.launch) or "",
        is_in_promise=not any(launch.get("outside_promise") for launch in [*launches, found.launch]),
    )
    return found._replace(checksums={str(number): list(pair) for number, pair in checksums.items()}, record=record)


def _by_step(checksums: dict[str, list[str]]) -> dict[int, Checksums]:
    return {int(step): Checksums(*pair) for step, pair in checksums.items()}


def _losses(started: Replay) -> dict[int, float]:
    return Run(started.folder).losses() if (started.folder / "losses.csv").exists() else {}


def _steps_on_record(planned: Plan, recorded: dict[int, float]) -> list[int]:
    """Return the steps to compare. One that was skipped, or that ended the run, is vouched for by those before it."""
    has_loss = not math.isnan(recorded.get(planned.step, math.nan))
    return [number for number in range(planned.start + 1, planned.step + has_loss) if number in recorded]


def _parting(planned: Plan, losses: dict[int, float], checksums: dict[int, Checksums]) -> compare.Parting | None:
    """Return where a replay that has given these has parted from the run."""
    recorded = planned.run.losses()
    steps = _steps_on_record(planned, recorded)
    return compare.earliest(
        compare.in_losses(recorded, losses, steps),
        compare.in_checksums(read_checksums(planned.run.path), checksums, steps),
    )


def failure(planned: Plan, replayer: Replayer, started: Replay) -> Exception:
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
    """Compare the replay so far with the run, and return a verdict with its explanation."""
    run = planned.run
    step = planned.step
    loss = found["loss"]
    recorded = run.losses()
    replayed = _losses(started) | {step: loss}
    has_loss = not math.isnan(recorded.get(step, math.nan))
    steps = _steps_on_record(planned, recorded)
    parting = _parting(planned, replayed, read_checksums(started.folder))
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
    reason = obstacle(planned.launches, found["launch"])
    parted = f"the run and its replay part at step {parting.step}, where {parting.what}"
    if reason is None:
        return Verdict.FAILED, f"{text}, but {parted}. {HAS_CHANGED}"
    last = max((number for number in steps if not math.isnan(recorded[number])), default=parting.step)
    if math.isclose(recorded[last], replayed.get(last, math.nan), rel_tol=_ROUNDING):
        close = (
            f"and the run's is {recorded[step]!r}" if has_loss else "and the losses before it are close to the run's"
        )
        return Verdict.PASSED, f"{text}, {close}. These steps need not give equal bits, as {reason}."
    return Verdict.NOT_VERIFIABLE, f"{text}, but {parted}. These steps need not repeat, as {reason}."
