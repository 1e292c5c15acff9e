"""Starting a new run from another's checkpoint, with other settings. The parent is only read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.checkpoint import identity
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.checkpoint.resume import Identity
from lockstep.config import Config
from lockstep.data.order import Order, Place
from lockstep.errors import InputError
from lockstep.job.advice import Advice
from lockstep.job.differences import differences, show
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.optim import optimizers
from lockstep.optim.best import Best
from lockstep.run import frozen, lineage, manifest
from lockstep.run.reader import Run
from lockstep.text import listed

_DECIDE_THE_ORDER = ("batch_size", "drop_last")


class Validation(NamedTuple):
    row: dict[str, Any]
    every: int | None  # the `eval_every` of its launch


class Parent(NamedTuple):
    folder: Path
    id: str
    manifest: dict[str, Any]
    validations: list[Validation]  # its ancestors' and its own, in order
    known_from: int  # the steps up to this one are those of an ancestor that is not at hand
    config: Config  # of its last launch


def find_parent(config: Config) -> Parent:
    """On the leader."""
    assert config.branch_from is not None
    folder, step = manifest.parse_place(config.branch_from)
    run, kept = Run(folder), {manifest.step_of(path): path for path in manifest.checkpoints(folder)}
    if not kept or (step is not None and step not in kept):
        have = f"It has those of the steps {listed(list(kept), 40)}." if kept else "It has none yet."
        what = "no checkpoint" if step is None else f"no checkpoint of step {step}"
        raise InputError(f"{folder} has {what} to branch from. {have} With keep_every, a run keeps more of them.")
    checkpoint = kept[max(kept) if step is None else step]
    with _unless_pruned(checkpoint):
        if fault := manifest.damage(checkpoint) or frozen.damage(checkpoint, manifest.read(checkpoint)):
            raise InputError(
                f"{checkpoint} is damaged: {fault}. Branch from another of the steps {listed(list(kept), 40)}."
            )
        content = manifest.read(checkpoint)
    runs = lineage.ancestry(run)
    validations, known_from = _validations(runs), lineage.start_of(runs[-1])
    return Parent(folder.absolute(), run.id, content, validations, known_from, run.config)


@contextmanager
def _unless_pruned(checkpoint: Path) -> Iterator[None]:
    """Around reading a parent's checkpoint, which nothing keeps a parent that trains on from removing."""
    try:
        yield
    except (InputError, OSError):
        if checkpoint.exists():
            raise
        raise InputError(
            f"The parent has removed {checkpoint} while the branch was starting, as it has saved newer ones. "
            "Try again, or give the parent keep_every, and branch from one of the checkpoints that it then keeps."
        ) from None


def _validations(ancestry: list[Run]) -> list[Validation]:
    found, end = dict[int, Validation](), math.inf
    for run in ancestry:
        intervals = [(launch["step"], launch.get("config", {}).get("eval_every")) for launch in run.launches()]
        for row in run.metrics():
            if row["split"] == "val" and "epoch" in row and row["step"] <= end:
                earlier = [every for start, every in intervals if start < row["step"]]
                found[row["step"]] = Validation(row, earlier[-1] if earlier else run.config.eval_every)
        end = min(end, lineage.start_of(run))
    return [found[step] for step in sorted(found)]


def check_folder(config: Config, checkpoint: dict[str, Any] | None) -> None:
    """Refuse a branch into its parent's folder, or into that of a run that has begun otherwise."""
    if config.branch_from is None:
        return
    folder, step = manifest.parse_place(config.branch_from)
    own, advice = Path(config.run_dir), Advice(config)
    elsewhere = advice.new_run(branch_from=config.branch_from)
    if (is_same := own.resolve() == folder.resolve()) or own.resolve().is_relative_to(folder.resolve() / "checkpoints"):
        raise InputError(
            f"A branch is a new run, and cannot be in its parent's folder, {folder}. Give another --run-dir"
            + (f": {elsewhere}" if is_same else ".")
        )
    if checkpoint is not None:
        was = checkpoint["branch"]
        other = (folder / "run.json").exists() and was and Run(folder).id != was["parent_id"]
        if not was or other or step not in (None, was["step"]):
            began = f"branched from {was['parent']}@{was['step']}" if was else "is no branch"
            raise InputError(
                f"branch_from is {config.branch_from}, but the run in {own} {began}.\n"
                f"To resume that: {advice.again(branch_from=None)}\n"
                f"To branch into another --run-dir: {elsewhere}"
            )


def origin(config: Config, order: Order, parent: dict[str, Any]) -> Place:
    """Where the new run's batches are counted from. With the parent's order it has just the parent's batches."""
    settings, data = parent["identity"]["settings"], parent["identity"]["data"]
    same = data.get("order") == order.describe() and data.get("order", data["train"])["length"] == order.length
    if same and all(settings[name] == getattr(config, name) for name in _DECIDE_THE_ORDER):
        return Place(*parent["origin"])
    place = Place(*parent["order"]["place"])
    # A batch sampler's place counts its lists, and any other order's counts samples.
    counts_lists = [(own or {}).get("kind") == "a batch_sampler" for own in (data.get("order"), order.describe())]
    return place if counts_lists[0] == counts_lists[1] else place._replace(start=0)


def start(
    runtime: Runtime, state: TrainState, parent: Parent, checkpointer: Checkpointer, now: Identity, order: Order
) -> None:
    before, step = parent.manifest["identity"], parent.manifest["step"]
    facts = now.as_compared_with(parent.manifest)
    if found := identity.obstacles(before, facts):
        instead = identity.instead_of_a_branch(before, facts, manifest.folder_for(parent.folder, step), runtime.advice)
        raise InputError(
            f"A branch needs its parent's model and kind of optimizer, but {listed(found, 4, '; ')}. "
            f"Put that back to branch.\n{instead}"
        )
    if facts["length"] is not None and facts["length"] < step:
        raise InputError(
            f"The branch would start at step {step}, but ends at step {facts['length']}. "
            "epochs and steps count from the parent's start, so raise them, or branch from an earlier step."
        )
    place = dict(parent.manifest["order"])
    if before["data"]["train"] != facts["data"]["train"] or before["settings"]["seed"] != facts["settings"]["seed"]:
        place.pop("stream", None)  # its samples need not be the parent's
    if not state.user:
        place.pop("sampler", None)  # nothing that is loaded later moves the sampler on, so one reading is enough
    order.load_state_dict(place, is_branch=True)
    with _unless_pruned(manifest.folder_for(parent.folder, step)):
        saved = checkpointer.restore(parent.manifest, state.model, parent.folder)
    changes = identity.changes(before, facts, first_topic=False) + _other_changes(runtime.config, parent, now)
    if before["weights"] != facts["weights"]:
        saved["modes"] = None  # the new script freezes other parameters

    def same(*topics: str, settings: tuple[str, ...]) -> bool:
        return all(before[topic] == facts[topic] for topic in topics) and all(
            before["settings"][name] == facts["settings"][name] for name in settings
        )

    if same("optimizer", "scheduler", settings=("scheduler_interval",)):
        state.load_state_dict(saved, step)
    else:
        chosen = _advanced(state, parent, order, saved["unfinished"], before, facts)
        if parent.known_from and any(schedule.watches for schedule in state.schedules):
            runtime.notices.warn(
                f"the new schedule has not seen the validations up to step {parent.known_from}, as the run that "
                "made them is gone. Its rate has been lowered only for the later ones."
            )
        state.load_training(saved, step)
        state.load_scores(saved)
        for group, values in zip(_groups(state), chosen, strict=False):
            group.update(values)
    state.clock.resume({})
    sets = [{split: own for split, own in side["data"].items() if split.startswith("val")} for side in (before, facts)]
    if any(differences(sets[0], sets[1], shared=True)) or not same(settings=("best_metric", "best_mode", "ema")):
        state.best, state.validation = Best(), None
    else:
        with _unless_pruned(manifest.folder_for(parent.folder, step)):
            checkpointer.inherit_best(parent.folder, step)
    now.branch = {"parent": str(parent.folder), "parent_id": parent.id, "step": step, "changes": changes}
    now.machine = parent.manifest["machine"]
    changed = f"Changed: {listed(changes, 8, '; ')}." if changes else "No setting has changed."
    runtime.notices.say(
        f"Branching from {manifest.parse_place(runtime.config.branch_from or '')[0]} at step {step}. {changed}"
    )


def _other_changes(config: Config, parent: Parent, now: Identity) -> list[str]:
    """Those that a resume would allow too, but that part a branch from its parent."""
    old, new = (
        {"strategy": own.strategy, "skip_steps": [n for n in own.skip_steps if n > parent.manifest["step"]] or None}
        for own in (parent.config, config)
    )
    settings = differences(old, new)
    return [
        *(f"{name} was {show(was)} and is now {show(is_now)}" for name, was, is_now in settings),
    ]


def _groups(state: TrainState) -> list[dict[str, Any]]:
    return [group for phase in state.phases for group in phase.update.follow_groups()]


def _watched(validations: list[Validation], steps: int, epochs: int, by_epoch: bool) -> list[dict[str, Any]]:
    """The rows that a schedule would have been given. The one with which a launch merely closes is not among them."""
    done = [own for own in validations if own.row["step"] <= steps]
    epoch_ends = {row["epoch"]: row["step"] for row, _ in done if row["epoch"] <= epochs}
    return [
        row
        for row, every in done
        if (row["step"] % every == 0 if every and not by_epoch else row["step"] == epoch_ends.get(row["epoch"]))
    ]


def _advanced(
    state: TrainState, parent: Parent, order: Order, unfinished: bool, before: dict[str, Any], now: dict[str, Any]
) -> list[dict[str, Any]]:
    """Advance the new schedules as far as the parent's. Returns each group's values that are the new script's to set.

    The others stay the parent's, as an optimizer may keep running state in its groups.
    """
    as_built = [dict(group) for group in _groups(state)]
    epoch, has_ended = order.epoch_after(parent.manifest["step"])
    steps, epochs = parent.manifest["step"] - unfinished, epoch if has_ended and not unfinished else epoch - 1
    for phase in state.phases:
        for schedule in phase.schedules:
            if schedule.watches:
                for row in _watched(parent.validations, steps, epochs, schedule.by_epoch):
                    schedule.advance(row["step"], row["epoch"], True, row)
            elif schedule.scheduler is not None:
                for count in range(1, 1 + (epochs if schedule.by_epoch else steps // phase.every)):
                    schedule.advance(count, count, True, None)
    old, new = (
        [group for own in identity.optimizers_of(facts).values() for group in own["group"]] for facts in (before, now)
    )
    current = [
        values
        for phase in state.phases
        for own in phase.update.optimizers
        for values in optimizers.hyperparameters(own)
    ]
    return [
        {
            key: value.clone() if hasattr(value, "clone") else value
            for key, value in values.items()
            if key in ("lr", "initial_lr") or was.get(key) != is_now.get(key) or value is not built.get(key)
        }
        for values, built, was, is_now in zip(current, as_built, old, new, strict=True)
    ]
