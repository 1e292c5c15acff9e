"""Noticing that a script now computes something else than the run that it would resume.

Each checkpoint keeps a checksum of the loss and the gradient that fixed micro-batches give on its weights. A launch
computes it again. That compares behaviour, so a changed global counts, and a changed comment does not.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from lockstep.checks.trial import CollectiveCalled, Trial
from lockstep.data import hashing
from lockstep.data.inputs import Input
from lockstep.data.samples import one_thread
from lockstep.errors import InputError
from lockstep.job import launch_record
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime

_ENOUGH_EXAMPLES = 16  # a micro-batch of so many is not joined by a second


class StepFingerprint(NamedTuple):
    """What the step computes on one set of weights."""

    conditions: dict[str, Any]
    """All else that decides the bits, such as the device and the libraries' versions."""
    batches: str
    """A hash of what the step was given."""
    results: list[int]
    """A checksum of the loss and the gradient, for each micro-batch and phase."""


def take(runtime: Runtime, replica: Replica, trial: Trial, read: Callable[[], list[Input]]) -> StepFingerprint | None:
    """Run the step on the fixed micro-batches that `read` gives. Call this inside `Trial.run`.

    Return None if the result could not be compared with a later one.
    """
    items = read()
    if not items or _hash_of(items) != _hash_of(read()):
        return None  # a dataset that does not repeat has been said to leave the promise
    if items[0].size >= _ENOUGH_EXAMPLES:
        items = items[:1]
    results = []
    try:
        with one_thread(), trial.undoing():
            batches = hashing.sha256(trial.batch_of(item) for item in items)
            for step in replica.steps.values():
                results += [trial.forward_and_backward(step, item).checksum for item in items]
            if replica.batch_loss is not None:
                results.append(trial.batch_loss_checksum(items))
    except CollectiveCalled:
        return None
    return StepFingerprint(_conditions(runtime, replica), batches, results)


def _hash_of(items: list[Input]) -> str:
    return hashing.sha256(item.raw for item in items)


def _conditions(runtime: Runtime, replica: Replica) -> dict[str, Any]:
    versions = launch_record.versions(runtime.device)
    layouts = sum(not parameter.is_contiguous() for parameter in replica.model.parameters())
    conditions = launch_record.machine(runtime.device) | versions | {"channels-last weights": layouts}
    del conditions["lockstep"]
    return conditions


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


def refuse_resume(runtime: Runtime, step: int, change: str) -> NoReturn:
    """Refuse to go on from this step with a changed job, and give the commands that would work."""
    advice = runtime.advice
    raise InputError(
        f"The run in {runtime.config.run_dir} cannot resume: {change}. So the code, or a value that it reads, has "
        f"changed since the run's {step} steps were trained. Put that back to resume. If the loop's "
        "body changes that value, put it in the Trainer's state=, or set it from trainer.step before the loop.\n"
        f"To go on from step {step} with the change: {advice.branch()}\n"
        f"To train from the start, and move this run aside: {advice.again(fresh=True)}"
    )
