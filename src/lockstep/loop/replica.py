"""This rank's copy of the model, with all that running it needs, for training and evaluation alike."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.compute import models
from lockstep.compute.step_function import StepFunction
from lockstep.data.feeds import Feeds, check_dataset
from lockstep.errors import check_call
from lockstep.loop import identity
from lockstep.loop.runtime import Runtime
from lockstep.parallel import sharing
from lockstep.parallel.exact import Exact
from lockstep.parallel.reducer import Strategy
from lockstep.run import weight_sources


@dataclass(frozen=True)
class Arguments:
    """What a Trainer was given."""

    model: Callable[[], nn.Module]
    step: Callable[..., Any]
    optimizer: Any
    scheduler: Any
    train: Any
    val: Any
    collate: Any
    state: dict[str, Any]
    info: dict[str, Any]
    recipe: Any

    def __post_init__(self) -> None:
        for name, dataset in (("train", self.train), ("val", self.val)):
            if dataset is not None:
                check_dataset(dataset, name)
        if self.collate is not None:
            check_call(self.collate, "collate", ("samples",), "collate=lambda samples: pad_sequence(samples)")


class Replica:
    def __init__(self, runtime: Runtime, given: Arguments, resuming: bool, init_from: str | Path | None) -> None:
        config, device = runtime.config, runtime.device
        self.step = StepFunction(given.step, config, device)
        self.feeds = Feeds([given.train, given.val], device, config.workers, given.collate)
        self.model = models.build(given.model, config.seed, device)
        self.description = models.describe(self.model)
        # Without a source, all take the leader's weights, in case the model function has ignored the seed.
        if not resuming and (runtime.world.size > 1 or init_from is not None):
            shapes = runtime.world.all_gather({"weights": self.description["weights"]})
            identity.check_ranks(shapes, runtime.world.hosts, "weights")
            models.load(self.model, sharing.from_leader(runtime.world, lambda: self._first_weights(init_from)))
        self.model.to(device)
        self.strategy = _strategy(runtime, self.model)

    def _first_weights(self, source: str | Path | None) -> dict[str, torch.Tensor]:
        if source is None:
            return {key: value for key, value in models.entries(self.model).items() if torch.is_tensor(value)}
        return models.fitted(self.model, weight_sources.read_any(Path(source)), source)


def _strategy(runtime: Runtime, model: nn.Module) -> Strategy:
    config, world, link = runtime.config, runtime.world, runtime.link
    if config.strategy == "ddp" and world.size > 1:
        from lockstep.parallel.ddp import Ddp

        return Ddp(model, world, link, config)
    if config.strategy == "fsdp" and world.size > 1:
        from lockstep.parallel.fsdp import Fsdp

        return Fsdp(model, world, link)
    return Exact(model, world, link)
