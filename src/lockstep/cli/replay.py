"""`lockstep replay RUN --step N [-- COMMAND]`."""

import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep import locations
from lockstep.cli import rerunning
from lockstep.cli.columns import table
from lockstep.durations import to_seconds
from lockstep.errors import InputError, RunError
from lockstep.job import advice
from lockstep.replay import trace as traces
from lockstep.run.reader import Run
from lockstep.text import counted
from lockstep.tools import replay as replaying
from lockstep.tools.findings import Verdict
from lockstep.tools.provenance import printable
from lockstep.tools.rerun import Replayer

_TRAIN = ["lockstep", "train"]
_STATUS = {Verdict.PASSED: 0, Verdict.FAILED: 1, Verdict.NOT_VERIFIABLE: rerunning.NOT_VERIFIABLE}


@dataclass
class _Command:
    command: list[str]

    def replay(
        self,
        run: Path,
        /,
        step: int,
        top: int = 10,
        time_limit: str = "1m",
        pdb: bool = False,
        data: Path | None = None,
        trace: Path | None = None,
    ) -> int:
        """Rebuild one step on one process, and rank its micro-batches and samples by loss and gradient norm.

        For your own script or recipe, add its command: `lockstep replay RUN --step N -- python train.py`.
        The exit status is 0 if the step is the run's, 1 if it is not, and 3 if it is not but need not be.

        Args:
            run: A run folder. It is left as it is.
            step: The step, counted from 1 as in losses.csv. It may be one that was skipped, or that ended the run.
            top: List this many by loss, and with them any others among this many by gradient norm.
            time_limit: How long to go on measuring single samples, the likeliest first. Each takes one pass.
            pdb: Then stop inside your step function, on the micro-batch that has the first sample.
            data: Where a built-in recipe's data is now, if it has moved.
            trace: Instead of ranking the samples, write this file, for `lockstep why` to compare with another.
        """
        if top < 1:
            raise InputError(f"--top is {top}. Give 1 or more.")
        if trace is not None:
            _check_trace_file(trace, pdb)
        rerunning.refuse_with_command(self.command, data=data)
        seconds = to_seconds(time_limit, "--time-limit")
        opened = Run(run)
        plan = replaying.plan(opened, step)
        line = rerunning.ProgressLine()
        activity = "tracing" if trace else "ranking the samples of"

        def show_progress(done: int) -> None:
            if not pdb:  # the script then has the terminal
                line.show(f"{activity} step {step}" if done >= step - 1 else f"at step {done} of {step}")

        replayer = Replayer(plan.run, self.command, None, data, show_progress)
        if replayer.obstacle:
            with_command = advice.replay(opened.location, step, rerunning.recorded_command(plan.run))
            raise rerunning.needs_command(plan.run, with_command)
        print(printable(f"Replaying step {step} of {plan.run.location} from {plan.origin}."), flush=True)
        if trace is not None:
            return _write_trace(plan, replayer, trace, line)
        status = 0
        try:
            for phase in replaying.replay(plan, replayer, top, seconds, pdb):
                line.clear()
                if phase.verdict:
                    status = _STATUS[phase.verdict]
                    print(printable(phase.comparison))
                if phase.found:
                    print(_describe(phase.found, top), flush=True)
        finally:
            line.clear()
        if status == 0 and math.isfinite(plan.run.losses().get(step, math.nan)):
            print(printable(f"To train on without this step: {self._branch_past(plan, data)}"))
        return status

    def _branch_past(self, plan: replaying.Plan, data: Path | None) -> str:
        run = plan.run
        config_file = locations.join(run.location, "config.yaml")
        typed = self.command or ["lockstep", "train", str(run.recipe), "--config", str(config_file)]
        starts = [at for at in range(len(typed)) if [Path(typed[at]).name, *typed[at + 1 : at + 2]] == _TRAIN]
        typed = [*_TRAIN, *typed[starts[0] + 2 :]] if starts else typed
        adviser = advice.Advice(run.config, typed + (["--data", str(data)] if data else []), run.path)
        return adviser.branch(before=plan.step, skip_steps=adviser.skip_steps(plan.step))


def main(argv: list[str]) -> int:
    return rerunning.run(lambda command: _Command(command).replay, argv, "lockstep replay")


def _check_trace_file(file: Path, pdb: bool) -> None:
    """Refuse before the replay what would fail after it, or would destroy a file."""
    if pdb:
        raise InputError("--trace and --pdb do not go together. Give one of them.")
    if file.is_dir() or not os.access(file.parent, os.W_OK) or not file.parent.is_dir():
        raise InputError(f"{file} cannot be written. Give --trace a file in a folder that exists, such as a.trace.")
    if file.exists() and not traces.is_trace(file):
        raise InputError(f"{file} exists, and is no trace. Give --trace another name.")


def _write_trace(plan: replaying.Plan, replayer: Replayer, file: Path, line: rerunning.ProgressLine) -> int:
    try:
        trace = replaying.trace(plan, replayer)
    finally:
        line.clear()
    try:
        traces.write(file, trace)
    except OSError as error:
        raise RunError(f"{file} cannot be written: {error.strerror}.") from None
    assert trace.record is not None
    status = 0
    verdict = "The replay has the run's bits."
    if trace.record.mismatch:
        status = rerunning.NOT_VERIFIABLE if trace.record.obstacle else 1
        cause = f"They need not agree, as {trace.record.obstacle}." if trace.record.obstacle else replaying.HAS_CHANGED
        verdict = f"The replay does not have the run's bits: {trace.record.mismatch}. {cause}"
    print(printable(verdict))
    print(printable(f"Wrote {file}. To compare it with a run or a trace: lockstep why {shlex.quote(str(file))} OTHER"))
    return status


def _describe(found: dict[str, Any], top: int) -> str:
    micros = found["micro_batches"]
    samples = found["samples"]
    parts = [printable(f"The {found['phase']} phase, whose loss is {found['loss']:.6g}:")] if found["phase"] else []
    rows = [[str(micro["number"]), str(micro["size"]), *cells] for micro, cells in _ranked(micros, top)]
    parts.append(table([["micro-batch", "samples", "loss", "gradient norm", "its rank"], *rows], right=range(5)))
    rows = [
        [str(sample["index"]), str(sample["micro_batch"]), *cells, sample["file"] or ""]
        for sample, cells in _ranked(samples, top)
    ]
    if rows:
        heading = ["sample", "micro-batch", "loss", "gradient norm", "its rank", "file"]
        parts.append(table([heading, *rows], right=range(5)))
    count = sum(micro["size"] for micro in micros)
    measured = sum(sample["norm"] is not None for sample in samples)
    notes = [f"The step has {counted(count, 'sample')} of epoch {found['epoch']}, numbered {found['numbering']}."]
    if any(sample["alone"] for sample in samples):
        notes.append("Where their micro-batch cannot tell them apart, they ran alone: without dropout, and with")
        notes.append("BatchNorm's running statistics.")
    if not samples:
        notes.append("The step does not run on a single sample. Return one loss for each example to have them ranked.")
    elif 0 < measured < count:
        notes.append(f"The gradient norm is measured for {measured:,} of them. A longer --time-limit may reach more.")
    return "\n" + "\n\n".join([*parts, "\n".join(notes)])


def _ranked(scores: list[dict[str, Any]], top: int) -> list[tuple[dict[str, Any], list[str]]]:
    """Return the scores to list, in their own order, each with its loss, its norm and that norm's rank as text."""
    norms = {at: score["norm"] for at, score in enumerate(scores) if score["norm"] is not None}
    order = sorted(norms, key=lambda at: -norms[at] if math.isfinite(norms[at]) else -math.inf)
    ranks = {at: rank for rank, at in enumerate(order, 1)}
    listed = []
    for at, score in enumerate(scores):
        if at < top or ranks.get(at, math.inf) <= top:
            listed.append((score, [_cell(score["loss"]), _cell(score["norm"]), str(ranks.get(at, ""))]))
    return listed


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:#.4g}".rstrip(".")
