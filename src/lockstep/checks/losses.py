"""The split check for training: the loss, the other values and the buffers must be those of the whole batch."""

from contextlib import suppress
from typing import Any

from lockstep.checks import pools, split
from lockstep.checks.trial import CollectiveCalled, Trial
from lockstep.config import Config
from lockstep.errors import InputError
from lockstep.job.adapter import Wording
from lockstep.job.replica import Replica

Verdicts = dict[str, split.Verdict]
"""A verdict for each phase's step, by the phase's name."""

_PER_MICRO_BATCH = (
    "If each micro-batch's own result, averaged as under DDP, is what you mean, set per_micro_batch=True "
    "(--per-micro-batch)."
)


def examine(config: Config, replica: Replica, trial: Trial, train: Any) -> Verdicts:
    """Test each phase's step on examples of the training set. Call this inside `Trial.run`."""
    examples = pools.pools_of(trial, train, config.micro_batch_size or config.batch_size)
    verdicts = {}
    for phase, step in replica.steps.items():
        with suppress(CollectiveCalled):
            verdicts[phase] = split.check(trial, step, examples)
    return verdicts


def refuse_faults(replica: Replica, verdicts: Verdicts, has_validation: bool, refuses_buffers: bool) -> None:
    """Refuse the first value or buffer that depends on how the batch is cut."""
    is_scored = has_validation and replica.val_step is None
    for phase, verdict in verdicts.items():
        if verdict.values and replica.batch_loss is None:  # with a batch_loss, the step returns rows
            name, fault = next(iter(verdict.values.items()))
            raise InputError(_refusal_of_value(replica.steps[phase].name, name, fault, is_scored, replica.wording))
        if verdict.buffers and refuses_buffers:
            name, fault = next(iter(verdict.buffers.items()))
            raise InputError(_refusal_of_buffer(name, fault))


def settle(replica: Replica, verdicts: Verdicts, by_counts: bool) -> None:
    """Decide for the whole run how the steps' scalars are weighted: `by_counts`, or else by examples."""
    for phase, step in replica.steps.items():
        units = None
        if by_counts and replica.batch_loss is None:
            units = verdicts.get(phase, split.UNKNOWN).units
        if units and step.units:  # it is a branch, which has its parent's
            units = split.keeping_units(units, step.units)
        step.settle(units)


def _refusal_of_value(step: str, name: str, fault: str, is_scored: bool, wording: Wording) -> str:
    """Return the message. With `is_scored`, validation calls this step too, and per_micro_batch only frees its loss."""
    lines = [
        f"{'The step' if step == 'step' else step}'s {wording.name_of(name)!r} depends on how the batch is cut into "
        f"micro-batches: {fault}. So it would not be what a plain loop gives on the whole batch.",
        wording.way_to_weight(name),
    ]
    if name == "loss":
        lines.append(
            "For a loss that compares examples, or has terms with different counts, return the model's outputs from "
            f"the step, and compute the loss in {wording.place_for_batch_loss}."
        )
    else:
        lines.append(f"For a score such as an AUROC, leave it out here, and compute it in {wording.place_for_scores}.")
    if name == "loss" or not is_scored:
        lines.append(_PER_MICRO_BATCH)
    return "\n".join(lines)


def _refusal_of_buffer(name: str, fault: str) -> str:
    return (
        f"The step writes the buffer {name} in a way that a mean does not fit, as with a queue, a maximum or a sum: "
        f"{fault}. Each micro-batch starts from the same buffers, and their results are averaged.\n"
        "To have it see the whole batch, return the values from the step, and write the buffer in batch_loss=. "
        f"Or leave micro_batch_size unset.\n{_PER_MICRO_BATCH}"
    )
