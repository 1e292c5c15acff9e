"""The end of `lockstep replay` that runs in the user's script: train up to a step, hand on what it holds, and exit."""

import json
import math
import pdb
import time
import traceback
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from lockstep.cluster.replay_request import Inspection
from lockstep.compute import metrics
from lockstep.data.inputs import Feed, Input
from lockstep.data.order import Batch
from lockstep.data.sampling.mix import Sources
from lockstep.errors import InputError
from lockstep.job import launch_record
from lockstep.job.arguments import Arguments, prefix
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.optim.update import Stats
from lockstep.replay import trace
from lockstep.replay.ranking import Ranking, SampleScore, lowering_loss_scale
from lockstep.replay.sample_files import file_of
from lockstep.replay.tracing import Tracer, raise_read_errors
from lockstep.reporting.metric_buffer import StepReport
from lockstep.reporting.reporter import Reporter
from lockstep.run import files
from lockstep.training.batch_source import BatchSource
from lockstep.training.gradient_pass import GradientPass
from lockstep.training.loop import train_step
from lockstep.training.phases import Phases
from lockstep.training.session import Session

_PATIENCE = 60.0  # seconds, for the command to take what was found


class Inspector:
    """Examines the step that `lockstep replay` has asked for. Its `run_step` takes the place of `train_step`."""

    def __init__(self, request: Inspection, runtime: Runtime, arguments: Arguments, reporter: Reporter) -> None:
        if request.pdb and runtime.world.size > 1:
            raise InputError(
                f"--pdb needs one process, but the command starts {runtime.world.size}. Give it without its launcher."
            )
        if runtime.world.size > 1 and runtime.strategy.shards_weights:
            raise InputError(
                "Examining a step needs the whole model on each process, but the command shards it over "
                f"{runtime.world.size}. Give it without its launcher."
            )
        self._request = request
        self._runtime = runtime
        self._arguments = arguments
        self._reporter = reporter

    def run_step(self, state: TrainState, source: BatchSource, phases: Phases, session: Session) -> None:
        """Train on a batch as usual. If it is the one that was asked for, examine it instead, and exit.

        Each phase is examined just before it would run, so that a later one has the updates of the earlier ones.
        """
        if state.step + 1 != self._request.step:
            train_step(state, source, phases, session)
            return
        session.begin_step()
        self._reporter.flush()
        self._runtime.console.end_bar()
        phases.turn_graphs_off()  # a graph would run no Python
        batch = source.batch(state.step)
        report = phases.begin_step(batch)
        inputs = source.inputs(batch, repeatable=True)
        raise_read_errors(inputs)
        tracer = None
        traced_inputs = [inputs]
        if self._request.traces:
            tracer = Tracer(self._runtime, self._arguments, state, batch)
            traced_inputs += [tracer.read_again(source) for _ in range(1, self._request.traces)]

        due = phases.scheduled(self._request.step)
        for gradient_pass in due:
            if tracer is not None:
                tracer.record_passes(gradient_pass, traced_inputs)
            else:
                is_finite = self._examine(state.model, gradient_pass, batch, inputs, source.feed)
                if not is_finite or (self._request.pdb and gradient_pass is due[-1]):
                    session.exit_without_saving()
            total = gradient_pass.run(batch, inputs)
            session.before_state_changes()
            with nullcontext() if tracer is None else tracer.recording_update(gradient_pass.phase, total):
                phases.update(gradient_pass, batch, inputs, total, report)
            if Stats.of(report.stats[gradient_pass.prefix]).nonfinite:
                break
        self._write_outcome(state, batch, report, tracer)
        session.exit_without_saving()  # the rest of the script might write outside the scratch folder

    def _write_outcome(self, state: TrainState, batch: Batch, report: StepReport, tracer: Tracer | None) -> None:
        """Leave the checksums of the step that has just been trained for the command, in its trace if there is one."""
        step = self._request.step
        self._reporter.metrics.end_step(batch, report)
        self._reporter.share(in_step=True)
        values = self._reporter.metrics.collect()[step]
        checksums = {str(step): [f"{each:016x}" for each in values.checksums]} if values.checksums else {}
        loss = metrics.means(values.sums).get(f"{prefix(state.phases[0].name)}loss", math.nan)
        file = self._request.outcome_file

        def write() -> None:
            if tracer is None:
                files.write_json(file, checksums)
            else:
                trace.write(file, tracer.finish(self._launch(batch), loss, checksums))

        self._runtime.notices.collect()
        self._runtime.world.on_leader(write)

    def _examine(
        self, model: nn.Module, gradient_pass: GradientPass, batch: Batch, inputs: Iterable[Input], feed: Feed
    ) -> bool:
        """Rank one phase's samples, and hand that to the command. Return whether its loss and gradient are finite."""
        request = self._request
        runtime = self._runtime

        def measure() -> Ranking:
            return Ranking(runtime, self._arguments, model, gradient_pass, batch, inputs, feed)

        try:
            with lowering_loss_scale(measure, gradient_pass.phase.update, runtime.config.batch_size) as ranking:
                samples = ranking.samples(request.top, request.seconds)
        except Exception as error:
            if request.pdb:
                traceback.print_exception(error)
                pdb.post_mortem(error.__traceback__)
            raise
        findings = self._findings(gradient_pass.phase.name, batch, ranking, samples)
        runtime.world.on_leader(lambda: _hand_over(Path(request.file), findings))
        if request.pdb and ranking.micro_batches:
            number = samples[0].micro_batch if samples else ranking.micro_batches[0].number
            print(f"\nStopping in micro-batch {number}, which has the samples {ranking.indices(number)}.", flush=True)
            with torch.compiler.set_stance("force_eager"):
                ranking.debug(number, pdb.Pdb(skip=["torch.*"], nosigint=True))
        return ranking.is_finite

    def _findings(self, phase: str, batch: Batch, ranking: Ranking, samples: list[SampleScore]) -> dict[str, Any]:
        train = self._arguments.train
        return {
            "phase": phase,
            "epoch": batch.epoch,
            "numbering": _numbering(train),
            "loss": ranking.loss,
            "micro_batches": [score._asdict() for score in ranking.micro_batches],
            "samples": [score._asdict() | {"file": file_of(train, score.index)} for score in samples],
            "launch": self._launch(batch),
        }

    def _launch(self, batch: Batch) -> dict[str, Any]:
        """Return what a row of launches.jsonl would say of this process."""
        runtime = self._runtime
        launch = launch_record.describe(runtime.world, runtime.device, batch.step)
        launch["machine"] = launch_record.machine(runtime.device)
        launch["outside_promise"] = runtime.notices.outside_promise
        launch["config"] = {"seed": runtime.config.seed, "threads": runtime.config.threads}
        return launch


def _numbering(train: Any) -> str:
    """Return how the samples of this dataset are numbered, in the words that the command prints."""
    if isinstance(train, Sources):
        return "as in the Mix's sources, laid end to end"
    return "by their place in the stream" if isinstance(train, IterableDataset) else "as in the train dataset"


def _hand_over(file: Path, findings: dict[str, Any]) -> None:
    """Write the file, and wait until the command has printed and removed it, before a debugger shows its prompt."""
    files.write_text(file, json.dumps(findings))
    deadline = time.monotonic() + _PATIENCE
    while file.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
