"""The end of `lockstep replay` that runs in the user's script: train up to a step, hand on what it holds, and exit."""

import json
import pdb
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset

from lockstep.cluster import replay_request
from lockstep.data.inputs import Input
from lockstep.data.order import Batch
from lockstep.data.sampling.mix import Sources
from lockstep.errors import InputError
from lockstep.job import launch_record
from lockstep.job.stopping import ReadError
from lockstep.replay.ranking import ranking_of
from lockstep.replay.sample_files import file_of
from lockstep.run import files
from lockstep.training.batch_source import Repeatable
from lockstep.training.build import Training
from lockstep.training.phases import ActivePhase, Pipeline

_PATIENCE = 60.0  # seconds, for the command to take what was found


def pipeline_for(training: Training, has_body: bool) -> Pipeline:
    wanted = replay_request.inspection()
    return Pipeline(training, has_body) if wanted is None else _InspectingPipeline(training, has_body, wanted)


class _InspectingPipeline(Pipeline):
    """Examines each phase just before it would run, so that a later one has the updates of the earlier ones."""

    def __init__(self, training: Training, has_body: bool, wanted: replay_request.Inspection) -> None:
        super().__init__(training, has_body)
        self._wanted, self._inputs = wanted, Repeatable(())
        if wanted.pdb and (size := training.runtime.world.size) > 1:
            raise InputError(f"--pdb needs one process, but the command starts {size}. Give it without its launcher.")

    def read(self, step: int) -> tuple[Batch, Iterable[Input]]:
        if step + 1 != self._wanted.step:
            return super().read(step)
        self._training.reporter.flush()
        self._runtime.console.end_bar()
        self._graphs.drop()
        for replayer in self._graphs.replayers:
            replayer.active = False  # a graph would run no Python
        batch, inputs = super().read(step)
        self._inputs = Repeatable(inputs)
        for error in [item.error for item in self._inputs if item.error]:
            ReadError(error, "step").raise_own()
        return batch, self._inputs

    def phases_due(self, batch: Batch) -> Iterator[ActivePhase]:
        if batch.step + 1 != self._wanted.step:
            yield from super().phases_due(batch)
            return
        due = [phase for phase in self._phases if self._wanted.step % phase.state.every == 0]
        for phase in due:
            if not self._examine(phase, batch) or phase is due[-1]:
                self._leave()
            yield phase

    def _examine(self, phase: ActivePhase, batch: Batch) -> bool:
        """False if the phase is not finite, so that no later one would have run."""
        wanted, runtime = self._wanted, self._runtime
        try:
            with ranking_of(self._training, phase, batch, self._inputs, self._data.feed) as ranking:
                samples = ranking.samples(wanted.top, wanted.seconds)
        except Exception as error:
            if wanted.pdb:
                traceback.print_exception(error)
                pdb.post_mortem(error.__traceback__)
            raise
        machine = {"machine": self._training.identity.machine, "outside_promise": runtime.notices.outside_promise}
        found = {
            "phase": phase.state.name,
            "epoch": batch.epoch,
            "numbering": _numbering(self._training.given.train),
            "loss": ranking.loss,
            "micro_batches": [micro._asdict() for micro in ranking.micro_batches],
            "samples": [own._asdict() | {"file": file_of(self._training.given.train, own.index)} for own in samples],
            "launch": launch_record.describe(runtime.world, runtime.device, batch.step) | machine,
        }
        runtime.world.on_leader(lambda: _hand_over(Path(wanted.file), found))
        if wanted.pdb and ranking.micro_batches:
            number = samples[0].micro_batch if samples else ranking.micro_batches[0].number
            print(f"\nStopping in micro-batch {number}, which has the samples {ranking.indices(number)}.", flush=True)
            with torch.compiler.set_stance("force_eager"):
                ranking.debug(number, pdb.Pdb(skip=["torch.*"], nosigint=True))
        return ranking.is_finite

    def _leave(self) -> NoReturn:
        self._training.record.in_use = False
        sys.exit(0)  # the rest of the script might write outside the scratch folder


def _numbering(train: Any) -> str:
    if isinstance(train, Sources):
        return "as in the Mix's sources, laid end to end"
    return "by their place in the stream" if isinstance(train, IterableDataset) else "as in the train dataset"


def _hand_over(file: Path, found: dict[str, Any]) -> None:
    """The command removes the file once it has printed it. Until then, a debugger's prompt would be in the way."""
    files.write_text(file, json.dumps(found))
    deadline = time.monotonic() + _PATIENCE
    while file.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
