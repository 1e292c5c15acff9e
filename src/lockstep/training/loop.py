"""The training loop. `train_step` is what happens to a batch, and `train` is what happens between two of them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from lockstep.checkpoint.rescue import Rescue
from lockstep.checkpoint.takeover import Takeover
from lockstep.data.inputs import Input
from lockstep.data.order import Batch, MicroBatch
from lockstep.data.sampling.samplers import SamplerOrder
from lockstep.job.adapter import Adapter
from lockstep.job.evaluation import Evaluator
from lockstep.job.state import PhaseState, TrainState
from lockstep.job.stopping import Ending, SignalledError
from lockstep.optim.update import Stats
from lockstep.training.batch_source import BatchSource
from lockstep.training.build import Training
from lockstep.training.phases import Phases
from lockstep.training.session import Launch, Pause, Saves, Session
from lockstep.training.validation import Validator

TrainStep = Callable[[TrainState, BatchSource, Phases, Session], None]


@dataclass(frozen=True)
class Progress:
    """The state of the run after one step. It is the same on every rank."""

    step: int
    """The number of finished steps, from 1."""
    epoch: int
    """The epoch that this step was in, from 1."""
    epoch_end: bool
    """Whether this step was the last of its epoch."""
    val: dict[str, float] | None
    """The validation that followed this step, if one did."""
    _loss: Any = field(repr=False, compare=False)

    @property
    def loss(self) -> float:
        """The whole batch's loss, or NaN for a skipped step. On a GPU, reading it waits for the step to finish."""
        stats = Stats.of(self._loss)
        return stats.total / stats.count if stats.count else 0.0


def train_step(state: TrainState, source: BatchSource, phases: Phases, session: Session) -> None:
    """Train on one batch. Every rank runs this, on its own share of the micro-batches."""
    session.begin_step()
    batch = source.batch(state.step)  # the indices and the seed of each micro-batch, of all ranks
    report = phases.begin_step(batch)
    inputs = source.inputs(batch, repeatable=phases.repeat_inputs)  # this rank's data, read as it is needed
    for gradient_pass in phases.due(batch, report):  # a plain run has one phase, and a skipped step none
        total = gradient_pass.run(batch, inputs)  # forward, backward, and the sum over all ranks
        session.before_update(batch)
        phases.update(gradient_pass, batch, inputs, total, report)  # divide by the count, clip, step, average
    session.before_state_changes()
    state.step += 1
    state.is_step_unfinished = True
    session.end_step(batch, report)


def train(training: Training, run_step: TrainStep, has_body: bool) -> Generator[Progress, None, None]:
    """Train until the run ends or is stopped.

    `run_step` is `train_step`, except under `lockstep replay`. With `has_body`, this yields after each step, so that
    the caller can run the body of its `for` loop over `Trainer.steps()`.
    """
    state = training.state
    order = training.plan.order
    adapter = training.arguments.adapter if training.arguments.has_adapter else None
    with _running(training, adapter, has_body) as (source, phases, validator, session, pause):
        try:
            ending = session.ending_at_start()
            while ending is None:
                # Train on a batch, unless the last launch was cut short between that and the rest of this loop.
                if not state.is_step_unfinished:
                    changes = None if adapter is None else adapter.before_step()
                    if changes is not None:
                        phases.follow_changes(changes.between_epochs, drop_graphs=changes.outdate_graphs)
                        if changes.between_epochs:
                            _reload_data(source, phases)
                    run_step(state, source, phases, session)
                session.check_step(validator)
                if adapter is not None:
                    adapter.after_step()

                # Validate, if that is due.
                epoch, ends_epoch = order.epoch_after(state.step)
                if validator is not None and validator.is_due(ends_epoch):
                    session.before_validation()
                    if adapter is not None:
                        adapter.before_validation()
                    state.best, state.validation = validator.run()
                scores = state.scores

                # Advance the learning-rate schedules.
                session.before_schedules(ends_epoch, was_validated=scores is not None)
                if adapter is not None:
                    adapter.after_validation()
                state.advance_schedules(epoch, ends_epoch, scores)
                state.is_step_unfinished = False

                # Let the caller's code run, and take in what it has changed.
                if has_body:
                    with pause:
                        yield Progress(state.step, epoch, ends_epoch, scores, state.stats)
                    phases.follow_changes(ends_epoch)
                if ends_epoch and source.may_change:
                    _reload_data(source, phases)

                # Act on the ranks' vote: audit, write the logs, save, or stop.
                ending = session.decide()
        except SignalledError as signalled:
            ending = Ending.by_signal(signalled.signal)
        session.finish(ending, validator)
    if adapter is not None:
        adapter.after_run()


def _reload_data(source: BatchSource, phases: Phases) -> None:
    """Read the next epoch from the dataset and the sampler as the user's code has left them."""
    has_moved = source.reload()
    if has_moved:
        phases.drop_graphs()  # they hold the data's old address


@contextmanager
def _running(
    training: Training, adapter: Adapter | None, has_body: bool
) -> Iterator[tuple[BatchSource, Phases, Validator | None, Session, Pause]]:
    """Set `train` up: take the run folder, check the job, and build the parts that last for one loop."""
    runtime = training.runtime
    arguments = training.arguments
    replica = training.replica
    state = training.state
    plan = training.plan
    checks = training.checks
    votes = training.votes
    reporter = training.reporter

    launch = Launch(runtime, state, training.record, training.checkpointer, reporter, training.validation.goal)
    pause = Pause(runtime.world, votes)
    launch.refuse_second_loop()
    runtime.agree_on_numerics()
    with (
        pause.exiting_on_failure(),
        votes.open(),
        runtime.working() as pause.settings,
        launch.closing(has_batch_sampler=arguments.batch_sampler is not None),
    ):
        launch.begin(plan, checks.before_training)

        runs_user_code = has_body or arguments.has_adapter or arguments.validate is not None
        may_save_sampler = bool(state.user) and isinstance(plan.order, SamplerOrder)  # it must not be read ahead either
        data_may_change = runs_user_code or may_save_sampler
        source = BatchSource(runtime, plan, replica, arguments.train, votes, checks.audits, adapter, data_may_change)

        def find_nonfinite(phase: PhaseState, batch: Batch) -> list[MicroBatch]:
            return checks.audits.find_nonfinite(phase, source.read_again(batch))

        takeover = Takeover(runtime, state, training.record.store, training.checkpointer, reporter)
        rescue = Rescue(runtime, arguments, state, reporter, takeover, has_body)

        def inputs_alone(error: Exception, batch: Batch) -> Iterable[Input] | None:
            return source.all_inputs(batch) if rescue.go_on_alone(error) else None

        wants_graphs = not has_body if runtime.config.graphs is None else runtime.config.graphs
        may_use_graphs = wants_graphs and not checks.is_stateful
        phases = Phases(
            runtime, plan, replica, state, reporter.metrics, votes, find_nonfinite, inputs_alone, may_use_graphs
        )
        if not has_body:  # it may need any amount of memory, after every step
            phases.let_graphs_crowd_gpu(lambda: source.gpu_bytes)
        saves = Saves(runtime, state, launch, training.checkpointer, takeover, checks, phases.before_save, has_body)
        validator = None
        if arguments.is_validated:
            validator = Validator(
                runtime,
                plan,
                state,
                training.validation,
                Evaluator(runtime, replica, phases.buffers, phases.graphs),
                reporter,
                caught=votes.caught,
                check_scores=checks.before_first_validation,
                save_weights=saves.save_weights,
                make_room=phases.graphs.make_room,
                has_body=has_body,
                is_wanted=adapter.wants_validation if adapter and adapter.chooses_validations else None,
            )
        session = Session(
            runtime,
            plan,
            state,
            launch,
            saves,
            reporter,
            checks,
            votes,
            rescue,
            adapter,
            has_user_code=has_body or arguments.has_adapter,
            may_stop_between_steps=has_body or arguments.adapter.may_stop,
        )
        with phases.active(), closing(source), session.saving_after_failure(phases.abandon_step):
            yield source, phases, validator, session, pause
