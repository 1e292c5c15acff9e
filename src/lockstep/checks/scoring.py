"""The split check for validation: a score must be that of the whole set, however the set is cut."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from lockstep.checks import pools, split
from lockstep.checks.trial import CollectiveCalled, Trial
from lockstep.compute import models
from lockstep.errors import InputError
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime


def check(runtime: Runtime, replica: Replica, datasets: Iterable[Any], key: int = 0) -> None:
    """Refuse scores that depend on the cut, and settle how scalars are weighted. Every rank must call this."""
    trial = Trial(runtime, replica)
    verdicts = trial.on_leader(partial(examine, runtime, replica, trial, list(datasets), key))
    settle(runtime, replica, verdicts)


def examine(
    runtime: Runtime, replica: Replica, trial: Trial, datasets: list[Any], key: int = 0
) -> list[tuple[str, split.Verdict]]:
    """Call this inside `Trial.aside`. Return a verdict for each dataset and step, with the step's phase."""
    size = runtime.config.micro_batch_size or runtime.config.batch_size
    verdicts = []
    with models.evaluating(replica.model), suppress(CollectiveCalled):
        for dataset in datasets if replica.scores_by_micro_batch else ():
            examples = pools.pools_of(trial, dataset, size, key)
            is_cut = isinstance(dataset, IterableDataset) or len(dataset) > size
            for phase, step in replica.scoring_steps.items():
                verdict = split.check(trial, step.as_given, examples)
                verdicts.append((phase, verdict if is_cut else verdict._replace(values={})))
    return verdicts


def settle(runtime: Runtime, replica: Replica, verdicts: list[tuple[str, split.Verdict]] | None) -> None:
    config = runtime.config
    has_one_micro_batch = config.micro_batch_size in (None, config.batch_size)
    # A plain loop also reports the mean of its batches' training losses.
    accepts_any_loss = config.per_micro_batch or (has_one_micro_batch and replica.val_step is None)
    for phase, verdict in verdicts or ():
        for name, fault in verdict.values.items():
            if name != "loss" or not accepts_any_loss:
                raise InputError(_refusal(replica.scoring_steps[phase].name, name, fault))
    for phase, step in replica.scoring_steps.items():
        if step.is_settled or not replica.scores_by_micro_batch:
            continue
        found = [verdict.units for name, verdict in verdicts or () if name == phase] or [split.UNKNOWN.units]
        units = None
        if any(each is not None for each in found):
            units = {name: unit for each in found for name, unit in (each or {}).items()}
            units |= {"loss": None} if config.per_micro_batch else {}
        step.settle(units)


def _refusal(step: str, name: str, fault: str) -> str:
    lines = [
        f"In validation, the {name!r} of {'the step' if step == 'step' else step} depends on how the set is cut into "
        f"micro-batches: {fault}. So the mean of its values would not be the whole set's.",
        "For a score of the whole set, such as an AUROC or an F1, leave it out here, and compute it in validate=, "
        "from trainer.predict().",
        "For a ratio of two sums, return lockstep.Weighted(total, count). For a count, return one value an example.",
    ]
    if name == "loss":
        lines.append(
            "For a loss that compares examples, use batch_loss=. If the mean of each micro-batch's own loss is what "
            "you mean, set per_micro_batch=True."
        )
    return "\n".join(lines)
