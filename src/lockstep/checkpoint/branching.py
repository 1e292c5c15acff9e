"""Starting a new run from its parent's checkpoint, with other settings. starting_point.py has found the parent."""

from typing import Any

from lockstep.checkpoint import comparison
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.checkpoint.identity import Identity
from lockstep.checkpoint.starting_point import Parent, Validation, reading_parent
from lockstep.config import Config
from lockstep.data.order import Order, Place
from lockstep.errors import InputError
from lockstep.job.differences import differences, show
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.optim import optimizers
from lockstep.optim.best import Best
from lockstep.run import manifest
from lockstep.run.manifest import Facts, Manifest
from lockstep.text import listed

_DECIDE_THE_ORDER = ("batch_size", "drop_last")
_DECIDE_THE_BEST = ("best_metric", "best_mode", "ema")


def origin(config: Config, order: Order, parent: Manifest) -> Place:
    """Return where the branch's batches are counted from. With the parent's order, it gets the parent's batches."""
    old_settings = parent["identity"]["settings"]
    old_data = parent["identity"]["data"]
    old_order = old_data.get("order")
    new_order = order.describe()
    old_length = (old_order or old_data["train"])["length"]
    has_same_settings = all(old_settings[name] == getattr(config, name) for name in _DECIDE_THE_ORDER)
    if old_order == new_order and old_length == order.length and has_same_settings:
        return Place(*parent["origin"])

    place = Place(*parent["order"]["place"])
    # A batch sampler's place counts its lists, and any other order's counts samples.
    if _is_batch_sampler(old_order) != _is_batch_sampler(new_order):
        return place._replace(start=0)
    return place


def start(
    runtime: Runtime, state: TrainState, parent: Parent, checkpointer: Checkpointer, identity: Identity, order: Order
) -> None:
    """Load the parent's checkpoint, without the parts that the branch's changes have made obsolete."""
    step = parent.manifest["step"]
    checkpoint = manifest.folder_for(parent.folder, step)
    old = parent.manifest["identity"]
    new = identity.as_compared_with(parent.manifest)
    _check_can_branch(runtime, parent, new)

    order.load_state_dict(_order_state(parent, new, has_user_state=bool(state.user)), is_branch=True)
    with reading_parent(checkpoint):
        saved = checkpointer.restore(parent.manifest, state.model, parent)
    if old["weights"] != new["weights"]:
        saved["modes"] = None  # the new script freezes other parameters

    if _has_same_schedule(old, new):
        state.load_state_dict(saved, step)
    else:
        _load_under_new_schedule(runtime, state, saved, parent, order, new)
    state.clock.resume({})

    if _has_same_validation(old, new):
        with reading_parent(checkpoint):
            checkpointer.inherit_best(parent.folder, step)
    else:
        state.best = Best()
        state.validation = None

    changes = comparison.all_changes(old, new) + _changes_that_a_resume_allows(runtime.config, parent)
    identity.branch_from(parent, changes)
    parent_dir, _ = manifest.parse_place(runtime.config.branch_from or "")
    changed = f"Changed: {listed(changes, 8, '; ')}." if changes else "No setting has changed."
    runtime.notices.say(f"Branching from {parent_dir} at step {step}. {changed}")


def _check_can_branch(runtime: Runtime, parent: Parent, new: Facts) -> None:
    old = parent.manifest["identity"]
    step = parent.manifest["step"]
    obstacles = comparison.obstacles_to_branching(old, new)
    if obstacles:
        instead = comparison.instead_of_a_branch(old, new, manifest.location_for(parent.location, step), runtime.advice)
        raise InputError(
            f"A branch needs its parent's model and kind of optimizer, but {listed(obstacles, 4, '; ')}. "
            f"Put that back to branch.\n{instead}"
        )
    if new["length"] is not None and new["length"] < step:
        raise InputError(
            f"The branch would start at step {step}, but ends at step {new['length']}. "
            "epochs and steps count from the parent's start, so raise them, or branch from an earlier step."
        )


def _is_batch_sampler(order: dict[str, Any] | None) -> bool:
    return order is not None and order["kind"] == "a batch_sampler"


def _order_state(parent: Parent, new: Facts, has_user_state: bool) -> dict[str, Any]:
    """Return the parent's place in the data, without the checksums that need not hold for the branch."""
    old = parent.manifest["identity"]
    saved = dict(parent.manifest["order"])
    if old["data"]["train"] != new["data"]["train"] or old["settings"]["seed"] != new["settings"]["seed"]:
        saved.pop("stream", None)  # its samples need not be the parent's
    if not has_user_state:
        saved.pop("sampler", None)  # nothing that is loaded later moves the sampler on, so one reading is enough
    return saved


def _has_same_schedule(old: Facts, new: Facts) -> bool:
    return (
        old["optimizer"] == new["optimizer"]
        and old["scheduler"] == new["scheduler"]
        and old["settings"]["scheduler_interval"] == new["settings"]["scheduler_interval"]
    )


def _has_same_validation(old: Facts, new: Facts) -> bool:
    """Return whether the parent's best score can be compared with the branch's scores."""
    if any(differences(_validation_sets(old), _validation_sets(new), shared=True)):
        return False
    return all(old["settings"][name] == new["settings"][name] for name in _DECIDE_THE_BEST)


def _validation_sets(facts: Facts) -> dict[str, Any]:
    return {split: description for split, description in facts["data"].items() if split.startswith("val")}


def _changes_that_a_resume_allows(config: Config, parent: Parent) -> list[str]:
    """Return a phrase for each setting that is not in `Facts`, but that parts a branch from its parent."""

    def describe(side: Config) -> dict[str, Any]:
        later_skips = [step for step in side.skip_steps if step > parent.manifest["step"]]
        return {"strategy": side.strategy, "skip_steps": later_skips or None}

    changed = differences(describe(parent.config), describe(config))
    return [f"{name} was {show(before)} and is now {show(after)}" for name, before, after in changed]


def _load_under_new_schedule(
    runtime: Runtime, state: TrainState, saved: dict[str, Any], parent: Parent, order: Order, new: Facts
) -> None:
    """Load all but the schedulers, which are advanced to the fork as if they had run from the start."""
    groups_as_built = [dict(group) for group in _param_groups(state)]
    _advance_schedules(state, parent, order, is_unfinished=saved["unfinished"])
    overrides = _hyperparameters_of_new_script(state, groups_as_built, parent.manifest["identity"], new)
    if parent.known_from and any(schedule.watches for schedule in state.schedules):
        runtime.notices.warn(
            f"the new schedule has not seen the validations up to step {parent.known_from}, as the run that "
            "made them is gone. Its rate has been lowered only for the later ones."
        )

    state.load_training(saved, parent.manifest["step"])
    state.load_scores(saved)
    for group, values in zip(_param_groups(state), overrides, strict=False):
        group.update(values)


def _param_groups(state: TrainState) -> list[dict[str, Any]]:
    return [group for phase in state.phases for group in phase.update.follow_groups()]


def _advance_schedules(state: TrainState, parent: Parent, order: Order, is_unfinished: bool) -> None:
    """Advance the new schedules as far as the parent's. After an unfinished step, the loop does the last advance."""
    fork = parent.manifest["step"]
    epoch, ends_epoch = order.epoch_after(fork)
    steps = fork - 1 if is_unfinished else fork
    epochs = epoch if ends_epoch and not is_unfinished else epoch - 1
    for phase in state.phases:
        for schedule in phase.schedules:
            if schedule.watches:
                for row in _rows_for_schedule(parent.validations, steps, epochs, schedule.by_epoch):
                    schedule.advance(row["step"], row["epoch"], True, row)
            elif schedule.scheduler is not None:
                advances = epochs if schedule.by_epoch else steps // phase.every
                for count in range(1, advances + 1):
                    schedule.advance(count, count, True, None)


def _rows_for_schedule(validations: list[Validation], steps: int, epochs: int, by_epoch: bool) -> list[dict[str, Any]]:
    """Return the rows that a plateau scheduler would have seen. The one that merely closes a launch is left out."""
    done = [validation for validation in validations if validation.row["step"] <= steps]
    last_step_of_epoch = {row["epoch"]: row["step"] for row, _ in done if row["epoch"] <= epochs}
    rows = []
    for row, eval_every in done:
        if eval_every and not by_epoch:
            was_due = row["step"] % eval_every == 0
        else:
            was_due = row["step"] == last_step_of_epoch.get(row["epoch"])
        if was_due:
            rows.append(row)
    return rows


def _hyperparameters_of_new_script(
    state: TrainState, groups_as_built: list[dict[str, Any]], old: Facts, new: Facts
) -> list[dict[str, Any]]:
    """Return, for each parameter group, its rate and whatever the new script or its scheduler has changed.

    The other values stay the parent's, as an optimizer may keep running state in its groups.
    """
    current_groups: list[dict[str, Any]] = []
    for phase in state.phases:
        for optimizer in phase.update.optimizers:
            current_groups += optimizers.hyperparameters(optimizer)

    overrides = []
    groups = zip(current_groups, groups_as_built, _described_groups(old), _described_groups(new), strict=True)
    for current, as_built, old_group, new_group in groups:
        values = {}
        for key, value in current.items():
            is_scheduled = key in ("lr", "initial_lr") or value is not as_built.get(key)
            if is_scheduled or old_group.get(key) != new_group.get(key):
                values[key] = value.clone() if hasattr(value, "clone") else value
        overrides.append(values)
    return overrides


def _described_groups(facts: Facts) -> list[dict[str, Any]]:
    return [group for optimizer in comparison.optimizers_of(facts).values() for group in optimizer["group"]]
