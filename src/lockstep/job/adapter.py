"""The port through which another framework's code, such as a LightningModule, runs in Lockstep's loop.

An adapter gives a Trainer its model, step, optimizer and data through the usual arguments. For all else it subclasses
`Adapter`, whose methods the Trainer calls, and acts on the run only through its `Handle`. `AdaptedTrainer` joins them.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from lockstep import pytree
from lockstep.cluster.world import World
from lockstep.compute.metrics import Sums
from lockstep.config import Config
from lockstep.data.conventions import Conventions
from lockstep.data.inputs import Input
from lockstep.data.order import Order
from lockstep.optim.schedule import Schedule


class Wording:
    """The parts of Lockstep's refusals that depend on the framework that the user writes in."""

    place_for_scores = "validate="
    """Where a score of the whole validation set can be computed."""
    place_for_batch_loss = "batch_loss="
    """Where a loss can see the whole batch."""
    way_to_validate = "Give the Trainer a val dataset, or validate=."
    """What gives a run a validation."""
    way_to_carry_state: str | None = None
    """What to do in place of a step that depends on its earlier calls, if a script's ways are not open to the user."""

    def name_of(self, value: str) -> str:
        """Return the name under which the user knows one of the step's values."""
        return value

    def way_to_weight(self, value: str) -> str:
        """Return how to write one of the step's values, so that it does not depend on how the batch is cut."""
        return "For a sum, or a mean with a count of its own, return one value an example, or Weighted(total, count)."


class Changes(NamedTuple):
    """What the framework's code may have changed before a step. Frozen parameters and new buffers are always found."""

    between_epochs: bool
    """Whether the step is an epoch's first, so that the dataset and the sampler are to be read anew."""
    outdate_graphs: bool
    """Whether the step may read a Python value that has changed. A CUDA graph would still have the old one."""


class FinishedStep(NamedTuple):
    """What all ranks' micro-batches of one step have returned."""

    number: int
    examples: int
    sums: Sums
    """The total and the count of each value. What the adapter leaves in here is logged."""
    effects: list[tuple[int, Any]]
    """For each micro-batch whose step has returned something under `metrics.EFFECTS`: its size, and that."""


class Handle(Protocol):
    """All that an adapter may see of a run, and do to it."""

    config: Config
    device: torch.device

    @property
    def step(self) -> int:
        """The number of finished steps."""

    @property
    def epoch(self) -> tuple[int, bool]:
        """The epoch that the last step was in, from 1, and whether that step has ended it."""

    @property
    def is_step_complete(self) -> bool:
        """Whether all that follows the last step has run, up to and including the schedules."""

    def was_skipped(self, step: int) -> bool:
        """Return whether a step has made no update. That is known once it has been flushed."""

    def log(self, step: int, values: Iterable[tuple[str, Any]], split: str = "train") -> None:
        """Log numbers, as one row, and pictures. The leader's are the ones that are kept."""

    def say(self, text: str) -> None:
        """Print a note, once."""

    def warn(self, text: str) -> None:
        """Print a warning, once."""

    def stop(self) -> None:
        """Stop all ranks after the current step. The adapter's `may_stop` must be true."""

    def flush(self) -> None:
        """Have `Adapter.take_step` called for every finished step. All ranks must call this. It waits for the GPU."""

    def check_graphs(self) -> None:
        """Compare the CUDA graphs with eager runs. Call this in training mode, before code that may outdate them.

        Afterwards, a comparison would take the new values for a sign that earlier steps had wrong ones.
        """

    def make_room(self) -> None:
        """Check and free CUDA graphs that crowd the GPU. Call this in training mode, before the script's own code."""

    def running_user_code(self) -> AbstractContextManager[None]:
        """Enter this around code that may take long. While it computes, the watchdog does not take it for a hang."""

    def leave_out_of_checkpoints(self, attributes: Iterable[tuple[str, str]]) -> None:
        """Name attributes of the model, by module and name, that the adapter saves itself through `state=`."""

    def load_best_weights(self) -> None:
        """Give the model the weights of the best validation. All ranks must call this, after the last checkpoint."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Enter this on all ranks, around the next three. It sets eval mode, and puts the generators back."""

    def read(
        self, dataset: Any, collate: Any, batch_size: int, workers: int, shared_out: bool
    ) -> Generator[Input, None, None]:
        """Yield a dataset's batches: all of them, or this rank's share. It ends at one that cannot be read."""

    def forward(self, function: Callable[[Any, Any], Any], item: Input) -> Any:
        """Return `function(model, batch)` for a batch from `read`, under that batch's seed and without autocast."""

    def raise_read_error(self) -> None:
        """Raise on every rank if `read` has ended early on any. All ranks must call this after each dataset."""


class Adapter:
    """The points at which another framework's code runs. Every rank calls each method. These defaults do nothing.

    To keep its own state in checkpoints, an adapter passes an object to the Trainer's `state=`. To validate in its own
    way, it passes a function to `validate=`.
    """

    wording = Wording()

    may_stop = False
    """Whether it may call `Handle.stop`, so that the ranks have to vote again after each step."""

    has_own_evaluation = False
    """Whether `Trainer.evaluate` is to call `evaluate`."""

    chooses_validations = False
    """Whether `wants_validation` alone says when to validate. Else the `Config` does, and a run ends with one."""

    has_equal_state = True
    """Whether what it passes to `state=` must be the same on all ranks. In any case a checkpoint has the leader's."""

    # While the Trainer is built, in this order.

    def use_conventions(self, conventions: Conventions) -> None:
        """Take the rules that the run has begun under, or those of a new run. Nothing has been built yet."""

    def use_order(self, order: Order, total_steps: int | None) -> None:
        """Take the order of the training data, and the run's length. The model is built, but no optimizer yet."""

    def schedules(self, default: Schedule) -> list[Schedule]:
        """Return the schedules of the optimizer that `default` is for. No checkpoint has been restored yet."""
        return [default]

    def settings(self) -> dict[str, Any]:
        """Return the adapter's own settings, as plain values. A resume must have the same."""
        return {}

    def datasets(self) -> dict[str, Any]:
        """Return the adapter's own validation datasets, so that a resume can compare them."""
        return {}

    def tokenizer_files(self) -> dict[str, bytes]:
        """Return the files that an export of the model needs besides its weights, by name. Only the leader asks."""
        return {}

    def attach(self, handle: Handle) -> None:
        """Take the handle to the run. The Trainer is built, and any checkpoint has been restored."""

    # In the loop, in this order.

    def before_step(self) -> Changes | None:
        """Run what comes before a batch. Return None if that has changed nothing."""
        return None

    def prepare_inputs(self, inputs: Iterator[Input]) -> Iterable[Input]:
        """Return this rank's inputs for a step. The adapter may read them all first, and talk to the other ranks."""
        return inputs

    def after_step(self) -> None:
        """Run what follows the update. A resume repeats this if the last launch was cut short in the validation."""

    def wants_validation(self) -> bool:
        """Return whether this step is to be validated, if the adapter `chooses_validations`. All ranks must agree."""
        return False

    def before_validation(self) -> None:
        """Run what comes before one of training's validations. The model is still in training mode."""

    def after_validation(self) -> None:
        """Run what comes before the schedules advance. This follows every step, with or without a validation."""

    def wants_checkpoint(self) -> bool:
        """Return whether to save this step, although the `Config` may not ask for that. All ranks must agree."""
        return False

    def has_finished_early(self) -> bool:
        """Return whether the run is over, as by early stopping. A resume asks too. All ranks must agree."""
        return False

    def after_last_checkpoint(self, is_finished: bool) -> bool:
        """Return whether the model's weights, and not the last checkpoint's, are the ones to publish.

        `is_finished` is false for a run that has only been stopped. A signal and a replay leave this call out.
        """
        return False

    def after_run(self) -> None:
        """Run what follows the end of training. The run's files have been written."""

    # At other times.

    def take_step(self, step: FinishedStep) -> None:
        """Take in a step's values and effects, when the logs are next written. One that was not finite is left out."""

    def has_leaders_state(self) -> bool:
        """Return whether this rank's state may be saved for a leader that is lost. It needs no other rank."""
        return True

    def around_trial(self) -> AbstractContextManager[None]:
        """Return what to enter while a check calls the step, at the start of a launch or for a checkpoint."""
        return nullcontext()

    def evaluate(self, dataset: Any) -> dict[str, float]:
        """Return the scores for `Trainer.evaluate(dataset)`. The model has the weights that were asked for."""
        raise NotImplementedError


def gather_in_order(entries: list[tuple[Any, ...]], world: World, device: torch.device) -> list[tuple[Any, ...]]:
    """Return all ranks' entries, sorted by their first items. Tensors that were on a GPU arrive on this rank's."""
    if world.size > 1:
        entries_by_rank = world.all_gather(for_other_ranks(entries))
        entries = from_other_ranks([entry for of_rank in entries_by_rank for entry in of_rank], device)
    return sorted(entries, key=lambda entry: entry[0])


def for_other_ranks(value: Any) -> Any:
    """Return the value with its tensors on the host, so that it can be sent."""
    return pytree.map_leaves(lambda leaf: _FromGpu(leaf.cpu()) if getattr(leaf, "is_cuda", False) else leaf, value)


def from_other_ranks(value: Any, device: torch.device) -> Any:
    """Undo `for_other_ranks`, with this rank's GPU in place of the sender's."""
    return pytree.map_leaves(lambda leaf: leaf.tensor.to(device) if isinstance(leaf, _FromGpu) else leaf, value)


class _FromGpu:
    """A tensor on its way to another rank. It is no dataclass, so that `pytree` takes it for a leaf."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
