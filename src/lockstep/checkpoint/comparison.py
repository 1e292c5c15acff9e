"""Comparing a launch's `Facts` with a checkpoint's, and saying what has changed and how to go on. Pure."""

import os
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.job.advice import Advice
from lockstep.job.differences import differences, show
from lockstep.run.manifest import Facts
from lockstep.text import listed

_COPIES_OF_THE_RATE = ("initial_lr", "base_lrs", "last_lr")  # a scheduler makes these


def check_resume(old: Facts, new: Facts, step: int, run_dir: Path | str, advice: Advice) -> None:
    """Refuse to resume a run at this step if the job has changed, or if it now ends before that step."""
    changed = main_changes(old, new)
    length = new["length"]
    is_cut_back = length is not None and length < step
    if not changed and not is_cut_back:
        return

    branch = advice.branch(before=length + 1 if length is not None and is_cut_back else None)
    if not changed:
        raise InputError(
            f"The run in {run_dir} has done {step} steps, and cannot be cut back to {length}. Put epochs or "
            f"steps back.\nTo end earlier in a new run: {branch}"
        )
    only_the_schedule_differs = not main_changes({**old, "scheduler": new["scheduler"]}, new)
    if old["length"] != length and only_the_schedule_differs:
        raise InputError(
            f"The run in {run_dir} cannot change its length, because its learning-rate schedule depends on it "
            f"({changed[0]}).\nTo go on under the new schedule: {branch}\n"
            f"To start a new run from its weights, with --init-from: {advice.new_run(init_from=str(run_dir))}"
        )

    lines = [
        f"The run in {run_dir} cannot resume: {listed(changed, 4, '; ')}. Put that back to resume, or start a new run "
        "with another run_dir (--run-dir), or with fresh=True (--fresh), which moves this one aside."
    ]
    if changed == _data_changes(old["data"], new["data"]):
        lines.append("If the script draws or splits its data at random, seed that first. Config.seed comes too late.")
    has_other_settings = any(differences(old["settings"], new["settings"], shared=True))
    has_other_params = old.get("params") != new.get("params")
    old_command = advice.as_it_was() if has_other_settings or has_other_params else None
    if old_command:
        lines.append(f"To resume as it was: {old_command}")
    if obstacles_to_branching(old, new):
        lines.append(instead_of_a_branch(old, new, run_dir, advice))
    else:
        start = "an earlier step" if is_cut_back else f"step {step}"
        lines.append(f"To go on from {start} with the change: {branch}")
    raise InputError("\n".join(lines))


def main_changes(old: Facts, new: Facts) -> list[str]:
    """Return a phrase for each change in the first topic that has any. Later ones often only follow from those."""
    return next((phrases for phrases in _changes_by_topic(old, new) if phrases), [])


def all_changes(old: Facts, new: Facts) -> list[str]:
    """Return a phrase for each change."""
    return [phrase for phrases in _changes_by_topic(old, new) for phrase in phrases]


def obstacles_to_branching(old: Facts, new: Facts) -> list[str]:
    """Return the changes that even a branch cannot make: to the model, or to the kind of optimizer."""
    changed = differences(_model_and_optimizers(old), _model_and_optimizers(new))
    phrases = [f"the {name} was {show(before)} and is now {show(after)}" for name, before, after in changed]
    if not phrases and _has_other_layers(old, new):
        return ["the model has other layers"]
    return phrases


def instead_of_a_branch(old: Facts, new: Facts, source: Path | str, advice: Advice) -> str:
    """Return advice for a job that cannot be a branch. `source` is the run or the checkpoint with the old weights."""
    if _shapes(old) == _shapes(new):
        return f"To start a new run from its weights, with --init-from: {advice.new_run(init_from=str(source))}"
    return f"To train the new model from the start: {advice.new_run()}"


def optimizers_of(facts: Facts) -> dict[str, Any]:
    """Return the optimizers' descriptions by name, also for a plain run, which has only one."""
    return {"optimizer": facts["optimizer"]} if "class" in facts["optimizer"] else facts["optimizer"]


def with_old_paths(old: dict[str, Any], new: dict[str, Any], old_cwd: str, new_cwd: str) -> dict[str, Any]:
    """Return the `new` settings, with the old spelling of each path that is the same or has moved with the script."""
    settings = dict(new)
    for name, before in old.items():
        after = new.get(name)
        if isinstance(before, str) and isinstance(after, str):
            old_path = os.path.normpath(os.path.join(old_cwd, before))
            new_path = os.path.normpath(os.path.join(new_cwd, after))
            if old_path == new_path or os.path.relpath(old_path, old_cwd) == os.path.relpath(new_path, new_cwd):
                settings[name] = before
    return settings


def _changes_by_topic(old: Facts, new: Facts) -> list[list[str]]:
    """Compare every entry of `Facts` that must stay, with the most telling topic first."""
    is_other_torch = old["torch"] != new["torch"]
    has_new_rate = any(name.endswith(" lr") for name, *_ in differences(old["optimizer"], new["optimizer"], "its"))

    def compare(before: Any, after: Any, label: str, only_common_keys: bool) -> list[str]:
        phrases = []
        for name, old_value, new_value in differences(before, after, label, only_common_keys):
            if has_new_rate and name.endswith(_COPIES_OF_THE_RATE):
                continue
            if name.endswith(" factors"):
                phrases.append(f"{name} have changed")
            else:
                phrases.append(f"{name} was {show(old_value)} and is now {show(new_value)}")
        return phrases

    # A recipe may gain a field, and another torch has other options. Nobody has chosen to change those.
    return [
        compare(old["recipe"], new["recipe"], "the recipe", only_common_keys=False),
        compare(old["settings"], new["settings"], "", only_common_keys=True)
        + compare(old.get("params", {}), new.get("params", {}), "the param", only_common_keys=False),
        _data_changes(old["data"], new["data"]),
        _step_changes(old, new),
        compare(old["weights"], new["weights"], "the model's", only_common_keys=False),
        ["the model has other layers or layer settings"] if _has_other_layers(old, new) else [],
        compare(old["optimizer"], new["optimizer"], "the optimizer's", only_common_keys=is_other_torch),
        compare(old["state"], new["state"], "state", only_common_keys=False),
        compare(old["scheduler"], new["scheduler"], "the scheduler's", only_common_keys=is_other_torch),
    ]


def _data_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    phrases = []
    for split in old | new:
        before = old.get(split)
        after = new.get(split)
        # The type of a dataset and the run's conventions decide which hashes it has. Only common ones can be compared.
        if not any(differences(before, after, shared=True)):
            continue
        if split == "order":
            phrases += _order_changes(before, after)
        else:
            phrases.append(_dataset_change(split, before, after))
    return phrases


def _dataset_change(split: str, old: dict[str, Any] | None, new: dict[str, Any] | None) -> str:
    old_length = old["length"] if old else 0
    new_length = new["length"] if new else 0
    if old_length is None and new_length is not None:
        return f"the {split} data was a stream, and is none now"
    if old_length is not None and new_length is None:
        return f"the {split} data is a stream now"
    if old_length != new_length:
        return f"the {split} data had {old_length} samples and now has {new_length}"
    if new and "changed" in new:
        return f"the {split} data has other content in its {listed(new['changed'], 3)}"
    return f"the {split} data has other content"


def _order_changes(old: dict[str, Any] | None, new: dict[str, Any] | None) -> list[str]:
    old_kind = old["kind"] if old else "the dataset"
    new_kind = new["kind"] if new else "the dataset"
    if old_kind != new_kind:
        return [f"the order came from {old_kind} and now comes from {new_kind}"]
    subject = old_kind.replace("a ", "the ", 1)
    phrases = []
    for name, before, after in differences(old, new):
        if name == "fingerprint":
            phrases.append(f"{subject} gives other indices")
        else:
            phrases.append(f"{subject} had the {name} {before} and now has {after}")
    return phrases


def _step_changes(old: Facts, new: Facts) -> list[str]:
    before = old.get("step", "one loss")
    after = new.get("step", "one loss")
    return [] if before == after else [f"the step had {before} and now has {after}"]


def _has_other_layers(old: Facts, new: Facts) -> bool:
    return old["torch"] == new["torch"] and old["layers"] != new["layers"]


def _shapes(facts: Facts) -> dict[str, str]:
    return {name: shape.removesuffix(" frozen") for name, shape in facts["weights"].items()}


def _model_and_optimizers(facts: Facts) -> dict[str, Any]:
    """Return what the saved tensors must fit. The keys are the words that a message uses."""
    described: dict[str, Any] = {"model's": _shapes(facts)}
    for name, optimizer in optimizers_of(facts).items():
        sizes = [group["parameters"] for group in optimizer["group"]]
        described[name] = f"{optimizer['class']} with groups of {sizes} parameters"
    return described
