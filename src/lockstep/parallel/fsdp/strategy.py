"""The `fsdp` strategy: each rank holds only its rows of the weights, the gradients and the optimizer's state.

FSDP2 gathers the weights (`units.py`), the fixed sum takes the place of its reduce-scatter (`reducer.py`), and the
update gives each row the bits that it has in a whole tensor (`row_update.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from lockstep.config import Config
from lockstep.errors import InputError
from lockstep.parallel.strategy import Engine, Strategy

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from lockstep.cluster.notices import Notices
    from lockstep.cluster.world import Link, World
    from lockstep.optim.sharding import Sharding


class Fsdp(Strategy):
    """Shards the model by rows, and adds the gradients along the same tree as `exact`.

    One process shards nothing. It still takes the layout and the norm of several, so that it gets their bits.
    """

    name = "fsdp"
    promises_equal_bits = True
    shards_weights = True
    supports_channels_last = False
    gradient_norm = "integer sum"

    def build_engine(self, model: nn.Module, config: Config, world: World, link: Link, notices: Notices) -> Engine:
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()  # the layout decides which kernels run
        if world.size == 1:
            from lockstep.parallel.exact.engine import ExactEngine

            return ExactEngine(model, world, link, notices)

        from lockstep.compute.step_function import resolve_precision
        from lockstep.parallel.fsdp.engine import FsdpEngine

        autocasts = resolve_precision(config.precision, link.device) != "fp32"
        return FsdpEngine(model, world, link, notices, autocasts)

    def optimizer_sharding(
        self,
        names: dict[nn.Parameter, str],
        all_optimizers: list[Optimizer],
        config: Config,
        world: World,
        link: Link,
        notices: Notices,
    ) -> Callable[[list[Optimizer]], Sharding]:
        from lockstep.parallel.fsdp.row_update import ByRows

        return partial(ByRows, names, link, notices)

    def check_job(
        self, config: Config, features: Collection[str], optimizers: list[Optimizer], notices: Notices
    ) -> None:
        from lockstep.parallel.fsdp.row_update import can_shard_by_rows

        for feature in ("phases", "batch_loss"):
            if feature in features:
                raise InputError(
                    f"{feature} does not work with fsdp. Use --strategy exact, with --shard-optimizer for memory."
                )
        for optimizer in optimizers:
            if not can_shard_by_rows(optimizer):
                raise InputError(
                    f"fsdp cannot shard the state of {type(optimizer).__name__}. Use AdamW, or --strategy exact, with "
                    "--shard-optimizer for memory."
                )
        if config.compile:
            notices.leave_promise("on several processes, fsdp makes compile fuse other kernels than on one")
