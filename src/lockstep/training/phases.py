"""What one training loop holds between the data and the update: loader workers, sums and CUDA graphs."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from lockstep.compute import cuda_graphs, determinism, models
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.heap import reusing_memory
from lockstep.compute.metrics import Total, is_host
from lockstep.compute.micro_batch import LaterPhaseRunner, Runner
from lockstep.compute.snapshot import Snapshot
from lockstep.data.inputs import Input
from lockstep.data.order import Batch
from lockstep.data.sampling.samplers import SamplerOrder
from lockstep.data.seeds import derive, reseed
from lockstep.job.arguments import prefix
from lockstep.job.evaluation import Evaluator
from lockstep.job.state import PhaseState
from lockstep.optim import optimizers
from lockstep.optim.update import Stats
from lockstep.parallel.batch_loss import BatchLossRunner
from lockstep.parallel.strategy import Reducer
from lockstep.parallel.sync_batchnorm.runner import SyncBatchNormRunner
from lockstep.reporting.metric_buffer import StepReport
from lockstep.run import codec
from lockstep.training.batch_source import Repeatable, TrainingData
from lockstep.training.build import Training

_LARGE = 500_000_000  # trained parameters


class ActivePhase(NamedTuple):
    state: PhaseState
    prefix: str
    runner: Runner
    reducer: Reducer
    updates: Replayer


class Pipeline:
    def __init__(self, training: Training, has_body: bool) -> None:
        runtime, state = training.runtime, training.state
        self._training, self._runtime, self._state, self._clock = training, runtime, state, runtime.clock
        models.check_parameters(state.model, state.names)
        config, device = runtime.config, runtime.device
        wanted = runtime.strategy.supports_graphs and (not has_body if config.graphs is None else config.graphs)
        recorder = cuda_graphs.recorder_for(device, state.model) if wanted and not training.checks.is_stateful else None
        if recorder and config.graphs is None and sum(p.numel() for p in state.names if p.requires_grad) > _LARGE:
            runtime.notices.say("The model is large, so it runs without CUDA graphs, which would mostly cost memory.")
            recorder = None
        self._graphs = Graphs(recorder, device, runtime.notices)
        self._throttle = cuda_graphs.Throttle(device) if device.type == "cuda" else None
        self._buffers = Buffers(state.model)
        has_hooks = training.given.validate is not None or training.given.has_adapter
        # Reading an epoch ahead would also be wrong for a sampler that a checkpoint saves, through the Trainer's state.
        may_save_sampler = bool(state.user) and isinstance(training.order, SamplerOrder)
        self.data_may_change = has_body or has_hooks or may_save_sampler
        self._data = TrainingData(training, self.data_may_change)
        self._trained = self._trained_now()
        self._phases = [self._activate(phase) for phase in state.phases]
        self.evaluator = Evaluator(runtime, training.replica, self._buffers, self._graphs)
        self.report = StepReport({}, {}, [])
        self._cleanup = ExitStack()

    def __enter__(self) -> "Pipeline":
        if self._throttle is None:
            self._cleanup.enter_context(reusing_memory())
        self._cleanup.enter_context(self._state.modes.using(training=True))
        self._clock.lap("setup")
        return self

    def __exit__(self, *error: object) -> None:
        with self._cleanup:
            self._data.close()
            self._release()

    def read(self, step: int) -> tuple[Batch, Iterable[Input]]:
        """A step's batch, and this rank's part of it."""
        batch = self._data.batch(step)
        self.report = StepReport({}, {}, [])
        for phase in self._phases:
            phase.runner.set_step(step)
            phase.state.update.note_rates(self.report.rates, phase.prefix)
        self._clock.lap("other")
        if self._data.is_skipped(batch):
            return batch, ()
        inputs = self._training.checks.audits.before_step(self._data.read(batch), self._data.feed)
        return batch, Repeatable(inputs) if self._goes_on_after_an_update() else inputs

    def phases_due(self, batch: Batch) -> Iterable[ActivePhase]:
        if self._data.is_skipped(batch):
            reseed(batch.seed, self._runtime.device)  # for the draws of a loop's body
            return ()
        due = [phase for phase in self._phases if (batch.step + 1) % phase.state.every == 0]  # the first always is
        config = self._runtime.config
        skips = config.on_nonfinite == "skip" and not self._runtime.strategy.shards_weights
        if skips and (len(due) > 1 or due[0].state.update.closure.is_possible):
            return self._all_or_none(due, batch)
        return due

    def _all_or_none(self, phases: list[ActivePhase], batch: Batch) -> Iterator[ActivePhase]:
        """If a later phase or a closure's pass is to be skipped, this undoes what came before it in the step."""
        undo = self._snapshot()
        for phase in phases:
            yield phase
            if Stats.of(self.report.stats[phase.prefix]).nonfinite:
                undo()
                reseed(batch.seed, self._runtime.device)
                return

    def update(self, phase: ActivePhase, batch: Batch, total: Total, again: Callable[[], Total]) -> None:
        update, seed, calls = phase.state.update, self._seed(phase, batch), itertools.count()

        def closure() -> Total:
            total = again()
            reseed(derive(seed, next(calls)), self._runtime.device)  # or they would follow this rank's micro-batches
            return total

        self._clock.lap("communication")
        self._training.checkpointer.reclaim()
        update.set_step(batch.step, phase.state.every)
        probe = total.probe() if is_host(self._runtime.device) and not update.fp16 else None
        if not math.isfinite(probe or 0) and self._runtime.config.on_nonfinite == "stop":
            self.report.suspects.extend(
                self._training.checks.audits.find_nonfinite(phase.state, self._data.read_again(batch))
            )
        self.report.stats[phase.prefix] = update(total, probe, seed, phase.updates, closure)
        self._clock.lap("update")
        if self._throttle is not None and phase is self._phases[0]:
            self._throttle.end_step()
        if self._graphs.recorder is not None:
            self._graphs.may_record |= phase is self._phases[-1]
            phase.runner.check_graphs()
        if self._throttle is not None:
            self._clock.waited += self._clock.lap("compute")

    def abandon_step(self) -> None:
        """After a micro-batch has failed on this rank: let the other ranks get to the step's vote."""
        for phase in self._phases:
            phase.reducer.abandon()

    def check_graphs(self) -> None:
        """Before a save: no checkpoint may hold steps from a graph that has gone out of date."""
        for phase in self._phases:
            phase.runner.check_graphs(now=True)

    def follow_changes(self, ends_epoch: bool, drop_graphs: bool = False) -> None:
        """The body of a `steps()` loop may freeze parameters, assign buffers, and change the dataset between epochs."""
        determinism.use_threads(self._runtime.config.threads)
        self._buffers.rebind()
        if drop_graphs:
            self._graphs.drop()
        if (trained := self._trained_now()) != self._trained:
            self._release()
            self._trained = trained
            self._phases = [self._activate(phase) for phase in self._state.phases]
        if ends_epoch:
            models.check_parameters(self._state.model, self._state.names)
            self.end_epoch()

    def end_epoch(self) -> None:
        """The user's code may have changed the dataset, or the weights of its sampler."""
        if self._data.end_epoch():
            self._graphs.drop()

    def _trained_now(self) -> list[int]:
        marks: list[int] = [parameter.requires_grad for parameter in self._state.names]
        for phase in self._state.phases:
            if phase.name:  # it trains only what its own optimizers hold
                marks += [len(optimizer.param_groups) for optimizer in phase.update.optimizers]
        return marks

    def _activate(self, phase: PhaseState) -> ActivePhase:
        replica, model, scale = self._training.replica, self._state.model, phase.update.backward_scale
        step, label = replica.steps[phase.name], f"{phase.name} phase's " if phase.name else ""
        parameters = optimizers.trained_by(phase.update.optimizers if phase.name else None, self._state.names)
        config, shared = self._runtime.config, (self._graphs, self._runtime.world, self._runtime.link)

        def wrap(runner: Runner) -> Runner:
            if config.sync_batchnorm and self._runtime.strategy.uses_sync_batchnorm_runner:
                return SyncBatchNormRunner(runner, model, parameters, self._buffers, *shared)
            return runner

        runner: Runner
        if replica.batch_loss is not None:
            runner = BatchLossRunner(model, step, replica.batch_loss, self._buffers, scale, *shared, wrap)
        else:
            kind = Runner if phase is self._state.phases[0] else LaterPhaseRunner
            replayer, only = Replayer(f"{label}step", self._graphs), parameters if phase.name else None
            runner = kind(model, step, self._buffers, scale, replayer, only)
        model.zero_grad()
        reducer = replica.engine.reducer(parameters, self._buffers)
        updates = Replayer(f"{label}update", self._graphs, repeatable=False)
        return ActivePhase(phase, prefix(phase.name), wrap(runner), reducer, updates)

    def _release(self) -> None:
        self._graphs.drop()  # before the process group goes
        for phase in self._phases:
            phase.reducer.close()
        self._state.model.zero_grad()

    def _goes_on_after_an_update(self) -> bool:
        return len(self._phases) > 1 or self._phases[0].state.update.closure.is_possible

    def _seed(self, phase: ActivePhase, batch: Batch) -> int:
        is_first = phase is self._phases[0]
        return batch.seed if is_first else self._training.order.update_seed(batch.step, phase.state.name)

    def _snapshot(self) -> Callable[[], None]:
        """A function that puts the weights and the optimizers back as they are now."""
        state, tensors = self._state, dict[str, torch.Tensor]()
        live: list[Any] = [*state.names, *self._buffers.tensors(), *state.average.tensors.values()]
        snapshot = Snapshot(live)
        saved = codec.encode([phase.state_dict() for phase in state.phases], tensors)
        tensors = {key: tensor.detach().clone() for key, tensor in tensors.items()}

        def undo() -> None:
            self._graphs.drop()  # the optimizers get new tensors
            snapshot.restore()
            for phase, own in zip(state.phases, codec.decode(saved, lambda entry: tensors[entry["key"]]), strict=True):
                phase.load_state_dict(own)

        return undo
