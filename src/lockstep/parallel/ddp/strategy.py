"""The `ddp` strategy: torch's DistributedDataParallel, for those who want it and can do without equal bits."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from lockstep.config import Config
from lockstep.parallel.strategy import Engine, Strategy

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from lockstep.cluster.notices import Notices
    from lockstep.cluster.world import Link, World


class Ddp(Strategy):
    """Every rank holds the whole model, and the gradients are added by an all-reduce."""

    name = "ddp"
    promises_equal_bits = False

    def build_engine(self, model: nn.Module, config: Config, world: World, link: Link, notices: Notices) -> Engine:
        if world.size == 1:
            from lockstep.parallel.exact.engine import ExactEngine

            return ExactEngine(model, world, link, notices)

        from lockstep.parallel.ddp.engine import DdpEngine

        return DdpEngine(model, world, link, config)

    def check_job(
        self, config: Config, features: Collection[str], optimizers: list[Optimizer], notices: Notices
    ) -> None:
        notices.leave_promise("the ddp strategy sums in its own order")
