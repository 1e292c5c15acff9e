"""What a Trainer was given, checked, and in one form: a plain run has one phase and one validation set, named ""."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from lockstep.data.checks import check_dataset
from lockstep.data.sampling.mix import Mix
from lockstep.errors import InputError, check_call
from lockstep.job.adapter import Adapter
from lockstep.phase import Phase


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The Trainer's arguments. Building it refuses those that are missing, or that do not go together."""

    model: Callable[[], nn.Module]
    step: Any
    optimizer: Any
    scheduler: Any
    phases: Any
    batch_loss: Any
    train: Any  # what the order's indices point into: for a Mix, its sources
    sampler: Any = None
    batch_sampler: Any = None
    mix: Mix | None = field(default=None, init=False)
    val: Any
    val_step: Any
    validate: Any
    collate: Any
    state: dict[str, Any]
    info: dict[str, Any]
    recipe: Any
    adapter: Adapter

    def __post_init__(self) -> None:
        if self.train is not None:
            check_dataset(self.train, "train")
        if self.sampler is not None or self.batch_sampler is not None:
            self._check_samplers()
        elif isinstance(self.train, Mix):
            object.__setattr__(self, "mix", self.train)
            object.__setattr__(self, "train", self.train._sources)
        for name, dataset in self.val_sets.items():
            check_dataset(dataset, f"val[{name!r}]" if name else "val")
        if self.collate is not None:
            check_call(self.collate, "collate", ("samples",), "collate=lambda samples: pad_sequence(samples)")
        if self.validate is not None:
            check_call(self.validate, "validate", ("trainer",), 'validate=lambda trainer: {"auroc": ...}')
        if self.phases is not None:
            self._check_phases()
        elif self.step is None and (self.train is not None or self.val_step is None):
            raise InputError("The Trainer has no step. Give step=, a function step(model, batch) -> dict, or phases=.")
        for name, holder in self.state.items():
            if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
                kind = type(holder).__name__
                raise InputError(f"state[{name!r}] is a {kind}. Give it state_dict and load_state_dict.")

    @property
    def all_phases(self) -> dict[str, Phase]:
        """The phases by name, also for a run that was given a single step."""
        return dict(self.phases or {"": Phase(self.step, self.optimizer, self.scheduler)})

    @property
    def val_sets(self) -> dict[str, Any]:
        return named_sets(self.val)

    @property
    def is_validated(self) -> bool:
        return self.val is not None or self.validate is not None

    @property
    def has_adapter(self) -> bool:
        return type(self.adapter) is not Adapter

    @property
    def is_stream(self) -> bool:
        return isinstance(self.train, IterableDataset)

    def _check_samplers(self) -> None:
        if self.sampler is not None and self.batch_sampler is not None:
            raise InputError("Both sampler and batch_sampler are given, and each decides the order. Leave one out.")
        name = "sampler" if self.batch_sampler is None else "batch_sampler"
        if self.train is None:
            raise InputError(f"A {name} orders the train dataset, but there is none. Pass train=, or leave it out.")
        if self.is_stream:
            raise InputError(
                f"train is an iterable dataset, which has no indices for a {name} to give. Leave the {name} out, or "
                "give a map-style dataset."
            )

    def _check_phases(self) -> None:
        for name in ("step", "optimizer", "scheduler"):
            if getattr(self, name) is not None:
                raise InputError(
                    f"Both phases and {name} are given. Move the {name} into a Phase, or leave phases out."
                )
        if self.batch_loss is not None:
            raise InputError(
                "batch_loss does not work with phases. Use one step, with a list of optimizers if need be."
            )
        phases = self.phases
        is_dict_of_phases = isinstance(phases, Mapping) and all(isinstance(phase, Phase) for phase in phases.values())
        if not is_dict_of_phases or not phases:
            raise InputError('Give phases as a dict, as in phases={"critic": lockstep.Phase(step=..., optimizer=...)}.')
        _check_names(phases, "phase")
        name, first = next(iter(phases.items()))
        if first.every != 1:
            raise InputError(
                f"The first phase, {name}, has every={first.every}, but its loss is the run's, so it must run on every "
                "step. Put a phase with every=1 first."
            )


def named_sets(val: Any) -> dict[str, Any]:
    """Return the validation sets by name. A single one has the empty name."""
    if not isinstance(val, Mapping):
        return {} if val is None else {"": val}
    if not val:
        raise InputError("val is an empty dict. Give it a dataset for each name, or leave it out.")
    _check_names(val, "validation set")
    return dict(val)


def prefix(name: str) -> str:
    """Return what stands before the names of a phase's or a validation set's values in the logs."""
    return f"{name}/" if name else ""


def _check_names(named: Mapping[Any, Any], what: str) -> None:
    for name in named:
        if not isinstance(name, str) or not name or "/" in name:
            raise InputError(f"A {what} is named {name!r}. Give it a text name without a slash.")
