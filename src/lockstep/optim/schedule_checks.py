"""Noticing, before a run starts, a schedule that does not fit its interval or its length. Pure."""

from collections.abc import Iterator
from typing import Any

from lockstep import compat
from lockstep.errors import InputError
from lockstep.optim.schedule import Schedule, probe

# The attributes in which torch's and timm's schedulers keep how long they run, and how long they warm up.
_LENGTHS = ("total_steps", "T_max", "t_initial", "total_iters", "T_0")
_WARM_UPS = ("warmup_t", "total_iters", "total_size")
_USE_STEP = "Set scheduler_interval to step (--scheduler-interval step)."


def ask_for_interval(
    schedule: Schedule, has_epochs: bool, steps: int | None, steps_per_epoch: int | None, is_in_steps: bool
) -> None:
    """Refuse a new run whose `scheduler_interval` is unset, where once an epoch may not be what is meant."""
    scheduler = schedule.scheduler
    if scheduler is None or schedule.watches is not None:
        return
    epochs = steps // steps_per_epoch if steps and steps_per_epoch else 0
    if is_in_steps:
        doubt = f"the run's length is given in steps ({steps})"
    elif steps_per_epoch is None and not has_epochs:
        doubt = "the train dataset is a stream, which may never end"
    elif _says_steps(scheduler) or _fits_steps(scheduler, steps or 0, epochs):
        doubt = "it seems to count steps"
    else:
        return
    raise InputError(
        f"Does {type(scheduler).__name__} advance every step, or once an epoch? scheduler_interval is not set, and "
        f"{doubt}.\nSet scheduler_interval='step' (--scheduler-interval step) or scheduler_interval='epoch'."
    )


def check_length(schedule: Schedule, steps: int | None, steps_per_epoch: int | None) -> None:
    """Refuse a scheduler that would raise before the run's end."""
    total = getattr(schedule.scheduler, "total_steps", None)
    if steps is None or not isinstance(total, int):
        return
    epochs = steps // steps_per_epoch if steps_per_epoch else 0  # a stream's are not known
    calls = epochs if schedule.by_epoch else steps
    if calls > total:
        raise InputError(
            f"{type(schedule.scheduler).__name__} ends after {total} {'epochs' if schedule.by_epoch else 'steps'}, but "
            f"the run has {calls}. Make them equal. To train a finished run further, do so in a new run, with "
            "--branch-from or --init-from."
        )


def check_first_rate(schedule: Schedule, steps: int | None, steps_per_epoch: int | None) -> None:
    """Refuse a new run that would end before its rate has left 0."""
    if schedule.scheduler is None or not schedule.by_epoch or steps is None or steps_per_epoch is None:
        return
    if steps <= steps_per_epoch and not any(group.get("lr", 1) for group in schedule.optimizer.param_groups):
        raise InputError(
            f"{type(schedule.scheduler).__name__} advances once an epoch, so never in this run of {steps} steps with "
            f"{steps_per_epoch} an epoch. The learning rate would stay 0, and nothing would train. {_USE_STEP}"
        )


def _parts(scheduler: Any) -> Iterator[Any]:
    """Yield the scheduler, and all the schedulers inside it."""
    yield scheduler
    for child in compat.child_schedulers(scheduler):
        yield from _parts(child)


def _values(scheduler: Any, names: tuple[str, ...]) -> list[int]:
    """Return the whole numbers that the scheduler's parts have in these attributes."""
    values = [getattr(part, name, 0) for part in _parts(scheduler) for name in names]
    return [value for value in values if isinstance(value, int)]


def _rules(scheduler: Any) -> list[Any]:
    """Return the functions of the scheduler's LambdaLR parts."""
    return [rule for part in _parts(scheduler) for rule in getattr(part, "lr_lambdas", ())]


def _says_steps(scheduler: Any) -> bool:
    """Return whether the scheduler itself says that it counts steps.

    timm's have a switch. transformers' are partial functions of num_warmup_steps and num_training_steps.
    """
    keywords = [name for rule in _rules(scheduler) for name in getattr(rule, "keywords", ())]
    return not getattr(scheduler, "t_in_epochs", True) or any(name.endswith("_steps") for name in keywords)


def _fits_steps(scheduler: Any, steps: int, epochs: int) -> bool:
    """Return whether it ends with the run's last step, or is still warming up after all of the run's epochs."""
    if not epochs or steps <= 2 * epochs:  # the two lengths cannot be told apart
        return False
    lengths = _values(scheduler, _LENGTHS)
    if any(0.9 * steps <= length <= 1.1 * steps for length in (*lengths, sum(lengths))):
        return True
    if any(max(20, 2 * epochs) <= length <= steps for length in _values(scheduler, _WARM_UPS)):
        return True
    for rule in _rules(scheduler):
        reached, middle, end = (float(probe(rule, at) or "nan") for at in (epochs, steps // 2, steps))
        is_still_warming_up = reached < 0.5 * max(middle, end)
        decays_with_the_steps = end <= 0.01 * reached and middle >= 0.25 * reached > 0
        if is_still_warming_up or decays_with_the_steps:
            return True
    return False
