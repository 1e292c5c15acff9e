"""Noticing, before a run starts, a schedule that does not fit its interval or its length. Pure."""

from collections.abc import Iterator
from typing import Any

from lockstep import compat
from lockstep.compute.schedule import Schedule, probe
from lockstep.errors import InputError

# The attributes in which torch's and timm's schedulers keep how long they run, and how long they warm up.
_LENGTHS = ("total_steps", "T_max", "t_initial", "total_iters", "T_0")
_WARM_UPS = ("warmup_t", "total_iters", "total_size")
_USE_STEP = "Set scheduler_interval to step (--scheduler-interval step)."


def check(schedule: Schedule, steps: int | None, steps_per_epoch: int | None, is_new: bool) -> str | None:
    """Refuse a run that could not work. Returns a warning if the interval looks like a slip."""
    scheduler, kind = schedule.scheduler, type(schedule.scheduler).__name__
    if scheduler is None:
        return None
    if schedule.by_epoch and _says_steps(scheduler):
        warning: str | None = f"{kind} counts steps, but advances once an epoch. {_USE_STEP}"
    elif not schedule.by_epoch and getattr(scheduler, "t_in_epochs", False):
        warning = f"{kind} counts epochs (t_in_epochs), but advances every step. Set scheduler_interval to epoch."
    else:
        warning = None
    if steps is None:
        return warning
    epochs = steps // steps_per_epoch if steps_per_epoch else 0  # a stream's are not known
    calls, total = epochs if schedule.by_epoch else steps, getattr(scheduler, "total_steps", None)
    if isinstance(total, int) and calls > total:
        raise InputError(
            f"{kind} ends after {total} {'epochs' if schedule.by_epoch else 'steps'}, but the run has {calls}. Make "
            "them equal. To train a finished run further, do so in a new run, with --branch-from or --init-from."
        )
    if not schedule.by_epoch:
        if 1 < epochs < steps / 2 and epochs in _values(scheduler, _LENGTHS[:3]):
            return f"{kind} is as long as the run's {epochs} epochs, but advances every step. Is that meant?"
        return warning
    if steps_per_epoch is None:
        return warning
    never = f"{kind} advances once an epoch, so never in this run of {steps} steps with {steps_per_epoch} an epoch"
    if steps <= steps_per_epoch and is_new and not any(group.get("lr", 1) for group in schedule.optimizer.param_groups):
        raise InputError(f"{never}. The learning rate would stay 0, and nothing would train. {_USE_STEP}")
    if warning is None and steps > 2 * max(epochs, 1) and _fits_steps(scheduler, steps, max(epochs, 1)):
        return f"{kind} seems to count steps, but advances once an epoch. {_USE_STEP}"
    return warning or (f"{never}. To advance it, set scheduler_interval to step." if steps < steps_per_epoch else None)


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for child in compat.child_schedulers(scheduler):
        yield from _parts(child)


def _values(scheduler: Any, names: tuple[str, ...]) -> list[int]:
    return [value for part in _parts(scheduler) for name in names if isinstance(value := getattr(part, name, 0), int)]


def _rules(scheduler: Any) -> list[Any]:
    return [rule for part in _parts(scheduler) for rule in getattr(part, "lr_lambdas", ())]


def _says_steps(scheduler: Any) -> bool:
    """timm's have a switch. transformers' are partial functions of num_warmup_steps and num_training_steps."""
    keywords = [name for rule in _rules(scheduler) for name in getattr(rule, "keywords", ())]
    return not getattr(scheduler, "t_in_epochs", True) or any(name.endswith("_steps") for name in keywords)


def _fits_steps(scheduler: Any, steps: int, epochs: int) -> bool:
    """Whether it ends with the run's last step, or is still warming up after all of the run's epochs."""
    lengths = [*_values(scheduler, _LENGTHS), sum(_values(scheduler, _LENGTHS))]
    if any(0.9 * steps <= length <= 1.1 * steps for length in lengths):
        return True
    if any(max(20, 2 * epochs) <= length <= steps for length in _values(scheduler, _WARM_UPS)):
        return True
    for rule in _rules(scheduler):
        reached, middle, end = (float(probe(rule, at) or "nan") for at in (epochs, steps // 2, steps))
        if reached < 0.5 * max(middle, end) or (end <= 0.01 * reached and middle >= 0.25 * reached > 0):
            return True
    return False
