"""This rank's copy of the model, with all that running it needs, for training and evaluation alike."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from lockstep import compat
from lockstep.compute import models
from lockstep.compute.attributes import Attributes
from lockstep.compute.step_function import StepFunction
from lockstep.data.conventions import Conventions
from lockstep.data.feeds import Feeds
from lockstep.job.arguments import Arguments
from lockstep.job.differences import check_ranks
from lockstep.job.runtime import Runtime
from lockstep.parallel import sharing
from lockstep.run.reader import read_weights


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
        self.wording = given.adapter.wording
        self.val_step = given.val_step and StepFunction(given.val_step, config, device, "val_step")
        # The same functions again, because in validation their scalars are weighted by what holds in eval mode.
        self.scoring_steps = (
            {"": self.val_step} if self.val_step else {name: copy.copy(step) for name, step in self.steps.items()}
        )
        self.batch_loss = given.batch_loss and StepFunction(given.batch_loss, config, device, "batch_loss")
        datasets = [given.train, *given.val_sets.values()]
        self.feeds = Feeds(datasets, device, config.workers, given.collate, conventions, runtime.watchdog)
        self.model = models.build(given.model, config.seed, device)
        self.description = models.describe(self.model)
        # Without a source, all take the leader's weights, in case the model function has ignored the seed.
        first = None
        if not resuming and (runtime.world.size > 1 or init_from is not None):
            shapes = runtime.world.all_gather({"weights": self.description["weights"]})
            check_ranks(shapes, runtime.world.hosts, "weights")
            first = dict[str, torch.Tensor]()
            runtime.world.on_leader(lambda: first.update(self._first_weights(init_from)))
        self.engine = runtime.strategy.build_engine(self.model, config, runtime.world, runtime.link, runtime.notices)
        if first is not None:
            models.load(self.model, self.from_leader(runtime, lambda: first))
        self.attributes = Attributes(self.model)

    @property
    def all_steps(self) -> list[StepFunction]:
        return [*self.steps.values(), *self.scoring_steps.values(), *filter(None, [self.batch_loss])]

    @property
    def scores_by_micro_batch(self) -> bool:
        """False if validation goes through `batch_loss`, which sees whole batches."""
        return self.val_step is not None or self.batch_loss is None

    def from_leader(self, runtime: Runtime, load: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
        """The weights that `load` gives on the leader. Of a sharded one, each rank keeps only its rows."""
        sharded = {key: own for key, own in models.entries(self.model).items() if compat.is_sharded(own)}

        def keep(key: str, whole: torch.Tensor) -> torch.Tensor:
            return compat.sharded_like(sharded[key], whole[compat.rows_of(sharded[key])]) if key in sharded else whole

        return sharing.from_leader(runtime.world, load, keep, runtime.link if sharded else None)

    def _first_weights(self, source: str | Path | None) -> dict[str, torch.Tensor]:
        if source is None:
            return {key: own.detach() for key, own in models.entries(self.model).items() if torch.is_tensor(own)}
        return models.fitted(self.model, read_weights(Path(source)), source)
