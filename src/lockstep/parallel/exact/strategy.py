"""`exact`, the default strategy: a sum in fixed order, which has the same bits on any number of ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lockstep.config import Config
from lockstep.parallel.strategy import Engine, Strategy

if TYPE_CHECKING:
    from torch import nn

    from lockstep.cluster.notices import Notices
    from lockstep.cluster.world import Link, World


class Exact(Strategy):
    """Every rank holds the whole model, and the gradients are added along one fixed tree."""

    name = "exact"
    promises_equal_bits = True
    supports_graphs = True
    uses_sync_batchnorm_runner = True

    def build_engine(self, model: nn.Module, config: Config, world: World, link: Link, notices: Notices) -> Engine:
        from lockstep.parallel.exact.engine import ExactEngine

        return ExactEngine(model, world, link, notices)
