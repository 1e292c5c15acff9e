"""The training loop. `train_step` is what happens to a batch, and `train` is what happens between two of them."""

from collections.abc import Callable, Generator, Iterable
from functools import partial

from lockstep.checkpoint.restore_point import NOTHING_TO_UNDO
from lockstep.compute.metrics import Total
from lockstep.data.inputs import Input
from lockstep.data.order import Batch
from lockstep.job.state import TrainState
from lockstep.job.stopping import Ending, SignalledError
from lockstep.training.build import Training
from lockstep.training.phases import ActivePhase, Pipeline
from lockstep.training.progress import Progress
from lockstep.training.session import Session
from lockstep.training.validation import Validator


def train_step(state: TrainState, pipeline: Pipeline, session: Session) -> None:
    session.rescue.point = NOTHING_TO_UNDO  # if the step fails, the steps before it can be saved
    batch, inputs = pipeline.read(state.step)  # all the step's micro-batches, and the data of this rank's
    for phase in pipeline.phases_due(batch):  # a plain run has one, and a skipped step none
        total = sum_gradients(phase, batch, inputs, session)
        session.rescue.point = None  # an update cannot be taken back
        again = partial(sum_gradients, phase, batch, inputs, session, record=False)  # for an optimizer's closure
        pipeline.update(phase, batch, total, again)  # divide by the count, clip, step, average
    session.rescue.point = None
    state.step += 1
    state.validation_pending = True
    session.end_step(batch, pipeline.report)


def sum_gradients(
    phase: ActivePhase, batch: Batch, inputs: Iterable[Input], session: Session, record: bool = True
) -> Total:
    runner, reducer = phase.runner, phase.reducer
    reducer.begin(batch)
    for item in runner.prepare(inputs, batch):  # with a batch_loss, this makes a first pass
        slot = reducer.slot(item.micro)  # the micro-batch's place in the fixed sum
        metrics, used = runner.run(item, slot)  # seed, transform, forward, backward, add to the slot
        reducer.add(used)
        session.record(phase, item, runner.reported(item, metrics) if record else None)
    reducer.exchange()  # the sum over all ranks
    used = session.vote(reducer.used)  # one small message between the hosts
    return runner.complete(reducer.finish(used))


def train(
    training: Training, has_body: bool, pipeline_for: Callable[[Training, bool], Pipeline]
) -> Generator[Progress, None, None]:
    """`has_body` says that the caller runs its own code between the steps, as under `steps()`."""
    state, hooks = training.state, training.given.adapter  # only an adapter has hooks that do anything
    session = Session(training, has_body)
    with session.running(), pipeline_for(training, has_body) as pipeline, session.saving_after_failure(pipeline):
        validator = Validator(training, pipeline.evaluator, has_body)
        try:
            ending = session.ending_at_start(pipeline)
            while ending is None:
                if not state.validation_pending:  # else the last launch was cut short at this point
                    hooks.before_step(pipeline.follow_changes)
                    train_step(state, pipeline, session)
                session.check_and_open(validator)
                hooks.after_step()
                epoch, ends_epoch = training.order.epoch_after(state.step)
                if validator.is_due(ends_epoch) and not state.is_validated:
                    session.rescue.before_validation()
                    state.best, state.validation = validator.run()
                scores = state.validation[1] if state.validation and state.is_validated else None
                session.rescue.before_schedules(ends_epoch, state.is_validated)
                hooks.after_validation()
                state.advance_schedules(epoch, ends_epoch, scores)
                state.validation_pending = False
                if has_body:
                    with session.paused:
                        yield Progress(state.step, epoch, ends_epoch, scores, state.stats)
                    pipeline.follow_changes(ends_epoch)
                elif ends_epoch and pipeline.data_may_change:
                    pipeline.end_epoch()
                ending = session.decide(pipeline)  # audit, report or save, if that is due
        except SignalledError as signalled:
            ending = Ending.by_signal(signalled.signal)
        session.finish(ending, pipeline, validator)
    hooks.after_run()
