"""The training loop. `train_step` is what happens to a batch, and `train` is what happens between two of them."""

from collections.abc import Generator

from lockstep.data.seeds import derive
from lockstep.loop.build import Training
from lockstep.loop.pipeline import Pipeline
from lockstep.loop.progress import Progress
from lockstep.loop.session import Session
from lockstep.loop.state import TrainState
from lockstep.loop.stopping import Ending, SignalledError
from lockstep.loop.validation import Validator


def train_step(state: TrainState, pipeline: Pipeline, session: Session) -> None:
    batch, inputs = pipeline.read(state.step)  # the whole step's micro-batches, and the data of this rank's
    reducer = pipeline.reducer
    reducer.begin(batch)
    for item in inputs:
        slot = reducer.slot(item.micro)  # its place in the fixed sum
        metrics, used = pipeline.runner.run(item, slot)  # seed, transform, forward, backward, add to the slot
        reducer.add(used)
        session.record(item, metrics)
    total = reducer.finish(session.vote(reducer.used))  # the sum over all ranks
    state.loss = pipeline.update(total, derive(session.config.seed, "update", state.step))  # divide, clip, step
    state.step += 1
    state.validation_pending = True
    session.end_step(batch)


def train(training: Training, has_body: bool) -> Generator[Progress, None, None]:
    """`has_body` says that the caller runs its own code between the steps, as under `steps()`."""
    state, session = training.state, Session(training, has_body)
    with session.running(), Pipeline(training, has_body) as pipeline:
        validator = Validator(training, pipeline.evaluator, has_body)
        try:
            ending = session.ending_at_start()
            while ending is None:
                if not state.validation_pending:  # else a signal has cut the last launch short at this point
                    train_step(state, pipeline, session)
                session.check_and_open(validator)
                epoch, ends_epoch = training.order.epoch_after(state.step)
                scores = validator.run_if_due(ends_epoch)
                state.schedule.advance(ends_epoch, scores)
                state.validation_pending = False
                if has_body:
                    with session.paused():
                        yield Progress(state.step, epoch, ends_epoch, scores, state.loss)
                    pipeline.follow_changes(ends_epoch)
                ending = session.decide(pipeline)  # report or save if that is due
        except SignalledError as signalled:
            ending = Ending.by_signal(signalled.signal)
        session.finish(ending, pipeline, validator)
