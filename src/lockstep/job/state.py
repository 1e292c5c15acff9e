"""What training changes, and so what a checkpoint saves. The samples and seeds of later steps follow from `step`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.compute import models
from lockstep.compute.attributes import Attributes
from lockstep.compute.metrics import Sums
from lockstep.compute.step_function import StepFunction
from lockstep.data import seeds
from lockstep.job.arguments import prefix
from lockstep.job.clock import Clock
from lockstep.optim.best import Best
from lockstep.optim.optimizer_state import OptimizerState
from lockstep.optim.schedule import Schedule
from lockstep.optim.scoring_weights import MovingAverage, OptimizerModes
from lockstep.optim.update import Stats, Update


@dataclass
class PhaseState:
    """One loss's optimizers and schedules. A plain run has a single phase, whose name is empty."""

    name: str
    every: int
    as_given: Any  # the optimizer, or the list of them
    update: Update
    optimizers: list[OptimizerState]
    schedules: list[Schedule]

    def key(self, what: str, number: int = 0) -> str:
        """Return the key under which a checkpoint has that part of this phase, such as its second optimizer."""
        return prefix(self.name) + (f"{what}/{number}" if number else what)

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {
            self.key("loss_scale"): self.update.loss_scale(),
            self.key("closure"): self.update.closure.needed,
        }
        for number, optimizer in enumerate(self.optimizers):
            saved[self.key("optimizer", number)] = optimizer.state_dict()
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for number, optimizer in enumerate(self.optimizers):
            optimizer.load_state_dict(saved[self.key("optimizer", number)])
        self.update.load_loss_scale(saved[self.key("loss_scale")])
        self.update.closure.needed = saved[self.key("closure")]
        self.update.follow_groups()


@dataclass
class TrainState:
    """The model, the optimizers, the schedules and the counters. They are the same on every rank, apart from shards."""

    model: nn.Module
    names: dict[nn.Parameter, str]  # the parameters as they were built
    attributes: Attributes
    phases: list[PhaseState]
    average: MovingAverage
    modes: OptimizerModes
    user: dict[str, Any]  # the Trainer's `state`
    clock: Clock
    functions: dict[str, StepFunction]  # the steps of training and of validation, for how their scalars are weighted
    step: int = 0
    stats: Stats | torch.Tensor = Stats(0, 0, 0, 1)  # of the last step's first phase  # noqa: RUF009
    skipped: list[int] = field(default_factory=list)
    is_step_unfinished: bool = False  # the update is done, but not yet the validation, schedules and body that follow
    random: Any = None  # after a resume from such a point, the generators' state as that step left it
    validation: tuple[int, dict[str, float]] | None = None  # the last one, with its step
    best: Best = field(default_factory=Best)  # without the final validation, so an extended run equals a longer one
    window: Sums = field(default_factory=dict)  # the step's values since the last training row
    last_logged: tuple[int, int, dict[str, float]] | None = None  # the step, epoch and rates at that window's end

    @property
    def schedules(self) -> list[Schedule]:
        return [schedule for phase in self.phases for schedule in phase.schedules]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for phase in self.phases for optimizer in phase.update.optimizers]

    @property
    def is_validated(self) -> bool:
        """Whether the current step has had its validation."""
        return self.validation is not None and self.validation[0] == self.step

    @property
    def scores(self) -> dict[str, float] | None:
        """The scores of the current step's validation, if it has had one."""
        if self.validation is None:
            return None
        step, scores = self.validation
        return scores if step == self.step else None

    @property
    def device(self) -> torch.device:
        return self.phases[0].update.backward_scale.device

    @property
    def owned(self) -> dict[str, Collection[str]]:
        """For each sharded optimizer, by its place in a checkpoint: the parameters whose state this rank holds."""
        return {
            phase.key("optimizer", number): optimizer.owned
            for phase in self.phases
            for number, optimizer in enumerate(phase.optimizers)
            if optimizer.owned is not None
        }

    def advance_schedules(self, epoch: int, ends_epoch: bool, scores: dict[str, float] | None) -> None:
        """Tell each scheduler that a step has finished. One that counts steps counts only those of its phase."""
        for phase in self.phases:
            for schedule in phase.schedules:
                if schedule.scheduler is None:
                    continue
                if schedule.by_epoch or schedule.watches or self.step % phase.every == 0:
                    schedule.advance(self.step // phase.every, epoch, ends_epoch, scores)

    @contextmanager
    def scoring(self, averaged: bool = True) -> Iterator[None]:
        """Give the model the weights that validation sees, or without `averaged`, the last ones as published."""
        with self.modes.using(training=False), self.average.in_model(averaged):
            yield

    def state_dict(self) -> dict[str, Any]:
        """Return all that a checkpoint saves of this, apart from the model's weights."""
        saved: dict[str, Any] = {}
        for phase in self.phases:
            saved |= phase.state_dict()
            for number, schedule in enumerate(phase.schedules):
                saved[phase.key("scheduler", number)] = schedule.state_dict()
        # Between whole steps no generator matters, as the next step seeds them all.
        random = None
        if self.is_step_unfinished:
            random = self.random or seeds.state(self.device)
        return saved | {
            "average": self.average.state_dict(),
            "average_began": self.average.began,
            "units": {name: function.units for name, function in self.functions.items() if function.is_settled},
            "training_weights": self.modes.state_dict(),
            "modes": models.modes(self.model),
            "attributes": self.attributes.state_dict(),
            "user": {name: holder.state_dict() for name, holder in self.user.items()},
            "loss": list(Stats.of(self.stats)[:2]),
            "skipped": self.skipped,
            "unfinished": self.is_step_unfinished,
            "random": random,
            "validation": self.validation,
            "best": astuple(self.best),
            "logbook": {"window": self.window, "last": self.last_logged},
            "seconds": dict(self.clock.seconds),
        }

    def load_state_dict(self, saved: dict[str, Any], step: int) -> None:
        self.load_training(saved, step)
        for phase in self.phases:
            for number, schedule in enumerate(phase.schedules):
                schedule.load_state_dict(saved[phase.key("scheduler", number)])
        self.load_scores(saved)

    def load_scores(self, saved: dict[str, Any]) -> None:
        """Load the values that wait to be logged, the validations' results, and the time spent."""
        self.window = saved["logbook"]["window"]
        self.last_logged = saved["logbook"]["last"]
        self.best = Best(*saved["best"])
        self.validation = saved["validation"]
        self.clock.resume(saved["seconds"])

    def load_training(self, saved: dict[str, Any], step: int) -> None:
        """Load the part that a branch takes over, whatever it has changed."""
        if saved["modes"] is not None:
            models.set_modes(self.model, saved["modes"])
        self.attributes.load_state_dict(saved["attributes"])
        for phase in self.phases:
            phase.load_state_dict(saved)
        self.average.load_state_dict(saved["average"])
        self.average.began = saved["average_began"] if saved["average"] else step
        for name in saved["units"].keys() & self.functions.keys():
            self.functions[name].settle(saved["units"][name])
        self.modes.load_state_dict(saved["training_weights"])
        for name, holder in self.user.items():
            if name in saved["user"]:
                holder.load_state_dict(saved["user"][name])
        total, count = saved["loss"]
        self.step = step
        self.stats = Stats(total, count, probe=0, gradient_norm=1)
        self.skipped = saved["skipped"]
        self.is_step_unfinished = saved["unfinished"]
        self.random = saved["random"]
