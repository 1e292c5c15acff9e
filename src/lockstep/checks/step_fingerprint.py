"""Noticing that a script now computes something else than the run that it would resume.

Each checkpoint keeps a checksum of the loss and the gradient that fixed micro-batches give on its weights. A launch
computes it again. That compares behaviour, so a changed global counts, and a changed comment does not.
"""

from typing import Any, NamedTuple

from lockstep.checks.trial import Trial
from lockstep.data import hashing
from lockstep.data.inputs import Input
from lockstep.job import launch_record
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime


class StepFingerprint(NamedTuple):
    conditions: dict[str, Any]
    """All else that decides the bits, such as the device and the libraries' versions."""
    batches: str
    """A hash of what the step was given."""
    results: list[int]
    """A checksum of the loss and the gradient, for each micro-batch and phase."""


def take(runtime: Runtime, replica: Replica, trial: Trial, items: list[Input]) -> StepFingerprint | None:
    """Call this inside `Trial.aside`. Return None if there is nothing to run the step on."""
    if not items:
        return None
    with trial.undoing():
        batches = hashing.sha256(trial.batch_of(item) for item in items)
        results = [trial.forward_and_backward(step, item).checksum for step in replica.steps.values() for item in items]
        if replica.batch_loss is not None:
            results.append(trial.batch_loss_checksum(items))
    versions = launch_record.versions(runtime.device)
    layouts = sum(not parameter.is_contiguous() for parameter in replica.model.parameters())
    conditions = launch_record.machine(runtime.device) | versions | {"channels-last weights": layouts}
    del conditions["lockstep"]
    return StepFingerprint(conditions, batches, results)


def difference(saved: StepFingerprint | None, now: StepFingerprint | None) -> str | None:
    """Return what has changed. Return None if nothing has, or if the two cannot be compared."""
    if saved is None or now is None:
        return None
    if any(now.conditions.get(name, value) != value for name, value in saved.conditions.items()):
        return None
    if saved.batches != now.batches:
        return "the same samples now give the step another batch"
    if saved.results != now.results:
        return "the step now gives another loss or gradient for the same weights and batch"
    return None
