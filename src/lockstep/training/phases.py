"""The phases of a step, each a gradient pass and an update. A plain run has one phase, and a GAN has two."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lockstep.compute import cuda_graphs, determinism, models
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.heap import reusing_memory
from lockstep.compute.metrics import Total, is_host
from lockstep.compute.micro_batch import LaterPhaseRunner, Runner
from lockstep.compute.snapshot import Snapshot
from lockstep.data.inputs import Input
from lockstep.data.order import Batch, MicroBatch
from lockstep.data.seeds import derive, reseed
from lockstep.job.plan import Plan
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import PhaseState, TrainState
from lockstep.job.stopping import Votes
from lockstep.optim import optimizers
from lockstep.optim.update import Stats
from lockstep.parallel.batch_loss import BatchLossRunner
from lockstep.parallel.sync_batchnorm.runner import SyncBatchNormRunner
from lockstep.reporting.metric_buffer import MetricBuffer, StepReport
from lockstep.run import codec
from lockstep.training.gradient_pass import GradientPass

_MOST_PARAMETERS_FOR_GRAPHS = 500_000_000  # trained ones, unless the user asks for graphs


class Phases:
    """Decides which phases run in a step, and applies their updates.

    It holds what one loop needs for that and never saves: a `GradientPass` for each phase, and the CUDA graphs.
    """

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        replica: Replica,
        state: TrainState,
        metrics: MetricBuffer,
        votes: Votes,
        find_nonfinite: Callable[[PhaseState, Batch], list[MicroBatch]],
        inputs_alone: Callable[[Exception, Batch], Iterable[Input] | None],
        may_use_graphs: bool,
    ) -> None:
        """`find_nonfinite` returns this rank's micro-batches whose gradient is not finite, for the error message.

        `inputs_alone` returns a whole batch's inputs, if after that error this rank is to finish the step alone.
        """
        models.check_parameters(state.model, state.names)
        self._runtime = runtime
        self._config = runtime.config
        self._device = runtime.device
        self._clock = runtime.clock
        self._plan = plan
        self._replica = replica
        self._state = state
        self._metrics = metrics
        self._votes = votes
        self._find_nonfinite = find_nonfinite
        self._keep_layout()
        recorder = self._graph_recorder() if may_use_graphs else None
        self.graphs = Graphs(recorder, self._device, runtime.notices, models.dense_tensors(state.model))
        self.graphs.check_all = self._check_graphs
        self._bytes_for_reading: Callable[[], int | None] | None = None
        self._measures_update = False
        may_choose = recorder is not None and self._config.graphs is None and self._device.type == "cuda"
        self._temporaries_at_start = cuda_graphs.temporaries(self._device) if may_choose else None
        self._inputs_alone = inputs_alone
        self._throttle = cuda_graphs.Throttle(self._device) if self._device.type == "cuda" else None
        self.buffers = Buffers(state.model)
        self.passes: list[GradientPass] = []
        self._update_replayers: dict[str, Replayer] = {}  # by the phase's name
        self._trained = self._what_is_trained()
        self._build_passes()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the optimizers in training mode for the length of a loop, and free the sums and graphs afterwards."""
        heap = nullcontext() if self._device.type == "cuda" else reusing_memory()
        with heap, self._state.modes.using(training=True):
            self._clock.lap("setup")
            no_graphs = self._replica.graphs
            self._replica.graphs = self.graphs
            try:
                yield
            finally:
                self._replica.graphs = no_graphs
                self._release()

    def let_graphs_crowd_gpu(self, bytes_for_reading: Callable[[], int | None]) -> None:
        """Allow graphs that leave no room for an eager run, if the next update shows what else each step needs."""
        self._bytes_for_reading = bytes_for_reading
        first = self.passes[0]
        # Other kinds of step, and the user's code inside an update, may need more in a later step than in the first.
        is_plain = len(self.passes) == 1 and type(first.runner) is Runner and not first.phase.update.may_draw
        self._measures_update = is_plain and self.graphs.recorder is not None and self._device.type == "cuda"

    # One step

    @property
    def repeat_inputs(self) -> bool:
        """Whether a step goes through its inputs again after an update: in a later phase, or in a closure."""
        return len(self.passes) > 1 or self.passes[0].phase.update.closure.is_possible

    def begin_step(self, batch: Batch) -> StepReport:
        """Give the step functions the step's number. Return a report, which so far has only the learning rates."""
        self.graphs.may_have_moved = True  # the user's code may have run since the last step
        report = StepReport({}, {}, [])
        for gradient_pass in self.passes:
            gradient_pass.runner.set_step(batch.step)
            gradient_pass.phase.update.note_rates(report.rates, gradient_pass.prefix)
        return report

    def due(self, batch: Batch, report: StepReport) -> Iterable[GradientPass]:
        """Return the gradient passes to run for this batch. Update after each, before taking the next."""
        step = batch.step + 1
        if step in self._plan.skip_steps:
            reseed(batch.seed, self._device)  # for the draws of a loop's body
            return ()
        due = self.passes if len(self.passes) == 1 else self.scheduled(step)  # the first phase runs in every step
        may_skip = self._config.on_nonfinite == "skip" and not self._runtime.strategy.shards_weights
        if may_skip and (len(due) > 1 or due[0].phase.update.closure.is_possible):
            return self._all_or_none(due, batch, report)
        return due

    def scheduled(self, step: int) -> list[GradientPass]:
        """Return the gradient passes of the phases whose `every` divides this step's number."""
        return [gradient_pass for gradient_pass in self.passes if step % gradient_pass.phase.every == 0]

    def update(
        self, gradient_pass: GradientPass, batch: Batch, inputs: Iterable[Input], total: Total, report: StepReport
    ) -> None:
        """Step one phase's optimizers with the gradient that its pass has summed, and add the result to the report."""
        phase = gradient_pass.phase
        is_first = gradient_pass is self.passes[0]
        seed = batch.seed if is_first else self._plan.order.update_seed(batch.step, phase.name)
        closure_calls = itertools.count()

        def closure() -> Total:
            """Sum the gradient again, for an optimizer such as L-BFGS."""
            new_total = gradient_pass.run(batch, inputs, log_values=False)
            reseed(derive(seed, next(closure_calls)), self._device)  # or draws would follow this rank's micro-batches
            return new_total

        if self._temporaries_at_start is not None:
            self._keep_graphs_if_useful(self._temporaries_at_start)
        phase.update.set_step(batch.step, phase.every)
        # The probe is finite if the gradient is. Only on a CPU can it be read without waiting.
        probe = total.read_and_probe() if is_host(self._device) and not phase.update.fp16 else None
        if probe is not None and not math.isfinite(probe) and self._config.on_nonfinite == "stop":
            report.suspects.extend(self._find_nonfinite(phase, batch))
        replayer = self._update_replayers[phase.name]
        if self._measures_update:
            torch.cuda.empty_cache()  # what is cached afterwards is then what the update has needed
        report.stats[gradient_pass.prefix] = phase.update(total, probe, seed, replayer, closure)
        if self._measures_update:
            self._note_what_a_step_needs(total)
        self._clock.lap("update")

        if self._throttle is not None and is_first:
            self._throttle.end_step()
        if self.graphs.recorder is not None:
            if gradient_pass is self.passes[-1]:
                self.graphs.end_step()
            gradient_pass.runner.check_graphs()
            phase.update.checksums = None  # a check may have written over the buffers' copies, which they cover
        if self._throttle is not None:
            self._clock.waited += self._clock.lap("compute")

    def abandon_step(self) -> None:
        """Let the other ranks get to the step's vote, after a micro-batch has failed on this one."""
        for gradient_pass in self.passes:
            gradient_pass.reducer.abandon()

    # Between steps

    def follow_changes(self, between_epochs: bool, drop_graphs: bool = False) -> None:
        """Take in what the user's code may have done to the model, such as freezing parameters or assigning buffers."""
        determinism.use_threads(self._config.threads)
        self.buffers.rebind()
        self._keep_layout()
        if drop_graphs:
            self.graphs.drop()
        trained = self._what_is_trained()
        if trained != self._trained:
            self._release()
            self._trained = trained
            self._build_passes()
            self.graphs.needed_beside = None  # the optimizer may make more state
        if between_epochs:
            models.check_parameters(self._state.model, self._state.names)

    def drop_graphs(self) -> None:
        self.graphs.drop()

    def turn_graphs_off(self) -> None:
        """Run everything eagerly from now on."""
        self.graphs.drop()
        for replayer in self.graphs.replayers:
            replayer.active = False

    def before_save(self) -> None:
        """Compare each CUDA graph with an eager run. No checkpoint may hold steps from one that is out of date."""
        self._check_graphs()
        self.graphs.make_room(checking=False)

    def _check_graphs(self) -> None:
        # In the middle of a step, the buffers hold what its first micro-batch has left for the update.
        with Snapshot(self.buffers.committed() if self.graphs.crowds_gpu else ()):
            for gradient_pass in self.passes:
                gradient_pass.runner.check_graphs(now=True)

    # Skipping a step whose gradient is not finite

    def _all_or_none(self, due: list[GradientPass], batch: Batch, report: StepReport) -> Iterator[GradientPass]:
        """Yield the passes. If a later phase or a closure's pass is not finite, undo the step's earlier updates."""
        undo = self._prepare_undo()
        for gradient_pass in due:
            yield gradient_pass
            if Stats.of(report.stats[gradient_pass.prefix]).nonfinite:
                undo()
                reseed(batch.seed, self._device)
                return

    def _prepare_undo(self) -> Callable[[], None]:
        """Return a function that puts the weights and the optimizers back as they are now."""
        state = self._state
        weights = Snapshot([*state.names, *self.buffers.tensors(), *state.average.tensors.values()])
        optimizer_tensors: dict[str, torch.Tensor] = {}
        encoded = codec.encode([phase.state_dict() for phase in state.phases], optimizer_tensors)
        optimizer_copies = {key: tensor.detach().clone() for key, tensor in optimizer_tensors.items()}

        def undo() -> None:
            self.graphs.drop()  # the optimizers get new tensors
            weights.restore()
            saved_phases = codec.decode(encoded, lambda entry: optimizer_copies[entry["key"]])
            for phase, saved in zip(state.phases, saved_phases, strict=True):
                phase.load_state_dict(saved)

        return undo

    # Building

    def _graph_recorder(self) -> Any:
        """Return what records CUDA graphs, or None if this job runs without them."""
        if not self._runtime.strategy.supports_graphs:
            return None
        recorder = cuda_graphs.recorder_for(self._device, self._state.model)
        if recorder is None or self._config.graphs:
            return recorder
        trained = sum(parameter.numel() for parameter in self._state.names if parameter.requires_grad)
        if trained <= _MOST_PARAMETERS_FOR_GRAPHS:
            return recorder
        self._runtime.notices.say("The model is large, so it runs without CUDA graphs, which would be slow to check.")
        return None

    def _keep_graphs_if_useful(self, temporaries_at_start: tuple[int, int]) -> None:
        """Decide on graphs, once the first gradient pass has shown how large the step's tensors are."""
        self._temporaries_at_start = None
        if cuda_graphs.keeps_gpu_busy(temporaries_at_start, cuda_graphs.temporaries(self._device)):
            self.turn_graphs_off()
            self.graphs.recorder = None
            self._measures_update = False
            self._runtime.notices.say(
                "The step's tensors are large, so it runs without CUDA graphs, which would not speed it up. "
                "Set graphs=True to record them anyway."
            )

    def _note_what_a_step_needs(self, total: Total) -> None:
        """Tell the graphs how much memory to leave for the update that has just run, and for reading a batch."""
        assert self._bytes_for_reading is not None
        self._measures_update = False
        for_reading = self._bytes_for_reading()
        if for_reading is None:
            return
        # A parameter that has had no gradient, or whose update was skipped, gets its optimizer's state later.
        states = [optimizer.state for optimizer in self._state.optimizers]
        stateless = [parameter for parameter in total.parameters if not any(state.get(parameter) for state in states)]
        later_state = 4 * sum(parameter.nbytes for parameter in stateless)  # with the temporaries of its update
        self.graphs.needed_beside = cuda_graphs.cached_bytes(self._device) + later_state + for_reading

    def _keep_layout(self) -> None:
        """Make the weights channels-last again, as a resume would, if the script has assigned other tensors to them."""
        if self._replica.channels_last:
            optimizers.make_channels_last(self._replica.channels_last, self._state.optimizers)

    def _what_is_trained(self) -> list[int]:
        """Return a list that changes when a parameter is frozen or unfrozen, or a phase gets a parameter group."""
        marks: list[int] = [parameter.requires_grad for parameter in self._state.names]
        for phase in self._state.phases:
            if phase.name:  # it trains only what its own optimizers hold
                marks += [len(optimizer.param_groups) for optimizer in phase.update.optimizers]
        return marks

    def _build_passes(self) -> None:
        passes = []
        for phase in self._state.phases:
            label = f"{phase.name} phase's " if phase.name else ""
            parameters = optimizers.trained_by(phase.update.optimizers if phase.name else None, self._state.names)
            runner = self._runner_for(phase, parameters, label)
            self._state.model.zero_grad()
            reducer = self._replica.engine.reducer(parameters, self.buffers)
            passes.append(
                GradientPass(self._runtime, phase, runner, reducer, self._metrics, self._votes, self._go_on_alone)
            )
            self._update_replayers[phase.name] = Replayer(f"{label}update", self.graphs, repeatable=False)
        self.passes = passes

    def _go_on_alone(self, error: Exception, batch: Batch) -> bool:
        """If a pass has lost a rank when the step has made an update already, prepare all passes to run on one rank.

        The update cannot be taken back, but one process gives the same bits as many, so the step can be finished.
        """
        all_inputs = self._inputs_alone(error, batch)
        if all_inputs is None:
            return False
        passes = self.passes  # they must stay, as the step is going through them
        self._release()
        self._build_passes()
        for gradient_pass, rebuilt in zip(passes, self.passes, strict=True):
            gradient_pass.runner = rebuilt.runner
            gradient_pass.reducer = rebuilt.reducer
            gradient_pass.runner.set_step(batch.step)
            gradient_pass.all_inputs = all_inputs
        self.passes = passes
        return True

    def _runner_for(self, phase: PhaseState, parameters: list[nn.Parameter], label: str) -> Runner:
        """Return the kind of `Runner` that this phase's step needs."""
        model = self._state.model
        step = self._replica.steps[phase.name]
        batch_loss = self._replica.batch_loss
        scale = phase.update.backward_scale
        world = self._runtime.world
        link = self._runtime.link

        def with_sync_batchnorm(runner: Runner) -> Runner:
            if self._config.sync_batchnorm and self._runtime.strategy.uses_sync_batchnorm_runner:
                return SyncBatchNormRunner(runner, model, parameters, self.buffers, self.graphs, world, link)
            return runner

        if batch_loss is not None:
            return with_sync_batchnorm(
                BatchLossRunner(
                    model, step, batch_loss, self.buffers, scale, self.graphs, world, link, with_sync_batchnorm
                )
            )
        kind = Runner if phase is self._state.phases[0] else LaterPhaseRunner
        replayer = Replayer(f"{label}step", self.graphs)
        return with_sync_batchnorm(kind(model, step, self.buffers, scale, replayer, parameters if phase.name else None))

    def _release(self) -> None:
        self.graphs.drop()  # before the process group goes
        for gradient_pass in self.passes:
            gradient_pass.reducer.close()
        self._state.model.zero_grad()
