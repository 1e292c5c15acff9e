"""Choosing how the optimizers' state is spread over the ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lockstep.job.runtime import Runtime
from lockstep.optim import optimizers
from lockstep.optim.sharding import Sharding
from lockstep.parallel.fsdp.row_update import ByRows
from lockstep.parallel.owners import ByOwner, owners_of


def chosen(
    runtime: Runtime, names: dict[nn.Parameter, str], built: dict[str, Any]
) -> Callable[[list[Optimizer]], Sharding]:
    """Given all phases' optimizers, what shards those of one phase."""
    config, world = runtime.config, runtime.world
    if config.strategy == "fsdp":
        return partial(ByRows, names, runtime.link, runtime.notices)
    if config.shard_optimizer and world.size > 1:
        owners = owners_of(names, [own for some in built.values() for own in optimizers.as_list(some)], world.size)
        return partial(ByOwner, owners, names, world, runtime.link, runtime.notices)
    return lambda own: Sharding()
