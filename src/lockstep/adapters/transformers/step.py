"""The step function: the trainer's own `training_step`, up to its call of `backward`.

A trainer counts a step's labels before the first forward pass, and hands that count to each `compute_loss`. The ranks
do the same here. So each micro-batch has the very loss that it has in the trainer, whatever that does with the count.
"""

import functools
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep import compat
from lockstep.adapters.transformers import refusals
from lockstep.adapters.transformers.evaluation import logs_as_trl
from lockstep.cluster.world import World
from lockstep.compute.metrics import RESERVED, Weighted
from lockstep.data.inputs import Input

NUM_TOKENS = "num_tokens"
"""Under this name, a trainer of TRL logs all the tokens so far. The step gives those of its micro-batch."""
_LONGEST_SEQUENCE = ("max_length_q", "max_length_k")


class _Counts(NamedTuple):
    """What a trainer counts in a micro-batch."""

    number: int
    examples: int
    labels: float | None  # None if the model takes no `num_items_in_batch`
    input_tokens: int
    operations: float


class _MicroBatch(NamedTuple):
    """The collator's output, with what the loss needs to know of the whole step."""

    inputs: Any
    labels_in_step: torch.Tensor | None  # a tensor, so that one CUDA graph serves all counts
    micro_batches_in_step: int
    examples_in_step: int
    examples: int


class TrainingStep:
    """Calls the trainer as if it were one of `devices` processes."""

    def __init__(self, trainer: Any, devices: int, world: World) -> None:
        self._trainer = trainer
        self._devices = devices
        self._world = world
        self._is_of_trl = logs_as_trl(trainer)
        self._puts_off_reading = refusals.has_trls_own(trainer, "compute_loss") and (
            refusals.is_a(trainer, "SFTTrainer") or refusals.is_a(trainer, "RewardTrainer")
        )
        count_parameters = getattr(trainer.model, "num_parameters", None)
        self._count_parameters = count_parameters and functools.cache(count_parameters)
        self.reason_against_graphs: str | None = None
        self.input_tokens = 0
        """Those of the last step, if the trainer is to count them."""
        self.operations = 0.0
        """The floating-point operations of the last step, as the trainer estimates them."""

    # Before a step

    def add_counts(self, inputs: Iterable[Input]) -> list[Input]:
        """Read this rank's micro-batches, and add the counts of all ranks to each. Every rank must call this."""
        items = list(inputs)
        of_this_rank = [self._count(item) for item in items if item.size and not item.micro.filler]
        counts = sorted(count for of_rank in self._world.all_gather(of_this_rank) for count in of_rank)
        self.input_tokens = sum(count.input_tokens for count in counts)
        self.operations = sum(count.operations for count in counts)
        examples = sum(count.examples for count in counts)

        def with_counts(item: Input) -> Input:
            labels = self._labels_for(item.micro.number, counts)
            inputs = self._with_fixed_bounds(item.raw)
            return item._replace(raw=_MicroBatch(inputs, labels, len(counts) or 1, examples, item.size))

        return [with_counts(item) if item.size else item for item in items]

    def _count(self, item: Input) -> _Counts:
        trainer = self._trainer
        labels = trainer._get_num_items_in_batch([item.raw], torch.device("cpu"))
        with ExitStack() as stack:
            stack.enter_context(compat.replaced(trainer.state, "num_input_tokens_seen", 0))
            if self._count_parameters:  # which would walk through the whole model
                stack.enter_context(compat.replaced(trainer.model, "num_parameters", self._count_parameters))
            trainer._track_num_input_tokens(item.raw)
            input_tokens = trainer.state.num_input_tokens_seen
            operations = float(trainer.floating_point_ops(item.raw))
        return _Counts(
            item.micro.number, item.size, None if labels is None else float(labels), input_tokens, operations
        )

    def _with_fixed_bounds(self, inputs: Any) -> Any:
        """Give a packed batch its rows' length as its longest sequence, as each number would need its own CUDA graph.

        Only FlashAttention reads that number, so it keeps the true one.
        """
        if not isinstance(inputs, dict) or not inputs.keys() >= {"input_ids", *_LONGEST_SEQUENCE}:
            return inputs
        config = getattr(self._trainer.model, "config", None)
        if getattr(config, "_attn_implementation", None) not in ("sdpa", "eager"):
            return inputs
        return inputs | dict.fromkeys(_LONGEST_SEQUENCE, inputs["input_ids"].shape[-1])

    def _labels_for(self, number: int, counts: list[_Counts]) -> torch.Tensor | None:
        """Return the `num_items_in_batch` of the micro-batch with this number."""
        if not self._trainer.args.average_tokens_across_devices:  # the devices take micro-batches in turns
            counts = [count for count in counts if (count.number - number) % self._devices == 0] or counts
        labels = [count.labels for count in counts if count.labels is not None]
        return torch.tensor(sum(labels)) if labels else None

    # The step

    @torch.compiler.disable  # the model is compiled instead
    def __call__(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        trainer = self._trainer
        device = trainer.args.device
        if not isinstance(batch, _MicroBatch):  # a check's, which stands for a whole step
            batch = _MicroBatch(batch, trainer._get_num_items_in_batch([batch], device), self._devices, 1, 1)
        losses: list[torch.Tensor] = []
        logged: dict[str, list[Any]] = defaultdict(list)
        state = _WatchedState(trainer.state)
        accumulation, is_uneven = divmod(batch.micro_batches_in_step, self._devices)
        trainer.current_gradient_accumulation_steps = (
            batch.micro_batches_in_step / self._devices if is_uneven else accumulation
        )

        with ExitStack() as stack:
            for owner, name, replacement in self._replacements(losses, logged, state):
                stack.enter_context(compat.replaced(owner, name, replacement))
            # In a trainer, only the model's forward pass is under autocast. Accelerate has seen to that.
            stack.enter_context(torch.autocast(device.type, enabled=False))
            if self._puts_off_reading and device.type == "cuda":
                stack.enter_context(compat.trl_without_boolean_masks())
                stack.enter_context(compat.filling_gpu_integers())
            trainer.training_step(model, batch.inputs, batch.labels_in_step)
            tokens = trainer._total_train_tokens if NUM_TOKENS in logged else None

        reason = "compute_loss reads the trainer's state" if state.was_read else self.reason_against_graphs
        if reason and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(reason)  # the text becomes the reason why the step runs eagerly
        if tokens is not None:
            logged[NUM_TOKENS] = [tokens]
        # The trainer adds up the micro-batches' losses, and averages over the devices. Lockstep divides by examples.
        loss = sum(losses) * (batch.examples_in_step / self._devices)
        values = {name: Weighted(sum(map(_plain, parts)), len(parts)) for name, parts in logged.items() if parts}
        return values | {"loss": Weighted(loss, batch.examples)}

    def _replacements(self, losses: list[Any], logged: dict[str, list[Any]], state: Any) -> list[tuple[Any, str, Any]]:
        """Return the attributes to replace while `training_step` runs, each with its owner and its stand-in."""
        trainer = self._trainer
        accelerator = trainer.accelerator
        replacements: list[tuple[Any, str, Any]] = [
            (accelerator, "backward", losses.append),
            (accelerator.state, "num_processes", self._devices),
            (trainer.args.distributed_state, "num_processes", self._devices),
            (trainer.args, "torch_empty_cache_steps", None),
            (trainer, "log", functools.partial(_keep_logs, logged)),
            (trainer, "state", state),
        ]
        if hasattr(trainer.optimizer, "train"):  # Lockstep switches such an optimizer's mode itself
            replacements.append((trainer.optimizer, "train", lambda: None))
        if self._is_of_trl:
            replacements.append((trainer, "_metrics", trainer._metrics | {"train": logged}))
        if hasattr(trainer, "_total_train_tokens"):
            replacements.append((trainer, "_total_train_tokens", 0))
        if self._puts_off_reading:
            replacements += [(accelerator, "gather", _unread), (accelerator, "gather_for_metrics", _unread)]
        return replacements


def _keep_logs(logged: dict[str, list[Any]], logs: Mapping[str, Any], start_time: float | None = None) -> None:
    """Take the place of the trainer's `log`, if `compute_loss` calls that."""
    for name, value in logs.items():
        if not isinstance(value, numbers.Real) and not (torch.is_tensor(value) and value.numel() == 1):
            raise TypeError(f"compute_loss logs {name!r} as a {type(value).__name__}. Log a single number.")
        logged[f"logged_{name}" if name in ("loss", *RESERVED) else name].append(value)


class _WatchedState:
    """Stands in for the trainer's `state`, and notes whether it is read. A CUDA graph would keep the old values."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self.was_read = False

    def __getattr__(self, name: str) -> Any:
        self.was_read = True
        return getattr(self._state, name)


class _Unread(torch.Tensor):
    """A value that TRL only wants for its log. It stays on the device, as reading it would make the host wait.

    TRL writes `(total / count).item() if count > 0 else 0.0`, which then gives the same as a tensor.
    """

    def item(self) -> Any:
        return self.nan_to_num()

    def __bool__(self) -> bool:
        return True


def _unread(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_subclass(_Unread)


def _plain(value: Any) -> Any:
    return value.detach().as_subclass(torch.Tensor) if torch.is_tensor(value) else value
