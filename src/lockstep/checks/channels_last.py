"""Giving convolutions the layout that a GPU is fastest in, if a trial step works with it."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lockstep import pytree
from lockstep.compute import models
from lockstep.data.order import Order, Pass
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.optim import optimizers


def use_if_possible(
    runtime: Runtime, replica: Replica, train: Any, order: Order, all_optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """Make the convolutions' weights channels-last, unless the settings, an optimizer or the step rule that out."""
    if not runtime.config.channels_last or not runtime.strategy.supports_channels_last:
        return
    # Other optimizers may reshape a weight with view(), which needs its first layout.
    if not all(map(optimizers.is_torch_own, all_optimizers)):
        return

    def run_first_micro_batch() -> None:
        feed = replica.feeds[train]
        if isinstance(train, IterableDataset):
            inputs = feed.one_pass(train, Pass(order.micro_batch_size, order.seed))
        else:
            inputs = feed.stream(order.batch(order.origin.step).micro_batches[:1])
        with closing(inputs):
            item = next(inputs)
        if not item.size:
            return
        for step in replica.steps.values():
            output = step(replica.model, item.feed.transform(item.feed.upload(item.copy().raw)))
            sums = [tensor.sum() for tensor in pytree.tensors_in(output) if tensor.requires_grad]
            if sums:
                torch.autograd.backward(sums)

    if not models.try_channels_last(replica.model, run_first_micro_batch):
        runtime.notices.say("The step fails on channels-last tensors. With reshape() for view() it would be faster.")
