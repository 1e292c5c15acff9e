"""The plan of a run: the order in which it reads its training data, and where it ends."""

import math
from dataclasses import dataclass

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
from lockstep.text import counted


@dataclass(frozen=True)
class Plan:
    """Which steps a launch runs, and which samples each of them reads."""

    order: Order
    dataset_length: int | None
    """None for a stream."""
    total_steps: int | None
    """None if only `time_limit` ends the run, or if `epochs` counts those of a stream."""
    epochs: int | None
    skip_steps: frozenset[int]
    replay_steps: list[int]
    """If `lockstep verify` or `lockstep replay` has started this process, the steps to save at. The last ends it."""

    @property
    def end(self) -> int | None:
        """The last step, or None if that is not known yet."""
        if self.replay_steps:
            return self.replay_steps[-1]
        if self.total_steps is None and self.epochs:
            return self.order.steps_until(self.epochs)
        return self.total_steps


def choose_order(runtime: Runtime, arguments: Arguments, replica: Replica) -> Order:
    """Return the kind of `Order` that the Trainer's data needs."""
    config = runtime.config
    train = arguments.train
    conventions = replica.feeds.conventions
    micro_batch_size = config.micro_batch_size or config.batch_size
    if arguments.is_stream:
        feed = replica.feeds[train]
        assert isinstance(feed, StreamFeed)
        return StreamOrder(feed, replica.engine.share, config)
    if conventions.checks_data and arguments.mix is None and _holds_mix(train):
        raise InputError(
            "The Mix would be read by index, through a sampler or a dataset around it. Every epoch would then have "
            "the same draw from its sources, and never their other samples. Give the Mix itself as train, with no "
            "sampler, and put any Subset or transform around its sources. Its length= sets the samples in an epoch."
        )

    order: Order
    if arguments.batch_sampler is not None:
        order = SamplerOrder(arguments.batch_sampler, True, len(train), config)
    elif arguments.sampler is not None:
        order = SamplerOrder(arguments.sampler, False, len(train), config)
    elif arguments.mix is not None:
        order = MixOrder(arguments.mix, config)
    else:
        order = Order(len(train), config.batch_size, micro_batch_size, config.seed, config.drop_last, config.shuffle)
        order.most_held = MOST_HELD if conventions.order > 1 else math.inf

    if order.steps_per_epoch == 0:
        if arguments.batch_sampler is None:
            cause = f"batch_size {config.batch_size} is larger than the {order.length} training samples"
            most = order.length
        else:
            cause = f"A step has {order.batch_size} micro-batches, but the batch_sampler gives only {order.length}"
            most = order.length * micro_batch_size
        raise InputError(f"{cause}, so no batch is ever full. Use a --batch-size of at most {most}, or --no-drop-last.")
    return order


def explain_order(runtime: Runtime, plan: Plan, step: int, is_validated: bool) -> None:
    """Tell the user what follows from a Mix or a stream. Refuse an end that a stream has passed by this step."""
    config = runtime.config
    notices = runtime.notices
    order = plan.order
    if isinstance(order, MixOrder):
        for line in order.report(plan.total_steps):
            notices.say(line)
    if not isinstance(order, StreamOrder):
        return
    if config.epochs:
        epoch, _ = order.epoch_after(step)
        if epoch > config.epochs:
            raise InputError(
                f"The run has reached epoch {epoch} of its stream, so it cannot end after "
                f"{counted(config.epochs, 'epoch')}. Raise epochs, or branch from an earlier step."
            )
    notices.say(
        "The train dataset is a stream, so shuffle does not apply, and workers only run collate. Each rank reads "
        f"all of it, and a resume reads the current epoch again. {MAP_STYLE_ADVICE}"
    )
    if not config.epochs and is_validated and config.eval_every is None:
        notices.say("Validation waits for the end of the stream or of the run. eval_every would set its interval.")


def _holds_mix(dataset: object, depth: int = 3) -> bool:
    """Return whether a dataset is a Mix or wraps one. This runs none of the dataset's own code."""
    if issubclass(type(dataset), Mix):
        return True
    parts = vars(dataset)["datasets"] if issubclass(type(dataset), ConcatDataset) else attributes(dataset).values()
    inner_datasets = [part for part in parts if hasattr(type(part), "__getitem__")]
    return depth > 0 and any(_holds_mix(part, depth - 1) for part in inner_datasets)
