"""This rank's copy of the model, with all that running it needs, for training and evaluation alike."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lockstep import compat, locations
from lockstep.compute import models
from lockstep.compute.attributes import Attributes
from lockstep.compute.graph_replay import Graphs
from lockstep.compute.step_function import StepFunction
from lockstep.data.conventions import Conventions
from lockstep.data.feeds import Feeds
from lockstep.errors import InputError
from lockstep.job.arguments import Arguments
from lockstep.job.differences import check_ranks
from lockstep.job.runtime import Runtime
from lockstep.parallel import sharing
from lockstep.run.reader import WEIGHT_FILES, Run, read_weights
from lockstep.run.remote import download


class Replica:
    """Builds the model and puts it on the device. It also holds the step functions, and a feed for each dataset."""

    def __init__(
        self,
        runtime: Runtime,
        arguments: Arguments,
        conventions: Conventions,
        init_from: str | Path | None,
        resuming: bool,
    ) -> None:
        """With `resuming`, a checkpoint is about to give the model its weights."""
        config = runtime.config
        device = runtime.device
        world = runtime.world
        self._runtime = runtime
        self.wording = arguments.adapter.wording
        self.steps = {
            name: StepFunction(phase.step, config, device, f"The {name} phase's step" if name else "step")
            for name, phase in arguments.all_phases.items()
            if phase.step is not None
        }
        self.val_step: Any = None
        if arguments.val_step is None:
            # Copies, because in validation their scalars are weighted by what holds in eval mode.
            self.scoring_steps = {name: copy.copy(step) for name, step in self.steps.items()}
        else:
            self.val_step = StepFunction(arguments.val_step, config, device, "val_step")
            self.scoring_steps = {"": self.val_step}
        self.batch_loss: Any = None
        if arguments.batch_loss is not None:
            self.batch_loss = StepFunction(arguments.batch_loss, config, device, "batch_loss")
        datasets = [arguments.train, *arguments.val_sets.values()]
        self.feeds = Feeds(datasets, device, config.workers, arguments.collate, conventions, runtime.watchdog)

        self.model = models.build(arguments.model, config.seed, device)
        self.description = models.describe(self.model)
        # Even without init_from, all ranks take the leader's weights, in case the model function has ignored the seed.
        takes_leaders_weights = not resuming and (world.size > 1 or init_from is not None)
        first_weights: dict[str, torch.Tensor] = {}
        if takes_leaders_weights:
            check_ranks(world.all_gather({"weights": self.description["weights"]}), world.hosts, "weights")
            world.on_leader(lambda: first_weights.update(self._first_weights(init_from)))
        self.engine = runtime.strategy.build_engine(self.model, config, world, runtime.link, runtime.notices)
        if takes_leaders_weights:
            models.load(self.model, self._from_leader(lambda: first_weights))
        self.attributes = Attributes(self.model)
        self.channels_last: list[torch.nn.Parameter] = []
        """The weights that have been given that layout."""
        self.graphs = Graphs(None, device, runtime.notices)
        """The CUDA graphs of the loop that is running, if any. Other work borrows their memory, or has them free it."""

    def faster_as_channels_last(self) -> list[torch.nn.Parameter]:
        """Return the convolutions' weights, if the run may make them channels-last on this device and gains by it."""
        device = self._runtime.device
        if not self._runtime.config.channels_last or self.feeds.conventions.channels_last_on not in (
            "any",
            device.type,
        ):
            return []
        kernels = models.convolution_weights(self.model)
        # On a CPU, float64 and layers too narrow to fill a vector register are slower that way.
        gains = any(max(kernel.shape[:2]) >= 8 and kernel.itemsize <= 4 for kernel in kernels)
        return kernels if gains or device.type == "cuda" else []

    @property
    def all_steps(self) -> list[StepFunction]:
        steps = [*self.steps.values(), *self.scoring_steps.values()]
        return steps if self.batch_loss is None else [*steps, self.batch_loss]

    @property
    def scores_by_micro_batch(self) -> bool:
        """False if validation goes through `batch_loss`, which sees whole batches."""
        return self.val_step is not None or self.batch_loss is None

    @contextmanager
    def using_weights_of(self, run_dir: str | Path, which: Any) -> Iterator[None]:
        """Give the model a run's last, best or averaged weights for the length of the block. All ranks must do this."""
        stored = self._weights_of(run_dir, which)
        replaced = {key: _copy_of(value) for key, value in models.entries(self.model).items() if key in stored}
        models.load(self.model, stored)
        try:
            yield
        finally:
            models.load(self.model, replaced)

    def load_weights_of(self, run_dir: str | Path, which: Any) -> None:
        """Give the model those weights for good."""
        models.load(self.model, self._weights_of(run_dir, which))

    def refuse_unused_run(self, run_dir: str | Path) -> None:
        """Raise if the folder has weights for this model, and the model has none of them.

        The user of a trainer that only evaluates may expect it to have loaded the run in its folder.
        """
        if not download.has_run(run_dir):
            return
        run = Run(run_dir)
        live = {key: value for key, value in models.entries(self.model).items() if torch.is_tensor(value)}
        fits = False
        for step, which in itertools.product([None, *reversed(run.saved_steps())], WEIGHT_FILES):
            with suppress(InputError):  # the run has no such weights, or they are another model's
                stored = models.fitted(self.model, run.weights(which, step=step), run_dir)  # type: ignore[arg-type]
                fits = True
                if all(_has_values(live[key], stored[key]) for key in live.keys() & stored.keys()):
                    return
        if fits:
            raise InputError(
                f"{run_dir} holds a trained run, but a Trainer without train= does not load it: this model has the "
                "weights that its function gave it.\nFor the run's, pass weights='last' or weights='best'. "
                "To use the model as it is, give the Config another run_dir."
            )

    def _weights_of(self, run_dir: str | Path, which: Any) -> dict[str, Any]:
        return self._from_leader(lambda: models.fitted(self.model, Run(run_dir).weights(which), run_dir))

    def _from_leader(self, load: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
        """Return the weights that `load` gives on the leader. Of a sharded one, each rank keeps only its rows."""
        sharded = {key: value for key, value in models.entries(self.model).items() if compat.is_sharded(value)}

        def part_to_keep(key: str, whole: torch.Tensor) -> torch.Tensor:
            if key not in sharded:
                return whole
            return compat.sharded_like(sharded[key], whole[compat.rows_of(sharded[key])])

        return sharing.from_leader(self._runtime.world, load, part_to_keep, self._runtime.link if sharded else None)

    def _first_weights(self, init_from: str | Path | None) -> dict[str, torch.Tensor]:
        if init_from is not None:
            return models.fitted(self.model, read_weights(locations.parse(init_from)), init_from)
        return {key: value.detach() for key, value in models.entries(self.model).items() if torch.is_tensor(value)}


def _copy_of(value: Any) -> Any:
    """Copy an entry of a state dict. That may also be a module's extra state, which is no tensor."""
    return value.detach().clone() if torch.is_tensor(value) else copy.deepcopy(value)


def _has_values(live: torch.Tensor, stored: torch.Tensor) -> bool:
    rows = stored[compat.rows_of(live)] if compat.is_sharded(live) else stored
    return torch.equal(compat.local(live).cpu(), rows.to(live.dtype))
