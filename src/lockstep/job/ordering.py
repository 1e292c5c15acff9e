"""Choosing the kind of order for a Trainer's data, and telling the user what follows from it."""

import math

from torch.utils.data import ConcatDataset

from lockstep.data.objects import attributes
from lockstep.data.order import MOST_HELD, Order
from lockstep.data.sampling.mix import Mix, MixOrder
from lockstep.data.sampling.samplers import SamplerOrder
from lockstep.data.stream.order import MAP_STYLE_ADVICE, StreamOrder
from lockstep.data.stream.reader import StreamFeed
from lockstep.errors import InputError
from lockstep.job.arguments import Arguments
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.text import counted


def choose(runtime: Runtime, given: Arguments, replica: Replica) -> Order:
    config, micro = runtime.config, runtime.config.micro_batch_size or runtime.config.batch_size
    if given.is_stream:
        feed = replica.feeds[given.train]
        assert isinstance(feed, StreamFeed)
        return StreamOrder(feed, replica.engine.share, config)
    if replica.feeds.conventions.checks_data and given.mix is None and _holds_mix(given.train):
        raise InputError(
            "The Mix would be read by index, through a sampler or a dataset around it. Every epoch would then have "
            "the same draw from its sources, and never their other samples. Give the Mix itself as train, with no "
            "sampler, and put any Subset or transform around its sources. Its length= sets the samples in an epoch."
        )
    order: Order
    if given.batch_sampler is not None:
        order = SamplerOrder(given.batch_sampler, True, len(given.train), config)
    elif given.sampler is not None:
        order = SamplerOrder(given.sampler, False, len(given.train), config)
    elif given.mix is not None:
        order = MixOrder(given.mix, config)
    else:
        order = Order(len(given.train), config.batch_size, micro, config.seed, config.drop_last, config.shuffle)
        order.most_held = MOST_HELD if replica.feeds.conventions.order > 1 else math.inf
    if order.steps_per_epoch == 0:
        cause, most = f"batch_size {config.batch_size} is larger than the {order.length} training samples", order.length
        if given.batch_sampler is not None:
            cause = f"A step has {order.batch_size} micro-batches, but the batch_sampler gives only {order.length}"
            most *= micro
        raise InputError(f"{cause}, so no batch is ever full. Use a --batch-size of at most {most}, or --no-drop-last.")
    return order


def check(runtime: Runtime, given: Arguments, order: Order, state: TrainState, total_steps: int | None) -> None:
    """Once the state is loaded."""
    config, notices = runtime.config, runtime.notices
    if isinstance(order, MixOrder):
        for line in order.report(total_steps):
            notices.say(line)
    elif isinstance(order, StreamOrder):
        if config.epochs and (epoch := order.epoch_after(state.step)[0]) > config.epochs:
            raise InputError(
                f"The run has reached epoch {epoch} of its stream, so it cannot end after "
                f"{counted(config.epochs, 'epoch')}. Raise epochs, or branch from an earlier step."
            )
        notices.say(
            "The train dataset is a stream, so shuffle does not apply, and workers only run collate. Each rank reads "
            f"all of it, and a resume reads the current epoch again. {MAP_STYLE_ADVICE}"
        )
        if not config.epochs and given.is_validated and config.eval_every is None:
            notices.say("Validation waits for the end of the stream or of the run. eval_every would set its interval.")


def _holds_mix(dataset: object, depth: int = 3) -> bool:
    parts = vars(dataset)["datasets"] if issubclass(type(dataset), ConcatDataset) else attributes(dataset).values()
    inner = [part for part in parts if hasattr(type(part), "__getitem__")]
    return issubclass(type(dataset), Mix) or (depth > 0 and any(_holds_mix(part, depth - 1) for part in inner))
