"""This rank's copy of the model, with all that running it needs, for training and evaluation alike."""

from pathlib import Path

import torch
from torch import nn

from lockstep.compute import models
from lockstep.compute.step_function import StepFunction
from lockstep.data.conventions import Conventions
from lockstep.data.feeds import Feeds
from lockstep.loop import identity
from lockstep.loop.arguments import Arguments
from lockstep.loop.runtime import Runtime
from lockstep.parallel import sharing
from lockstep.parallel.exact import Exact
from lockstep.parallel.reducer import Strategy
from lockstep.run import weight_sources


class Replica:
    def __init__(
        self, runtime: Runtime, given: Arguments, conventions: Conventions, init_from: str | Path | None, resuming: bool
    ) -> None:
        config, device = runtime.config, runtime.device
        self.steps = {
            name: StepFunction(phase.step, config, device, f"The {name} phase's step" if name else "step")
            for name, phase in given.all_phases.items()
            if phase.step is not None
        }
        self.val_step = given.val_step and StepFunction(given.val_step, config, device, "val_step")
        self.batch_loss = given.batch_loss and StepFunction(given.batch_loss, config, device, "batch_loss")
        datasets = [given.train, *given.val_sets.values()]
        self.feeds = Feeds(datasets, device, config.workers, given.collate, conventions, runtime.watchdog)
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
