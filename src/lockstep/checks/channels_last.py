"""Giving convolutions the layout that a GPU is fastest in, if a trial step works with it."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from lockstep.checks.trial import Trial
from lockstep.data.inputs import Feed, Input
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

    trial = Trial(runtime, replica)

    def run_first_micro_batch() -> None:
        item = _first_micro_batch(replica.feeds[train], train, order)
        if item.size:
            trial.rehearse(item)

    if not try_layout(replica.model, run_first_micro_batch):
        runtime.notices.say("The step fails on channels-last tensors. With reshape() for view() it would be faster.")


def try_layout(model: nn.Module, run_step: Callable[[], None]) -> bool:
    """Make the convolutions channels-last. Undo that and return False if the step then fails, as `x.view` may."""
    kernels = [module.weight for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    originals = {kernel: kernel.data for kernel in kernels if isinstance(kernel, nn.Parameter)}
    if not originals:
        return True
    for kernel in originals:
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
    try:
        run_step()
    except RuntimeError as error:
        if re.search("view size is not compatible|contiguous", str(error)):  # any other fault returns in step 1
            for kernel, data in originals.items():
                kernel.data = data
            return False
    return True


def _first_micro_batch(feed: Feed, train: Any, order: Order) -> Input:
    if isinstance(train, IterableDataset):
        inputs = feed.one_pass(train, Pass(order.micro_batch_size, order.seed))
    else:
        inputs = feed.stream(order.batch(order.origin.step).micro_batches[:1])
    with closing(inputs):
        return next(inputs)
