"""The split check for validation: a score must be that of the whole set, however the set is cut."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lockstep.checks import pools, split
from lockstep.checks.trial import CollectiveCalled, Trial
from lockstep.compute import models
from lockstep.compute.denominators import Units
from lockstep.config import Config
from lockstep.errors import InputError
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime

Verdicts = list[tuple[str, split.Verdict]]
"""A verdict for each dataset and step, with the name of the step's phase."""


def check(runtime: Runtime, replica: Replica, datasets: Iterable[Any], key: int = 0) -> None:
    """Refuse scores that depend on the cut, and settle how scalars are weighted. Every rank must call this."""
    if runtime.device.type == "cuda":
        torch.cuda.empty_cache()  # training's cached blocks have other sizes, so the check's would come on top of them
    trial = Trial(runtime, replica)
    verdicts = trial.run_on_leader(partial(examine, runtime.config, replica, trial, list(datasets), key)) or []
    refuse_faults(runtime.config, replica, verdicts)
    settle(runtime.config, replica, verdicts)


def examine(config: Config, replica: Replica, trial: Trial, datasets: list[Any], key: int = 0) -> Verdicts:
    """Test the validation steps on examples of each dataset. Call this inside `Trial.run`."""
    if not replica.scores_by_micro_batch:
        return []
    size = config.micro_batch_size or config.batch_size
    verdicts = []
    with models.evaluating(replica.model), suppress(CollectiveCalled):
        for dataset in datasets:
            examples = pools.pools_of(trial, dataset, size, key)
            is_cut = isinstance(dataset, IterableDataset) or len(dataset) > size
            for phase, step in replica.scoring_steps.items():
                verdict = split.check(trial, step, examples)
                verdicts.append((phase, verdict if is_cut else verdict._replace(values={})))
    return verdicts


def refuse_faults(config: Config, replica: Replica, verdicts: Verdicts) -> None:
    """Refuse the first score that depends on how its set is cut."""
    has_one_micro_batch = config.micro_batch_size in (None, config.batch_size)
    # A plain loop also reports the mean of its batches' training losses.
    accepts_any_loss = config.per_micro_batch or (has_one_micro_batch and replica.val_step is None)
    for phase, verdict in verdicts:
        for name, fault in verdict.values.items():
            if name != "loss" or not accepts_any_loss:
                raise InputError(_refusal(replica.scoring_steps[phase].name, name, fault))


def settle(config: Config, replica: Replica, verdicts: Verdicts) -> None:
    """Decide how the validation steps' scalars are weighted.

    A step that is settled already takes in what is new, since a trained model may show a count that its first weights
    did not, such as the examples that it calls positive.
    """
    if not replica.scores_by_micro_batch:
        return
    for phase, step in replica.scoring_steps.items():
        units = _merged_units([verdict for name, verdict in verdicts if name == phase] or [split.UNKNOWN])
        if step.is_settled and not units:
            continue
        if units is not None and step.is_settled and step.units:
            units = step.units | split.keeping_units(units, step.units)
        if units is not None and config.per_micro_batch:
            units["loss"] = None
        step.settle(units)


def _merged_units(verdicts: list[split.Verdict]) -> Units | None:
    """Return one step's units over all the datasets, or None if it returned no scalar for any."""
    merged = None
    for verdict in verdicts:
        if verdict.units is not None:
            merged = (merged or {}) | verdict.units
    return merged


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
